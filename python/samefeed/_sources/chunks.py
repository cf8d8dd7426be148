"""The decoded chunks of entries that are stored together, in a fixed number of places."""

from collections.abc import Mapping

import numpy as np

from samefeed._dtypes import Array
from samefeed._formats.table import Decoder
from samefeed._sources.base import Spec


class Chunks:
    """Places lie end to end in one array, so that a batch is one `take` for any number of chunks.

    The chunk that was used longest ago gives way. The caller holds a lock.
    """

    def __init__(self, decoder: Decoder, specs: Mapping[str, Spec], rows: int) -> None:
        self.specs, self._decoder, self._rows = specs, decoder, rows
        self.chunk_rows = max(min(decoder.chunk_rows, rows), 1)
        self.count = -(-rows // self.chunk_rows)
        self.chunk_bytes = sum(spec.batch_bytes(self.chunk_rows) for spec in specs.values())
        self.reserve(0)

    def nbytes(self, places: int) -> int:
        return self.chunk_bytes // self.chunk_rows * min(places * self.chunk_rows, self._rows)

    def reserve(self, places: int) -> None:
        """Forgets every chunk. Memory is only taken as chunks arrive."""
        self.places, self._held, self._clock = places, 0, 1
        rows = min(places * self.chunk_rows, self._rows)
        self._kept = {name: spec.empty(rows) for name, spec in self.specs.items()}
        # Narrow, since there may be a chunk for every row.
        self._place_of = np.zeros(self.count if places else 0, np.min_scalar_type(places))
        self._chunk_at = np.full(places, -1, np.min_scalar_type(-self.count - 1))
        self._used_at = np.zeros(places, np.int64)

    @property
    def fit(self) -> bool:
        return self.places == self.count

    @property
    def complete(self) -> bool:
        return self._held == self.count

    def gather(self, rows: Array, outs: list[tuple[str, Array]]) -> None:
        """Decodes no chunk twice, even if the batch spans more of them than there are places."""
        if self.fit:
            if not self.complete:
                self._admit_in_place(rows // self.chunk_rows)
            for name, out in outs:
                self._kept[name].take(rows, 0, out, "clip")  # "raise" would buffer the output
            return
        chunks, within = np.divmod(rows, self.chunk_rows)
        times = np.arange(self._clock, self._clock + len(rows))
        self._clock += len(rows)
        places = self._places_of(chunks)
        held = places >= 0
        self._used_at[places[held]] = times[held]
        if held.all():
            for name, out in outs:
                self._kept[name].take(places * self.chunk_rows + within, 0, out, "clip")
            return

        def copy(served: Array) -> None:
            places = self._places_of(chunks[served])
            self._used_at[places] = times[served]
            for name, out in outs:
                out[served] = self._kept[name][places * self.chunk_rows + within[served]]

        copy(held)
        # By their last use, so that those which the next batch needs are the ones that stay.
        missing = list(dict.fromkeys(chunks[~held][::-1].tolist()))[::-1]
        for start in range(0, len(missing), self.places):
            arriving = missing[start : start + self.places]
            oldest = np.argpartition(self._used_at, len(arriving) - 1)[: len(arriving)]
            for chunk, place in zip(arriving, oldest.tolist(), strict=True):
                self._admit(chunk, place)
            arrived = ~held & (self._place_of[chunks] > 0)
            copy(arrived)
            held |= arrived

    def _places_of(self, chunks: Array) -> Array:
        """-1 for one that is absent. They are stored plus 1, so untouched pages mean absent."""
        return np.subtract(self._place_of[chunks], 1, dtype=np.int64)

    def _admit_in_place(self, chunks: Array) -> None:
        missing = chunks[self._place_of[chunks] == 0]
        if missing.size == 0:
            return
        on_the_way = range(self._held, missing.max() + 1)
        for chunk in on_the_way if self._decoder.streamed else sorted(set(missing.tolist())):
            self._admit(chunk, chunk)

    def _admit(self, chunk: int, place: int) -> None:
        if (leaving := self._chunk_at[place]) >= 0:  # first, since decoding may fail half-way
            self._place_of[leaving], self._chunk_at[place] = 0, -1
            self._held -= 1
        first, start = chunk * self.chunk_rows, place * self.chunk_rows
        stop = start + min(self.chunk_rows, self._rows - first)
        self._decoder.decode(first, {name: kept[start:stop] for name, kept in self._kept.items()})
        self._place_of[chunk], self._chunk_at[place] = place + 1, chunk
        self._held += 1
