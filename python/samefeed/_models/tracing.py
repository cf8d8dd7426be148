"""Follows a tensor through the operators that pass on its axes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import TypeVar

from samefeed._models.graph import Graph, Use, ints_attribute, operand
from samefeed._models.signature import Input

_State = TypeVar("_State", bound=Hashable)

# Operators whose output holds values taken from their first input.
MOVES_VALUES = frozenset({
    "Cast", "CastLike", "Clip", "Compress", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "Pad", "Reshape", "ReverseSequence", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
# Operators whose output is their first input, stored in another type.
CONVERTS = frozenset({
    "Cast", "CastLike", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear",
})  # fmt: skip
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_KEEPS_AXES = CONVERTS | {"BatchNormalization", "Clip", "Dropout", "LayerNormalization", "Relu"}


def uses_of_axes(graph: Graph, source: Input) -> Iterator[tuple[Use, tuple[int, ...]]]:
    """Yield each use of an input in its own sizes, with the order in which its axes get there."""
    return _follow(graph, source.name, tuple(range(len(source.dims or ()))), _carry_axes)


def origin(graph: Graph, tensor: str, through: Collection[str]) -> str:
    """Walk back from a tensor, along the first inputs of the operators named in `through`."""
    seen = {tensor}
    while (node := graph.producer(tensor)) is not None and node.op_type in through:
        tensor = operand(node, 0)
        if tensor in seen:  # Only a broken model has a cycle, but it must not hang us.
            break
        seen.add(tensor)
    return tensor


def _follow(
    graph: Graph, start: str, initial: _State, carry: Callable[[Use, _State], _State | None]
) -> Iterator[tuple[Use, _State]]:
    """Search breadth first. `carry` gives the state beyond a node, or None to stop there."""
    queue = deque([(start, initial)])
    seen = set(queue)
    while queue:
        tensor, state = queue.popleft()
        for use in graph.uses(tensor):
            yield use, state
            beyond = carry(use, state)
            if beyond is None:
                continue
            for output in use.node.output if use.node.op_type == "Split" else use.node.output[:1]:
                if (output, beyond) not in seen:
                    seen.add((output, beyond))
                    queue.append((output, beyond))


def _carry_axes(use: Use, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    operator = use.node.op_type
    if operator == "Transpose":
        order = ints_attribute(use.node, "perm") or list(reversed(range(len(axes))))
        return tuple(axes[i] for i in order) if sorted(order) == sorted(axes) else None
    return axes if operator in _ARITHMETIC or (operator in _KEEPS_AXES and use.slot == 0) else None
