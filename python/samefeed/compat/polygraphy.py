"""Drop-ins for `DataLoader` and `StreamingDataLoader` of `polygraphy.comparator`.

Polygraphy is imported late, and never required. docs/moving-over.md lists the differences.
"""

import json
import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

from samefeed._device import CPU
from samefeed._dtypes import DTYPES, Array, from_numpy
from samefeed._errors import whole_number
from samefeed._feed.polygraphy import device_viewer, find
from samefeed._feed.prefetch import prefetched
from samefeed._formats.folders import files_in
from samefeed._formats.polygraphy import FilePath, saved_feeds
from samefeed._pickling import public
from samefeed._sources import Name, Slot, Spec
from samefeed._sources.columns import IN_ORDER, gather_plan
from samefeed._sources.reader import Launch, PlanReader, StagedReader
from samefeed._targets import View, make_target
from samefeed._targets.view import array_view
from samefeed._text import user_path
from samefeed.compat._polygraphy_random import (
    DEFAULT_RANGE,
    LoaderSettings,
    RandomInputs,
    read_metadata,
    read_pair,
    read_ranges,
    target_for,
)

__all__ = ["DataLoader", "StreamingDataLoader"]

_ERRORS = (TypeError, ValueError, RuntimeError, MemoryError, ImportError)


@public
class DataLoader:
    """Random inputs for a model. Item `i` is step `i` of a feed with a field for each input.

    Every attribute may be assigned or edited between items, and none is checked before the first.

    Args:
        seed: The feed's seed; 1 by default.
        iterations: The number of items; 1 by default.
        input_metadata: `(dtype, shape)` by input name or pattern, in place of the model's own.
        val_range: `(lowest, highest)`, or a dict of those by input name; (0, 1) by default.
        data_loader_backend_module: "numpy" (the default), "torch" or "cupy".
        device: Where the inputs are made. By default the CPU, or the GPU for "cupy".

    Example:
        >>> loader = sf.DataLoader(iterations=10, input_metadata={"x": ("float32", (1, 3))})
        >>> x = loader[0]["x"]
    """

    _items: RandomInputs | None = None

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
            settings, items = self._settings(), self._items
            if items is None or items.settings != settings:
                notes: list[str] = []
                items = RandomInputs(settings, notes.append)
                for note in notes:
                    warnings.warn(note, stacklevel=2)
                self._items = items
            return items.make(index)
        except _ERRORS as error:
            raise _reported(error).with_traceback(error.__traceback__) from error.__cause__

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

    def _settings(self) -> LoaderSettings:
        if self.input_metadata is None:
            self.input_metadata = self.user_input_metadata
        return LoaderSettings(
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


@public
class StreamingDataLoader:
    """Polygraphy's saved inputs, one feed at a time. Each loop starts afresh, and prefetches.

    Args:
        paths: A JSON file or a folder of them, or several of either.
        allow_dirs: Whether a folder is read, or refused.
        device: Where the tensors go, as for `Feed`.
        to: Whose tensors they are, as for `Feed`.

    Example:
        >>> sf.export(sf.Feed(sf.Random({"x": sf.Field((3,))})), "in.json", "polygraphy", steps=2)
        >>> inputs = [item["x"] for item in sf.StreamingDataLoader("in.json")]
    """

    def __init__(
        self,
        paths: FilePath | Iterable[FilePath],
        allow_dirs: bool = True,
        *,
        device: Any = "cpu",
        to: str = "numpy",
    ) -> None:
        self.paths, self.allow_dirs = paths, allow_dirs
        self.device, self.to = device, to

    def __iter__(self) -> Iterator[OrderedDict[str, Any]]:
        try:
            converter = _Converter(self.to, self.device)
            reader = _staged(_files(self.paths, self.allow_dirs), converter)
            with closing(_prefetched(reader)) as ready:
                for staged in ready:
                    item = converter.deliver(staged)
                    # The calibrator keeps only addresses, so these must last until the next item.
                    _in_use = tuple(item.values())
                    yield item
        except json.JSONDecodeError:
            raise  # Polygraphy lets this one out as it is
        except _ERRORS as error:
            raise _reported(error).with_traceback(error.__traceback__) from error.__cause__

    def __repr__(self) -> str:
        options: dict[str, Any] = {"allow_dirs": self.allow_dirs}
        if (self.device, self.to) != ("cpu", "numpy"):
            options |= {"device": self.device, "to": self.to}
        shown = (f"{key}={value!r}" for key, value in options.items())
        return f"StreamingDataLoader({self.paths!r}, {', '.join(shown)})"


def _files(paths: Any, allow_dirs: bool) -> Iterator[FilePath]:
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    for path in paths if is_many and not hasattr(paths, "read") else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"paths must be a path or a sequence of paths, but it has {path!r:.80}")
        path = user_path(path)
        if not os.path.isdir(path):
            yield path
        elif allow_dirs:
            yield from files_in(path, ".json")
        else:
            raise ValueError(f"{path} is a directory; name its files, or pass allow_dirs=True")


class _StagedInputs(NamedTuple):
    arrays: dict[str, Array]
    moved: dict[Name, Spec]  # the inputs that go to a device
    launch: Launch | None  # writes those into their tensors


class _Converter:
    """Takes saved arrays to a target. `stage` is the slow half, and can be prefetched."""

    def __init__(self, to: str, device: Any) -> None:
        self._target = target_for(to, device) if to == "numpy" else make_target(to, device)
        self._to = to
        self._as_device_views = to != self._target.name

    def stage(self, arrays: dict[str, Array], path: object) -> _StagedInputs:
        """Safe in another thread: it touches no framework's allocator or stream."""
        specs: dict[Name, Spec] = {}
        views: dict[Name, View] = {}
        for name, array in arrays.items():
            dtype = from_numpy(array.dtype)
            if self._as_device_views and dtype.name not in DTYPES:
                continue  # such as text, which stays a NumPy array
            if not self._target.supports(dtype):
                raise TypeError(
                    f"{path}, input {name!r}: it is {dtype.name}, which to={self._to!r} cannot "
                    "hold; choose another `to`"
                )
            if self._target.device != CPU:
                specs[name], views[name] = Spec(array.shape, dtype), array_view(array[None])
        if not views:
            return _StagedInputs(arrays, specs, None)
        plan = gather_plan([(view, view.dtype) for view in views.values()], IN_ORDER, CPU)
        reader = StagedReader(specs, PlanReader(specs, plan, CPU), self._target.device)
        return _StagedInputs(arrays, specs, reader.prefetch(Slot(0, 1)))

    def deliver(self, staged: _StagedInputs) -> OrderedDict[str, Any]:
        target = self._target
        if target.device == CPU:
            pairs = staged.arrays.items()
            return OrderedDict((n, target.from_host(a, from_numpy(a.dtype))) for n, a in pairs)
        item: OrderedDict[str, Any] = OrderedDict(staged.arrays)
        if staged.launch is not None:
            item.update(self._on_device(staged.moved, staged.launch))
        return item

    def _on_device(self, specs: dict[Name, Spec], launch: Launch) -> dict[Any, Any]:
        target = self._target
        layouts = [(spec.shape, spec.dtype) for spec in specs.values()]
        made = dict(zip(specs, target.allocate(layouts), strict=True))
        launch({name: pointer for name, (_, pointer) in made.items()}, target.stream())
        target.device.gpu.wait(target.stream())  # TensorRT runs on a stream of its own
        tensors = target.hand_over({name: tensor for name, (tensor, _) in made.items()})
        if self._as_device_views:
            for name, spec in specs.items():
                if view_of := device_viewer(spec.dtype.name):
                    tensors[name] = view_of(tensors[name])
        return tensors


def _staged(files: Iterator[FilePath], converter: _Converter) -> Iterator[_StagedInputs]:
    for path in files:
        with closing(saved_feeds(path)) as feeds:
            yield from (converter.stage(feed, path) for feed in feeds)


def _prefetched(reader: Iterator[_StagedInputs]) -> Generator[_StagedInputs, None, None]:
    loaded: Any = prefetched(lambda _: next(reader, None), repeat(None))
    process = os.getpid()
    with closing(loaded):
        while (staged := next(loaded)) is not None:
            yield staged
            if os.getpid() != process:  # the two processes would share one place in the file
                raise RuntimeError("a loop over saved inputs cannot cross a fork; begin a new one")


def _reported(error: Exception) -> Exception:
    """`error` as a `PolygraphyException` too. Logged, as Polygraphy catches those silently."""
    logger = find("logger", "G_LOGGER")
    if logger is None:
        return error
    logger.error(str(error))
    return _joint_error(tuple(kind for kind in _ERRORS if isinstance(error, kind)), str(error))


def _joint_error(kinds: tuple[type, ...], message: str) -> Exception:
    return _joint_class(*kinds, find("exception", "PolygraphyException") or Exception)(message)


@cache
def _joint_class(*bases: type) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:  # pickle cannot find the class by name
        return _joint_error, (bases[:-1], str(error))

    members = {"__module__": "samefeed", "__reduce__": reduce}
    return type(f"Polygraphy{bases[0].__name__}", bases, members)
