"""Works out from an ONNX model what to feed it.

`loading` reads the model without its weights, as a `signature` and a `graph`, and `flow` runs that
on shapes alone. `shapes` and `values` choose what each input gets. `settling` checks the choice,
by `trials` if nothing else can tell, and `inspection` joins them all.
"""

from samefeed._models.inspection import Description, describe, inspect
from samefeed._models.loading import ModelLike

__all__ = ["Description", "ModelLike", "describe", "inspect"]
