"""Gives every dynamic dimension a size: the caller's, else the graph's, else a realistic one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from samefeed._models.batch import Batch
from samefeed._models.conventions import Role, is_anonymous, role
from samefeed._models.graph import Graph
from samefeed._models.request import Request
from samefeed._models.rules import longest_sequence, required_sizes
from samefeed._models.signature import Dim, Dynamic, Input, Unnamed

TOKENS = 128
PIXELS = 224
CHANNELS = 3
DEPTH = 16  # Frames of a clip or slices of a volume: 224 of them would take gigabytes.

_Sizes = Iterator[tuple[Dynamic, int]]


def with_rank(source: Input, request: Request) -> Input:
    """Return an input that has dimensions, taking their number from the caller if need be."""
    if source.dims is not None:
        return source
    if source.name not in request.shapes:
        raise ValueError(
            f"the model declares no shape for input {source.name!r}; "
            "give one with `shapes` (--shape on the command line)"
        )
    rank = len(request.shapes[source.name])
    return replace(source, dims=tuple(Unnamed(source.name, axis) for axis in range(rank)))


def size_dims(
    inputs: Sequence[Input], graph: Graph, request: Request, batch: Batch
) -> dict[Dynamic, int]:
    """Return a size for each dynamic dimension. The first to claim a dimension keeps it."""
    sizes: dict[Dynamic, int] = {}
    for dim, size in (
        *request.dims.items(),
        *_from_shapes(inputs, request),
        *((dim, batch.size) for dim in batch.dims),
        *_from_weights(inputs, graph),
        *_from_twins(inputs, request),
        *_realistic(inputs, graph),
    ):
        sizes.setdefault(dim, size)
    return sizes


def _from_shapes(inputs: Sequence[Input], request: Request) -> _Sizes:
    for source in inputs:
        if source.name in request.shapes:
            for axis, dim in source.dynamic_axes():
                yield dim, request.shapes[source.name][axis]


def _from_weights(inputs: Sequence[Input], graph: Graph) -> _Sizes:
    for source in inputs:
        dynamic = dict(source.dynamic_axes())
        for required in required_sizes(graph, source) if dynamic else ():
            if required.axis in dynamic:
                yield dynamic[required.axis], required.size


def _from_twins(inputs: Sequence[Input], request: Request) -> _Sizes:
    """Pass a given shape to inputs declared alike, as ids and their mask are, but for names."""

    def outline(source: Input) -> list[Dim | None]:
        return [None if is_anonymous(dim) else dim for dim in source.dims or ()]

    for given in inputs:
        if given.name in request.shapes:
            for twin in inputs:
                if outline(twin) == outline(given):
                    for axis, dim in twin.dynamic_axes():
                        yield dim, request.shapes[given.name][axis]


def _realistic(inputs: Sequence[Input], graph: Graph) -> _Sizes:
    tokens = min(TOKENS, longest_sequence(graph) or TOKENS)
    by_role = {Role.CHANNELS: CHANNELS, Role.PIXELS: PIXELS, Role.TOKENS: tokens}
    for source in inputs:
        by_place = _picture_sizes(source, graph) if source.dynamic_axes() else {}
        for axis, dim in source.dynamic_axes():
            named = role(dim)
            if named in by_role and by_place.get(axis) != DEPTH:
                yield dim, by_role[named]
            else:
                yield dim, by_place.get(axis, tokens)


def _picture_sizes(source: Input, graph: Graph) -> dict[int, int]:
    """Return the usual size of each axis of an image, clip or volume, and nothing for the rest."""
    dims = source.dims or ()
    if len(dims) == 3 and dims[0] == CHANNELS:
        return {1: PIXELS, 2: PIXELS}
    if len(dims) not in (4, 5):
        return {}
    convolved = (found.axis for found in required_sizes(graph, source) if found.is_channels)
    channels = next(convolved, None) or _channel_axis(dims)
    if channels is None:
        return {}
    spatial = [axis for axis in range(1, len(dims)) if axis != channels]
    return {channels: CHANNELS, **dict(zip(spatial[::-1], (PIXELS, PIXELS, DEPTH), strict=False))}


def _channel_axis(dims: tuple[Dim, ...]) -> int | None:
    """Tell channels-first from channels-last by the declared shape alone."""
    last = len(dims) - 1
    for axis in (1, last, last - 2):
        if dims[axis] in (1, 3, 4) or role(dims[axis]) is Role.CHANNELS:
            return axis
    # Failing that, two dynamic axes side by side are a height and a width.
    dynamic = [not isinstance(dim, int) for dim in dims]
    if all(dynamic[-2:]):
        return 1
    return last if all(dynamic[-3:-1]) else None
