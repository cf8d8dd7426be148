"""What rules may ask about the tensors around an operator: shapes, types and small values."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from samefeed._dtypes import Array, DType, from_onnx
from samefeed._models.flow import Shape, Walk, walk
from samefeed._models.flow.step import INT64
from samefeed._models.graph import Graph, int_attribute, operand
from samefeed._models.signature import Input
from samefeed._models.values.stored import Stored

if TYPE_CHECKING:
    from onnx import NodeProto

# Operators whose output is their first input, stored in another type.
CONVERTS = frozenset({
    "Cast", "CastLike", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear",
})  # fmt: skip
# Operators that keep the order of their first input's elements.
RESHAPES = frozenset({"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unsqueeze"})
_KEEPS_SHAPE = CONVERTS | {
    "Abs", "Ceil", "Clip", "Cos", "Dropout", "Erf", "Exp", "Floor", "Gelu", "LeakyRelu", "Log",
    "LogSoftmax", "Neg", "Not", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Softmax", "Sqrt",
    "Tanh",
}  # fmt: skip
_BROADCASTS = frozenset({"Add", "Div", "Mul", "Pow", "Sub"})
_LONGEST_DETOUR = 32  # Of the short walks below, so that time stays linear in the graph.


class Facts:
    """A graph, with the shapes of its inputs and the values of those that are already settled."""

    def __init__(
        self,
        stored: Stored,
        inputs: Mapping[str, Input],
        shapes: Mapping[str, tuple[int, ...]],
        known: Mapping[str, Array],
    ) -> None:
        self.graph: Graph = stored.graph
        self.stored = stored
        self.inputs = inputs
        self.reached: Collection[str] = ()  # The tensors that carry an input's values.
        self.answers: dict[tuple[object, str], Any] = {}
        self.misses = 0  # How often a shape was asked for in vain.
        self._shapes = shapes
        self._known = known

    def shape(self, tensor: str) -> Shape | None:
        found = self._shape(tensor)
        self.misses += bool(tensor) and (found is None or None in found)
        return found

    def _shape(self, tensor: str) -> Shape | None:
        if tensor in self._shapes:
            return self._shapes[tensor]
        if self.graph.is_constant(source := self.origin(tensor, CONVERTS)):
            return self.stored.sized(self.graph.shape(source), {})
        return self._computed_shape(tensor) if tensor else None

    def _computed_shape(self, tensor: str) -> Shape | None:
        """The walk knows more, but only ONNX's inference enters loops and untaken branches."""
        walked = self._walk.shape(tensor)
        if walked is not None and None not in walked:
            return walked
        inferred = self.stored.sized(self.graph.shape(tensor), self._dims)
        if walked is None or inferred is None or len(walked) != len(inferred):
            return inferred if walked is None else walked
        return tuple(b if a is None else a for a, b in zip(walked, inferred, strict=True))

    def value(self, tensor: str) -> Array | None:
        """Return a small tensor's values as floats, if they are the same in every step."""
        source = self.origin(tensor, {"Identity", "CastLike"})
        if self.graph.is_constant(source):
            found = self.stored.value(source)
        elif source in self.inputs:
            found = self._known.get(source)
        else:
            found = self._walk.value(source) if source else None
        return None if found is None or found.dtype.kind in "OUSc" else found.astype(np.float64)

    def dtype(self, tensor: str) -> DType | None:
        """Return a tensor's type, as far as a short walk back shows it."""
        for _ in range(_LONGEST_DETOUR):
            if tensor in self.inputs:
                return self.inputs[tensor].dtype
            if (node := self.graph.producer(tensor)) is None or self.graph.is_constant(tensor):
                return from_onnx(self.stored.element_type(tensor))
            if node.op_type in ("Cast", "Shape"):
                return from_onnx(int_attribute(node, "to", INT64))
            tensor = operand(node, int(node.op_type in ("CastLike", "Where")))
        return None

    def origin(self, tensor: str, through: Collection[str]) -> str:
        """Walk back from a tensor, along the first inputs of the operators named in `through`."""
        for _ in range(_LONGEST_DETOUR):
            node = self.graph.producer(tensor)
            if node is None or node.op_type not in through:
                break
            tensor = operand(node, 0)
        return tensor

    def declared(self, tensor: str) -> Shape | None:
        """Return the shape that the model declares for a tensor, or for a later one like it."""
        shapes = (self.stored.declared.get(each) for each in self._copies(tensor))
        sized = (self.stored.sized(dims, self._dims) for dims in shapes)
        known = [shape for shape in sized if shape is not None]
        return min(known, key=lambda shape: shape.count(None), default=None)

    def wanted(self, tensor: str, rank: int) -> Shape:
        """Return the last sizes of a tensor that would suit the other operands that it meets."""
        for copy in self._copies(tensor):
            for node, slot in self.graph.uses(copy)[:_LONGEST_DETOUR]:
                if slot < 2 and node.output and any(sizes := self._suits(node, slot, rank)):
                    return sizes
        return ()

    def _suits(self, node: NodeProto, slot: int, rank: int) -> Shape:
        if node.op_type not in _BROADCASTS | {"Concat", "Conv", "Gemm", "MatMul"}:
            return ()
        other = list(self._shape(operand(node, 1 - slot)) or ())
        if node.op_type in _BROADCASTS:
            sizes = other if any(other) else self.declared(node.output[0]) or ()
            return tuple(None if size == 1 else size for size in sizes)
        if node.op_type == "Concat":
            axis = int_attribute(node, "axis", 0) % (len(other) or 1)
            return tuple(None if place == axis else size for place, size in enumerate(other))
        if slot == 1 or len(other) < 2:
            return ()
        if node.op_type == "Conv":
            channels = other[1] and other[1] * int_attribute(node, "group", 1)
            return (channels, *[None] * (rank - 2))
        return (other[-1 if int_attribute(node, "transB", 0) else -2],)

    def _copies(self, tensor: str) -> Iterator[str]:
        """Yield a tensor, and a line of later ones that have its shape."""
        for _ in range(_LONGEST_DETOUR):
            yield tensor
            uses = self.graph.uses(tensor)[:_LONGEST_DETOUR]
            node = next((node for node, slot in uses if self._keeps_shape(node, slot)), None)
            if node is None:
                return
            tensor = node.output[0]

    def _keeps_shape(self, node: NodeProto, slot: int) -> bool:
        if node.op_type in _BROADCASTS and node.output and slot < 2:
            return self._shape(operand(node, 1 - slot)) in ((), (1,))
        return node.op_type in _KEEPS_SHAPE and slot == 0 and bool(node.output)

    @cached_property
    def _walk(self) -> Walk:
        return walk(self.graph, self._shapes, self._known)

    @cached_property
    def _dims(self) -> dict[str, int]:
        return {
            dim: size
            for name, shape in self._shapes.items()
            for dim, size in zip(self.inputs[name].dims or (), shape, strict=False)
            if isinstance(dim, str)
        }
