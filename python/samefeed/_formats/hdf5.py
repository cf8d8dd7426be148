"""HDF5, through h5py, and so netCDF-4 and MATLAB 7.3. Contiguous datasets are mapped."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from samefeed._extras import require
from samefeed._formats.exit_guard import exit_guard
from samefeed._formats.hdf5_chunks import ERRORS, Handles, Hdf5Chunks, VirtualChunks
from samefeed._formats.hdf5_storage import DatasetStorage, flush_if_written
from samefeed._formats.table import (
    TEXT_OVERHEAD,
    Chunked,
    Mapped,
    MappedFile,
    OpenOptions,
    RaggedChunk,
    Table,
    Uneven,
    Version,
    check_version,
    offsets_of,
    version_of,
)

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MIN_USER_BLOCK = 512
_PROBE_BYTES, _MAX_PROBE_BYTES = 64 << 10, 16 << 20
_PROBE_STRINGS = 256
_RAGGED_BYTES, _MAX_RAGGED_ROWS = 1 << 20, 4096  # in one read

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        raise OSError(f"{what} is locked by a writer that has it open; close that") from error
    except ERRORS as error:
        raise OSError(f"{what} cannot be read: {error}") from error


class Hdf5Table(Table):
    @staticmethod
    def recognizes(options: OpenOptions) -> bool:
        """The signature may follow a user block, as in MATLAB's, whose size is a power of two."""
        if not options.head:
            return False
        with options.path.open("rb", buffering=0) as file:
            at, size = 0, os.fstat(file.fileno()).st_size
            while at < size and os.pread(file.fileno(), len(_SIGNATURE), at) != _SIGNATURE:
                at = max(2 * at, _MIN_USER_BLOCK)
        return at < size

    def __init__(self, options: OpenOptions) -> None:
        self._h5py, self._options = require("h5py"), options
        self._maps: dict[str, MappedFile] = {}
        self._handles, self._process = Handles(), os.getpid()
        self._written: dict[str, tuple[Any, Version]] = {}  # files that a writer here has open
        with _reading(str(options.path)):
            # Whole chunks are read and kept by our caller, so HDF5's own cache would only add.
            self._file = self._h5py.File(options.path, "r", rdcc_nbytes=0)
        self.shapes = {}
        self._ragged: dict[str, np.dtype[Any]] = {}
        self.unreadable: dict[str, OSError | ValueError] = {}
        try:
            with _reading(str(options.path)):
                self._find(options.names or [])
        except BaseException:
            self.close()
            raise

    def _find(self, names: list[str]) -> None:
        for name in names:
            if self._is_linked(name) and (group := self._add(name, name)) is not None:
                members = [f"{name.rstrip('/')}/{member}" for member in group]
                self.unreadable[name] = ValueError(
                    f"{self._options.path}: {name!r} is a group, not a dataset; name datasets in "
                    f"it, which holds {members!r:.300}"
                )
        if not names or not all(name in self.shapes for name in names):
            self._add_all(self._file["/"], b"", ())

    def _is_linked(self, name: str) -> bool:
        """A link on the way may be broken, which is for `_add` to report."""
        try:
            return name in self._file
        except (OSError, RuntimeError, KeyError, ValueError):
            return True

    def _add_all(self, group: Any, prefix: bytes, above: tuple[Any, ...]) -> None:
        links: list[bytes] = []
        group.id.links.visit(links.append)
        above = (*above, group.id.fileno)
        for link in (prefix + link for link in links):
            inner = self._add(link.decode(errors="backslashreplace"), link)
            if inner is not None and inner.id.fileno not in above:  # `visit` stays in one file
                self._add_all(inner, link + b"/", above)

    def _add(self, name: str, link: str | bytes) -> Any:
        """Notes a dataset's shape, or why it has none. A group is given back."""
        try:
            with _reading(f"{self._options.path}, entry {name!r}"):
                item = self._file[link]
                if isinstance(item, self._h5py.Dataset):
                    if isinstance(link, bytes) and name.encode() != link:
                        raise ValueError("its name is not UTF-8; rename it")
                    self.shapes[name] = (*(item.shape or ()), *item.dtype.shape)
                    inner = self._h5py.check_vlen_dtype(item.dtype)
                    if isinstance(inner, np.dtype) and inner.kind in "biufc" and item.ndim == 1:
                        if not inner.isnative:
                            del self.shapes[name]
                            raise ValueError(
                                "h5py misreads variable-length numbers in the other byte order; "
                                f"save them as {inner.newbyteorder('=')}"
                            )
                        self._ragged[name] = inner
                        self.shapes[name] += (len(item[0]) if len(item) else 0,)
        except OSError as error:
            self.unreadable[name] = OSError(str(error))
            return None
        return item if isinstance(item, self._h5py.Group) else None

    def column(self, name: str) -> Mapped | Chunked | Uneven:
        if name in self._ragged:
            return Uneven(self._ragged[name])
        what, shape = f"{self._options.path}, dataset {name!r}", self.shapes[name]
        with _reading(what):
            dataset = self._file[name]
            dtype = dataset.dtype.base
        if dtype.hasobject and not self._h5py.check_string_dtype(dtype):
            raise ValueError(
                f"{what} holds objects (references, or lists of varying length other than one of "
                "numbers in each row); leave it out with fields=, or save it with a fixed width"
            )
        with _reading(what):
            file = dataset.file  # another one, behind an external link
            filename = file.filename
            self._watch(file)
            offset = None if dtype.hasobject else self._plain_offset(dataset)
            if offset is None:
                text = _text_bytes(dataset) if dtype.hasobject else 0
                rows = (dataset.chunks or [self._options.chunk_rows(shape, dtype, text)])[0]
                kind = VirtualChunks if dataset.is_virtual else Hdf5Chunks
                decoder = kind(dataset, rows, what, self._handles)
                for source in decoder.storage.written:
                    self._watch(source)
                return Chunked(dtype, decoder, text)
        if filename not in self._maps:
            self._maps[filename] = MappedFile(Path(filename))
        return self._maps[filename].column(what, offset, shape, dtype)

    def is_ragged(self, name: str) -> bool:
        return name in self._ragged

    def ragged_chunks(self, name: str) -> Iterator[RaggedChunk]:
        """HDF5 gives no length without the row, so each read is sized by the one before."""
        first, count, dtype = 0, 1, self._ragged[name]
        guard = exit_guard("h5py")
        while first < self.shapes[name][0]:
            with guard.lock, _reading(f"{self._options.path}, dataset {name!r}"):
                guard.check()
                rows = self._file[name][first : first + count]
            values = np.concatenate(rows, dtype=dtype)
            yield RaggedChunk(values, offsets_of(np.fromiter(map(len, rows), np.int64)))
            first += count
            fitting = _RAGGED_BYTES * count // max(values.nbytes, 1)
            count = max(min(fitting, 2 * count, _MAX_RAGGED_ROWS), 1)

    def _watch(self, file: Any) -> None:
        if file.filename not in self._written and flush_if_written(file):
            self._written[file.filename] = file, version_of(file.id.get_vfd_handle())

    def _plain_offset(self, dataset: Any) -> int | None:
        """Where the dataset lies, if its bytes there are already NumPy's."""
        stored = dataset.id
        # The size comes last: for chunks, it would take a walk through their whole index.
        if (
            dataset.chunks
            or dataset.external
            or not 0 < dataset.nbytes == stored.get_storage_size()
        ):
            return None
        same_type = stored.get_type() == self._h5py.h5t.py_create(dataset.dtype, logical=True)
        return stored.get_offset() if same_type else None

    def caveat(self, name: str) -> str | None:
        with suppress(*ERRORS):  # attributes that h5py cannot read are of neither convention
            return _convention_caveat(self._file[name])
        return None

    def check(self) -> None:
        """A forked child leaves the writer's buffers alone: they are its parent's to write."""
        if self._written and os.getpid() == self._process:
            with (guard := exit_guard("h5py")).lock:
                guard.check()
                for name, (file, version) in self._written.items():
                    flush_if_written(file)
                    check_version(name, file.id.get_vfd_handle(), version)

    def linked_files(self) -> Iterator[str]:
        """Every file that a readable dataset's bytes lie in."""
        for name in self.shapes:
            with suppress(*ERRORS):
                dataset = self._file[name]
                yield dataset.file.filename
                for region in DatasetStorage(dataset).regions:
                    yield from (each.path for each in region.files)

    def close(self) -> None:
        self._written = {}
        self._handles.close()
        self._file.close()


def _text_bytes(dataset: Any) -> int:
    """For each row, going by a sample: HDF5 does not say how long its strings are."""
    if not dataset.size:
        return 0
    sample = dataset[:: -(-dataset.size // _PROBE_STRINGS)]
    return int(sum(len(text) + TEXT_OVERHEAD for text in sample.flat) // len(sample))


def _convention_caveat(dataset: Any) -> str | None:
    """What netCDF or MATLAB means by a dataset, where that is not what it stores."""
    attributes = dataset.attrs
    if "MATLAB_class" in attributes:
        return _matlab_caveat(dataset)
    if str(_attribute(dataset, "NAME")).startswith(_BARE_DIMENSION):
        return "is a netCDF dimension with no values, and reads as zeros; leave it out with fields="
    steps = []
    markers = [_attribute(dataset, "_FillValue"), *_values(dataset, "missing_value")]
    markers.append(_default_fill(dataset))
    if missing := [each for each in markers if isinstance(each, int | float) and each == each]:
        steps.append(f"take {' and '.join(map(str, dict.fromkeys(missing)))} for a missing value")
    bounds = [name for name in ("valid_range", "valid_min", "valid_max") if name in attributes]
    if bounds:
        steps.append(f"take what lies outside its {' and '.join(bounds)} for missing")
    if str(_attribute(dataset, "_Unsigned")).lower() == "true" and dataset.dtype.kind == "i":
        steps.append(f"view it as uint{8 * dataset.dtype.itemsize}")
    if (scale := _attribute(dataset, "scale_factor")) not in (None, 1):
        steps.append(f"multiply it by its scale_factor, {scale}")
    if (offset := _attribute(dataset, "add_offset")) not in (None, 0):
        steps.append(f"add its add_offset, {offset}")
    if not steps:
        return None
    return (
        "is packed or masked by netCDF's conventions, and comes as it is stored; in a transform=, "
        f"{', then '.join(steps)}; or save it unpacked"
    )


def _default_fill(dataset: Any) -> Any:
    """What netCDF masks with where no marker is declared, if the first or last rows hold it."""
    if "_FillValue" in dataset.attrs or "DIMENSION_LIST" not in dataset.attrs or not dataset.size:
        return None
    fill, row_bytes = dataset.fillvalue, dataset.nbytes // len(dataset)
    cost = row_bytes * (dataset.chunks or [1])[0]  # whole chunks are decoded
    if (
        dataset.dtype.kind not in "iuf"
        or dataset.dtype.itemsize == 1
        or not fill
        or cost > _MAX_PROBE_BYTES
    ):
        return None
    rows = max(_PROBE_BYTES // row_bytes, 1)
    return fill.item() if fill in dataset[:rows] or fill in dataset[-rows:] else None


def _matlab_caveat(dataset: Any) -> str | None:
    if _attribute(dataset, "MATLAB_empty"):
        return "is an empty MATLAB array, and reads as its own sizes; leave it out with fields="
    if dataset.size == 1:
        return None
    return (
        f"is {'x'.join(map(str, dataset.shape[::-1]))} in MATLAB, and comes transposed, as "
        f"{dataset.shape}: a row is one index of MATLAB's last axis. If the samples lie along its "
        "first, save permute(X, ndims(X):-1:1) instead"
    )


def _values(dataset: Any, attribute: str) -> list[Any]:
    values: list[Any] = np.ravel(dataset.attrs.get(attribute, [])).tolist()
    return [each.decode(errors="replace") if isinstance(each, bytes) else each for each in values]


def _attribute(dataset: Any, name: str) -> Any:
    """Its first element, as a built-in type."""
    return next(iter(_values(dataset, name)), None)
