"""`Values`, the base class of the distributions, and what other packages may ask of one.

Its methods are underscored because its subclasses are public. The functions below it call them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar

import numpy as np

from samefeed import _core
from samefeed._dtypes import Array, DType, Shape, holds_magnitude, largest, whole_range
from samefeed._pickling import portable

DISTRIBUTIONS: dict[str, type["Values"]] = {}  # by name, as each class is defined
_SEQUENCES = (list, tuple, range)
_MAX_KEPT_ELEMENTS = 1 << 16  # a Constant's recipe may hold as many as the output
_MAX_SHOWN = 16  # of a sequence's numbers, in a repr


@dataclass(frozen=True, repr=False)
class Values(ABC):
    """A distribution. It is checked against a dtype and a shape when a field is built."""

    # On the command line, and in the table of csrc/plan/recipes.cpp.
    _name: ClassVar[str]
    # Whether it draws from a range of floats, and not from separate numbers.
    _continuous: ClassVar[bool] = False
    # Whether its arguments may be arrays along the last axis. They are kept as tuples.
    _takes_columns: ClassVar[bool] = False
    # An instance gets its own from `repeated_recipe`.
    _latest_recipe: ClassVar[tuple[DType, Shape, _core.Recipe] | None] = None

    def __init_subclass__(cls) -> None:
        if "_name" in vars(cls):
            DISTRIBUTIONS.setdefault(cls._name, cls)

    def __post_init__(self) -> None:
        # Under flush-to-zero, Python's own arithmetic would lose denormal arguments.
        checked = _core.in_default_float_mode(self._checked_arguments)
        vars(self).update(zip(_argument_names(type(self)), checked, strict=True))

    def _arguments(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in _argument_names(type(self))])

    def __repr__(self) -> str:
        shown = (_shown(each) for each in self._arguments() if each is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(map(portable, self._arguments()))

    @abstractmethod
    def _checked_arguments(self) -> tuple[Any, ...]:
        """The arguments as they are kept. Raises if no dtype or shape could suit them."""

    @abstractmethod
    def _prepare(self, dtype: DType, shape: Shape) -> _core.Recipe:
        """Checks the arguments against a field, and calls `_native`."""

    @abstractmethod
    def _bounds(self) -> tuple[Any, Any]:
        """The lowest and the highest value: two numbers, or two arrays along the last axis."""

    @classmethod
    @abstractmethod
    def _kernel_cases(cls, dtype: DType, width: int) -> list["Values"]:
        """One for each sampler and each width of draw, for rows of `width` elements."""

    def _must_fit(self) -> tuple[float, ...]:
        """Numbers that a dtype must hold if the values are to be converted to it."""
        return flattened(*self._bounds())

    def _can_draw(self, numbers: Array) -> Array:
        low, high = bounds(self)
        if self._continuous:  # any other single float is hardly ever drawn
            return np.asarray(numbers == low)
        return np.asarray((low <= numbers) & (numbers <= high) & (numbers == numbers.round()))

    def _max_integer(self) -> int:
        return 0

    def _text(self) -> Array | None:
        """The strings, if it was given strings in place of numbers."""
        return None

    def _spell(self, text: Array, numbers: Array) -> Array:
        """A new array of the strings of `_text` that these of `_word_numbers` stand for."""
        return np.broadcast_to(text, numbers.shape).copy()

    def _word_numbers(self, shape: Shape) -> "Values | None":
        """What is drawn for a string field, or None if that cannot have these values."""
        return None

    def _native(self, dtype: DType, *arguments: float | Array, suffix: str = "") -> _core.Recipe:
        recipe: _core.Recipe | None = getattr(_core, self._name + suffix)(dtype.number, *arguments)
        if recipe is None:
            raise ValueError(
                f"{dtype.name} has no value in the range of {self}; use a wider range or dtype"
            )
        return recipe

    def _native_columns(
        self, dtype: DType, shape: Shape, pairs: list[tuple[Any, Any]], held_as: type
    ) -> _core.Recipe:
        """`_native` for two arguments: one pair for all columns, or a pair for each."""
        if len(pairs) == 1:
            return self._native(dtype, *pairs[0])
        if shape[-1:] != (len(pairs),):
            raise ValueError(f"{self} needs a last axis of {len(pairs)}, but the shape is {shape}")
        return self._native(dtype, *np.array(pairs, held_as).T.copy(), suffix="_columns")

    def _finite(self, name: str) -> float:
        return finite_number(f"{type(self).__name__}'s {name}", getattr(self, name))

    def _per_column(self, check: Callable[[str, Any], Any]) -> tuple[Any, ...]:
        """Each argument as a checked number, or as a tuple of one for each column."""
        checked = []
        for name in _argument_names(type(self)):
            given, what = getattr(self, name), _argument_title(type(self), name)
            if not isinstance(given, _SEQUENCES) and not getattr(given, "ndim", 0):
                checked.append(check(what, given))
                continue
            is_single = math.prod(getattr(given, "shape", (0,))) == 1
            items = [given.item()] if is_single else listed(what, given)
            numbers = tuple(check(what, each) for each in items)
            checked.append(numbers if len(numbers) > 1 else numbers[0])
        if len(lengths := {len(each) for each in checked if isinstance(each, tuple)}) > 1:
            raise ValueError(
                f"the arrays of {type(self).__name__} must have one length, but have "
                f"{min(lengths)} and {max(lengths)}"
            )
        return tuple(checked)

    def _in_order(self, low: Any, high: Any) -> tuple[Any, ...]:
        pairs = column_pairs(low, high)
        for column, (first, last) in enumerate(pairs):
            if first > last:
                where = f" in column {column}" if len(pairs) > 1 else ""
                raise ValueError(
                    f"the range of {self} is reversed{where}: low must not be above high"
                )
        return low, high

    def _check_magnitudes(self, dtype: DType, *numbers: float) -> None:
        if dtype.kind != "f":
            raise ValueError(
                f"{self} makes floats, but the dtype is {dtype.name}; use Integers or Bernoulli, "
                "or a float dtype"
            )
        if not holds_magnitude(dtype, max(map(abs, numbers))):
            raise ValueError(
                f"{dtype.name} cannot hold {self}: its largest value is {largest(dtype):g}; "
                "use smaller numbers or a wider dtype"
            )

    def _check_whole_range(self, dtype: DType, low: int, high: int) -> None:
        lowest, highest = whole_range(dtype)
        if low < lowest or high > highest:
            raise ValueError(
                f"{dtype.name} cannot hold {self}: it has the whole numbers from {lowest} to "
                f"{highest}; stay within them or use a wider dtype"
            )


@cache
def _argument_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


@cache
def _argument_title(kind: Any, name: str) -> str:
    return f"{kind.__name__}'s {name}".replace("s's", "s'")


def _shown(argument: Any) -> str:
    if not isinstance(argument, tuple | list):
        return repr(argument)
    if len(argument) <= _MAX_SHOWN:
        return repr(list(argument))
    return f"<array of shape ({len(argument)},)>"


def finite_number(what: str, given: Any) -> float:
    try:
        number = float(None if isinstance(given, str | bytes) else given)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{what} must be a number, not {given!r:.80}") from None
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ValueError(f"{what} must be finite, not {number}")
    return number


def listed(what: str, given: Any) -> list[Any]:
    """The items of a sequence, or of any library's array. There must be one axis, not empty."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(items, _SEQUENCES):
        raise TypeError(f"{what} must be a list or an array, not {given!r:.80}")
    if not items:
        raise ValueError(f"{what} must not be empty")
    if all(type(each) in (int, float, bool, str) for each in items):
        return list(items)
    if inner_axes := max(map(np.ndim, items)):
        raise ValueError(f"{what} must have one axis, not {1 + inner_axes}")
    return [each.item() if hasattr(each, "item") else each for each in items]


def flattened(*arguments: Any) -> tuple[Any, ...]:
    """The numbers of arguments that are each a number, or a sequence of one for each column."""
    numbers: list[Any] = []
    for each in arguments:
        numbers += each if isinstance(each, _SEQUENCES) else (each,)
    return tuple(numbers)


def column_pairs(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """Two such arguments, column by column. Two numbers give one pair."""
    if not isinstance(first, _SEQUENCES) and not isinstance(second, _SEQUENCES):
        return [(first, second)]
    firsts, seconds = flattened(first), flattened(second)
    width = max(len(firsts), len(seconds))
    return list(
        zip(firsts * (width // len(firsts)), seconds * (width // len(seconds)), strict=True)
    )


def checked_values(values: object) -> Values:
    if not isinstance(values, Values):
        raise TypeError(
            "values must be a distribution, such as Uniform(0, 1), Integers(0, 9) or Constant(1), "
            f"not {values!r:.80}"
        )
    return values


def values_recipe(values: Values, dtype: DType, shape: Shape) -> _core.Recipe:
    """What the kernels take. Raises if the dtype or the shape cannot hold the values."""
    return _core.in_default_float_mode(lambda: values._prepare(dtype, shape))


def repeated_recipe(values: Any, dtype: DType, shape: Shape) -> _core.Recipe:
    """`values_recipe` for a call in a loop: the distribution keeps its latest."""
    latest = checked_values(values)._latest_recipe
    if latest is None or latest[0] is not dtype or latest[1] != shape:
        shape = tuple(shape)
        latest = dtype, shape, values_recipe(values, dtype, shape)
        if values._name != "constant" or math.prod(shape) <= _MAX_KEPT_ELEMENTS:
            object.__setattr__(values, "_latest_recipe", latest)
    return latest[2]


def fits(values: Values, dtype: DType) -> bool:
    """Whether `dtypes=` only rounds the values, and neither wraps nor overflows."""
    numbers = values._must_fit()
    if dtype.kind == "f":
        return all(holds_magnitude(dtype, abs(n)) for n in numbers if math.isfinite(n))
    lowest, highest = whole_range(dtype)
    return dtype.kind == "b" or all(lowest - 1 < number < highest + 1 for number in numbers)


def bounds(values: Values) -> tuple[Array, Array]:
    """The lowest and the highest value, as float64: for each column, or one for all columns."""
    low, high = values._bounds()
    return np.array(low, np.float64, ndmin=1), np.array(high, np.float64, ndmin=1)


def can_draw(values: Values, numbers: Array) -> bool:
    """Whether a batch may well hold one of `numbers`, which are for each column or for all."""
    return bool(values._can_draw(numbers).any())


def max_integer(values: object) -> int:
    """The highest of some sizes or ids, or 0 for any other values."""
    return values._max_integer() if isinstance(values, Values) else 0


def is_text(values: object) -> bool:
    return isinstance(values, Values) and values._text() is not None


def kernel_cases(dtype: DType, width: int) -> list[Values]:
    """Distributions that between them run every sampler of the dtype, on rows of `width`."""
    return [case for each in DISTRIBUTIONS.values() for case in each._kernel_cases(dtype, width)]
