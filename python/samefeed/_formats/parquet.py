"""Parquet, through pyarrow: a chunk is a row group, and only the wanted columns are read."""

import os
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from samefeed._dtypes import Array
from samefeed._extras import require
from samefeed._formats.arrow import ArrowTable, arrow_errors, pa
from samefeed._formats.exit_guard import exit_guard
from samefeed._formats.table import (
    TEXT_OVERHEAD,
    Chunked,
    Decoder,
    OpenOptions,
    RaggedChunk,
    Span,
    Uneven,
    check_held,
    version_of,
)

_READ_BYTES = 512 << 10  # decoded by one call, and so still in the CPU's cache when it is copied
_BUFFER_BYTES = 64 << 10  # without a buffer, pyarrow reads a row group's whole column at once


class ParquetTable(ArrowTable, Decoder):
    """pyarrow reads with pread and none of its threads, so a forked child can go on with it."""

    projects = True
    working_bytes = 8 << 20  # pyarrow's pages and dictionaries

    def __init__(self, options: OpenOptions) -> None:
        parquet, self._path = require("pyarrow.parquet"), options.path
        self._exit_guard = exit_guard("pyarrow")
        with arrow_errors(self._path):
            self._file = pa.OSFile(os.fsencode(self._path))
            self._version = version_of(self._path)  # pyarrow 21's OSFile has no working fileno
            self._reader = parquet.ParquetFile(
                self._file,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            metadata, schema = self._reader.metadata, self._reader.schema_arrow
            lengths = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        if min(lengths, default=0) < 0 or sum(lengths) >> 62:
            raise ValueError(f"{self._path} has impossible counts of rows; it is damaged")
        self._groups = [number for number, rows in enumerate(lengths) if rows]
        self.starts: Array = np.cumsum([0, *filter(None, lengths)], dtype=np.int64)
        self.chunk_rows = max(lengths, default=1)
        self.describe(str(self._path), schema, sum(lengths), options)

    def _batches(self, names: list[str], groups: list[int], rows: int) -> Iterator[Any]:
        batches: Iterator[Any] = self._reader.iter_batches(rows, groups, names, use_threads=False)
        return batches

    def arrays(self, name: str, rows: int) -> Iterator[Any]:
        for group in self._groups:
            yield from (batch.column(name) for batch in self._batches([name], [group], rows))

    def column(self, name: str) -> Chunked | Uneven:
        dtype = self._columns[name].dtype
        if self.is_ragged(name) and not dtype.hasobject:
            size = prod(self.shapes[name][1:])
            counts = [each.num_values for each in self._column_chunks(name)]
            if not np.array_equal(counts, np.diff(self.starts) * size):
                return Uneven(dtype)
        return Chunked(dtype, self, self._text_bytes(name) if dtype.hasobject else 0)

    def ragged_chunks(self, name: str) -> Iterator[RaggedChunk]:
        runs = self._ragged(name, self._small_arrays(name))
        try:
            while True:
                with self._exit_guard.lock:
                    self._exit_guard.check()
                    if (run := next(runs, None)) is None:
                        return
                yield run
        finally:
            check_held(self._path, self._version)

    def _small_arrays(self, name: str) -> Iterator[Any]:
        """Each of about `_READ_BYTES`, going by its row group's mean length."""
        column = self._columns[name]
        groups = zip(self._groups, np.diff(self.starts), self._column_chunks(name), strict=True)
        for group, rows, chunk in groups:
            size, done = max(chunk.num_values, int(rows)) * column.dtype.itemsize, 0
            for batch in self._batches([name], [group], max(_READ_BYTES * int(rows) // size, 1)):
                done += batch.num_rows
                yield batch.column(name)
            if done != rows:
                raise ValueError(
                    f"{column.what} has {done} of its {rows} rows in row group {group}; the file "
                    "is damaged"
                )

    def _column_chunks(self, name: str) -> list[Any]:
        """What the footer says of it, for each row group."""
        metadata, schema = self._reader.metadata, self._reader.schema_arrow
        before = list(schema)[: schema.get_field_index(name)]
        leaf = sum(_leaves(field.type) for field in before)
        return [metadata.row_group(group).column(leaf) for group in self._groups]

    def _text_bytes(self, name: str) -> int:
        """For each row, going by the row group that has the most."""
        chunks = self._column_chunks(name)
        sizes = [each.total_uncompressed_size + TEXT_OVERHEAD * each.num_values for each in chunks]
        if not sizes:
            return 0
        return -int(min(-max(sizes) // self.chunk_rows, -sum(sizes) // self._rows))

    def decode(self, spans: Sequence[Span], outs: Mapping[str, Array]) -> None:
        try:
            for first, at, rows in spans:
                group = self._groups[np.searchsorted(self.starts, first)]
                for names in _bundles(outs, rows):
                    self._read(group, first, {name: outs[name][at : at + rows] for name in names})
        finally:
            check_held(self._path, self._version)

    def _read(self, group: int, first: int, outs: dict[str, Array]) -> None:
        rows, done = len(next(iter(outs.values()))), 0
        step = max(_READ_BYTES // max(sum(map(_row_bytes, outs.values())), 1), 1)
        what = f"{self._path}, row group {group} of {list(outs)!r:.100},"
        shared: dict[object, object] = {}
        with self._exit_guard.lock, arrow_errors(what):
            self._exit_guard.check()
            for batch in self._batches(list(outs), [group], step):
                start, done = done, done + batch.num_rows
                for name, out in outs.items() if done <= rows else ():
                    layout = first + start, out.shape[1:], self.categories(name)
                    values = self._columns[name].to_numpy(batch.column(name), *layout)
                    if out.dtype.hasobject:  # the file's size counts a repeated text only once
                        values.flat[:] = [shared.setdefault(each, each) for each in values.flat]
                    out[start:done] = values
        if done != rows:
            raise ValueError(f"{what} has {done} of its {rows} rows; the file is damaged")

    def close(self) -> None:
        self._file.close()


def _leaves(kind: Any) -> int:
    """How many of Parquet's columns store a field of this type."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _row_bytes(out: Array) -> int:
    return prod(out.shape[1:]) * (TEXT_OVERHEAD if out.dtype.hasobject else out.itemsize)


def _bundles(outs: Mapping[str, Array], rows: int) -> Iterator[list[str]]:
    """Small columns are read together to save calls, and interleaved ones to write memory once.

    Any other is read alone, since each column that is being read has buffers of a few MiB.
    """
    names: list[str] = []
    size = 0
    for name, out in outs.items():
        size += rows * _row_bytes(out)
        if (
            names
            and size > _READ_BYTES
            and (out.base is None or out.base is not outs[names[-1]].base)
        ):
            yield names
            names, size = [], rows * _row_bytes(out)
        names.append(name)
    if names:
        yield names
