"""Arrow's columns as NumPy arrays, for every format that pyarrow reads."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np

from samefeed._dtypes import Array, Shape
from samefeed._errors import one_line
from samefeed._extras import require
from samefeed._formats.table import (
    CODES,
    PAD_OR_PACK,
    Categories,
    NoArrayError,
    OpenOptions,
    Pieces,
    RaggedChunk,
    Table,
    offsets_of,
    uneven_error,
)

pa = require("pyarrow")

_MAX_DECIMAL_DIGITS = 15  # all of which a float64 keeps
_TEXT = {"string", "large_string", "string_view"}
_BYTES = {"binary", "large_binary", "binary_view"}
_DATES = {"date32[day]": "datetime64[D]", "date64[ms]": "datetime64[ms]"}


@contextmanager
def arrow_errors(what: object) -> Iterator[None]:
    """pyarrow's errors name no file, and call a damaged one an `OSError` without a number."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"{what} cannot be read: {one_line(error):.300}") from None


class ArrowColumn:
    """How one Arrow type becomes an array: its lists are axes, and what they hold has a dtype."""

    def __init__(self, what: str, kind: Any) -> None:
        self.what = what
        self.axes: list[int | None] = []  # None for a plain list
        self._tensor: Shape | None = None
        self.is_category = self._is_ordered = False
        self._is_plain = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        while True:
            if isinstance(kind, pa.BaseExtensionType):
                self._note_tensor(kind)
                kind = kind.storage_type
            elif _is_list(kind):
                self.axes.append(getattr(kind, "list_size", None))
                kind = kind.value_type
            elif pa.types.is_dictionary(kind) and not _is_list(kind.value_type):
                self.is_category, self._is_ordered = str(kind.value_type) in _TEXT, kind.ordered
                kind = kind.value_type
            else:
                break
        self.dtype = CODES if self.is_category else _dtype_of(what, kind)
        self.ragged = self.axes[:1] == [None]

    def _note_tensor(self, kind: Any) -> None:
        if isinstance(kind, pa.FixedShapeTensorType):
            if (order := kind.permutation) and list(order) != sorted(order):
                raise ValueError(f"{self.what} holds tensors with permuted axes; save them dense")
            self._tensor = tuple(kind.shape)

    def row_shape(self, arrays: Iterable[Any] = ()) -> Shape:
        """A plain list has the length of the first one at its depth. Empty rows hold none."""
        found: dict[int, int] = {}
        for array in arrays:
            for depth in range(len(self.axes)):
                if len(array):
                    found.setdefault(depth, len(_storage(array).slice(0, 1).flatten()))
                array = _storage(array).flatten()
            if all(size is not None or depth in found for depth, size in enumerate(self.axes)):
                break
        sizes = [found.get(depth, 0) if n is None else n for depth, n in enumerate(self.axes)]
        return tuple(sizes) if self._tensor is None else (*sizes[:-1], *self._tensor)

    def categories(self, arrays: Iterable[Any]) -> Categories:
        dictionaries: list[Any] = []
        for array in arrays:
            for _ in self.axes:
                array = _storage(array).flatten()
            dictionary = _storage(array).dictionary
            if not (dictionaries and dictionary.equals(dictionaries[-1])):
                dictionary.validate(full=True)
                dictionaries.append(dictionary)
        found = (tuple(each.drop_null().to_pylist()) for each in dictionaries)
        return Categories.union(Categories(names, self._is_ordered) for names in found)

    def to_numpy(
        self, array: Any, first_row: int, shape: Shape, categories: Categories | None = None
    ) -> Array:
        """Rows of `shape`: a view of Arrow's memory where that holds them as NumPy would."""
        if self._is_plain and not array.null_count:  # a wide table has many small calls
            return cast(Array, array.to_numpy())
        values = self.flatten(array, first_row, shape)
        return self._converted(values, categories).reshape(len(array), *shape)

    def to_ragged(
        self, array: Any, first_row: int, shape: Shape, categories: Categories | None = None
    ) -> RaggedChunk:
        """Like `to_numpy`, for rows that have `shape` on all but their first axis."""
        array = _storage(array)
        self._refuse_nulls(array, lambda at: first_row + at)
        if isinstance(array, pa.ListArray | pa.LargeListArray) and len(array):
            offsets = array.offsets.to_numpy()
            offsets = offsets - offsets[0] if offsets[0] else offsets
        else:
            offsets = offsets_of(array.value_lengths().to_numpy())

        def row_of(at: int) -> int:
            return first_row + int(np.searchsorted(offsets, at, "right")) - 1

        values = self._leaves(array.flatten(), shape, 1, row_of)
        flat = self._converted(values, categories)
        return RaggedChunk(flat.reshape(int(offsets[-1]), *shape[1:]), offsets)

    def _converted(self, values: Any, categories: Categories | None) -> Array:
        flat: Array
        if categories is not None:
            codes = categories.codes(values.dictionary.to_pylist())
            flat = codes[values.indices.to_numpy()]
        elif pa.types.is_decimal(values.type):  # a direct cast is not rounded to nearest
            flat = values.cast(pa.string()).cast(pa.float64()).to_numpy()
        elif self.dtype.hasobject:
            flat = np.fromiter(values.to_pylist(), object, len(values))
        elif self.dtype.kind == "b":
            flat = values.cast(pa.uint8()).to_numpy().view(bool)
        else:
            flat = _numbers(values, self.dtype)
        return flat

    def flatten(self, array: Any, first_row: int, shape: Shape) -> Any:
        """The values of all rows, once it is sure that none is null and that each has `shape`."""
        return self._leaves(array, shape, 0, lambda at: first_row + at)

    def _leaves(self, array: Any, shape: Shape, top: int, row_of: Callable[[int], int]) -> Any:
        """`array` lies `top` lists deep, and `row_of` gives the row of each of its elements."""

        def rows_at(depth: int) -> Callable[[int], int]:
            return lambda at: row_of(at // prod(shape[top:depth]))

        for depth in range(top, len(self.axes)):
            array = _storage(array)
            self._refuse_nulls(array, rows_at(depth))
            if self.axes[depth] is None:
                lengths = array.value_lengths().to_numpy()
                if (others := np.flatnonzero(lengths != shape[depth])).size:
                    inner = "only a row's first axis may vary, so pad the lists within it"
                    found = rows_at(depth)(int(others[0])), lengths[others[0]], shape[depth]
                    raise uneven_error(self.what, *found, inner if depth else PAD_OR_PACK)
            array = array.flatten()
        array = _storage(array)
        if pa.types.is_dictionary(array.type):
            array.validate(full=True)
            if not self.is_category:
                array = array.dictionary_decode()
            elif array.dictionary.null_count:
                self._refuse_nulls(array.dictionary_decode(), rows_at(len(shape)))
        self._refuse_nulls(array, rows_at(len(shape)))
        return array

    def _refuse_nulls(self, array: Any, row_of: Callable[[int], int]) -> None:
        if array.null_count:
            raise null_error(self.what, row_of(array.is_null().index(True).as_py()))


def null_error(what: str, row: int, spelling: str = "") -> ValueError:
    return ValueError(
        f"{what} has a null (a missing value{spelling and f', {spelling!r}'}) in row {row}, "
        "counted from 0; fill or drop such rows, or leave the column out"
    )


def _is_list(kind: Any) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    views = (pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists + views) and not pa.types.is_map(kind)


def _storage(array: Any) -> Any:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _dtype_of(what: str, kind: Any) -> np.dtype[Any]:
    types, name = pa.types, str(kind)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if types.is_boolean(kind):
        return np.dtype(bool)
    if name in _TEXT | _BYTES or types.is_fixed_size_binary(kind):
        return np.dtype(object)
    if name in _DATES:
        return np.dtype(_DATES[name])
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    if types.is_null(kind) or (types.is_decimal(kind) and kind.precision <= _MAX_DECIMAL_DIGITS):
        return np.dtype("float64")
    cure = "cast it to a float" if types.is_decimal(kind) else "save its parts as columns"
    raise NoArrayError(f"{what} is of type {name:.100}, which no array holds; {cure}")


def _numbers(values: Any, dtype: np.dtype[Any]) -> Array:
    if len(values) == 0:
        return np.empty(0, dtype)
    width = values.type.bit_width // 8
    stored = dtype if width == dtype.itemsize else np.dtype("int32")  # days, and times of day
    flat = np.frombuffer(values.buffers()[1], stored, len(values), values.offset * width)
    flat.flags.writeable = False
    return flat.astype(dtype, copy=False)


def _named_index(schema: Any) -> list[str]:
    """The columns that hold pandas' index. One that had no name is known by its stored name."""
    try:
        stored = schema.pandas_metadata["index_columns"]
        return [name for name in stored if "__index_level_" not in name]
    except (KeyError, TypeError, ValueError):  # it has none, or none that pandas wrote
        return []


class ArrowTable(Table):
    """What tables with an Arrow schema have in common."""

    def describe(self, place: str, schema: Any, rows: int, options: OpenOptions) -> None:
        counts = Counter(schema.names)
        self.shapes, self._rows, self._schema = {}, rows, schema
        self.unreadable: dict[str, OSError | ValueError] = {}
        self._columns: dict[str, ArrowColumn] = {}
        self._categories: dict[str, Categories] = {}
        for name, field in options.wanted({field.name: field for field in schema}).items():
            what = f"{place}, column {name!r}"
            try:
                if counts[name] > 1:
                    raise ValueError(f"{what} is one of {counts[name]} of that name; rename them")
                self._columns[name] = column = ArrowColumn(what, field.type)
                self.shapes[name] = (rows, *self._row_shape(name, column, options))
            except ValueError as error:
                kind = NoArrayError if isinstance(error, NoArrayError) else ValueError
                self.unreadable[name] = kind(str(error))

    def _row_shape(self, name: str, column: ArrowColumn, options: OpenOptions) -> Shape:
        if None not in column.axes or not self._rows:
            return column.row_shape()
        like = options.row_shapes.get(name)
        if like is not None and len(like) == len(column.axes) and all(like[1:]):
            pairs = zip(column.axes, like, strict=True)
            return tuple(size if fixed is None else fixed for fixed, size in pairs)
        with arrow_errors(column.what):
            return column.row_shape(self.arrays(name, 1))

    def arrays(self, name: str, rows: int) -> Iterator[Any]:
        """A column from its first row on, in arrays that are not empty. `rows` is a hint."""
        raise NotImplementedError

    def number_columns(self) -> list[str]:
        index = _named_index(self._schema)
        single = (n for n, shape in self.shapes.items() if len(shape) == 1 and n not in index)
        plain = (name for name in single if not self._columns[name].is_category)
        return [name for name in plain if self._columns[name].dtype.kind in "biuf"]

    def is_ragged(self, name: str) -> bool:
        return self._columns[name].ragged

    def _ragged(self, name: str, arrays: Iterable[Any]) -> Iterator[RaggedChunk]:
        column, row = self._columns[name], 0
        layout = self.shapes[name][1:], self.categories(name)
        with arrow_errors(column.what):
            for array in arrays:
                yield column.to_ragged(array, row, *layout)
                row += len(array)

    def categories(self, name: str) -> Categories | None:
        column = self._columns[name]
        if column.is_category and name not in self._categories:
            with arrow_errors(column.what):
                self._categories[name] = column.categories(self.arrays(name, 1 << 18))
        return self._categories.get(name)


class BatchTable(ArrowTable):
    """Record batches that are in memory, or mapped into it."""

    def hold(self, place: str, schema: Any, batches: Iterable[Any], options: OpenOptions) -> None:
        self._batches = [batch for batch in batches if batch.num_rows]
        self._lengths = [batch.num_rows for batch in self._batches]
        self.describe(place, schema, sum(self._lengths), options)

    def arrays(self, name: str, rows: int) -> Iterator[Any]:
        return (_validated(batch.column(name)) for batch in self._batches)

    def column(self, name: str) -> Pieces:
        column = self._columns[name]
        layout = self.shapes[name][1:], self.categories(name)
        ragged = (lambda: list(self.ragged_chunks(name))) if column.ragged else None
        return Pieces(column.dtype, self._lengths, partial(self._load, name, *layout), ragged)

    def ragged_chunks(self, name: str) -> Iterator[RaggedChunk]:
        return self._ragged(name, self.arrays(name, 0))

    def _load(self, name: str, shape: Shape, categories: Categories | None) -> list[Any]:
        column, row = self._columns[name], 0
        pieces: list[Any] = []
        with arrow_errors(column.what):
            for array in self.arrays(name, 0):
                if column.dtype.hasobject:
                    pieces.append(_Text(column.what, column.flatten(array, row, shape), shape))
                else:
                    pieces.append(column.to_numpy(array, row, shape, categories))
                row += len(array)
        return pieces


def _validated(array: Any) -> Any:
    """Offsets that a damaged file gives would be followed out of its memory."""
    array.validate(full=_storage(array).type.num_fields > 0)
    return array


class _Text:
    """Stays in Arrow's memory: only a batch's rows become Python objects."""

    def __init__(self, what: str, values: Any, shape: Shape) -> None:
        self._what, self._values, self._shape, self._is_valid = what, values, shape, False

    def __getitem__(self, rows: Sequence[int]) -> Array:
        values, size = self._values, prod(self._shape)
        if not self._is_valid:  # only now, since it reads the whole piece
            with arrow_errors(self._what):
                values.validate(full=True)
            self._is_valid = True
        found = [values[at].as_py() for row in rows for at in range(row * size, (row + 1) * size)]
        return np.fromiter(found, object, len(found)).reshape(len(rows), *self._shape)
