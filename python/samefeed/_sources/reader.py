"""`Reader`: the one interface through which a batch's fields are written, on any device."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from samefeed import _core
from samefeed._device import CPU, Device, release_finished
from samefeed._dtypes import Array, DType, Shape
from samefeed._sources.columns import copy_tensors
from samefeed._targets import shortcut_for
from samefeed._targets.view import array_view, dense_view

Name = str | int  # the arrays of a tuple are numbered
Outputs = Mapping[Name, int]  # the address of each field's dense tensor
Launch = Callable[[Outputs, int], None]  # queues the writing of outputs on a stream
# Writes a slot into tensors that plainly fit, and gives the batch; or else None.
Refill = Callable[["Slot", Any], "dict[Name, Any] | None"]
Pace = tuple[int, int, int, int]  # `Progress` of csrc/core/cursor.h, after its slot


class Slot(NamedTuple):
    """One batch's place in an epoch. An order turns its positions into rows."""

    first: int  # position
    rows: int
    step: int = 0
    epoch: int = 0
    listed: Array | None = None  # the subset's rows as uint64, where the host works them out


@dataclass(frozen=True)
class Spec:
    """What a field's tensors look like. One batch's own shapes come from `Reader.shapes`."""

    shape: Shape
    dtype: DType
    batched: bool = True
    host: bool = False
    varying: tuple[int, ...] = ()  # axes of `shape` whose size changes; it has their largest
    ragged: bool = False  # whether rows may differ along their first axis
    categories: tuple[str, ...] | None = None  # the texts that its values are codes for

    @property
    def declared_shape(self) -> tuple[int | None, ...]:
        """With None for each axis that varies, or may."""
        unknown = (*self.varying, *[0] * self.ragged)
        return tuple(None if axis in unknown else n for axis, n in enumerate(self.shape))

    def batch_shape(self, rows: int) -> Shape:
        return (rows, *self.shape) if self.batched else self.shape

    def batch_bytes(self, rows: int) -> int:
        return prod(self.batch_shape(rows)) * self.dtype.itemsize

    def empty(self, rows: int) -> Array:
        return np.empty(self.batch_shape(rows), self.dtype.numpy)


Specs = Mapping[Name, Spec]


class Reader(ABC):
    """Writes the fields in `specs`. Any number of threads may use it."""

    specs: Specs
    capturable = False  # whether a CUDA graph can replay it

    @property
    def slow(self) -> bool:
        """Whether a loop should prefetch it in the background."""
        return False

    def shapes(self, slot: Slot) -> dict[Name, Shape]:
        """Known on the host, with no wait. A reader of fields that vary must override it."""
        return {name: spec.batch_shape(slot.rows) for name, spec in self.specs.items()}

    @abstractmethod
    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        """On a device this only queues the work on `stream`."""

    def arrays(self, slot: Slot) -> dict[Name, Array]:
        """On the host: `read`, into new arrays."""
        shapes = self.shapes(slot).items()
        batch = {name: np.empty(shape, self.specs[name].dtype.numpy) for name, shape in shapes}
        self.read(slot, {name: array.ctypes.data for name, array in batch.items()}, 0)
        return batch

    def refiller(self, sources: Iterable[tuple[int, int]], stream: int | None) -> Refill | None:
        """A shortcut for `out=`, if it has one. It spares the memory within the `sources` bounds.

        Without `stream`, a device writes on the current stream of the tensors' framework.
        """
        return None

    def prefetch(self, slot: Slot) -> Launch:
        """On a device: does the host's share of `read` now, and returns the rest."""
        return partial(self.read, slot)

    def record(self, slot: Slot, pace: Pace, outputs: Outputs, stream: int) -> list[_core.Replay]:
        """Adds to the graph that `stream` is capturing. Each replay reads the next slot."""
        raise NotImplementedError


class PlanReader(Reader):
    """One native call, or one launch."""

    capturable = True

    def __init__(
        self,
        specs: Specs,
        plan: _core.Plan,
        device: Device,
        kept: object = None,
        check: Callable[[], None] | None = None,
        slow: bool = False,
        outputs: list[Name] | None = None,
    ) -> None:
        """`kept` owns the memory that the plan reads, and `check` raises once that has gone.

        `outputs` has the field of each of the plan's columns, where some fields have several.
        """
        self.specs, self._plan, self._kept = specs, plan, kept
        self._device, self._check, self._slow = device, check, slow
        self._outputs = outputs or list(specs)
        self._allocate_and_run: Callable[[Slot], dict[Name, Array]] | None = None
        if device == CPU and len(self._outputs) == len(specs):
            layouts = [(name, s.dtype.numpy, s.shape, s.batched) for name, s in specs.items()]
            self._allocate_and_run = _core.ArrayMaker(plan, layouts).make
            if check is None:  # a small batch is then a single call from Python
                self.arrays = self._allocate_and_run  # type: ignore[method-assign]

    @property
    def slow(self) -> bool:
        return self._slow

    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        if self._check is not None:
            self._check()
        self._plan.run(slot, [outputs[name] for name in self._outputs], stream)

    def arrays(self, slot: Slot, /) -> dict[Name, Array]:
        if self._allocate_and_run is None:
            return super().arrays(slot)
        if self._check is not None:
            self._check()
        return self._allocate_and_run(slot)

    def refiller(self, sources: Iterable[tuple[int, int]], stream: int | None) -> Refill | None:
        if len(self._outputs) != len(self.specs) or any(s.varying for s in self.specs.values()):
            return None
        fields = [(n, s.dtype.numpy, s.dtype, s.shape, s.batched) for n, s in self.specs.items()]
        device, check = self._device, self._check
        run = _core.Refill(self._plan, fields, list(sources), shortcut_for, device, stream).run
        if device == CPU and check is None:
            return run

        def refill(slot: Slot, out: Any) -> dict[Name, Any] | None:
            release_finished()
            if check is not None:
                check()
            return run(slot, out)

        return refill

    def record(self, slot: Slot, pace: Pace, outputs: Outputs, stream: int) -> list[_core.Replay]:
        return [self._plan.record(slot, pace, [outputs[name] for name in self._outputs], stream)]


class NumpyReader(Reader):
    """On the host: a Python function fills arrays of the stored dtypes, and the core converts."""

    def __init__(
        self,
        specs: Specs,
        stored: Specs,
        fill: Callable[[Slot, dict[Name, Array]], None],
        is_slow: Callable[[], bool] = bool,
        shapes: Callable[[Slot], dict[Name, Shape]] | None = None,
    ) -> None:
        """`shapes` is needed where fields vary."""
        self.specs, self._fill, self._is_slow, self._shapes = specs, fill, is_slow, shapes
        self._converted = {n: stored[n].dtype for n in specs if stored[n].dtype != specs[n].dtype}

    @property
    def slow(self) -> bool:
        return self._is_slow()

    def shapes(self, slot: Slot) -> dict[Name, Shape]:
        return super().shapes(slot) if self._shapes is None else self._shapes(slot)

    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        shapes = self.shapes(slot).items()
        self._write(slot, {n: _array_at(outputs[n], s, self.specs[n].dtype) for n, s in shapes})

    def arrays(self, slot: Slot) -> dict[Name, Array]:
        shapes = self.shapes(slot).items()
        batch = {name: np.empty(shape, self.specs[name].dtype.numpy) for name, shape in shapes}
        self._write(slot, batch)
        return batch

    def _write(self, slot: Slot, batch: dict[Name, Array]) -> None:
        if not self._converted:
            return self._fill(slot, batch)
        stored = {n: np.empty(batch[n].shape, dtype.numpy) for n, dtype in self._converted.items()}
        self._fill(slot, batch | stored)
        tensors = [(array_view(array), self.specs[name].dtype) for name, array in stored.items()]
        copy_tensors(tensors, [batch[name].ctypes.data for name in stored], CPU, 0)


def _array_at(pointer: int, shape: Shape, dtype: DType) -> Array:
    if (size := prod(shape) * dtype.itemsize) == 0:  # and so, perhaps, no address
        return np.empty(shape, dtype.numpy)
    memory = (ctypes.c_char * size).from_address(pointer)
    return np.ndarray(shape, dtype.numpy, memoryview(memory))


class StagedReader(Reader):
    """Reads on the host into pinned memory and copies that over. The device then converts."""

    def __init__(self, specs: Specs, host: Reader, device: Device, slow: bool = True) -> None:
        """`host` gives the same fields in their stored dtypes."""
        self.specs, self._host, self._device, self._slow = specs, host, device, slow

    @property
    def slow(self) -> bool:
        return self._slow

    def shapes(self, slot: Slot) -> dict[Name, Shape]:
        return self._host.shapes(slot)

    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        self.prefetch(slot)(outputs, stream)

    def prefetch(self, slot: Slot) -> Launch:
        gpu, staged, pinned = self._device.gpu, {}, {}
        for name, shape in self._host.shapes(slot).items():
            dtype = self._host.specs[name].dtype
            size = prod(shape) * dtype.itemsize
            memory, pinned[name] = gpu.allocate_staging(size), gpu.allocate_pinned(size)
            staged[name] = dense_view(memory, memory.pointer, shape, dtype, self._device)
        self._host.read(slot, {name: memory.pointer for name, memory in pinned.items()}, 0)
        for name, view in staged.items():
            gpu.copy(view.pointer, pinned[name].pointer, view.nbytes)

        def convert(outputs: Outputs, stream: int) -> None:
            tensors = [(view, self.specs[name].dtype) for name, view in staged.items()]
            copy_tensors(tensors, [outputs[name] for name in staged], self._device, stream)
            gpu.order(stream, gpu.stream)  # the next copy into the staging must wait for this read

        return convert


class _JoinedReader(Reader):
    def __init__(self, specs: Specs, readers: list[Reader]) -> None:
        self.specs, self._readers = specs, readers
        self.capturable = all(reader.capturable for reader in readers)

    @property
    def slow(self) -> bool:
        return any(reader.slow for reader in self._readers)

    def shapes(self, slot: Slot) -> dict[Name, Shape]:
        shapes: dict[Name, Shape] = dict.fromkeys(self.specs, ())  # in this order
        for reader in self._readers:
            shapes |= reader.shapes(slot)
        return shapes

    def read(self, slot: Slot, outputs: Outputs, stream: int) -> None:
        for reader in self._readers:
            reader.read(slot, outputs, stream)

    def arrays(self, slot: Slot) -> dict[Name, Array]:
        batch: dict[Name, Any] = dict.fromkeys(self.specs)  # in this order
        for reader in self._readers:
            batch |= reader.arrays(slot)
        return batch

    def prefetch(self, slot: Slot) -> Launch:
        pending = [reader.prefetch(slot) for reader in self._readers]

        def finish(outputs: Outputs, stream: int) -> None:
            for each in pending:
                each(outputs, stream)

        return finish

    def record(self, slot: Slot, pace: Pace, outputs: Outputs, stream: int) -> list[_core.Replay]:
        return [each for r in self._readers for each in r.record(slot, pace, outputs, stream)]


def joined(specs: Specs, readers: Iterable[Reader]) -> Reader:
    """One reader of `specs`, from readers that have some of those fields each."""
    used = [reader for reader in readers if reader.specs]
    return used[0] if len(used) == 1 else _JoinedReader(specs, used)


def require_fixed_shapes(specs: Specs, what: str, otherwise: str) -> None:
    """`what` needs them, and `otherwise` is what to do if the sizes must vary."""
    for name, spec in specs.items():
        if spec.varying:
            raise ValueError(
                f"{what} needs fixed shapes, but field {name!r} varies from step to step, as "
                f"{list(spec.declared_shape)}; give it one size (a number for each Dim, or Pad's "
                f"length), or {otherwise}"
            )


def partition(
    specs: Specs, test: Callable[[Name], bool]
) -> tuple[dict[Name, Spec], dict[Name, Spec]]:
    """The fields whose names pass the test, and the others."""
    passed = {name: spec for name, spec in specs.items() if test(name)}
    return passed, {name: spec for name, spec in specs.items() if name not in passed}
