"""Drop-ins for the loaders of other tools, one module for each tool."""

import importlib as _importlib
import typing as _typing

__all__ = ["neural_compressor", "onnxcustom", "polygraphy"]

if _typing.TYPE_CHECKING:
    from samefeed.compat import neural_compressor, onnxcustom, polygraphy
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'samefeed.compat' has no attribute {name!r}")
        return _importlib.import_module(f"samefeed.compat.{name}")

    def __dir__():
        return sorted({*globals(), *__all__})
