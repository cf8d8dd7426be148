"""Fits real data to an ONNX model.

`matching` pairs inputs with fields, `layout` finds the samples in a field's rows, `conversion`
changes dtypes without losing values, `samples` reads them, and `fit` joins it all into a source.
`opening` does that for a file, and `streaming` keeps memory flat on a pass through one.
"""

from samefeed._fitting.fit import Fit, Fitted, fit_data
from samefeed._fitting.opening import fit_file

__all__ = ["Fit", "Fitted", "fit_data", "fit_file"]
