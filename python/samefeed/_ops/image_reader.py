"""Reads pictures, and the labels beside them, with one native plan."""

import weakref
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from samefeed import _core
from samefeed._device import CPU, Device, hold
from samefeed._dtypes import Array
from samefeed._ops.ragged_reader import WORD_SIZES
from samefeed._sources.columns import row_layout
from samefeed._sources.composite import CompositeStorage
from samefeed._sources.reader import Launch, Name, Outputs, Pace, Reader, Slot, Spec, Specs, joined
from samefeed._sources.row_map import RowMap, add_segments
from samefeed._sources.storage import Storage
from samefeed._targets import View
from samefeed._targets.view import dense_view

_OUTPUT_DTYPES = ("float32", "float16", "bfloat16")
# `SideColumns` of csrc/core/image.h. Longer rows are worth a launch of the plain gather.
_MAX_SIDE_COLUMNS, _MAX_SIDE_ELEMENTS = 4, 256
_SLICE_BYTES = 128 << 20  # of a larger batch on the host, between which Python sees Ctrl-C


class ImageRecipe(NamedTuple):
    """An `Image`, made definite for one field."""

    height: int
    width: int
    padding: int
    random: bool
    planar: bool
    flip_below: int  # in units of 2**-32
    scale: float
    means_and_stds: list[tuple[float, float]]


def image_reader(
    storage: Storage, ops: Mapping[Name, Any], specs: Specs, order: _core.Order, device: Device
) -> Reader:
    for name in ops:
        if specs[name].dtype.name not in _OUTPUT_DTYPES:
            raise TypeError(
                f"Image gives float32, float16 or bfloat16, but dtypes= asks for field {name!r} as "
                f"{specs[name].dtype.name}"
            )
    recipes = {name: op._recipe(storage.specs[name]) for name, op in ops.items()}
    direct = _DirectReader(storage, recipes, specs, order, device)
    readers: list[Reader] = [direct]
    for name in ops:
        if name not in direct.specs:
            rows = storage.reader({name: storage.specs[name]}, order, device)
            readers.append(_GatheredReader(specs[name], rows, recipes[name], order, device))
    return joined({n: s for n, s in specs.items() if any(n in r.specs for r in readers)}, readers)


def _new_plan(order: _core.Order, device: Device) -> _core.ImagePlan:
    return _core.ImagePlan(order, None if device == CPU else device.gpu)


def _add_image(
    plan: _core.ImagePlan,
    pointer: int | None,
    view: View,
    segments: Sequence[tuple[int, int, int]],
    recipe: ImageRecipe,
    spec: Spec,
) -> None:
    """With no pointer, the view only says how each batch's own rows will lie."""
    strides, dtypes = (*view.strides, 0)[:4], (view.dtype.number, spec.dtype.number)
    plan.add_image(pointer, strides, segments, view.shape[1:3], *dtypes, recipe[:6], *recipe[6:])


def _new_arrays(specs: Specs, rows: int) -> tuple[dict[Name, Array], Outputs]:
    """From the host's pool, since fresh pages would cost more than the pixels."""
    batch = {
        name: _core.new_array(spec.dtype.numpy, spec.batch_shape(rows), spec.batch_bytes(rows))
        for name, spec in specs.items()
    }
    return batch, {name: array.ctypes.data for name, array in batch.items()}


def _write_on_host(
    plan: _core.ImagePlan,
    slot: Slot,
    rows: Sequence[int],
    outputs: Sequence[int],
    row_bytes: Sequence[int],
    stored_bytes: int = 0,
) -> None:
    """`row_bytes` are the outputs', and `stored_bytes` those of the batch's own `rows`."""
    most = max(_SLICE_BYTES // max(sum(row_bytes), 1), 1)
    if slot.rows <= most:
        return plan.write(slot, rows, outputs, 0)
    for at in range(0, slot.rows, most):
        listed = None if slot.listed is None else slot.listed[at : at + most]
        part = Slot(slot.first + at, min(most, slot.rows - at), slot.step, slot.epoch, listed)
        places = [start + at * size for start, size in zip(outputs, row_bytes, strict=True)]
        plan.write(part, [start + at * stored_bytes for start in rows], places, 0)


def _is_short(spec: Spec) -> bool:
    fixed = spec.batched and not spec.varying and not spec.ragged
    return fixed and spec.dtype.itemsize in WORD_SIZES and prod(spec.shape) <= _MAX_SIDE_ELEMENTS


class _DirectReader(Reader):
    """Those of the pictures that can be read where they lie, in one native call or one launch."""

    capturable = True

    def __init__(
        self,
        storage: Storage,
        recipes: Mapping[Name, ImageRecipe],
        specs: Specs,
        order: _core.Order,
        device: Device,
    ) -> None:
        self._plan, self._check = _new_plan(order, device), storage.check
        self._row_map: RowMap | None = None
        if isinstance(storage, CompositeStorage):
            self._row_map = storage.row_map(order.seed, folds=True)
            self._plan.set_row_map(self._row_map.nodes, 1)

        pictures = self._leaf_views(storage, list(recipes), order, device)
        for name, leaves in pictures.items():
            segments = [(each.pointer, each.strides[0], 0) for each in leaves if self._row_map]
            lowest = min((each.pointer for each in leaves if each.pointer), default=0)
            _add_image(self._plan, lowest, leaves[0], segments, recipes[name], specs[name])

        others = (name for name in specs if name not in recipes and pictures)
        short = [n for n in others if n in storage.specs and _is_short(storage.specs[n])]
        side: dict[Name, list[View]] = {}
        for name, leaves in self._leaf_views(storage, short, order, device).items():
            first, dtype = leaves[0], specs[name].dtype
            _, inner_axes, *_ = layout = row_layout(first, dtype)
            if inner_axes or len(side) == _MAX_SIDE_COLUMNS:
                continue
            side[name] = leaves
            if self._row_map is None:
                self._plan.add_column(first.pointer, first.strides[0], *layout)
            else:
                add_segments(self._plan, self._row_map, leaves, dtype)

        self._views, self._no_rows = pictures | side, [0] * len(pictures)
        self.specs = {name: spec for name, spec in specs.items() if name in self._views}
        self._on_host = device == CPU
        self._row_bytes = [specs[name].batch_bytes(1) for name in self._views]
        self._slow = device == CPU and storage.on_disk(self.specs)
        if device != CPU and pictures:
            # Their allocator may reuse the arrays at once, so they outlast any queued launch.
            kept = self._plan, self._views, self._row_map
            weakref.finalize(self, hold, self._plan.track_launches(), kept).atexit = False

    def _leaf_views(
        self, storage: Storage, names: list[Name], order: _core.Order, device: Device
    ) -> dict[Name, list[View]]:
        """For the fields whose rows all lie on the device, in one layout and native byte order."""
        if not names or (self._row_map is not None and self._row_map.window_axes):
            return {}
        if self._row_map is None:
            found = {name: [view] for name, view in storage.resident(names, device).items()}
        else:
            assert isinstance(storage, CompositeStorage)
            if storage.check is not None:
                storage.check()
            found = storage.leaf_views(self._row_map, names, order.seed, device)
        return {
            name: leaves
            for name, leaves in found.items()
            if all(not v.swapped and v.strides[1:] == leaves[0].strides[1:] for v in leaves)
        }

    @property
    def slow(self) -> bool:
        return self._slow

    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        if self._check is not None:
            self._check()
        pointers = [outputs[name] for name in self._views]
        if self._on_host:
            return _write_on_host(self._plan, slot, self._no_rows, pointers, self._row_bytes)
        self._plan.write(slot, self._no_rows, pointers, stream)

    def arrays(self, slot: Slot) -> dict[Name, Array]:
        batch, outputs = _new_arrays(self.specs, slot.rows)
        self.read(slot, outputs, 0)
        return batch

    def record(self, slot: Slot, pace: Pace, outputs: Outputs, stream: int) -> list[_core.Replay]:
        pointers = [outputs[name] for name in self._views]
        return [self._plan.record_images(slot, pace, self._no_rows, pointers, stream)]


class _GatheredReader(Reader):
    """For any other source: its own reader first gives the batch's rows, in their stored dtype."""

    def __init__(
        self, spec: Spec, rows: Reader, recipe: ImageRecipe, order: _core.Order, device: Device
    ) -> None:
        ((self._name, self._stored),) = rows.specs.items()
        self.specs, self.capturable = {self._name: spec}, rows.capturable
        self._rows, self._device, self._plan = rows, device, _new_plan(order, device)
        self._row_bytes = [spec.batch_bytes(1)], self._stored.batch_bytes(1)
        self._in_graphs: list[tuple[_core.Replay, _core.Memory]] = []
        layout = dense_view(None, 0, self._stored.batch_shape(1), self._stored.dtype, device)
        _add_image(self._plan, None, layout, [], recipe, spec)

    @property
    def slow(self) -> bool:
        return self._rows.slow

    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        if self._device != CPU:
            return self.prefetch(slot)(outputs, stream)
        rows = self._rows.arrays(slot)[self._name]
        _write_on_host(
            self._plan, slot, [rows.ctypes.data], [outputs[self._name]], *self._row_bytes
        )

    def arrays(self, slot: Slot) -> dict[Name, Array]:
        batch, outputs = _new_arrays(self.specs, slot.rows)
        self.read(slot, outputs, 0)
        return batch

    def _scratch(self, slot: Slot, stream: int) -> _core.Memory:
        gpu = self._device.gpu
        memory = gpu.allocate_staging(self._stored.batch_bytes(slot.rows))
        gpu.order(gpu.stream, stream)
        return memory

    def prefetch(self, slot: Slot) -> Launch:
        gather, gpu = self._rows.prefetch(slot), self._device.gpu

        def finish(outputs: Outputs, stream: int) -> None:
            rows = self._scratch(slot, stream)
            gather({self._name: rows.pointer}, stream)
            unlisted = slot._replace(listed=None)
            self._plan.write(unlisted, [rows.pointer], [outputs[self._name]], stream)
            gpu.order(stream, gpu.stream)  # the next use of the scratch must wait for this read

        return finish

    def record(self, slot: Slot, pace: Pace, outputs: Outputs, stream: int) -> list[_core.Replay]:
        rows = self._scratch(slot, stream)
        replays = self._rows.record(slot, pace, {self._name: rows.pointer}, stream)
        last = self._plan.record_images(slot, pace, [rows.pointer], [outputs[self._name]], stream)
        # The graph keeps this reader, and so the scratch that it writes.
        self._in_graphs = [*(each for each in self._in_graphs if not each[0].done), (last, rows)]
        return [*replays, last]
