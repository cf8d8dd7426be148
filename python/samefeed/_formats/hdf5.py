"""HDF5, through h5py. Contiguous datasets are mapped."""

import atexit
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from samefeed._dtypes import Array
from samefeed._extras import require
from samefeed._formats.hdf5_storage import Storage
from samefeed._formats.table import Chunked, Decoder, Mapped, MappedFile, Request, Table

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURE_PLACES = (0, *(512 << power for power in range(8)))  # after a user block, as in MATLAB's


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """h5py's errors for a damaged file are of many kinds, and name neither file nor dataset."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise OSError(f"{what} cannot be read: {error}") from error


class Hdf5Table(Table):
    @staticmethod
    def recognizes(request: Request) -> bool:
        return any(request.head.startswith(_SIGNATURE, at) for at in _SIGNATURE_PLACES)

    def __init__(self, request: Request) -> None:
        self._h5py, self._request = require("h5py"), request
        self._maps: dict[str, MappedFile] = {}
        with _reading(str(request.path)):
            # Whole chunks are read and kept by our caller, so HDF5's own cache would only add.
            self._file = self._h5py.File(request.path, "r", rdcc_nbytes=0)
        self.shapes = {}
        self.unreadable: dict[str, OSError | ValueError] = {}
        try:
            with _reading(str(request.path)):
                self._find(request.names or [])
        except BaseException:
            self.close()
            raise

    def _find(self, names: list[str]) -> None:
        for name in names:
            if self._is_linked(name) and (group := self._add(name, name)) is not None:
                members = [f"{name.rstrip('/')}/{member}" for member in group]
                self.unreadable[name] = ValueError(
                    f"{self._request.path}: {name!r} is a group, not a dataset; name datasets in "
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
            with _reading(f"{self._request.path}, entry {name!r}"):
                item = self._file[link]
                if isinstance(item, self._h5py.Dataset):
                    if isinstance(link, bytes) and name.encode() != link:
                        raise ValueError("its name is not UTF-8; rename it")
                    self.shapes[name] = (*(item.shape or ()), *item.dtype.shape)
        except OSError as error:
            self.unreadable[name] = OSError(str(error))
            return None
        return item if isinstance(item, self._h5py.Group) else None

    def column(self, name: str) -> Mapped | Chunked:
        what, shape = f"{self._request.path}, dataset {name!r}", self.shapes[name]
        with _reading(what):
            dataset = self._file[name]
            dtype = dataset.dtype.base
        if dtype.hasobject:
            raise ValueError(
                f"{what} holds objects (strings or rows of varying length, or references); leave "
                "it out with fields=, or save it with a fixed width"
            )
        with _reading(what):
            offset = self._plain_offset(dataset)
            if offset is None:
                rows = (dataset.chunks or [self._request.chunk_rows(shape, dtype)])[0]
                return Chunked(dtype, _Chunks(dataset, rows, what))
            holder = dataset.file.filename  # another file, behind an external link
        if holder not in self._maps:
            self._maps[holder] = MappedFile(Path(holder))
        return self._maps[holder].column(what, offset, shape, dtype)

    def _plain_offset(self, dataset: Any) -> int | None:
        """Where the dataset lies, if its bytes there are already NumPy's."""
        stored = dataset.id
        written = 0 < dataset.nbytes == stored.get_storage_size()
        if not written or dataset.chunks or dataset.external:
            return None
        same_type = stored.get_type() == self._h5py.h5t.py_create(dataset.dtype, logical=True)
        return stored.get_offset() if same_type else None

    def close(self) -> None:
        self._file.close()


class _Gate:
    """Keeps daemon threads out of h5py once the interpreter is exiting.

    One that was stopped in there would keep h5py's lock, for which closing the file waits forever.
    """

    def __init__(self) -> None:
        self._lock, self._shut = threading.RLock(), False
        atexit.register(self._close)

    def _close(self) -> None:
        self._shut = True
        with self._lock:
            pass

    @contextmanager
    def passing(self) -> Iterator[None]:
        with self._lock:
            if self._shut and threading.current_thread().daemon:
                raise SystemExit  # which ends a thread quietly
            yield


_gate = cache(_Gate)  # made after h5py is loaded, so that it shuts before h5py's own hooks run


class _Chunks(Decoder):
    """HDF5 reads with pread, so a forked child can go on with the handle that it inherits."""

    def __init__(self, dataset: Any, chunk_rows: int, what: str) -> None:
        h5py = require("h5py")
        self.chunk_rows, self._what = chunk_rows, what
        # The low-level calls, since Dataset.read_direct costs more than a small chunk's decoding.
        self._dataset, self._space = dataset.id, dataset.id.get_space()
        self._row_shape, self._new_space = dataset.shape[1:], h5py.h5s.create_simple
        self._storage, self._gate = Storage(dataset), _gate()
        self._type = h5py.h5t.py_create(dataset.dtype.newbyteorder("="))

    def decode(self, first: int, outs: Mapping[str, Array]) -> None:
        (out,) = outs.values()
        if out.size == 0:
            return
        shape = (len(out), *self._row_shape)
        rows = f"rows {first} to {first + len(out) - 1}"
        with self._gate.passing(), _reading(f"{self._what}, {rows},"):
            self._space.select_hyperslab((first, *(0 for _ in self._row_shape)), shape)
            self._dataset.read(self._new_space(shape), self._space, out, self._type)
            self._storage.check(first, first + len(out))
