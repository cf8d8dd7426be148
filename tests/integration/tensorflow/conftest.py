"""Neural Compressor is imported here, before samefeed. A subprocess tests the other order."""

import sys
from contextlib import redirect_stderr

# It reads calibration results from whatever is sys.stderr when it is imported, and TensorFlow
# prints them to the real one. Under pytest's capture the two would differ.
with redirect_stderr(sys.__stderr__):
    import neural_compressor.tensorflow  # noqa: F401
