"""Random access to a deflate stream, from copies of the decompressor that are left on the way."""

import os
import zlib
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import IO, Any

_PLACES_APART = 4 << 20  # a place holds 40 KiB, so this costs 1% of the data
_STEP = 1 << 16


@dataclass
class _Place:
    packed: int  # the next byte of the file
    plain: int  # the next byte of the output
    crc: int
    state: Any

    def copy(self) -> "_Place":
        return replace(self, state=self.state.copy())


class Inflater:
    def __init__(self, file: IO[bytes], start: int, size: int, crc: int) -> None:
        self._file, self._size, self._crc = file, size, crc
        self._places = [_Place(start, 0, 0, zlib.decompressobj(-zlib.MAX_WBITS))]
        self._last: _Place | None = None  # where the last read ended, if it ended well

    def read(self, start: int, count: int) -> bytearray:
        """The read that reaches the stream's end also checks its CRC."""
        nearest = self._places[bisect_right(self._places, start, key=lambda p: p.plain) - 1]
        place, self._last = self._last, None
        if place is None or not nearest.plain <= place.plain <= start:
            place = nearest.copy()
        while place.plain < start:
            self._advance(place, start)
        found = bytearray()
        while len(found) < count:
            found += self._advance(place, start + count)
        self._last = place
        return found

    def _advance(self, place: _Place, stop: int) -> bytes:
        if place.plain >= self._places[-1].plain + _PLACES_APART:
            self._places.append(place.copy())
        packed = os.pread(self._file.fileno(), _STEP, place.packed)
        plain: bytes = place.state.decompress(packed, min(stop - place.plain, 4 * _STEP))
        if not plain and (not packed or place.state.eof):
            raise EOFError(f"its data ends after {place.plain} of {self._size} bytes")
        place.packed += len(packed) - len(place.state.unconsumed_tail)
        place.plain += len(plain)
        place.crc = zlib.crc32(plain, place.crc)
        if place.plain == self._size and place.crc != self._crc:
            raise ValueError("its checksum does not match")
        return plain
