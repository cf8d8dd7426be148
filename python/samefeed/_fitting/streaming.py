"""A pass through a file in memory that does not grow: no large cache, and no pages kept mapped."""

import mmap
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from samefeed._dtypes import Array
from samefeed._fitting.fit import Fit
from samefeed._sources import Arrays, Source, file
from samefeed._sources.stored import file_map

_CACHE_SIZES = [1 << power for power in range(20, 30)]


def open_lean(
    path: str | os.PathLike[str], fields: Iterable[str] | Mapping[str, str] | None
) -> file.File:
    """With about the least cache that holds a chunk, which is all that reading in order needs."""
    for memory in _CACHE_SIZES:
        with suppress(MemoryError):
            return file.open(path, fields, memory)
    return file.open(path, fields)


def lean_twin(source: Source) -> file.File | None:
    """The same rows of a file, opened lean. None where they are not read in the file's order."""
    if not isinstance(source, file.File) or len(source._subset.stages) > 1:
        return None
    source._check()
    twin = open_lean(source._path, source._wanted) if os.path.exists(source._path) else None
    if twin is not None and twin._layout() != source._layout():
        twin.close()
        return None
    return None if twin is None else twin._with(source._subset)


def releasing_pages(fit: Fit, data: Source) -> Fit:
    """Unmaps the file's pages after each read. The system still caches them."""
    maps = _maps_of(data) if hasattr(mmap, "MADV_DONTNEED") else []

    def read(numbers: Array) -> Mapping[str, Array]:
        tensors = fit.read(numbers)
        for each in maps:
            with suppress(OSError):  # locked pages
                each.madvise(mmap.MADV_DONTNEED)
        return tensors

    return replace(fit, read=read)


def _maps_of(data: Source) -> list[mmap.mmap]:
    if isinstance(data, file.File):
        return [each.memory for each in data._maps]
    arrays = data._arrays.values() if isinstance(data, Arrays) else ()
    bases = (getattr(file_map(array), "base", None) for array in arrays)
    return [base for base in bases if isinstance(base, mmap.mmap)]
