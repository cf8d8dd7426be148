"""Neural Compressor's dummy datasets, as tables of random rows that are never stored."""

import math
import operator
import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from samefeed._dtypes import DType, resolve, whole_range
from samefeed._errors import whole_number
from samefeed._feed import Feed
from samefeed._fields import STREAM_ELEMENTS, Bernoulli, Constant, Field, Integers, Uniform, Values
from samefeed._orders.schedule import Last
from samefeed._pickling import public
from samefeed._sources import ROW_BITS, Random

Hook = Callable[[Any], Any] | None
Select = Callable[[Random], Random]  # the rows of one pass on one process, in their order


class ArgumentError(ValueError, AssertionError):
    """Neural Compressor checks with `assert`, so its callers catch `AssertionError`."""


class Dummy(ABC):
    """What the two datasets share. Row `r` of the fields is sample `r`."""

    def __init__(
        self, tensors: dict[str, Any], options: dict[str, Any], transform: Hook, filter: Hook
    ) -> None:
        for name, hook in {"transform": transform, "filter": filter}.items():
            if hook is not None and not callable(hook):
                raise ArgumentError(f"{name} must be a function of one item, not {hook!r:.80}")
        described = _dummy_fields(**tensors)
        self._fields = [field for field, _ in described]
        self._text = [text for _, text in described]  # whether its numbers are given as strings
        if any(self._text) and options["to"] != "numpy":
            raise ArgumentError(f"to={options['to']!r} has no strings; use to='numpy'")
        self._options, self.transform, self._filter = options, transform, filter
        self._samples = self._sample_feed("")  # now, since it checks the options

    @abstractmethod
    def _batches(self, select: Select, batch_size: int, drop_last: bool) -> Iterator[Any]:
        """What `default_collate` would make of the items, in one native call a batch."""

    @property
    def _hooked(self) -> bool:
        return self.transform is not None or self._filter is not None

    @property
    def _stackable(self) -> bool:
        """Whether `default_collate` has a way to join the samples."""
        return self.transform is not None or self._options["to"] not in ("dlpack", "ort")

    def _sample_feed(self, prefix: str) -> Feed:
        """An unbatched field's row is the step, so this gives samples with no batch axis."""
        fields = [replace(field, batched=False) for field in self._fields]
        return Feed(Random(_named(prefix, fields)), split_workers=True, **self._options)

    def _batch_feed(self, rows: Random, batch_size: int, drop_last: bool) -> Feed:
        last: Last = "drop" if drop_last else "short"
        return Feed(rows, batch_size, last=last, split_workers=True, **self._options)

    def _tensors(self, made: dict[str, Any]) -> list[Any]:
        pairs = zip(made.values(), self._text, strict=True)
        return [tensor.astype(str) if text else tensor for tensor, text in pairs]

    def _transformed(self, item: Any) -> Any:
        return item if self.transform is None else self.transform(item)


@public
class DummyDataset(Dummy):
    """Uniform random samples, each made when it is asked for.

    Args:
        shape: A tuple that starts with the number of samples, or a list of one for each tensor.
        low: The lower bound. It, `high` and `dtype` are one value, or a list of one per tensor.
        high: The upper bound.
        dtype: A dtype's name, as for `Field`.
        label: Whether an item is `(sample, 0)`, or the sample alone.
        transform: Maps each item that `filter` keeps.
        filter: Keeps the items for which it is true.
        seed: Determines the values.
        device: Where samples are made, as for `Feed`.
        to: Whose tensors they are, as for `Feed`.

    Example:
        >>> image, label = sf.DummyDataset((100, 32, 32, 3), low=0, high=1)[0]
    """

    def __init__(
        self,
        shape: Any,
        low: Any = -128.0,
        high: Any = 127.0,
        dtype: Any = "float32",
        label: bool = True,
        transform: Hook = None,
        filter: Hook = None,
        *,
        seed: int = 0,
        device: Any = "cpu",
        to: str = "numpy",
    ) -> None:
        rows, shapes = _rows_and_shapes(shape)
        tensors = {"shapes": shapes, "low": low, "high": high, "dtype": dtype}
        super().__init__(tensors, {"seed": seed, "device": device, "to": to}, transform, filter)
        self.label = label
        self._table = Random(_named("", self._fields), rows)
        self._kept: Sequence[int] | None = range(rows) if filter is None else None
        # Indexing a 1-D NumPy array gives scalars, which `default_collate` does not stack.
        self._scalar = [to == "numpy" and not field.shape for field in self._fields]

    def _rows(self) -> Sequence[int]:
        if self._kept is None:
            assert self._filter is not None
            rows = range(len(self._table))
            self._kept = array("q", (row for row in rows if self._filter(self._item(row))))
        return self._kept

    def _sample(self, row: int) -> Any:
        pairs = zip(self._tensors(self._samples[row]), self._scalar, strict=True)
        tensors = tuple(tensor[()] if scalar else tensor for tensor, scalar in pairs)
        return tensors[0] if len(tensors) == 1 else tensors

    def _item(self, row: int) -> Any:
        return self._labelled(self._sample(row))

    def _labelled(self, sample: Any) -> Any:
        return (sample, 0) if self.label else sample

    def __len__(self) -> int:
        return len(self._rows())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._sliced(index)
        rows, index = self._rows(), operator.index(index)
        if not -len(rows) <= index < len(rows):
            raise IndexError(f"index {index} is outside this dataset's {len(rows)} samples")
        return self._transformed(self._item(rows[index]))

    def _sliced(self, cut: slice) -> Any:
        rows = self._rows()[cut]
        if self._hooked:
            return [self._transformed(self._item(row)) for row in rows]
        if len(self._fields) != 1:
            return self._labelled([self._sample(row) for row in rows])
        if rows:
            feed = self._batch_feed(self._table[cut], len(rows), False)
        else:  # a feed of no rows has no batch
            (field,) = self._fields
            nothing = Field((0, *field.shape), field.dtype, batched=False)
            feed = Feed(Random(_named("", [nothing])), **self._options)
        return self._labelled(self._tensors(feed[0])[0])

    def _batches(self, select: Select, batch_size: int, drop_last: bool) -> Iterator[Any]:
        rows = select(self._table)
        feed = self._batch_feed(rows, batch_size, drop_last)
        # Only a sample that is not inside a tuple escapes `zip`, and so stays a list.
        unstacked = tuple if self.label or len(self._fields) > 1 else list

        def collated(step: int) -> Any:
            pairs = zip(self._tensors(feed[step]), self._scalar, strict=True)
            inputs = _one_or_all([unstacked(each) if scalar else each for each, scalar in pairs])
            count = min(batch_size, len(rows) - step * batch_size)
            return [inputs, (0,) * count] if self.label else inputs

        return map(collated, range(len(feed)))


@public
class DummyDatasetV2(Dummy):
    """Endless uniform random samples. Each iteration has new ones.

    Args:
        input_shape: One sample's shape, or a list of one for each tensor.
        label_shape: Likewise. With it an item is `(inputs, labels)`, and else the inputs alone.
        low: The lower bound. It, `high` and `dtype` are one value, or a list of one per tensor,
            the labels last.
        high: The upper bound.
        dtype: A dtype's name, as for `Field`.
        transform: Maps each item that `filter` keeps.
        filter: Keeps the items for which it is true.
        seed: Determines the values.
        device: Where samples are made, as for `Feed`.
        to: Whose tensors they are, as for `Feed`.

    Example:
        >>> image, label = next(iter(sf.DummyDatasetV2((32, 32, 3), (1,))))
    """

    def __init__(
        self,
        input_shape: Any,
        label_shape: Any = None,
        low: Any = -128.0,
        high: Any = 127.0,
        dtype: Any = "float32",
        transform: Hook = None,
        filter: Hook = None,
        *,
        seed: int = 0,
        device: Any = "cpu",
        to: str = "numpy",
    ) -> None:
        inputs = _shapes("input_shape", input_shape)
        labels = [] if label_shape is None else _shapes("label_shape", label_shape)
        tensors = {"shapes": inputs + labels, "low": low, "high": high, "dtype": dtype}
        super().__init__(tensors, {"seed": seed, "device": device, "to": to}, transform, filter)
        self._inputs, self._passes = len(inputs), 0

    def _new_pass(self) -> str:
        """A prefix for the fields' names, which gives them streams that no other pass has."""
        self._passes += 1
        return f"pass{self._passes - 1}/"

    def _item(self, made: dict[str, Any]) -> Any:
        tensors = self._tensors(made)
        inputs, labels = _one_or_all(tensors[: self._inputs]), tensors[self._inputs :]
        return (inputs, _one_or_all(labels)) if labels else inputs

    def __len__(self) -> int:
        return sys.maxsize

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = map(self._item, self._sample_feed(self._new_pass()))
        if self._filter is not None:
            items = filter(self._filter, items)
        return map(self._transformed, items)

    def _batches(self, select: Select, batch_size: int, drop_last: bool) -> Iterator[Any]:
        widest = max([1, *(math.prod(field.shape) for field in self._fields)])
        rows = min(STREAM_ELEMENTS // widest, 2**ROW_BITS - 1)
        table = Random(_named(self._new_pass(), self._fields), rows)
        items = map(self._item, self._batch_feed(select(table), batch_size, drop_last))
        return map(list, items) if len(self._fields) > self._inputs else items


def _named(prefix: str, fields: Sequence[Field]) -> dict[str, Field]:
    return {f"{prefix}tensor{number}": field for number, field in enumerate(fields)}


def _one_or_all(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def _shapes(name: str, given: Any) -> list[Any]:
    if not isinstance(given, tuple | list):
        raise ArgumentError(f"{name} must be a tuple, or a list of tuples, not {given!r:.80}")
    return list(given) if isinstance(given, list) else [given]


def _rows_and_shapes(given: Any) -> tuple[int, list[Any]]:
    shapes = _shapes("shape", given)
    if not given:
        return 0, []
    if not all(isinstance(shape, tuple | list) and shape for shape in shapes):
        raise ArgumentError(f"shape must be a tuple, or a list of tuples, not {given!r:.80}")
    if any(shape[0] != shapes[0][0] for shape in shapes):
        raise ArgumentError(f"the shapes {given} must all start with the same number of samples")
    try:
        rows = whole_number("the number of samples", shapes[0][0], bits=ROW_BITS)
    except (TypeError, ValueError) as error:
        raise ArgumentError(str(error)) from None
    return rows, [shape[1:] for shape in shapes]


def _dummy_fields(
    shapes: Sequence[Any], low: Any, high: Any, dtype: Any
) -> list[tuple[Field, bool]]:
    """`shapes` are those of one sample. The rest are each one value, or one for each tensor."""
    if not shapes:
        return []
    given = {"low": low, "high": high, "dtype": dtype}
    columns = [_per_tensor(name, value, len(shapes)) for name, value in given.items()]
    tensors = []
    for number, arguments in enumerate(zip(shapes, *columns, strict=True)):
        try:
            tensors.append(_dummy_field(*arguments))
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"tensor {number} of the dataset: {error}") from None
    return tensors


def _per_tensor(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(
            f"{name} has {len(value)} entries for {count} tensors; give one for each, or one value"
        )
    return value


def _dummy_field(shape: Any, low: Any, high: Any, dtype: Any) -> tuple[Field, bool]:
    low, high = _bound("low", low), _bound("high", high)
    if low > high:
        raise ValueError(f"low ({low}) must not be above high ({high})")
    text = isinstance(dtype, str) and dtype == "string"
    resolved = resolve("float64" if text else dtype)
    return Field(shape, resolved.name, _values(low, high, resolved)), text


def _bound(name: str, value: Any) -> Any:
    # A Python number compares exactly with the ends of int64, which NumPy's do not.
    number: Any = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real) or number != number:
        raise TypeError(f"{name} must be a real number, not {value!r:.80}")
    return number


def _values(low: float, high: float, dtype: DType) -> Values:
    if dtype.kind == "f":
        return Uniform(low, high)
    if dtype.kind == "b":
        return Constant(bool(low)) if low == high else Bernoulli(0.5)
    smallest, largest = whole_range(dtype)
    if low <= largest and high >= smallest:
        first = math.ceil(max(low, smallest))
        # The original never gives `high`, so callers pass the size of a vocabulary.
        included = high >= largest or low == high
        last = math.floor(min(high, largest)) if included else math.ceil(high) - 1
        if first <= last:
            return Integers(first, last)
    raise ValueError(
        f"{dtype.name} has no value from {low} up to {high}; use a wider range or another dtype"
    )
