"""`DataLoader`, a drop-in for the class of that name in `polygraphy.comparator`."""

import math
import warnings
from collections import OrderedDict
from typing import Any

from samefeed._errors import whole_number
from samefeed._public import public
from samefeed.compat._polygraphy.installed import ERRORS, reported
from samefeed.compat._polygraphy.items import DEFAULT_RANGE, Items, Request
from samefeed.compat._polygraphy.snapshot import read_metadata, read_pair, read_ranges
from samefeed.compat._polygraphy.streaming import StreamingDataLoader

__all__ = ["DataLoader", "StreamingDataLoader"]


@public
class DataLoader:
    """Random inputs for the model that `input_metadata` describes.

    Item `i` is step `i` of a feed with this `seed` and one unbatched field for each input. Every
    attribute may be assigned or edited between items, and none is checked before the first.
    docs/moving-over.md lists the differences from Polygraphy.
    """

    _items: Items | None = None

    def __init__(
        self,
        seed: int | None = None,
        iterations: int | None = None,
        input_metadata: Any = None,
        val_range: Any = None,
        data_loader_backend_module: str | None = None,
        *,
        device: Any = None,
    ) -> None:
        self.seed = 1 if seed is None else seed
        self.iterations = 1 if iterations is None else iterations
        self.user_input_metadata = {} if input_metadata is None else input_metadata
        self.input_metadata: Any = None  # the model's, which Polygraphy assigns
        self.default_val_range: Any = DEFAULT_RANGE
        if isinstance(val_range, tuple | list):
            pairs = zip(val_range, DEFAULT_RANGE, strict=False)
            self.default_val_range = tuple(usual if own is None else own for own, usual in pairs)
        self.val_range = self.default_val_range if val_range is None else val_range
        self.data_loader_backend_module = (
            "numpy" if data_loader_backend_module is None else data_loader_backend_module
        )
        self.device = device

    # As in Polygraphy there is no __iter__, so a subclass that overrides this method alone decides
    # where its loops end.
    def __getitem__(self, index: int) -> OrderedDict[str, Any]:
        try:
            index = self._position(index)
            request, items = self._request(), self._items
            if items is None or items.request != request:
                notes: list[str] = []
                items = Items(request, notes.append)
                for note in notes:
                    warnings.warn(note, stacklevel=2)
                self._items = items
            return items.make(index)
        except ERRORS as error:
            raise reported(error).with_traceback(error.__traceback__) from error.__cause__

    def _position(self, index: int) -> int:
        index, count = whole_number("the index", index, None), self._count()
        position = index if index >= 0 or count is None else index + count
        if position < 0 or (count is not None and position >= count):
            raise IndexError(f"item {index} is outside this loader's {self.iterations} iterations")
        return position

    def _count(self) -> int | None:
        """None for no end. Polygraphy only compares with `iterations`, so floats work there."""
        count: Any = self.iterations
        if isinstance(count, float) and not math.isnan(count):
            return None if count == math.inf else math.ceil(max(count, 0))
        return max(whole_number("iterations", count, None), 0)

    def _request(self) -> Request:
        if self.input_metadata is None:
            self.input_metadata = self.user_input_metadata
        return Request(
            whole_number("the seed", self.seed, bits=64),
            read_metadata(self.input_metadata),
            read_metadata(self.user_input_metadata),
            read_ranges(self.val_range),
            read_pair(self.default_val_range),
            self.data_loader_backend_module,
            self.device,
        )

    def __len__(self) -> int:
        count = self._count()
        if count is None:
            raise TypeError("an endless loader has no length; give it finite `iterations`")
        return count

    def __bool__(self) -> bool:
        """Always true, like Polygraphy's, which has no length."""
        return True

    def __repr__(self) -> str:
        options = {
            "seed": self.seed,
            "iterations": self.iterations,
            "input_metadata": self.user_input_metadata or None,
            "val_range": self.val_range,
            "data_loader_backend_module": self.data_loader_backend_module,
            "device": self.device,
        }
        shown = (f"{key}={value!r}" for key, value in options.items() if value is not None)
        return f"DataLoader({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_items"}
