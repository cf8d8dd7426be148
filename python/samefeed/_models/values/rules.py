"""What operators demand of the values that reach them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from samefeed._dtypes import DType, from_onnx
from samefeed._models.graph import Graph, Use, int_attribute, operand
from samefeed._models.names import words_of
from samefeed._models.signature import Input
from samefeed._values import Constant, Values

if TYPE_CHECKING:
    from onnx import NodeProto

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


class Span(NamedTuple):
    """The whole numbers that an operator accepts, both ends included, and why."""

    low: int
    high: int
    reason: str


ValueRule = Callable[[Graph, "NodeProto"], Span | None]


def _indexes(table_slot: int, axis_attribute: str = "axis") -> ValueRule:
    def rule(graph: Graph, node: NodeProto) -> Span | None:
        table = operand(node, table_slot)
        rows = _extent(graph, table, int_attribute(node, axis_attribute, 0))
        if rows is None:
            return None
        return Span(0, rows - 1, f"indexes {origin(graph, table, CONVERTS)}, {rows} rows")

    return rule


def _masks_attention(graph: Graph, node: NodeProto) -> Span:
    return Span(1, 1, f"the attention mask of {node.op_type}")


# Both tables are keyed by the operator and the slot at which the input arrives.
VALUE_RULES: dict[tuple[str, int], ValueRule] = {
    ("Gather", 1): _indexes(0),
    ("GatherElements", 1): _indexes(0),
    ("GatherBlockQuantized", 1): _indexes(0, "gather_axis"),
    ("EmbedLayerNormalization", 0): _indexes(2),
    ("EmbedLayerNormalization", 1): _indexes(4),
    ("EmbedLayerNormalization", 7): _masks_attention,
    ("EmbedLayerNormalization", 8): _indexes(3),
    ("QEmbedLayerNormalization", 0): _indexes(2),
    ("QEmbedLayerNormalization", 1): _indexes(4),
    ("QEmbedLayerNormalization", 7): _masks_attention,
}


def accepted_span(graph: Graph, source: Input) -> Span | None:
    """Return the narrowest span that any operator asks of an input, if one asks."""
    spans = []
    for (node, slot), largest in uses_of_values(graph, source):
        rule = VALUE_RULES.get((node.op_type, slot))
        if rule is not None and (span := rule(graph, node)) is not None:
            spans.append(span._replace(high=min(span.high, largest)))
    return min(spans, key=lambda span: span.high - span.low, default=None)


def _extent(graph: Graph, tensor: str, axis: int) -> int | None:
    """Return the size of a tensor's axis, if the model fixes it."""
    shape = graph.shape(origin(graph, tensor, CONVERTS))
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    size = shape[axis]
    return size if isinstance(size, int) and size > 0 else None


def uses_of_values(graph: Graph, source: Input) -> Iterator[tuple[Use, int]]:
    """Yield each use of an input's values, with the largest whole number that gets there intact."""
    return _follow(graph, source.name, _largest_whole(source.dtype), _carry_values)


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


def _carry_values(use: Use, largest: int) -> int | None:
    operator = use.node.op_type
    if operator == "Cast":
        dtype = from_onnx(int_attribute(use.node, "to", 0))
        # A cast to bool asks a question about the values. It does not pass them on.
        return None if dtype is None or dtype.kind == "b" else min(largest, _largest_whole(dtype))
    if operator in ("Concat", "Max", "Min") or (operator == "Where" and use.slot > 0):
        return largest
    return largest if operator in MOVES_VALUES and use.slot == 0 else None


def _largest_whole(dtype: DType) -> int:
    """Return the number up to which a dtype holds every whole number."""
    if dtype.kind == "b":
        return 1
    if dtype.kind == "f":
        return 2 << int(ml_dtypes.finfo(dtype.numpy).nmant)  # type: ignore[no-untyped-call]
    return int(np.iinfo(dtype.numpy).max)


def usual_values(source: Input) -> tuple[Values, str] | None:
    """Return the values that an input of this name usually has, and what it was taken for."""
    words = words_of(source.name)
    # PyTorch's key padding masks mark what to ignore, and ignoring everything gives NaN.
    if re.search(r"\bkey padding mask$", words):
        return Constant(0), "a padding mask: nothing is padding"
    if re.search(r"\b(attention|attn) ?masks?\b", words) or (
        re.search(r"\bmasks?$", words) and not _could_be_picture(source)
    ):
        return Constant(1), "an attention mask: every token counts"
    if source.dtype.kind != "f" and re.search(r"\btoken types?\b|\b(type|segment) ids?$", words):
        return Constant(0), "token types: one segment"
    return None


def _could_be_picture(source: Input) -> bool:
    return source.dtype.kind == "f" and len(source.dims or ()) >= 4
