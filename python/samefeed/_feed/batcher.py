"""Joins a source's readers to a target's tensors: a slot goes in, named tensors come out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from samefeed import _core
from samefeed._device import CPU, release_finished
from samefeed._dtypes import STRING, Array, Shape
from samefeed._feed.outputs import checked_outputs, shared_stream, writing
from samefeed._feed.prefetch import prefetched
from samefeed._sources import Name, Slot
from samefeed._sources.reader import Launch, Refill, Specs, joined, partition
from samefeed._sources.storage import Storage
from samefeed._targets import Target, View
from samefeed._targets.buffer import Buffer

Batch = dict[Name, Any]
_Loaded = tuple[Slot, dict[Name, Array], Launch]


class Batcher:
    """Strings are NumPy arrays whatever the target: no other framework holds them."""

    def __init__(
        self, storage: Storage, specs: Specs, order: _core.Order, target: Target, copy: bool = True
    ) -> None:
        self.specs, self.target, self.device = specs, target, target.device
        self._storage = storage
        strings, numbers = partition(specs, lambda name: specs[name].dtype == STRING)
        for name, spec in numbers.items():
            target.check_dtype(f"field {name!r}", spec.dtype)
        hosted, resident = partition(numbers, lambda name: self.device == CPU or specs[name].host)
        release_finished()
        self.device_reader = storage.reader(resident, order, self.device) if resident else None
        self._host_numbers = storage.reader(hosted, order, CPU)
        self._host_dtypes = [(name, spec.dtype) for name, spec in hosted.items()]
        self._strings = storage.reader(strings, order, CPU)
        on_host = partition(specs, resident.__contains__)[1]
        self.host_reader = joined(on_host, [self._host_numbers, self._strings])
        # No cached_property: before Python 3.12 it has a lock, which a fork may inherit held.
        self._source_bounds: dict[tuple[int, int], Name] | None = None
        self._refill: Refill | None = None

        self._views = None if copy or strings else _Views.of(storage, specs, order, target)
        if self._views is None and target.name == "numpy":  # with no call between
            self.make = self.host_reader.arrays  # type: ignore[method-assign]

    def shapes(self, slot: Slot) -> dict[Name, Shape]:
        readers = filter(None, (self.host_reader, self.device_reader))
        return {name: shape for reader in readers for name, shape in reader.shapes(slot).items()}

    def make_all(self, slots: Iterable[Slot]) -> Iterator[Batch]:
        slow = self.host_reader.slow or (self.device_reader and self.device_reader.slow)
        if not slow or self._views is not None:
            return map(self.make, slots)
        return (self._finish(*loaded) for loaded in prefetched(self._load, slots))

    def make(self, slot: Slot, /) -> Batch:
        if self._views is not None and (batch := self._views.cut(slot)):
            return batch
        if self.device_reader is None:
            return self._as_tensors(self.host_reader.arrays(slot))
        return self._finish(*self._load(slot))

    def _load(self, slot: Slot) -> _Loaded:
        """All that needs neither the framework nor its stream, so that any thread may do it."""
        arrays = self.host_reader.arrays(slot) if self.host_reader.specs else {}
        launch: Any = self.device_reader and self.device_reader.prefetch(slot)
        return slot, arrays, launch

    def _finish(self, slot: Slot, arrays: dict[Name, Array], launch: Launch) -> Batch:
        if self.device_reader is None:
            return self._as_tensors(arrays)
        tensors, outputs = self._allocate(self.device_reader.shapes(slot))
        launch(outputs, self.target.stream())
        batch = self.target.hand_over(tensors)
        return self._in_order(batch | self._as_tensors(arrays)) if arrays else batch

    def _as_tensors(self, arrays: Batch) -> Batch:
        wrap = self.target.from_host
        for name, dtype in self._host_dtypes:
            arrays[name] = wrap(arrays[name], dtype)
        return arrays

    def _allocate(self, shapes: Mapping[Name, Shape]) -> tuple[Batch, dict[Name, int]]:
        release_finished()
        tensors, outputs = {}, {}
        if shapes:
            made = self.target.allocate([(s, self.specs[name].dtype) for name, s in shapes.items()])
            for name, (tensor, pointer) in zip(shapes, made, strict=True):
                tensors[name], outputs[name] = tensor, pointer
        return tensors, outputs

    def _in_order(self, batch: Batch) -> Batch:
        return {name: batch[name] for name in self.specs}

    def _sources(self) -> dict[tuple[int, int], Name]:
        """The bounds of the memory that batches are read from."""
        if self._source_bounds is None:
            self._source_bounds = {
                view.bounds: name
                for name, column in self._storage.all_columns()
                for view in (column.view, *column.uploads.values())
            }
        return self._source_bounds

    def checked(self, out: Any, slot: Slot, stream: int | None = None) -> dict[Name, View]:
        """The caller's tensors, once it is sure that this slot's batch can be written into them."""
        shapes = self.shapes(slot)
        return checked_outputs(out, self.specs, shapes, self.device, self._sources(), stream)

    def _first_refill(self, slot: Slot, out: Any) -> Batch | None:
        """Few feeds use `out=`, so its shortcut is made late, by the reader of every field."""
        reader = self.device_reader or self._host_numbers
        waits = self.device_reader and self.target.name == "ort"  # in `hand_over`
        if len(reader.specs) == len(self.specs) and not waits:
            self._refill = reader.refiller(self._sources(), self._given_handle())
        return self._refill(slot, out) if self._refill else None

    def _given_handle(self) -> int | None:
        return self.target.given_stream.handle if self.target.given_stream else None

    def make_into(self, slot: Slot, out: Any) -> Batch:
        """Fields that `out` leaves out get new tensors."""
        if refilled := (self._refill or self._first_refill)(slot, out):
            return refilled
        views = self.checked(out, slot, self._given_handle())
        batch = {**out, **self._write_on_device(slot, out, views)}
        if self._host_numbers.specs:
            batch |= self._write_on_host(slot, out, views)
        if self._strings.specs:
            batch |= self._strings.arrays(slot)
        return self._in_order(batch)

    def _write_on_host(self, slot: Slot, out: Batch, views: Mapping[Name, View]) -> Batch:
        reader, made, outputs = self._host_numbers, {}, {}
        for name, shape in reader.shapes(slot).items():
            if name in views:
                outputs[name] = views[name].pointer
            else:
                dtype = self.specs[name].dtype
                array = np.empty(shape, dtype.numpy)
                made[name], outputs[name] = self.target.from_host(array, dtype), array.ctypes.data
        with writing([out[name] for name in reader.specs if name in views], CPU, None):
            reader.read(slot, outputs, 0)
        return made

    def _write_on_device(self, slot: Slot, out: Batch, views: Mapping[Name, View]) -> Batch:
        if (reader := self.device_reader) is None:
            return {}
        launch, target = reader.prefetch(slot), self.target
        given = {name: views[name] for name in reader.specs if name in views}
        missing = {name: shape for name, shape in reader.shapes(slot).items() if name not in given}
        made, outputs = self._allocate(missing)
        outputs |= {name: view.pointer for name, view in given.items()}
        streams = [view.stream for view in given.values()] + [target.stream()] * bool(made)
        known = shared_stream(streams) if target.given_stream is None else target.stream()
        with writing([out[name] for name in given], self.device, known) as stream:
            launch(outputs, stream)
        return target.hand_over(made)


class _Views:
    """`copy=False`: batches of consecutive rows as views into the source's own memory."""

    def __init__(
        self,
        views: Mapping[Name, View],
        order: _core.Order,
        target: Target,
        check: Callable[[], None] | None,
    ) -> None:
        self._views, self._order, self._target, self._check = views, order, target, check
        self._arrays = {n: _as_array(view) for n, view in views.items() if view.device == CPU}
        self._row_bytes = {n: view.row_bytes for n, view in views.items()}

    @classmethod
    def of(
        cls, storage: Storage, specs: Specs, order: _core.Order, target: Target
    ) -> "_Views | None":
        views = storage.views(specs, target.device)
        # Only NumPy can mark a view read-only.
        if not views or not (target.name == "numpy" or all(v.writable for v in views.values())):
            return None
        return cls(views, order, target, storage.check)

    def cut(self, slot: Slot) -> Batch | None:
        first, rows, target = self._order.consecutive_from(slot), slot.rows, self._target
        if first is None:
            return None
        if self._check is not None:
            self._check()
        if self._arrays:
            return {
                name: target.from_host(array[first : first + rows], self._views[name].dtype)
                for name, array in self._arrays.items()
            }
        starts = {n: view.pointer + first * self._row_bytes[n] for n, view in self._views.items()}
        if any(start % target.view_alignment for start in starts.values()):
            return None
        return {
            name: target.from_buffer(
                Buffer(view.owner, starts[name], (rows, *view.shape[1:]), view.dtype, view.device)
            )
            for name, view in self._views.items()
        }


def _as_array(view: View) -> Any:
    """A contiguous host view, whatever its framework, as an array that keeps its owner."""
    interface = {
        "version": 3,
        "data": (view.pointer or 1, not view.writable),  # an empty tensor may have no address
        "shape": (view.nbytes,),
        "typestr": "|u1",
    }
    raw = np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner))
    return np.ndarray(view.shape, view.dtype.numpy, raw)
