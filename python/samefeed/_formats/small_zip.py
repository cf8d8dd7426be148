"""A zip archive that is already in memory, as within one saved entry."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from samefeed._dtypes import Array

MAGIC = b"PK\x03\x04"

# What zipfile lets out on damaged input. RuntimeError covers encryption and unknown features.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OverflowError, RuntimeError)


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, ValueError, IndexError) as error:
        raise ValueError(f"its zip archive is truncated or damaged ({error!s:.120})") from None


class SmallZip:
    def __init__(self, data: Array) -> None:
        with _damage_reported():
            self._archive = zipfile.ZipFile(io.BytesIO(data.data))
        self.names = self._archive.namelist()

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise ValueError(f"its zip archive has no member {name!r:.80}; it is damaged")
        # Deflate grows data about 1000 times at most. The other methods have no such bound.
        method = self._archive.getinfo(name).compress_type
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(
                f"its zip archive has compression method {method}; use deflate or none"
            )
        with _damage_reported():
            return self._archive.read(name)
