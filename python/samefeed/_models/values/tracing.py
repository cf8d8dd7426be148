"""Finds the operators that inputs' values reach, and carries their demands back to the inputs.

Each tensor is visited once, however many inputs reach it and by however many ways.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from samefeed._models.flow.step import MALFORMED
from samefeed._models.graph import Use, bodies
from samefeed._models.values.demand import Demand, both
from samefeed._models.values.facts import Facts
from samefeed._models.values.operators import PASSES, RULES, find
from samefeed._models.values.site import Site


def trace(facts: Facts, names: Iterable[str]) -> dict[str, Demand | None]:
    """Return what is asked of each tensor that the named ones reach."""
    order = list(_users_first(facts, names))
    facts.reached = frozenset(order)
    demands: dict[str, Demand | None] = {}
    for tensor in order:
        demand = None
        for use in facts.graph.uses(tensor):
            misses = facts.misses
            asked = None
            with contextlib.suppress(*MALFORMED):
                asked = _asked(Site(facts, *use), demands)
            if asked is not None and facts.misses > misses:
                asked = replace(asked, blind=True)
            demand = both(demand, asked)
        for link in facts.stored.links.get(tensor, ()):
            if (asked := demands.get(link.tensor)) is not None:
                demand = both(demand, asked if link.exact else asked.bounds_only())
        demands[tensor] = demand
    return demands


def _asked(site: Site, demands: dict[str, Demand | None]) -> Demand | None:
    rule = find(RULES, site.node, site.slot)
    demand = None if rule is None else rule(site)
    back = find(PASSES, site.node, site.slot)
    for index, output in enumerate(_onward(Use(site.node, site.slot))):
        if back is not None and (beyond := demands.get(output)) is not None:
            demand = both(demand, back(site._replace(output=index), beyond))
    return demand


def _onward(use: Use) -> list[str]:
    """Return the tensors that depend on the values arriving here, in a way that we can undo."""
    node, slot = use
    if find(PASSES, node, slot) is None:
        return []
    if node.op_type == "Loop":  # The trip count bounds the body's counter.
        return [value.name for body in bodies(node) for value in body.input[:1]]
    return list(node.output if node.op_type == "Split" else node.output[:1])


def _users_first(facts: Facts, names: Iterable[str]) -> Iterator[str]:
    """Search depth first with a stack of our own, since graphs are deeper than Python's."""
    seen = set()
    stack = [(name, False) for name in names]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            yield tensor
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            stack += ((name, False) for use in facts.graph.uses(tensor) for name in _onward(use))
            stack += ((link.tensor, False) for link in facts.stored.links.get(tensor, ()))
