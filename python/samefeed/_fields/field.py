"""What one named input looks like, and how a string field's numbers become text."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, SupportsIndex

import numpy as np

from samefeed import _core
from samefeed._dtypes import DTYPES, STRING, Array, DType, Shape, field_dtype
from samefeed._errors import whole_number
from samefeed._fields.base import Values, checked_values, values_recipe
from samefeed._fields.dims import Dim, DimValues, Size, Sizes, dims_in, size_at, size_range
from samefeed._fields.distributions import Bernoulli, Integers, Prefix, Uniform
from samefeed._pickling import public

STREAM_ELEMENTS = 2**64
_MAX_AXES = 31  # with the batch axis, what every NumPy takes
WORD_NUMBERS = DTYPES["uint64"]  # what the native core draws for a string field
_SHORT_WORDS = Integers(0, 4095)  # every word of two syllables
_SYLLABLES = [consonant + vowel for consonant in "bdfghjklmnprstvz" for vowel in "aeio"]


@public
@dataclass(frozen=True, init=False)
class Field:
    """The shape of one row, a dtype and a distribution.

    Args:
        shape: The shape of one row, without the batch axis. A `Dim` in it is drawn each step.
        dtype: A name such as "float16" or "string", or a NumPy or torch dtype.
        values: A distribution. By default `Uniform(0, 1)` for floats, 0 or 1 for integers and
            bools, and short words for strings.
        batched: If False, `shape` is the whole tensor's, and each step has one.
        host: Keeps the field in host memory on any device, as shape tensors need. A string field
            is always kept there.

    Example:
        ids = sf.Field((128,), "int64", sf.Integers(0, 30521))
        feed = sf.Feed(sf.Random({"input_ids": ids}), 32, steps=100)
    """

    shape: tuple[Any, ...]  # of ints, and of sizes that vary
    dtype: str
    values: Values | DimValues
    batched: bool
    host: bool

    def __init__(
        self,
        shape: Iterable[SupportsIndex | Size] | SupportsIndex | Size,
        dtype: Any = "float32",
        values: Values | DimValues | None = None,
        batched: bool = True,
        host: bool = False,
    ) -> None:
        resolved = field_dtype(dtype)
        if not isinstance(values, DimValues):
            values = _default_values(resolved) if values is None else checked_values(values)
        self.__dict__.update(
            shape=_checked_shape(shape, resolved),
            dtype=resolved.name,
            values=values,
            batched=bool(batched),
            host=bool(host) or resolved is STRING,
        )
        # Refuses values that the dtype or shape cannot hold.
        if isinstance(values, Prefix):  # which each step cuts to its own width
            field_recipe(values, self.dtype, largest_shape(self))
        for shape_there, values_there in extremes(self):
            field_recipe(values_there, self.dtype, shape_there)

    def __reduce__(self) -> tuple[Any, ...]:
        return Field, (self.shape, self.dtype, self.values, self.batched, self.host)


def field_dims(field: Field) -> list[Dim]:
    """Those that its shape or its values depend on, in the order of their names."""
    followed = field.values.arguments if isinstance(field.values, DimValues) else ()
    return dims_in((*field.shape, *followed))


def largest_shape(field: Field) -> Shape:
    return tuple(size_range(size)[1] for size in field.shape)


def field_at(field: Field, sizes: Sizes) -> tuple[Shape, Values]:
    """A row's shape and its values, at a step with these sizes."""
    shape, values = tuple(size_at(size, sizes) for size in field.shape), field.values
    if isinstance(values, DimValues):
        return shape, values.at(sizes, shape[-1] if shape else 1)
    if isinstance(values, Prefix) and shape and isinstance(field.shape[-1], Size):
        return shape, Prefix(min(values.low, shape[-1]), min(values.high, shape[-1]))
    return shape, values


def extremes(field: Field) -> list[tuple[Shape, Values]]:
    """`field_at` with every `Dim` at its smallest, and at its largest; once if it has none."""
    dims = field_dims(field)
    ends = ({dim.name: size_range(dim)[end] for dim in dims} for end in range(2 if dims else 1))
    return [field_at(field, sizes) for sizes in ends]


def stream_id(name: str) -> int:
    """The half of Philox's counter that a field's name sets."""
    if not isinstance(name, str):
        raise TypeError(f"a field's name must be a string, not {name!r}")
    return _name_hash(name)


@lru_cache(maxsize=256)
def _name_hash(name: str) -> int:
    from hashlib import sha256

    return int.from_bytes(sha256(name.encode()).digest()[:8], "little")


def field_recipe(values: Values, dtype: str, shape: Shape) -> _core.Recipe:
    """What the kernels take. For a string field, it gives the numbers that `speller` spells."""
    if dtype != STRING.name:
        return values_recipe(values, DTYPES[dtype], shape)
    numbers = values._word_numbers(shape)
    if numbers is None:
        raise ValueError(
            f"a string field cannot hold {values}; use Constant('text'), or "
            "Integers(0, n - 1) for a vocabulary of n short words"
        )
    return values_recipe(numbers, WORD_NUMBERS, shape)


def speller(values: Values) -> Callable[[Array], Array]:
    """A function from a string field's numbers to a new object array of the same shape."""
    if (text := values._text()) is None:
        return _words
    objects = text.astype(object)
    return lambda numbers: values._spell(objects, numbers)


def _words(numbers: Array) -> Array:
    syllables, pairs = _tables()
    flat = numbers.ravel()
    words: Array = pairs[flat & 4095]
    rest = flat >> 12
    while (longer := rest != 0).any():
        words[longer] += syllables[rest[longer] & 63]
        rest >>= 6
    return words.reshape(numbers.shape)


@cache
def _tables() -> tuple[Array, Array]:
    pairs = [low + high for high in _SYLLABLES for low in _SYLLABLES]
    return np.array(_SYLLABLES, object), np.array(pairs, object)


def _default_values(dtype: DType) -> Values:
    if dtype is STRING:
        return _SHORT_WORDS
    if dtype.kind == "f":
        return Uniform(0, 1)
    return Bernoulli(0.5) if dtype.kind == "b" else Integers(0, 1)


def _checked_shape(given: object, dtype: DType) -> tuple[Size | int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else (given,)
    what = f"each size in the shape {sizes}"
    shape = tuple(size if isinstance(size, Size) else whole_number(what, size) for size in sizes)
    ranges = [size_range(size) for size in shape]
    for size, (low, _) in zip(shape, ranges, strict=True):
        if low < 0:
            raise ValueError(f"the size {size} may be {low}, but none may be negative")
    if len(shape) > _MAX_AXES:
        raise ValueError(f"a shape may have {_MAX_AXES} axes, not {len(shape)}")
    if math.prod(high or 1 for _, high in ranges) * dtype.itemsize >= 2**63:
        raise ValueError(f"the shape {shape} is too large: its size in bytes overflows 63 bits")
    return shape
