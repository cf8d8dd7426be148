"""Lets a loader pass for Neural Compressor's own, without importing that package.

`quantize_model` retries at a model's fixed batch size only for instances of its `BaseDataLoader`.
"""

import sys
from functools import cache
from typing import Any


class PassesForOriginal:
    # `isinstance` reads this after the real type has failed, by when the original is imported.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        module = sys.modules.get("neural_compressor.tensorflow.utils.data")
        original = getattr(module, "BaseDataLoader", object)
        kind: Any = type(self)
        return type(self) if original in kind.__mro__ else _child_of_both(kind, original)

    def __reduce__(self) -> tuple[Any, ...]:
        """The default refuses an object whose `__class__` is not its type."""
        kind = vars(type(self)).get("_stands_for", type(self))
        return object.__new__, (kind,), getattr(self, "__getstate__", self.__dict__.copy)()


@cache
def _child_of_both(kind: type, original: type) -> type:
    """Of `kind` too, so that `self.__class__` keeps its name and its behaviour."""
    members = {"__module__": kind.__module__, "_stands_for": kind}
    return type(kind.__name__, (kind, original), members)
