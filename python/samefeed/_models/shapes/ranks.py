"""Gives a number of axes to inputs that declare no shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samefeed._models.flow import Shape, walk
from samefeed._models.graph import Graph
from samefeed._models.request import Request
from samefeed._models.signature import Input, Unnamed, declared_dims
from samefeed._models.values import role_shapes

_LIKELY_RANKS = (2, 3, 4, 5, 1, 0)


def with_ranks(graph: Graph, inputs: Sequence[Input], request: Request) -> list[Input]:
    """Return inputs that all have dimensions, fixed where an input's role fixes them."""
    fixed = role_shapes(graph, inputs)
    ranked = {source.name: source for source in inputs}
    for name, source in ranked.items():
        if name in request.shapes:
            if source.dims is None:
                ranked[name] = with_rank(source, len(request.shapes[name]))
        elif name in fixed and not any(dim in request.dims for _, dim in source.dynamic_axes()):
            ranked[name] = replace(source, dims=fixed[name])
    for name, source in ranked.items():
        if source.dims is None:
            ranked[name] = with_rank(source, _rank_needed(graph, name, list(ranked.values())))
    return list(ranked.values())


def with_rank(source: Input, rank: int) -> Input:
    return replace(source, dims=tuple(Unnamed(source.name, axis) for axis in range(rank)))


def _rank_needed(graph: Graph, name: str, inputs: Sequence[Input]) -> int:
    shapes: dict[str, Shape] = {
        source.name: tuple(dim if isinstance(dim, int) else None for dim in source.dims)
        for source in inputs
        if source.dims is not None
    }
    declared = {each.name: declared_dims(each.type) for each in graph.model.graph.output}

    def faults(rank: int) -> int:
        found = walk(graph, {**shapes, name: (None,) * rank})
        ranks = ((found.shape(output), needed) for output, needed in declared.items())
        return len(found.misfits) + sum(
            shape is not None and needed is not None and len(shape) != len(needed)
            for shape, needed in ranks
        )

    counts = {rank: faults(rank) for rank in _LIKELY_RANKS}
    if len(set(counts.values())) == 1:
        raise ValueError(
            f"the model declares no shape for input {name!r}, and its operators take any; "
            "give one with `shapes` (--shape on the command line)"
        )
    return min(counts, key=counts.__getitem__)
