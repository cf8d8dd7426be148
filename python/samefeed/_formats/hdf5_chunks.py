"""Reads HDF5 datasets that cannot be mapped: chunked, virtual, or of a type that NumPy lacks."""

import errno
import os
import resource
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from samefeed._dtypes import Array, Shape
from samefeed._extras import require
from samefeed._formats.exit_guard import exit_guard
from samefeed._formats.hdf5_storage import DatasetStorage, Region
from samefeed._formats.table import Decoder, Span

# h5py's errors for a damaged file are of many kinds, and name neither file nor dataset.
ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_MAX_CHUNKS = 64  # in one read: HDF5 needs memory for each, and slows down beyond that
_MAX_OPEN_SOURCES = 128  # each takes a descriptor and 0.5 MiB
_MAX_OPEN_DATASETS = 256  # each takes 25 KiB
_MANY_CHUNKS = 4096
_INDEX_CACHE_BYTES = 256 << 10  # as stored; decoded, a B-tree's nodes take about 7 times as much

_Box = tuple[Shape, Shape]  # its corner and its shape
_Destination = tuple[Any, Array]  # an array, after its dataspace


class Handles:
    """What is open for one file's decoders: only so many datasets, and so many source files.

    HDF5 keeps a virtual dataset's sources open until the dataset is closed, and gives the fill
    value for one that it cannot open. So each is opened here first, where a failure is an error.
    """

    def __init__(self) -> None:
        self._sources: dict[str, Any] = {}
        self._datasets: dict[Any, Any] = {}  # by object reference

    @cached_property
    def max_sources(self) -> int:
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/dev/fd"))
        return min(max(spare // 4, 1), _MAX_OPEN_SOURCES)

    def dataset(self, file: Any, reference: Any, sources: Set[str]) -> Any:
        """That dataset of `file`, with these sources open."""
        new = sources - self._sources.keys()
        if (new and len(self._sources) + len(new) > self.max_sources) or (
            reference not in self._datasets and len(self._datasets) == _MAX_OPEN_DATASETS
        ):
            self.close()
        for path in sources - self._sources.keys():
            h5f = require("h5py").h5f
            self._sources[path] = h5f.open(os.fsencode(path), h5f.ACC_RDONLY)
        if reference not in self._datasets:
            self._datasets[reference] = require("h5py").h5r.dereference(reference, file)
            self._datasets[reference].get_space()  # which finds the extent of a virtual series
        return self._datasets[reference]

    def close(self) -> None:
        """h5py closes a handle with its last reference."""
        self._datasets.clear()
        self._sources.clear()


class Hdf5Chunks(Decoder):
    """HDF5 reads with pread, so a forked child can go on with the handle that it inherits.

    The calls are h5py's low-level ones, since `read_direct` costs more than a small chunk does.
    """

    def __init__(self, dataset: Any, chunk_rows: int, what: str, handles: Handles) -> None:
        self.chunk_rows, self._what, self._h5py = chunk_rows, what, require("h5py")
        self.max_chunks = _MAX_CHUNKS if dataset.chunks else 1
        self._file, self._reference = dataset.file.id, dataset.ref
        self._handles, self._row_shape = handles, dataset.shape[1:]
        self._space = dataset.id.get_space()
        self.storage, self._exit_guard = DatasetStorage(dataset), exit_guard("h5py")
        self._type = self._h5py.h5t.py_create(dataset.dtype.newbyteorder("="))
        if dataset.chunks and len(dataset) > _MANY_CHUNKS * chunk_rows:
            _cap_index_cache(dataset.file)
        if self.storage.missing_filters and dataset.size:
            try:  # a writer may have skipped a filter that it lacked too
                dataset[:1]
            except OSError as error:
                raise OSError(self._reason(error)) from None

    def _dataset(self, sources: Set[str] = frozenset()) -> Any:
        return self._handles.dataset(self._file, self._reference, sources)

    def decode(self, spans: Sequence[Span], outs: Mapping[str, Array]) -> None:
        (out,) = outs.values()
        if out.size == 0:
            return
        first, _, rows = spans[0]
        used: list[Region] = []
        with self._exit_guard.lock:
            self._exit_guard.check()
            try:
                target = self._h5py.h5s.create_simple((len(out), *self._row_shape)), out
                for first, at, rows in spans:
                    regions = self.storage.regions_in(first, first + rows)
                    used += regions
                    self._read((first, at, rows), regions, target)
                self.storage.check(used)
            except ERRORS as error:
                where = f"{self._what}, rows {first} to {first + rows - 1},"
                raise OSError(f"{where} cannot be read: {self._reason(error)}") from error

    def _read(self, span: Span, regions: list[Region], target: _Destination) -> None:
        first, at, rows = span
        self._read_box(self._rows_box(first, rows), at, target)

    def _rows_box(self, first: int, rows: int) -> _Box:
        return (first, *[0] * len(self._row_shape)), (rows, *self._row_shape)

    def _read_box(self, box: _Box, at: int, target: _Destination) -> None:
        """`at` is the box's first row in the target."""
        (corner, shape), (memory, out) = box, target
        if out.dtype.hasobject:
            cut = [slice(start, start + size) for start, size in zip(corner, shape, strict=True)]
            text = self._h5py.Dataset(self._dataset()).asstr("utf-8")
            out[(slice(at, at + shape[0]), *cut[1:])] = text[tuple(cut)]
            return
        self._space.select_hyperslab(corner, shape)
        memory.select_hyperslab((at, *corner[1:]), shape)
        self._dataset().read(memory, self._space, out, self._type)

    def _reason(self, error: Exception) -> str:
        if not (filters := self.storage.missing_filters):
            return str(error)
        return (
            f"it needs HDF5 filter {', '.join(sorted(filters))}; Zstandard, Blosc, LZ4 and others "
            "come with `pip install hdf5plugin`, and any other is found through HDF5_PLUGIN_PATH"
        )


def _cap_index_cache(file: Any) -> None:
    """HDF5 would otherwise keep over 200 MiB of the chunks' index, whatever `memory` is."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _INDEX_CACHE_BYTES
    file.id.set_mdc_config(config)


class VirtualChunks(Hdf5Chunks):
    """Rows that have more sources than may be open are read one source at a time."""

    def _read(self, span: Span, regions: list[Region], target: _Destination) -> None:
        if len(sources := _sources_of(regions)) <= self._handles.max_sources:
            with self._opened(sources):
                super()._read(span, regions, target)
            return
        first, at, rows = span
        target[1][at : at + rows] = self._h5py.Dataset(self._dataset()).fillvalue
        for region in regions:
            for box in self._boxes(region, first, rows):
                with self._opened(_sources_of([region])):
                    self._read_box(box, at + box[0][0] - first, target)

    def _boxes(self, region: Region, first: int, rows: int) -> Iterator[_Box]:
        """The blocks that a region has in these rows."""
        part = region.selection.copy()
        part.select_hyperslab(*self._rows_box(first, rows), op=self._h5py.h5s.SELECT_AND)
        for low, high in part.get_select_hyper_blocklist() if part.get_select_npoints() else ():
            yield tuple(low.tolist()), tuple((high - low + 1).tolist())

    @contextmanager
    def _opened(self, sources: set[str]) -> Iterator[None]:
        try:
            self._dataset(sources)
            yield
            # Even for a file that is open already, HDF5 needs a spare descriptor for a moment.
            os.close(os.dup(self._file.get_vfd_handle()))
        except BaseException:
            self._handles.close()
            raise

    def _reason(self, error: Exception) -> str:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            return "too many files are open to read its sources; raise the limit with `ulimit -n`"
        return super()._reason(error)


def _sources_of(regions: list[Region]) -> set[str]:
    return {each.path for region in regions for each in region.files if each.is_source}
