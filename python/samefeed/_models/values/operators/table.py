"""The form of the tables of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from samefeed._models.values.demand import Demand
from samefeed._models.values.site import Site

if TYPE_CHECKING:
    from onnx import NodeProto

_T = TypeVar("_T")

# An operator and the slot at which a tensor arrives. Where two domains have an operator of one
# name and different slots, the one that is not ONNX's is spelled "com.microsoft.Attention".
Key = tuple[str, int]
ANY = -1  # Every slot.

# What an operator asks of an operand.
Rule = Callable[[Site], Demand | None]
# What an operator asks of an operand, so that its output meets a demand.
Pass = Callable[[Site, Demand], Demand | None]

_NAMESAKES = {("com.microsoft", "Attention"), ("com.microsoft", "RotaryEmbedding")}


def find(table: Mapping[Key, _T], node: NodeProto, slot: int) -> _T | None:
    operator = node.op_type
    if (node.domain, operator) in _NAMESAKES:
        operator = f"{node.domain}.{operator}"
    return table.get((operator, slot)) or table.get((operator, ANY))


def each(operators: str, slot: int, rule: _T) -> dict[Key, _T]:
    """Give one rule to several operators, whose names are separated by spaces."""
    return {(operator, slot): rule for operator in operators.split()}
