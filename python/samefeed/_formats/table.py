"""What a format gives a source (named arrays, mapped or decoded in chunks), and takes to write."""

import ctypes
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

import numpy as np

from samefeed._dtypes import Array, Shape

# By its descriptor, a file that has been replaced or deleted is still the same one.
Place = Path | str | int
Version = tuple[int, int, int]  # size, time of the last write, inode

_HEAD_BYTES = 1 << 17  # enough to tell any format, and for the longest .npy header

CODES = np.dtype("int64")  # of categories, as embeddings and losses take them
TEXT_OVERHEAD = 64  # the bytes of a Python string beside its text

_T = TypeVar("_T")
HostBatch = dict[str, Array]
Span = tuple[int, int, int]  # of whole chunks: the first row in the file, its place, and the rows


def version_of(place: Place) -> Version:
    """Changes when the file does, after which what was read of its layout is stale."""
    status = os.stat(place)
    return status.st_size, status.st_mtime_ns, status.st_ino


def check_version(name: Path | str, place: Place, version: Version) -> None:
    if (found := version_of(place)) == version:
        return
    if found[0] < version[0] and found[2] == version[2]:
        raise OSError(
            f"{name} was cut from {version[0]} to {found[0]} bytes while it was open; open it "
            "again once it is whole"
        )
    raise OSError(f"{name} has changed since it was opened; open it anew")


def check_held(path: Path | str, version: Version) -> None:
    """A file that was deleted, or replaced by renaming, is still whole for one who holds it."""
    try:
        found = version_of(path)
    except OSError:
        return
    if found != version and found[2] == version[2]:
        check_version(path, path, version)


@contextmanager
def unchanged(path: Path, version: Version) -> Iterator[None]:
    """Checks after the read, so that a change during it counts, and explains its failure."""
    try:
        yield
    finally:
        check_version(path, path, version)


# What ends each message about rows of different lengths.
PAD_OR_PACK = (
    "give the feed ops={name: sf.Pad()} to pad each batch, or sf.Pack() to lay its rows end to end"
)


def uneven_error(
    what: str, row: int, length: int, first: int, cure: str = PAD_OR_PACK
) -> ValueError:
    return ValueError(
        f"{what} has lists of different lengths: {length} in row {row}, and {first} in the "
        f"source's first; {cure}"
    )


class NoArrayError(ValueError):
    """An entry is whole, but of a type that no array holds. Unless it is named, it is left out."""


class OpenOptions(NamedTuple):
    """What a reader is asked to open."""

    path: Path
    head: bytes  # the file's first bytes; none for a folder
    names: list[str] | None  # the entries that are wanted; None for all
    chunk_bytes: int  # to aim for, where the file leaves the choice
    hints: tuple[str, ...] = ()  # names that may be entries, to settle what a folder is
    row_shapes: Mapping[str, Shape] = MappingProxyType({})  # of the first shard, for a later one

    def wanted(self, entries: dict[str, _T]) -> dict[str, _T]:
        """All of them if a name is unknown, so that the error can list what there is."""
        known = self.names and set(self.names) <= set(entries)
        return {name: entries[name] for name in self.names or ()} if known else entries

    def chunk_rows(self, shape: Shape, dtype: np.dtype[Any], text_bytes: int = 0) -> int:
        return max(self.chunk_bytes // max(prod(shape[1:]) * dtype.itemsize + text_bytes, 1), 1)


@cache
def _libc() -> Any:
    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [size, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes, libc.madvise.argtypes = [size, size], [size, size, ctypes.c_int]
    return libc


class FileMap:
    """A read-only map that holds no descriptor, as `mmap.mmap` does, so there can be thousands."""

    def __init__(self, path: Path | None, descriptor: int) -> None:
        """`path` is None for a file that nobody else can reach."""
        self._path, self._version = path and str(path), version_of(descriptor)
        size = self._version[0]
        address = _libc().mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            number = ctypes.get_errno()
            hint = "a process may have vm.max_map_count maps, so use fewer, larger files"
            raise OSError(number, f"{path} cannot be mapped: {os.strerror(number)}; {hint}")
        interface = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        self.bytes: Array = np.asarray(SimpleNamespace(__array_interface__=interface))
        weakref.finalize(self.bytes, _libc().munmap, address, size).atexit = False

    def check(self) -> None:
        if self._path:
            check_held(self._path, self._version)

    def madvise(self, advice: int) -> None:
        _libc().madvise(self.bytes.ctypes.data, self.bytes.size, advice)


class MappedFile:
    """Stays mapped for as long as any of its arrays lives."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._version = version_of(self._descriptor)
        self.memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._detached: FileMap | None = None

    def detached(self) -> FileMap:
        self._detached = self._detached or FileMap(self.path, self._descriptor)
        return self._detached

    def check(self) -> None:
        """To touch a page that the file has lost would kill the process."""
        check_version(self.path, self._descriptor, self._version)

    def column(
        self, what: str, offset: int, shape: Shape, dtype: np.dtype[Any], fortran: bool = False
    ) -> "Mapped":
        end = offset + prod(shape) * dtype.itemsize
        if end > len(self.memory):
            raise ValueError(
                f"{what} ends at byte {end}, but the file has {len(self.memory)}; it is cut short "
                "or damaged"
            )
        # Unlike np.ndarray(buffer=...), this holds an export that keeps the map from being closed.
        raw = np.frombuffer(self.memory, np.uint8, end - offset, offset)
        try:
            return Mapped(np.ndarray(shape, dtype, raw, order="F" if fortran else "C"), self)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{what} has the impossible shape {shape}: {error}") from None


class Mapped(NamedTuple):
    array: Array
    file: MappedFile

    def detached(self) -> tuple[FileMap, Array]:
        """The same array, in a map that keeps no file open."""
        array, mapped = self.array, self.file.detached()
        start = np.frombuffer(self.file.memory, np.uint8).ctypes.data
        offset = array.ctypes.data - start if array.size else 0
        return mapped, np.ndarray(array.shape, array.dtype, mapped.bytes, offset, array.strides)


class RaggedChunk(NamedTuple):
    """Row `r` is `values[offsets[r] : offsets[r + 1]]`. The offsets begin at 0."""

    values: Array
    offsets: Array


def offsets_of(lengths: Array) -> Array:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


class Uneven(NamedTuple):
    """An entry whose rows likely differ in length, which only `Table.ragged_chunks` decodes."""

    dtype: np.dtype[Any]


class Pieces(NamedTuple):
    """An entry that is in memory or mapped, as several arrays that follow one another."""

    dtype: np.dtype[Any]
    lengths: Sequence[int]
    # Raises if the entry has a null. A piece of text need only take a sequence of rows as an index.
    load: Callable[[], list[Any]]
    load_ragged: Callable[[], list[RaggedChunk]] | None = None  # the same pieces, of a ragged entry


class Categories(NamedTuple):
    """The texts that an entry's codes stand for."""

    names: tuple[str, ...]
    ordered: bool  # whether the writer says that their order has a meaning

    @staticmethod
    def union(parts: Iterable["Categories"]) -> "Categories":
        """Sorted, so that no code depends on which rows came first. A declared order is kept."""
        distinct = set(parts)
        names = {name for part in distinct for name in part.names}
        whole = [part for part in distinct if part.ordered and len(part.names) == len(names)]
        return whole[0] if len(whole) == 1 else Categories(tuple(sorted(names)), False)

    def codes(self, names: Iterable[str | None]) -> Array:
        code_of = _positions(self.names)
        return np.array([0 if name is None else code_of[name] for name in names], CODES)


@lru_cache(maxsize=64)
def _positions(names: tuple[str, ...]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}


class Decoder(ABC):
    """Reads the chunks of one entry, or of several that are stored together. One call at a time."""

    chunk_rows: int  # in the longest chunk
    starts: Array | None = None  # where chunks may differ: their first rows, then the row count
    max_chunks = 1  # in one span
    projects = False  # whether it can decode some of its entries without the others
    streamed = False  # whether the way to a chunk leads through those before it

    @abstractmethod
    def decode(self, spans: Sequence[Span], outs: Mapping[str, Array]) -> None:
        """Fills those rows of each entry's array, which is dense and in native byte order."""

    def chunk_starts(self, rows: int) -> Array:
        if self.starts is not None:
            return self.starts
        return np.append(np.arange(0, rows, max(self.chunk_rows, 1)), rows)


class Chunked(NamedTuple):
    dtype: np.dtype[Any]
    decoder: Decoder
    text_bytes: int = 0  # about what a row's strings take, beside the array that points to them


class Table(ABC):
    """An open file or folder. Each format's reader is a subclass."""

    shapes: dict[str, Shape]  # of at least the entries that were asked for and exist
    unreadable: Mapping[str, OSError | ValueError] = {}  # the entries that have no shape, and why
    shards: Sequence[Path] = ()  # if it is made of several files, or might have been
    maps: Sequence[FileMap] = ()  # that its pieces lie in
    misaligned: str | None = None  # a shard whose entries differ in length
    names_lone_array = False  # whether an array that has no name gets the file's
    guesses_dtypes = False  # whether they follow from the values, and so may differ among shards
    working_bytes = 0  # that decoding a chunk takes beside the cache

    @abstractmethod
    def column(self, name: str) -> Mapped | Pieces | Chunked | Uneven:
        """An entry with an axis of rows. One that is never asked for may be unreadable."""

    def is_ragged(self, name: str) -> bool:
        """Whether the format lets the entry's rows differ along their first axis."""
        return False

    def ragged_chunks(self, name: str) -> Iterator[RaggedChunk]:
        """Decodes a ragged entry from its first row to its last, a few rows at a time."""
        raise NotImplementedError

    def categories(self, name: str) -> Categories | None:
        return None

    def number_columns(self) -> list[str]:
        """Those with one number a row, in the writer's order. Only tables have columns."""
        return []

    def caveat(self, name: str) -> str | None:
        """How an entry's stored values differ from what its writer means, and what to do."""
        return None

    def check(self) -> None:  # noqa: B027
        """Called before each batch: raises if what was read of the file is stale."""

    def close(self) -> None:  # noqa: B027
        """Closes whatever file the decoders read."""


class Format(Protocol):
    """A `Table`'s class, or what stands for one."""

    def recognizes(self, options: OpenOptions, /) -> bool: ...

    def __call__(self, options: OpenOptions, /) -> Table: ...


class BatchStream(Protocol):
    """What a writer is given."""

    batched: bool  # whether every field's first axis is the batch's

    def __iter__(self) -> Iterator[HostBatch]: ...

    def optional_inputs(self) -> set[str]:
        """Those that the model declares as ONNX optionals."""

    def relocated_model(self) -> bytes | None:
        """The model with its weights' files moved out of subfolders, if any lies in one."""


class Writer(NamedTuple):
    write: Callable[[BatchStream, Path], None]  # fills the folder, or creates the file
    is_folder: Callable[[str], bool] = lambda path: False
    entries: str = ""  # a regular expression for the relative paths in its folder


def open_regular(path: Path) -> BinaryIO:
    """Refuses a pipe or a device, which might never begin or never end."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a pipe or a device, which cannot seek; save it to a file")
    return path.open("rb")


def head_of(path: Path) -> tuple[bytes, int]:
    """A file's first bytes and its size."""
    with open_regular(path) as file:
        return file.read(_HEAD_BYTES), os.fstat(file.fileno()).st_size
