"""A source of arrays that are already in memory, on the host or on a device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from samefeed._dtypes import from_numpy, whole_range
from samefeed._extras import is_instance
from samefeed._pickling import public
from samefeed._sources.columns import Column, RaggedColumn
from samefeed._sources.owners import Check, all_of, check_for, owners_of, pins
from samefeed._sources.pickling import restore_array, store_array
from samefeed._sources.reader import Name, Spec
from samefeed._sources.source import Source
from samefeed._sources.storage import Storage
from samefeed._sources.subset import Subset
from samefeed._targets import view_of

if TYPE_CHECKING:
    from samefeed._sources.tables import HeldTable


@public
class Arrays(Source):
    """A source of arrays of equal length, which are used where they lie.

        source = sf.Arrays({"x": np.zeros((1000, 8), "float32"), "y": np.arange(1000)})
        batch = sf.Feed(source, 64, order="shuffle")[0]

    Args:
        arrays: NumPy, torch, CuPy, DLPack, Arrow or pandas arrays, memory maps or `Ragged`
            arrays. A mapping gives dicts, a tuple gives tuples, and one array gives its batches
            alone. A table gives dicts too: pandas', pyarrow's, polars', or a Hugging Face
            `Dataset`.
    """

    _table: "HeldTable | None" = None

    def __init__(self, arrays: Any) -> None:
        named: dict[Name, Any]
        structure = None
        if _is_table(arrays):
            from samefeed._sources.tables import HeldTable

            self._table = table = HeldTable(arrays)
            self._storage, self._subset = table.pieces.storage(), Subset(table.pieces.rows)
            if table.indices is not None:
                self._subset = self[table.indices]._subset
            return
        if isinstance(arrays, Mapping) or is_instance(arrays, "pandas", "DataFrame"):
            named = dict(arrays.items())
            if len(named) != len(arrays.keys()):
                raise ValueError("the DataFrame has several columns of one name; rename them")
        elif isinstance(arrays, tuple | list):
            named = dict(enumerate(arrays))
            structure = getattr(arrays, "_make", tuple)(named)
        else:
            named, structure = {0: arrays}, 0
        if not named:
            raise ValueError("Arrays needs at least one array")
        storage = ArrayStorage(named, structure)
        self._storage, self._subset = storage, Subset(storage.rows)

    def __getstate__(self) -> dict[str, Any]:
        storage = self._storage
        if self._table is not None:
            return {"table": self._table.stored(), "subset": self._subset.stored()}
        if storage.check is not None:
            storage.check()
        assert isinstance(storage, ArrayStorage)
        return {
            "arrays": storage.stored(),
            "structure": storage.structure,
            "subset": self._subset.stored(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "table" in state:
            from samefeed._sources.tables import HeldTable

            self._table = HeldTable.restored(state["table"])
            self._storage = self._table.pieces.storage()
        else:
            arrays = {name: restore_array(*stored) for name, stored in state["arrays"].items()}
            self._storage = ArrayStorage(arrays, state["structure"])
        self._subset = Subset.restored(*state["subset"])


class ArrayStorage(Storage):
    def __init__(self, arrays: Mapping[Name, Any], structure: Any = None) -> None:
        self.structure = structure
        self._columns: dict[Name, Column] = {}  # of a ragged field, its values
        self._ragged: dict[Name, tuple[Any, RaggedColumn]] = {}
        for name, given in arrays.items():
            array = as_array(name, given, ragged=True)
            is_ragged = is_instance(array, "samefeed._sources.ragged", "Ragged") or is_arrow_lists(
                array
            )
            self._columns[name] = column = as_column(name, array.values if is_ragged else array)
            if is_ragged:
                self._ragged[name] = given, RaggedColumn(column, array.offsets)
        checks: dict[int, Check | None] = {}  # one for all the views of an array
        for _, column in self.all_columns():
            view, (*_, root) = column.view, owners_of(column.view.owner)
            checks.setdefault(id(root), check_for(root, column.what))
            view.owner = (view.owner, pins(view.owner))
        self.check = all_of(checks.values())
        views = {name: column.view for name, column in self._columns.items()}
        lengths = {name: view.shape[0] for name, view in views.items()}
        lengths |= {name: ragged.rows for name, (_, ragged) in self._ragged.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name!r} has {rows}" for name, rows in lengths.items())
            raise ValueError(f"the arrays must have equal lengths, but {listed} rows")
        self.specs = {name: Spec(view.shape[1:], view.dtype) for name, view in views.items()}
        for name, (_, ragged) in self._ragged.items():
            spec = self.specs[name]
            self.specs[name] = Spec((ragged.longest, *spec.shape), spec.dtype, ragged=True)
        self.rows = max(lengths.values())

    def columns(self, names: Iterable[Name]) -> dict[Name, Column]:
        return {
            name: self._ragged[name][1].dense() if name in self._ragged else self._columns[name]
            for name in names
        }

    def ragged_pieces(self, name: Name) -> Sequence[RaggedColumn]:
        return [self._ragged[name][1]]

    def all_columns(self) -> Iterator[tuple[Name, Column]]:
        yield from self._columns.items()
        yield from ((name, ragged.offsets) for name, (_, ragged) in self._ragged.items())

    def stored(self) -> dict[Name, tuple[str, Any]]:
        """For a pickle."""
        return {
            name: ("array", self._ragged[name][0])
            if name in self._ragged
            else store_array(column.array, column.view)
            for name, column in self._columns.items()
        }


def _is_arrow(given: Any) -> bool:
    """pandas' objects are too, but are read as they always were: there a NaN is no null."""
    is_pandas = is_instance(given, "pandas", "DataFrame") or is_instance(given, "pandas", "Series")
    protocols = ("__arrow_c_stream__", "__arrow_c_array__")
    return not is_pandas and any(hasattr(type(given), name) for name in protocols)


def _is_table(given: Any) -> bool:
    if is_instance(given, "datasets", "DatasetDict"):
        raise TypeError(f"the DatasetDict has the splits {list(given)}; give Arrays one of them")
    if is_instance(given, "datasets", "IterableDataset"):
        raise TypeError("an IterableDataset cannot seek; load it without streaming=True")
    if is_instance(given, "polars", "LazyFrame"):
        raise TypeError("a LazyFrame has no rows yet; give Arrays its .collect()")
    columns = (("pyarrow", "Array"), ("pyarrow", "ChunkedArray"), ("polars", "Series"))
    is_column = any(is_instance(given, *kind) for kind in columns)
    return is_instance(given, "datasets", "Dataset") or (_is_arrow(given) and not is_column)


def is_arrow_lists(array: Any) -> bool:
    """Whether `as_array` gave values and offsets."""
    return is_instance(array, "samefeed._formats.table", "RaggedChunk")


def as_array(name: Name, given: Any, ragged: bool = False) -> Any:
    """Something that `view_of` reads. A tensor is a new one, which the owner's `set_` spares."""
    if is_instance(given, "numpy.ma", "MaskedArray") and given.mask.flatten().view(bool).any():
        raise ValueError(f"array {name!r} has masked values; fill them first, with .filled()")
    if is_instance(given, "torch", "Tensor"):
        return given.detach().resolve_conj().resolve_neg()
    if is_instance(given, "pandas", "DataFrame") or is_instance(given, "pandas", "Series"):
        given = _in_row_order(_from_pandas(name, given), given)
    elif _is_arrow(given):
        from samefeed._sources.tables import one_array

        given = one_array(name, given, ragged)
    elif isinstance(given, list | tuple | range):
        try:
            given = np.array(given)
        except ValueError as error:
            raise ValueError(
                f"array {name!r} has rows of unequal shapes; give sf.Ragged(rows), or pad them"
            ) from error
    if not isinstance(given, np.ndarray):
        return given
    if given.dtype.names and not given.dtype.isnative:  # fields of mixed byte order
        return given.astype(given.dtype.newbyteorder("="))
    return given


def _from_pandas(name: Name, given: Any) -> Any:
    """pandas turns integers into floats beside a missing value or a float column."""
    array = given.to_numpy()
    if array.dtype.kind != "f":
        return array
    least, most = whole_range(from_numpy(array.dtype))
    for label, column in given.items() if given.ndim == 2 else [(name, given)]:
        if column.dtype.kind not in "iu" or column.empty:
            continue
        if column.isna().any():
            raise ValueError(f"column {label!r} has missing values; fill them, with .fillna()")
        if int(column.min()) < least or int(column.max()) > most:
            raise ValueError(
                f"column {label!r} has integers that {array.dtype} would round; give it to Arrays "
                "as an array of its own"
            )
    return array


def _in_row_order(array: Any, frame: Any) -> Any:
    """pandas joins columns in Fortran order, where a row's elements each cost a cache miss.

    An array that is the frame's own memory stays where it lies.
    """
    if array.ndim == 1 or not array.size or np.may_share_memory(array, frame.iloc[:, 0].to_numpy()):
        return array
    return np.ascontiguousarray(array)


def as_column(name: Name, given: Any) -> Column:
    array, what = as_array(name, given), f"array {name!r}"
    view = view_of(array, what)
    if view.dtype.numpy.hasobject:
        raise TypeError(
            f"array {name!r} holds Python objects (ragged rows, strings or mixed columns); "
            "give sf.Ragged(rows), or convert it to one numeric dtype, or to fixed-width text with "
            "np.array(..., dtype=str)"
        )
    if not view.shape:
        raise ValueError(f"array {name!r} is a scalar; it needs an axis of rows")
    return Column(what, array, view)
