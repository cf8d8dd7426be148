"""From a model's inputs at a few sizes to fields that follow a `Dim` at every size.

The model is searched once, at the largest sizes. Its shapes and values are then evaluated at a few
probes: the ends of each range, and sizes within it. Each number that changes is fitted by a linear
formula of the dims, which must be exact at every probe.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from samefeed._fields import (
    Constant,
    Dim,
    DimValues,
    Field,
    Integers,
    Prefix,
    Size,
    Sizes,
    Values,
    listed_sizes,
    size_range,
)
from samefeed._inputs import Description, InputRequest
from samefeed._inputs.value_choice import MAX_SHAPE_TENSOR
from samefeed._text import dims_text

VARYING_BATCH = (
    "the batch size cannot vary from step to step; give its dimension one size, or sweep several, "
    "as in --batch-size 1,8,32"
)

Described = tuple[Description, list[str]]  # with its warnings
_DescribeAt = Callable[[Sizes, Mapping[str, Values]], Described]

_MAX_INNER_PROBES = 6
_SWEEP = "or sweep fixed sizes, as in --dim NAME=16,64,256"


def split_varying(dims: Any) -> tuple[Any, list[Dim]]:
    """Return `dims` with each range at its largest, and a `Dim` for each that has several sizes."""
    if not isinstance(dims, Mapping):
        return dims, []
    drawn = [Dim(name, sizes) for name, sizes in dims.items() if isinstance(sizes, Values)]
    largest = {dim.name: size_range(dim)[1] for dim in drawn}
    return {**dims, **largest}, [dim for dim in drawn if size_range(dim)[0] < largest[dim.name]]


def follow_dims(
    dims: Sequence[Dim],
    request: InputRequest,
    largest: Described,
    resized: Callable[[InputRequest], Described],
) -> Described:
    """Return the description whose fields name `dims`, and the warnings about any of the sizes.

    `largest` is what `request` gave. `resized` describes other sizes, with no new search.
    """
    # A step cuts a Prefix to its own width, so one that fits any stands in for it.
    given = {n: Prefix(0, 0) if isinstance(v, Prefix) else v for n, v in request.values.items()}

    def describe_at(sizes: Sizes, more: Mapping[str, Values]) -> Described:
        return resized(replace(request, dims={**request.dims, **sizes}, values={**given, **more}))

    probes = _Probes(dims)
    results = [largest, *(describe_at(sizes, {}) for sizes in probes.sizes[1:])]
    top, found = largest[0], [description for description, _ in results]
    if any(each.batch_size != top.batch_size for each in found):
        raise ValueError(VARYING_BATCH)
    warned = (
        [f"at {dims_text(sizes)}, {each}" for each in warnings]
        for sizes, (_, warnings) in zip(probes.sizes, results, strict=True)
    )
    warnings = next(filter(None, warned), [])

    shapes = {name: probes.shape(name, found, warnings) for name in top.fields}
    values: dict[str, Any] = {name: probes.values(name, found) for name in top.fields}
    values |= request.values
    reasons = {
        name: reason + " at the largest sizes" * any(d.reasons[name] != reason for d in found)
        for name, reason in top.reasons.items()
    }
    if left := [name for name, each in values.items() if each is None]:
        donor = _values_for_all_sizes(left, probes, results, describe_at, warnings)
        values |= {name: donor.fields[name].values for name in left}
        reasons |= {name: f"{donor.reasons[name]}, which suits every size" for name in left}

    fields = {}
    for name, field in top.fields.items():
        batched = all(each.fields[name].batched for each in found)
        try:
            row = shapes[name][batched:]
            fields[name] = Field(row, field.dtype, values[name], batched, field.host)
        except ValueError as error:
            raise ValueError(f"input {name!r}: {error}") from None
    formulas = {name: probes.fit([each.dims[name] for each in found]) for name in top.dims}
    ranges = {name: size_range(size) for name, size in formulas.items() if isinstance(size, Size)}
    description = replace(
        top,
        fields=fields,
        reasons=reasons,
        dims=top.dims | {name: high for name, (_, high) in ranges.items()},
        dim_ranges=ranges,
        notes=list(dict.fromkeys(note for each in found for note in each.notes)),
    )
    return description, warnings


class _Probes:
    """`sizes` has the largest of all, then each dim at its smallest, then those that only check."""

    def __init__(self, dims: Sequence[Dim]) -> None:
        self._dims = dims
        self.smallest, top = ({d.name: size_range(d)[end] for d in dims} for end in (0, 1))
        inner = {dim.name: _inner_sizes(dim) for dim in dims}
        probes = [top, *(top | {name: size} for name, size in self.smallest.items()), self.smallest]
        for turn in range(max(map(len, inner.values()))):
            probes.append(
                top | {n: sizes[turn % len(sizes)] for n, sizes in inner.items() if sizes}
            )
        self.sizes = [sizes for at, sizes in enumerate(probes) if sizes not in probes[:at]]

    def fit(self, numbers: Sequence[int]) -> Size | int | None:
        """Return the linear formula that gives a number at each probe, if there is one."""
        top, slopes = self.sizes[0], []
        for at, dim in enumerate(self._dims, 1):
            span = top[dim.name] - self.smallest[dim.name]
            slopes.append((Fraction(numbers[0] - numbers[at], span), dim))
        offset = Fraction(numbers[0]) - sum(slope * top[dim.name] for slope, dim in slopes)
        for sizes, number in zip(self.sizes, numbers, strict=True):
            if offset + sum(slope * sizes[dim.name] for slope, dim in slopes) != number:
                return None
        scale = math.lcm(offset.denominator, *(slope.denominator for slope, _ in slopes))
        terms: list[tuple[Fraction, Any]] = [*slopes, (offset, 1)]
        total: Any = 0
        for factor, part in sorted(terms, key=lambda term: term[0] < 0):
            if count := abs(int(factor * scale)):
                term = part if count == 1 else count * part
                total = total - term if factor < 0 else total + term if total else term
        return total if scale == 1 else total // scale  # type: ignore[no-any-return]

    def _fit_each(self, rows: Sequence[Sequence[int]]) -> tuple[Any, ...] | None:
        """A formula for each column."""
        formulas = tuple(self.fit(column) for column in zip(*rows, strict=True))
        return None if None in formulas else formulas

    def shape(self, name: str, found: list[Description], warnings: list[str]) -> tuple[Any, ...]:
        shapes = [each.shape(name) for each in found]
        if (formulas := self._fit_each(shapes)) is None:
            seen = (f"{list(s)} at {dims_text(p)}" for s, p in zip(shapes, self.sizes, strict=True))
            raise ValueError(
                f"the shape of input {name!r} follows no linear formula of the sizes that vary: "
                f"it is {'; '.join(seen)}. Draw from sizes for which it does, as in --dim "
                f"NAME=choice:16,64,256, {_SWEEP}{_as_causes(warnings)}"
            )
        return formulas

    def values(self, name: str, found: list[Description]) -> Values | DimValues | None:
        """None if they change, and no formula says how."""
        values: list[Any] = [each.fields[name].values for each in found]
        if all(each == values[0] for each in values):
            return values[0]  # type: ignore[no-any-return]
        if all(isinstance(v, Integers) and np.ndim(v.low) + np.ndim(v.high) == 0 for v in values):
            ends = self._fit_each([(each.low, each.high) for each in values])
            return None if ends is None else DimValues("integers", ends)
        if not all(isinstance(each, Constant) for each in values):
            return None
        arrays = [np.asarray(each.value) for each in values]
        if any(each.dtype.kind not in "iu" or each.ndim > 1 or not each.size for each in arrays):
            return None
        columns = [(each.shape(name) or (1,))[-1] for each in found]
        if any(each.ndim for each in arrays):
            arrays = [np.broadcast_to(a, max(n, 1)) for a, n in zip(arrays, columns, strict=True)]
            if (counted := self._range(arrays, found)) is not None:
                return counted
            if len(set(columns)) > 1 or columns[0] > MAX_SHAPE_TENSOR:
                return None
        numbers = self._fit_each([each.ravel().tolist() for each in arrays])
        return None if numbers is None else DimValues("constant", numbers)

    def _range(self, rows: list[Any], found: list[Description]) -> DimValues | None:
        """Positions count in ones. Offsets share out the elements of some input evenly."""
        if (start := self.fit([int(row[0]) for row in rows])) is None:
            return None
        for rise, run in self._steps([len(row) for row in rows], found):
            guess = DimValues("range", (start, rise, run))
            made: Iterator[Any] = (
                guess.at(sizes, len(row)) for sizes, row in zip(self.sizes, rows, strict=True)
            )
            if all(np.array_equal(each.value, row) for each, row in zip(made, rows, strict=True)):
                return guess
        return None

    def _steps(self, counts: list[int], found: list[Description]) -> Iterator[tuple[Any, Any]]:
        yield 1, 1
        runs = [self.fit([count - less for count in counts]) for less in (0, 1)]
        for name in found[0].fields:
            for axes in (None, 1, 2):
                total = self.fit([math.prod(each.shape(name)[:axes]) for each in found])
                yield from ((total, run) for run in runs if total is not None and run is not None)


def _inner_sizes(dim: Dim) -> list[int]:
    """Odd ones come first, since models that halve a size refuse those."""
    low, high = size_range(dim)
    if (listed := listed_sizes(dim)) is not None:
        return sorted(listed[1:-1], key=lambda size: size & -size)[:_MAX_INNER_PROBES]
    middle = (low + high) // 2
    return [size for size in (middle | 1, middle) if low < size < high][:1]


def _values_for_all_sizes(
    names: list[str],
    probes: _Probes,
    results: list[Described],
    describe_at: _DescribeAt,
    warnings: list[str],
) -> Description:
    """Return the largest or the smallest probe, if the others accept its values of these inputs."""

    def accepts(sizes: Sizes, own: Described, given: Mapping[str, Any]) -> bool:
        if all(own[0].fields[name].values == values for name, values in given.items()):
            return True
        return len(describe_at(sizes, given)[1]) <= len(own[1])

    def is_array(values: object) -> bool:
        return isinstance(values, Constant) and np.ndim(values.value) > 0

    # One number is no stand-in for a row of positions or for a shape, though the model may take it.
    arrays = [n for n in names if any(is_array(each.fields[n].values) for each, _ in results)]
    ends = results[0][0], results[probes.sizes.index(probes.smallest)][0]
    for donor in () if arrays else ends:
        given = {name: donor.fields[name].values for name in names}
        if all(accepts(*probe, given) for probe in zip(probes.sizes, results, strict=True)):
            return donor
    name = (arrays or names)[0]
    high, low = (description.fields[name].values for description in ends)
    raise ValueError(
        f"the values of input {name!r} go from {low} to {high} as the sizes grow, by no formula "
        f"that samefeed knows; give values that suit every size with --values, {_SWEEP}"
        f"{_as_causes(warnings)}"
    )


def _as_causes(warnings: list[str]) -> str:
    return "".join(f". Besides, {each}" for each in warnings)
