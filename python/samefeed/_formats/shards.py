"""Many files as one table. Each is open only while its header is read, or a chunk of it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from samefeed._dtypes import Array, Shape, native_order
from samefeed._formats.exit_guard import exit_guard
from samefeed._formats.table import (
    Categories,
    Chunked,
    Decoder,
    FileMap,
    Mapped,
    OpenOptions,
    Pieces,
    RaggedChunk,
    Span,
    Table,
    Uneven,
    check_version,
    version_of,
)

MAX_OPEN_SHARDS = 8
_NUMBERS = {np.dtype("int64"), np.dtype("float64")}  # which a text file's values decide between

# From a path, the entries that are wanted, and the shapes of the first shard's rows.
Opener = Callable[[Path, list[str] | None, Mapping[str, Shape]], Table]


class _EntryType(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    ragged: bool
    is_category: bool

    def __str__(self) -> str:
        name = "category" if self.is_category else "string" if self.dtype == "O" else self.dtype
        return f"{name}{[None, *self.shape[1:]] if self.ragged else list(self.shape)}"


class _Part(NamedTuple):
    """One entry of one shard."""

    shard: int
    rows: int
    categories: Categories | None
    pieces: Pieces | None  # None if it is decoded
    starts: Array | None  # of its chunks, if it has any


@dataclass
class _ShardedEntry:
    type: _EntryType
    first: Path
    parts: list[_Part] = field(default_factory=list)
    text_bytes: int = 0
    caveat: str | None = None
    is_uneven: bool = False


class ShardedTable(Table):
    """If every entry of every shard is mapped, they are pieces. Else all go through the cache."""

    def __init__(self, paths: Sequence[Path], options: OpenOptions, opener: Opener) -> None:
        self.shards, self._options, self._opener = paths, options, opener
        self._versions = [version_of(path) for path in paths]
        self._entries: dict[str, _ShardedEntry] = {}
        self._open: OrderedDict[int, _OpenShard] = OrderedDict()
        # Weak, since a cycle would keep the shards of a dropped source open.
        self._decoders: WeakValueDictionary[bytes, _ShardDecoder] = WeakValueDictionary()
        self._categories: dict[str, Categories] = {}
        self.unreadable: dict[str, OSError | ValueError] = {}
        self._mapped: dict[FileMap, None] = {}
        self._numbers: list[str] = []
        empty = []
        for shard in range(len(paths)):
            with closing(self._table(shard)) as table:
                if table.shapes and all(shape[:1] == (0,) for shape in table.shapes.values()):
                    empty.append(shard)  # its types may be guesses, with no value to go by
                else:
                    self._add(shard, table)
                    self._numbers = self._numbers or table.number_columns()
        if len(empty) == len(paths):
            with closing(self._table(0)) as table:
                self._add(0, table)
        self.maps = list(self._mapped)
        self.shapes, self._is_decoded = {}, False
        for name, entry in self._entries.items():
            if name not in self.unreadable:
                self.shapes[name] = (sum(part.rows for part in entry.parts), *entry.type.shape)
                self._is_decoded |= not all(part.pieces for part in entry.parts)
                if entry.type.is_category:
                    found = (part.categories for part in entry.parts if part.categories)
                    self._categories[name] = Categories.union(found)

    def _table(self, shard: int) -> Table:
        shapes = {name: entry.type.shape for name, entry in self._entries.items()}
        return self._opener(self.shards[shard], self._options.names, shapes)

    def _own_names(self, shard: int, table: Table) -> dict[str, str]:
        """A lone array is named after its file, so here after the folder, or as it is asked."""
        names = [*table.shapes, *table.unreadable]
        if table.names_lone_array and names == [self.shards[shard].stem]:
            wanted = set(self._options.names or ())
            return {wanted.pop() if len(wanted) == 1 else self.shards[0].parent.name: names[0]}
        return {name: name for name in names}

    def _add(self, shard: int, table: Table) -> None:
        path, names = self.shards[shard], self._own_names(shard, table)
        if not (self._entries or self.unreadable):
            self._first = path
        elif self._options.names:
            names = {name: names[name] for name in self._options.names if name in names}
        known = self._entries.keys() | self.unreadable.keys()
        asked = set(self._options.names or known | names.keys())
        for name in (known ^ names.keys()) & asked if path is not self._first else ():
            has, lacks = (path, self._first) if name in names else (self._first, path)
            self.unreadable.setdefault(name, ValueError(f"{lacks} lacks {name!r}, which {has} has"))
        lengths: dict[int, str] = {}
        self._exit_guard = exit_guard(type(table).__name__)  # for opening shards during a loop
        self.working_bytes = max(self.working_bytes, table.working_bytes)
        self._mapped |= dict.fromkeys(table.maps)
        for name, own in self._options.wanted(names).items():
            try:
                if own in table.unreadable:
                    raise table.unreadable[own]
                if name not in self.unreadable:
                    lengths[self._add_part(shard, table, name, own)] = name
            except (OSError, ValueError) as error:
                self.unreadable.setdefault(name, type(error)(str(error)))
        if len(lengths) > 1:  # the totals might agree, with the rows out of step
            listed = ", ".join(f"{name!r} has {rows}" for rows, name in lengths.items())
            self.misaligned = self.misaligned or f"in {path}, {listed} rows"

    def _add_part(self, shard: int, table: Table, name: str, own: str) -> int:
        path, shape = self.shards[shard], table.shapes[own]
        if not shape:
            raise ValueError(f"{path}: {name!r} is a scalar, with no axis of rows")
        column, categories = table.column(own), table.categories(own)
        if isinstance(column, Mapped):
            mapped, array = column.detached()
            self._mapped[mapped] = None
            column = Pieces(array.dtype, shape[:1], [array].copy)
        found = _EntryType(
            native_order(column.dtype), shape[1:], table.is_ragged(own), categories is not None
        )
        entry = self._entries.setdefault(name, _ShardedEntry(found, path))
        if table.guesses_dtypes and {found.dtype, entry.type.dtype} == _NUMBERS:
            found = found._replace(dtype=np.dtype("float64"))
            entry.type = entry.type._replace(dtype=found.dtype)
        if found.ragged and entry.type.ragged and found.shape[0] != entry.type.shape[0]:
            found = found._replace(shape=(entry.type.shape[0], *found.shape[1:]))
            entry.is_uneven = True
        if found != entry.type:
            raise ValueError(
                f"{path}: {name!r} is {found}, but in {entry.first} it is {entry.type}; shards "
                "must have one schema, so convert this one"
            )
        if isinstance(column, Chunked):
            entry.text_bytes = max(entry.text_bytes, column.text_bytes)
            part = _Part(shard, shape[0], categories, None, column.decoder.chunk_starts(shape[0]))
        elif isinstance(column, Uneven):
            entry.is_uneven, part = True, _Part(shard, shape[0], categories, None, None)
        else:
            part = _Part(shard, shape[0], categories, column, None)
        entry.parts.append(part)
        if entry.caveat is None and (caveat := table.caveat(own)):
            entry.caveat = f"in {path.name} {caveat}"
        return shape[0]

    def number_columns(self) -> list[str]:
        return [name for name in self._numbers if name in self.shapes]

    def is_ragged(self, name: str) -> bool:
        return self._entries[name].type.ragged

    def categories(self, name: str) -> Categories | None:
        return self._categories.get(name)

    def caveat(self, name: str) -> str | None:
        return self._entries[name].caveat

    def column(self, name: str) -> Pieces | Chunked | Uneven:
        entry = self._entries[name]
        if not self._is_decoded:
            lengths = [n for part in entry.parts if part.pieces for n in part.pieces.lengths]
            ragged = (lambda: list(self.ragged_chunks(name))) if entry.type.ragged else None
            return Pieces(entry.type.dtype, lengths, partial(self._load, name), ragged)
        if entry.is_uneven:
            return Uneven(entry.type.dtype)
        step = self._options.chunk_rows(self.shapes[name], entry.type.dtype)
        firsts = np.cumsum([0, *(part.rows for part in entry.parts)])
        inner = (_chunk_firsts(part, step) for part in entry.parts)
        starts = np.concatenate([*map(np.add, inner, firsts), firsts[-1:]])
        decoder = _ShardDecoder(starts, firsts, self._decode)
        decoder = self._decoders.setdefault(starts.tobytes(), decoder)
        return Chunked(entry.type.dtype, decoder, entry.text_bytes)

    def _load(self, name: str) -> list[Any]:
        loaded: list[Any] = []
        for part in self._entries[name].parts:
            assert part.pieces is not None
            loaded += (self._unified(name, part, piece) for piece in part.pieces.load())
        return loaded

    def ragged_chunks(self, name: str) -> Iterator[RaggedChunk]:
        for part in self._entries[name].parts:
            runs: Iterable[RaggedChunk]
            if part.pieces is not None and part.pieces.load_ragged is not None:
                runs = part.pieces.load_ragged()
            else:
                runs = self._opened(part.shard).ragged_chunks(name)
            for values, offsets in runs:
                yield RaggedChunk(self._unified(name, part, values), offsets)

    def _unified(self, name: str, part: _Part, values: Any) -> Any:
        """In the dtype and the codes of all shards."""
        if part.pieces and native_order(part.pieces.dtype) != self._entries[name].type.dtype:
            values = _as_floats(values, f"{self.shards[part.shard]}, column {name!r}")
        return self._recoded(name, part, values)

    def _recoded(self, name: str, part: _Part, codes: Any) -> Any:
        """From the shard's own codes to those of all shards."""
        if part.categories is None or part.categories.names == self._categories[name].names:
            return codes
        return self._categories[name].codes(part.categories.names)[codes]

    def _decode(self, index: int, first: int, outs: Mapping[str, Array]) -> None:
        """Fills `outs` with the chunk at row `first` of each entry's `index`th part."""
        parts = {name: self._entries[name].parts[index] for name in outs}
        decoded: dict[Decoder, dict[str, Array]] = {}
        for name, out in outs.items():
            if (pieces := parts[name].pieces) is not None:
                _copy_rows(pieces, first, out)
            else:
                own, decoder = self._opened(parts[name].shard).decoder(name)
                decoded.setdefault(decoder, {})[own] = out
        for decoder, own_outs in decoded.items():
            decoder.decode([(first, 0, len(next(iter(own_outs.values()))))], own_outs)
        for name, out in outs.items():
            if parts[name].categories is not None:
                out[...] = self._recoded(name, parts[name], out)

    def _opened(self, shard: int) -> "_OpenShard":
        if shard not in self._open:
            with self._exit_guard.lock:
                self._exit_guard.check()
                if len(self._open) == MAX_OPEN_SHARDS:
                    self._open.popitem(last=False)[1].table.close()
                path = self.shards[shard]
                check_version(path, path, self._versions[shard])
                table = self._table(shard)
                self._open[shard] = _OpenShard(table, self._own_names(shard, table))
        self._open.move_to_end(shard)
        return self._open[shard]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].table.close()


class _OpenShard:
    def __init__(self, table: Table, own_names: dict[str, str]) -> None:
        self.table, self._own_names = table, own_names
        self._decoders: dict[str, Decoder] = {}

    def ragged_chunks(self, name: str) -> Iterator[RaggedChunk]:
        return self.table.ragged_chunks(self._own_names[name])

    def decoder(self, name: str) -> tuple[str, Decoder]:
        own = self._own_names[name]
        if name not in self._decoders:
            column = self.table.column(own)
            assert isinstance(column, Chunked)
            self._decoders[name] = column.decoder
        return own, self._decoders[name]


class _ShardDecoder(Decoder):
    """For all the entries whose chunks begin at the same rows. No chunk lies across two shards."""

    projects = True

    def __init__(
        self, starts: Array, firsts: Array, decode: Callable[[int, int, Mapping[str, Array]], None]
    ) -> None:
        self.starts, self._firsts, self._decode = starts, firsts, decode
        self.chunk_rows = int(np.diff(starts).max(initial=1))

    def decode(self, spans: Sequence[Span], outs: Mapping[str, Array]) -> None:
        for first, at, rows in spans:
            index = int(np.searchsorted(self._firsts, first, "right")) - 1
            places = {name: out[at : at + rows] for name, out in outs.items()}
            self._decode(index, first - int(self._firsts[index]), places)


def _chunk_firsts(part: _Part, step: int) -> Array:
    return np.arange(0, part.rows, step) if part.starts is None else part.starts[:-1]


def _copy_rows(pieces: Pieces, first: int, out: Array) -> None:
    for length, piece in zip(pieces.lengths, pieces.load(), strict=True):
        start, stop = max(first, 0), min(first + len(out), length)
        if start < stop:
            out[start - first : stop - first] = piece[range(start, stop)]
        first -= length


def _as_floats(integers: Array, what: str) -> Array:
    if integers.size and max(-int(integers.min()), int(integers.max())) > 2**53:
        raise ValueError(f"{what} has integers that float64 would round, and other shards floats")
    return integers.astype(np.float64)
