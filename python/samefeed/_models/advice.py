"""Words for when sizes do not fit: which input, which operator, and what to set."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from samefeed._models.flow import Misfit
from samefeed._models.graph import Graph
from samefeed._models.shapes.guesses import Changes, Sizes
from samefeed._models.shapes.repair import Known, Repairer
from samefeed._models.signature import Dynamic
from samefeed._models.trials import Refusal

if TYPE_CHECKING:
    from onnx import NodeProto

_MOST_NAMED = 4


def blame_caller(
    graph: Graph, sizes: Sizes, known: Known, changes: Changes, misfit: Misfit
) -> str | None:
    """Return a warning, if sizes that the caller gave have a part in a misfit."""
    repairer = Repairer(graph, sizes, known)
    causes = repairer.causes(changes, misfit, sizes.given)
    if not causes:
        return None
    mended, left = repairer.repair(changes, causes)
    moved = [dim for dim in causes if dim in mended and left is None]
    given = ", ".join(f"{_called(dim)} = {sizes.size(dim, changes)}" for dim in moved or causes)
    instead = ", ".join(str(sizes.size(dim, mended)) for dim in moved)
    return f"the model is likely to refuse {given}: {misfit}" + (
        f"; {instead} would fit" if moved else ""
    )


def empty_cuts(
    graph: Graph, sizes: Sizes, known: Known, changes: Changes, wishes: Sequence[Misfit]
) -> list[str]:
    """Warn of the first slice that a size leaves empty. One that always is was meant to be."""
    repairer = Repairer(graph, sizes, known)
    for wish in [each for each in wishes if "keeps nothing" in each.wording][:_MOST_NAMED]:
        if causes := repairer.causes(changes, wish, [*sizes.given, *sizes.open]):
            named = ", ".join(f"{_called(dim)} = {sizes.size(dim, changes)}" for dim in causes)
            return [f"with {named}, {wish}, so outputs may be empty or not finite"]
    return []


def no_size_fits(graph: Graph, sizes: Sizes, changes: Changes, misfit: Misfit) -> str:
    inputs, flags = _inputs_and_flags(graph, sizes, changes, misfit.operator.node)
    return f"found no sizes that fit: with {inputs}, {misfit}. {flags}"


def nothing_runs(graph: Graph, sizes: Sizes, changes: Changes, refusals: Sequence[Refusal]) -> str:
    first = refusals[0]
    nodes = [n for n in graph.nodes if (n.op_type, n.name) == (first.operator, first.node)]
    inputs, flags = _inputs_and_flags(graph, sizes, changes, nodes[0] if len(nodes) == 1 else None)
    who = f"{first.operator} node {first.node!r}" if first.node else f"a {first.operator} node"
    failure = f"{who} refused" if first.operator else "the run failed"
    count = "the one guess" if len(refusals) == 1 else f"all {len(refusals)} guesses"
    detail = f"With {inputs}, {failure}: {first.message}"
    return f"the model refused {count} at its inputs. {detail}. {flags}"


def _inputs_and_flags(
    graph: Graph, sizes: Sizes, changes: Changes, node: NodeProto | None
) -> tuple[str, str]:
    reaching = set() if node is None else graph.inputs_reaching(node)
    everything = sizes.survey.inputs
    sources = [source for source in everything if source.name in reaching] or list(everything)
    shapes = sizes.shapes(changes)
    inputs = [f"input {source.name!r} of shape {list(shapes[source.name])}" for source in sources]
    axes = [(source, dim) for source in sources for _, dim in source.dynamic_axes()]
    flags = dict.fromkeys(
        f"--dim {dim}=N"
        if isinstance(dim, str)
        else f"--shape {source.name}={'x'.join(map(str, shapes[source.name]))}"
        for source, dim in axes
        if dim not in sizes.batch.dims
    )
    sizing = f"sizes with {_some(list(flags))}, or " if flags else ""
    values = _some([f"--values {source.name}=..." for source in sources])
    return _some(inputs), f"Set {sizing}values with {values} (`dims`, `shapes`, `values` in Python)"


def _some(items: list[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _called(dim: Dynamic) -> str:
    return (
        f"dimension {dim!r}" if isinstance(dim, str) else f"axis {dim.axis} of input {dim.input!r}"
    )
