"""The decoded chunks of entries that are stored together, in a fixed number of places."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from samefeed._dtypes import Array, DType
from samefeed._formats.table import Decoder, Span
from samefeed._sources.reader import Spec

_READ_AHEAD_BYTES = 64 << 10  # below this, a read costs about the same whatever its size
_MIN_READS = 64  # no more of a file than this share is read ahead at once
_CACHE_LINE = 64
_MAX_INTERLEAVED = 16  # columns, which are decoded together
_QUEUED_SHARE = 8  # one search for the oldest places queues 1 in this many of them


class Chunks:
    """Places lie end to end in one array, so that a batch is one `take` for any number of chunks.

    If all chunks fit, each has its own place. Otherwise the least recently used one is evicted.
    A place is as long as the longest chunk. The caller holds a lock.
    """

    def __init__(
        self, decoder: Decoder, specs: Mapping[str, Spec], rows: int, text_bytes: int = 0
    ) -> None:
        """`text_bytes` is what a row's strings take."""
        self.specs, self._decoder, self._rows = specs, decoder, rows
        self.chunk_rows = max(min(decoder.chunk_rows, rows), 1)
        self.count = -(-rows // self.chunk_rows)
        self._starts = starts = decoder.starts  # None if the chunks are even
        if starts is not None and np.array_equal(starts[:-1], np.arange(0, rows, self.chunk_rows)):
            self._starts = None
        elif starts is not None:
            self.count = len(starts) - 1
        row_bytes = sum(spec.batch_bytes(1) for spec in specs.values()) + text_bytes
        self.chunk_bytes = row_bytes * self.chunk_rows
        self._read_ahead = min(  # in chunks, and only where they all fit
            _READ_AHEAD_BYTES // max(self.chunk_bytes, 1),
            self.count // _MIN_READS,
            decoder.max_chunks,
        )
        self.reserve(0)

    def nbytes(self, places: int) -> int:
        return self.chunk_bytes // self.chunk_rows * min(places * self.chunk_rows, self._rows)

    def reserve(self, places: int, interleave: bool = False) -> None:
        """Forgets every chunk. Memory is only taken as chunks arrive."""
        self.places, rows = places, min(places * self.chunk_rows, self._rows)
        self.kept = {name: spec.empty(rows) for name, spec in self.specs.items()}
        if interleave and self.fit and self.projects:
            self.kept |= _interleaved(self.specs, rows)
        self._whole: set[str] = set() if self.count else set(self.specs)  # never written again
        self._restart(set() if self.projects else set(self.specs))

    def _restart(self, entries: set[str]) -> None:
        """From now on these entries are decoded, and no chunk is held."""
        self._entries: set[str] = set()  # so that it starts over if Ctrl-C stops it
        self._held, self._clock, places = 0, 1, self.places
        # Narrow, since there may be a chunk for every row. Places and chunks are stored plus 1,
        # so untouched pages mean "none". Chunks that all fit need only a flag.
        evictable = 0 if self.fit else places
        self._place_of = np.zeros(self.count if places else 0, np.min_scalar_type(evictable))
        self._chunk_at = np.zeros(evictable, np.min_scalar_type(self.count))
        self._used_at = np.zeros(evictable, np.int64)
        self._unused = range(evictable)
        # The oldest places in order, as of `_queued_at`. One that has been used since is skipped.
        self._queue: Array = np.zeros(0, np.int64)
        self._queued_at, self._entries = 0, entries

    @property
    def fit(self) -> bool:
        return self.places == self.count

    @property
    def projects(self) -> bool:
        return self._decoder.projects

    @property
    def even(self) -> bool:
        return self._starts is None

    def starts(self) -> Array:
        return self._decoder.chunk_starts(self._rows)

    def holds_all(self, entries: Iterable[str]) -> bool:
        return self._whole.issuperset(entries)

    def admit(self, rows: Array | None, entries: Iterable[str]) -> None:
        """Where all chunks fit: puts these rows, or all of them, at their own places in `kept`."""
        if missing := set(entries) - self._whole:
            chunks = np.arange(self.count) if rows is None else self._locate(rows)[0]
            self._with_entries(missing, partial(self._admit_in_place, chunks))

    def gather(self, rows: Array, outs: list[tuple[str, Array]]) -> None:
        """Decodes no chunk twice, even if the batch spans more of them than there are places."""
        entries = {name for name, _ in outs}
        if not self.fit:
            return self._with_entries(entries, partial(self._gather_evicting, rows, outs))
        self.admit(rows, entries)
        for name, out in outs:
            self.kept[name].take(rows, 0, out, "clip")  # "raise" would buffer the output

    def _with_entries(self, entries: set[str], work: Callable[[], None]) -> None:
        """Feeds share the chunks, which so hold every entry that any of them has asked for."""
        if not entries <= self._entries:
            self._restart((self._entries | entries) - self._whole)
        try:
            work()
        except (OSError, ValueError):
            if not self.projects or entries == self._entries:
                raise
            self._entries = entries  # the fault may lie in another feed's entry
            work()

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """Each row's chunk, and its place in that."""
        if self._starts is None:
            return np.divmod(rows, self.chunk_rows)
        chunks = np.searchsorted(self._starts, rows, "right") - 1
        return chunks, rows - self._starts[chunks]

    def _gather_evicting(self, rows: Array, outs: list[tuple[str, Array]]) -> None:
        chunks, within = self._locate(rows)
        places = self._places_of(chunks)
        held = places >= 0
        self._touch(places[held])
        if held.all():
            indices = places * self.chunk_rows + within
            for name, out in outs:
                self.kept[name].take(indices, 0, out, "clip")
            return

        def copy(served: Array) -> None:
            indices = self._places_of(chunks[served]) * self.chunk_rows + within[served]
            for name, out in outs:
                out[served] = self.kept[name][indices]

        copy(held)
        # By their last use, so that those which the next batch needs are the ones that stay.
        wanted = np.flatnonzero(~held)[::-1]
        missing, last_use, which = np.unique(chunks[wanted], return_index=True, return_inverse=True)
        order = np.argsort(-last_use)
        turn = np.argsort(order)[which] // self.places
        by_turn = np.argsort(turn, kind="stable")
        served = np.split(wanted[by_turn], np.flatnonzero(np.diff(turn[by_turn])) + 1)
        for start, positions in zip(range(0, len(order), self.places), served, strict=True):
            self._admit(missing[order[start : start + self.places]])
            copy(positions)
        places = self._places_of(chunks)
        self._touch(places[places >= 0])

    def _places_of(self, chunks: Array) -> Array:
        """-1 for one that is absent."""
        return np.subtract(self._place_of[chunks], 1, dtype=np.int64)

    def _touch(self, places: Array) -> None:
        self._clock += len(places)  # first, so that no time is ahead of it after Ctrl-C
        self._used_at[places] = np.arange(self._clock - len(places), self._clock)

    def _admit_in_place(self, chunks: Array) -> None:
        missing = chunks[self._place_of[chunks] == 0]
        if missing.size == 0:
            return
        if self._decoder.streamed:
            missing = np.arange(self._held, missing.max() + 1)
        elif self._read_ahead > 1:
            starts = np.unique(missing // self._read_ahead) * self._read_ahead
            near = (starts[:, None] + np.arange(self._read_ahead)).ravel()
            with suppress(OSError, ValueError):  # a damaged neighbour fails its own batch only
                self._fill_in_place(near[near < self.count])
        self._fill_in_place(np.unique(missing))

    def _fill_in_place(self, chunks: Array) -> None:
        chunks = chunks[self._place_of[chunks] == 0]
        self._decode(chunks, chunks)
        self._place_of[chunks] = 1
        self._held += len(chunks)
        if self._held == self.count:
            self._whole |= self._entries

    def _admit(self, chunks: Array) -> None:
        places = self._least_recent(len(chunks))
        # Evicted first, since decoding may fail half-way.
        leaving = self._chunk_at[places]
        self._place_of[leaving[leaving > 0] - 1] = self._chunk_at[places] = 0
        self._decode(chunks, places)
        self._place_of[chunks], self._chunk_at[places] = places + 1, chunks + 1

    def _least_recent(self, count: int) -> Array:
        """Takes these places, in amortized time that grows with `count` and not with the cache."""
        fresh, self._unused = self._unused[:count], self._unused[count:]
        taken = np.arange(fresh.start, fresh.start + len(fresh))
        self._touch(taken)
        while (short := count - len(taken)) > 0:
            if len(self._queue) == 0:
                size = max(self.places // _QUEUED_SHARE, short)
                oldest = np.argpartition(self._used_at, size - 1)[:size]
                self._queue = oldest[np.argsort(self._used_at[oldest])]
                self._queued_at = self._clock
            queued, self._queue = self._queue[:short], self._queue[short:]
            idle = queued[self._used_at[queued] < self._queued_at]
            self._touch(idle)
            taken = np.concatenate([taken, idle])
        return taken

    def _decode(self, chunks: Array, places: Array) -> None:
        """Chunks that are neighbours both in the file and here are read together."""
        spans: list[Span] = []
        size, most = self.chunk_rows, self._decoder.max_chunks * self.chunk_rows
        if self._starts is None:
            firsts, stops = chunks * size, np.minimum((chunks + 1) * size, self._rows)
        else:
            firsts, stops, most = self._starts[chunks], self._starts[chunks + 1], 0
        ats = firsts if self.fit else places * size
        for first, at, stop in zip(firsts.tolist(), ats.tolist(), stops.tolist(), strict=True):
            rows = stop - first
            if spans:
                start, start_at, joined = spans[-1]
                if first - start == at - start_at == joined < most:
                    spans[-1] = (start, start_at, joined + rows)
                    continue
            spans.append((first, at, rows))
        if spans:
            self._decoder.decode(spans, {n: a for n, a in self.kept.items() if n in self._entries})


def _interleaved(specs: Mapping[str, Spec], rows: int) -> dict[str, Array]:
    """Columns of single numbers side by side: a shuffled row then misses once a cache line."""
    by_dtype: dict[DType, list[str]] = {}
    for name, spec in specs.items():
        if not spec.shape and spec.dtype.code is not None:
            by_dtype.setdefault(spec.dtype, []).append(name)
    columns: dict[str, Array] = {}
    for dtype, names in by_dtype.items():
        width = min(_CACHE_LINE // dtype.itemsize, _MAX_INTERLEAVED)
        for first in range(0, len(names), width):
            together = names[first : first + width]
            size = rows * len(together) * dtype.itemsize
            raw = np.empty(size + _CACHE_LINE, np.uint8)
            aligned = raw[-raw.ctypes.data % _CACHE_LINE :][:size].view(dtype.numpy)
            columns |= dict(zip(together, aligned.reshape(rows, len(together)).T, strict=True))
    return columns
