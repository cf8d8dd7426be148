"""What operators demand of the tensors that reach them. To cover another, add a line to a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from samefeed._models.graph import Graph, int_attribute, operand
from samefeed._models.signature import Input
from samefeed._models.tracing import CONVERTS, MOVES_VALUES, origin, uses_of_axes

if TYPE_CHECKING:
    from onnx import NodeProto


class AxisSize(NamedTuple):
    """The size that an operator's weights fix for one axis."""

    axis: int
    size: int
    is_channels: bool = False


SizeRule = Callable[[Graph, "NodeProto"], AxisSize | None]


def _convolved_with(weight_slot: int) -> SizeRule:
    def rule(graph: Graph, node: NodeProto) -> AxisSize | None:
        per_group = _extent(graph, operand(node, weight_slot), 1)
        if per_group is None:
            return None
        return AxisSize(1, per_group * int_attribute(node, "group", 1), is_channels=True)

    return rule


def _multiplied_by(weight_slot: int) -> SizeRule:
    def rule(graph: Graph, node: NodeProto) -> AxisSize | None:
        axis = -1 if int_attribute(node, "transB", 0) else -2
        size = _extent(graph, operand(node, weight_slot), axis)
        if size is None:
            return None
        return AxisSize(-2 if int_attribute(node, "transA", 0) else -1, size)

    return rule


# Keyed by the operator and the slot at which the input arrives.
SIZE_RULES: dict[tuple[str, int], SizeRule] = {
    ("Conv", 0): _convolved_with(1),
    ("ConvInteger", 0): _convolved_with(1),
    ("FusedConv", 0): _convolved_with(1),
    ("QLinearConv", 0): _convolved_with(3),
    ("Gemm", 0): _multiplied_by(1),
    ("MatMul", 0): _multiplied_by(1),
    ("MatMulInteger", 0): _multiplied_by(1),
    ("QLinearMatMul", 0): _multiplied_by(3),
}


def required_sizes(graph: Graph, source: Input) -> Iterator[AxisSize]:
    """Yield the sizes that weights fix for an input's axes."""
    for (node, slot), axes in uses_of_axes(graph, source):
        rule = SIZE_RULES.get((node.op_type, slot))
        found = None if rule is None else rule(graph, node)
        if found is not None and -len(axes) <= found.axis < len(axes):
            yield found._replace(axis=axes[found.axis])


def longest_sequence(graph: Graph) -> int | None:
    """Return how many positions the model has embeddings for, if it numbers its own tokens."""
    limits = []
    for node in graph.nodes:
        if node.op_type.endswith("EmbedLayerNormalization"):
            limits.append(_extent(graph, operand(node, 3), 0))
        elif node.op_type == "Gather" and _is_weight(graph, operand(node, 0)):
            limits.append(_positions(graph, node))
    return min((limit for limit in limits if limit is not None), default=None)


def _positions(graph: Graph, gather: NodeProto) -> int | None:
    """Recognise a table looked up by `arange(length)` or by `stored_ids[..., :length]`."""
    maker = graph.producer(origin(graph, operand(gather, 1), MOVES_VALUES - {"Slice"}))
    if maker is None:
        return None
    if maker.op_type == "Range" and not _is_weight(graph, operand(maker, 1)):
        return _extent(graph, operand(gather, 0), int_attribute(gather, "axis", 0))
    if maker.op_type == "Slice" and _is_weight(graph, stored := operand(maker, 0)):
        end = operand(maker, 2)
        return _extent(graph, stored, -1) if end and not _is_weight(graph, end) else None
    return None


def _is_weight(graph: Graph, tensor: str) -> bool:
    return graph.is_constant(origin(graph, tensor, CONVERTS | {"Unsqueeze"}))


def _extent(graph: Graph, tensor: str, axis: int) -> int | None:
    """Return the size of a tensor's axis, if the model fixes it."""
    shape = graph.shape(origin(graph, tensor, CONVERTS))
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    size = shape[axis]
    return size if isinstance(size, int) and size > 0 else None
