"""Works out from an ONNX model what to feed it.

`loading` reads the model without its weights, as a `signature` and a `graph`. `tracing` follows
an input to the operators that use it, and `rules` says what those demand. `conventions` fills in
the rest from names, `batch` and `sizes` settle the shapes, and `inspection` joins them all.
"""

from samefeed._models.inspection import Description, describe, inspect
from samefeed._models.loading import ModelLike

__all__ = ["Description", "ModelLike", "describe", "inspect"]
