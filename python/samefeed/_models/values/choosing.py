"""Joins the caller's values, the graph's demands and conventions into one choice an input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samefeed._models.graph import Graph
from samefeed._models.signature import Input
from samefeed._models.values.rules import accepted_span, usual_values
from samefeed._values import Integers, Values


class Choice(NamedTuple):
    """What one input gets.

    Attributes:
        values: Its values, or None for the dtype's default.
        reason: Why, in a few words.
        host: Whether it gives a shape or steers the graph, and so stays in host memory.
        whole: Whether the values differ along the first axis, so that its field cannot be batched.
        alternatives: Other values to try, in order, if the model refuses these.
        warning: Why the caller's own values look out of range.
    """

    values: Values | None
    reason: str
    host: bool = False
    whole: bool = False
    alternatives: tuple[Values, ...] = ()
    warning: str | None = None


def role_shapes(graph: Graph, inputs: Sequence[Input]) -> dict[str, tuple[int, ...]]:
    """Return the whole shape of each input whose role fixes what its declaration leaves open."""
    return {}


def choose_values(
    graph: Graph,
    inputs: Sequence[Input],
    shapes: Mapping[str, tuple[int, ...]],
    given: Mapping[str, Values],
) -> dict[str, Choice]:
    """Return a choice for each input. `shapes` has the whole shape of every one."""
    return {source.name: _choose(source, graph, given) for source in inputs}


def _choose(source: Input, graph: Graph, given: Mapping[str, Values]) -> Choice:
    if source.name in given:
        return Choice(given[source.name], "as given")
    # Names come before the graph, since token types index a table too.
    if (usual := usual_values(source)) is not None:
        return Choice(*usual)
    if (span := accepted_span(graph, source)) is not None:
        return Choice(Integers(span.low, span.high), span.reason)
    return Choice(None, f"the default for {source.dtype.name}")
