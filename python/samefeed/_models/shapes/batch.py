"""Finds a model's batch dimension and settles its size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samefeed._errors import whole_number
from samefeed._models.conventions import Role, is_anonymous, role
from samefeed._models.request import Request
from samefeed._models.shapes.expressions import formula_of
from samefeed._models.shapes.survey import Survey
from samefeed._models.signature import Dynamic, Input


class Batch(NamedTuple):
    """The samples in a step, and the dimensions that count them: none if the model fixes it."""

    size: int
    dims: list[Dynamic]


def find_batch(survey: Survey, request: Request) -> Batch:
    inputs, dims = survey.inputs, _batch_dims(survey)
    if not dims:
        return Batch(_fixed_batch_size(inputs), [])

    # The first is the batch dimension itself. The others only follow it, so the caller may size
    # them apart, and they set the batch size when nothing else does.
    claims = list(_sizes_given(dims[0], inputs, request))
    if request.batch_size is not None:
        claims.insert(0, ("the batch size", request.batch_size))
    if not claims:
        claims = [claim for dim in dims[1:] for claim in _sizes_given(dim, inputs, request)][:1]
    if not claims:
        return Batch(1, dims)

    first, size = claims[0]
    for other, other_size in claims[1:]:
        if other_size != size:
            raise ValueError(
                f"{first} is {size} but {other} is {other_size}; "
                "both set the batch size, so give one or make them equal"
            )
    return Batch(whole_number(first, size, minimum=1), dims)


def _batch_dims(survey: Survey) -> list[Dynamic]:
    """Return the dimensions known to be a batch, then those that only ever come first."""
    axes = [place for source in survey.inputs for place in source.dynamic_axes()]
    plain = [dim for _, dim in axes if formula_of(dim, survey.leaders) is None]
    known = [dim for dim in plain if survey.role(dim) is Role.BATCH]
    named = [dim for dim in known if role(dim) is Role.BATCH]
    states = [dim for dim in plain if survey.role(dim) is Role.STATE_ROWS]
    inner = {
        survey.leaders[dim]
        for source in survey.inputs
        for axis, dim in source.dynamic_axes()
        if axis > 0 and not _is_stack_of_rows(source)
    }
    firsts = {survey.leaders[dim] for axis, dim in axes if axis == 0} - inner
    leading = [d for d in plain if survey.leaders[d] in firsts and survey.role(d) is None]
    if named:
        # An author who named the batch meant something else by another name.
        leading = [dim for dim in leading if is_anonymous(dim)]
    found = [*named, *known, *leading, *states] or list(_after_time(survey))
    tied = {survey.leaders[dim] for dim in found}
    return list(dict.fromkeys(found + [dim for dim in plain if survey.leaders[dim] in tied]))


def _is_stack_of_rows(source: Input) -> bool:
    """Tell whether an input is declared as a recurrent state is: `[2, ?, 128]`."""
    dims = source.dims or ()
    return [isinstance(dim, int) for dim in dims] == [True, False, True] and dims[0] != 1


def _after_time(survey: Survey) -> Iterator[Dynamic]:
    """Yield the second dimension of `[time, N, features]`, or of ids in `[time, N]`."""
    for source in survey.inputs:
        dims = source.dims or ()
        if len(dims) >= (3 if source.dtype.kind == "f" else 2) and not isinstance(dims[1], int):
            is_time = survey.role(dims[0]) is Role.TOKENS or (
                isinstance(dims[0], int) and dims[0] > 1 and dims[1] == "N"
            )
            if is_time and survey.role(dims[1]) is None:
                yield dims[1]


def _sizes_given(
    dim: Dynamic, inputs: Sequence[Input], request: Request
) -> Iterator[tuple[str, int]]:
    if isinstance(dim, str) and dim in request.dims:
        yield f"dimension {dim!r}", request.dims[dim]
    for source in inputs:
        if source.name in request.shapes:
            for axis, other in source.dynamic_axes():
                if other == dim:
                    yield f"axis {axis} of input {source.name!r}", request.shapes[source.name][axis]


def _fixed_batch_size(inputs: Sequence[Input]) -> int:
    """Return the first size that all inputs of two or more axes share, or else 1."""
    shapes = [source.dims for source in inputs if source.dims and len(source.dims) > 1]
    # Three planes of pixels are one picture, not a batch of three.
    firsts = {1 if len(dims) == 3 and dims[0] == 3 else dims[0] for dims in shapes}
    first = firsts.pop() if len(firsts) == 1 else 1
    return max(first, 1) if isinstance(first, int) else 1
