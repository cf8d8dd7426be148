"""How a batch gets a file's fields from the chunk cache."""

import ctypes
from collections.abc import Callable, Mapping

import numpy as np

from samefeed import _core
from samefeed._device import CPU
from samefeed._dtypes import Array
from samefeed._sources.base import Name, Part, Slot, Spec
from samefeed._sources.cache import ChunkCache
from samefeed._sources.chunks import Chunks
from samefeed._sources.columns import IN_ORDER, gather_plan
from samefeed._targets.numpy import array_view


class CachedPart(Part):
    """On the host. Its plan is empty, since the cache gathers."""

    def __init__(
        self,
        cache: ChunkCache,
        entries: Mapping[Name, tuple[Chunks, str]],
        specs: Mapping[Name, Spec],
        order: _core.Order,
    ) -> None:
        super().__init__(list(entries), _core.Plan(order, None))
        self._cache, self._entries, self._order = cache, entries, order
        self._specs = {name: specs[name] for name in entries}

    @property
    def slow(self) -> bool:  # type: ignore[override]
        return not all(group.complete for group, _ in self._entries.values())

    def write(self, slot: Slot, pointers: list[int]) -> None:
        fields = zip(self._specs.items(), pointers, strict=True)
        self._fill(slot, {name: _array_at(at, spec, slot[1]) for (name, spec), at in fields})

    def array_maker(self, specs: Mapping[Name, Spec]) -> Callable[[Slot], dict[Name, Array]]:
        return self._make

    def _make(self, slot: Slot) -> dict[Name, Array]:
        return self._fill(slot, {name: spec.empty(slot[1]) for name, spec in self._specs.items()})

    def _fill(self, slot: Slot, batch: dict[Name, Array]) -> dict[Name, Array]:
        outs: dict[Chunks, list[tuple[str, Array]]] = {}
        unconverted = {}
        for name, (group, entry) in self._entries.items():
            stored, out = group.specs[entry], batch[name]
            if stored.dtype != self._specs[name].dtype:
                out = unconverted[name] = stored.empty(slot[1])
            outs.setdefault(group, []).append((entry, out))
        self._cache.gather(self._order.rows(slot).view(np.int64), outs)
        if unconverted:
            columns = [(array_view(out), self._specs[n].dtype) for n, out in unconverted.items()]
            pointers = [batch[name].ctypes.data for name in unconverted]
            gather_plan(columns, IN_ORDER, CPU).run((0, slot[1], 0, 0), pointers, 0)
        return batch


def _array_at(pointer: int, spec: Spec, rows: int) -> Array:
    if spec.batch_bytes(rows) == 0:  # and so, perhaps, no address
        return spec.empty(rows)
    memory = (ctypes.c_char * spec.batch_bytes(rows)).from_address(pointer)
    return np.ndarray(spec.batch_shape(rows), spec.dtype.numpy, memoryview(memory))
