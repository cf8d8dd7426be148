"""The shapes that an input's role fixes, where the model declares none or a dynamic one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from samefeed._models.graph import Graph, ints_attribute, operand
from samefeed._models.signature import Input
from samefeed._models.values.operators.axes import REDUCTIONS
from samefeed._models.values.operators.table import Key, each, find

if TYPE_CHECKING:
    from onnx import NodeProto

_Role = Callable[[Graph, "NodeProto"], tuple[int, ...] | None]


def role_shapes(graph: Graph, inputs: Sequence[Input]) -> dict[str, tuple[int, ...]]:
    """Return the whole shape of each input whose role fixes what its declaration leaves open."""
    found = {}
    for source in inputs:
        if source.dims is None or (len(source.dims) == 1 and source.dynamic_axes()):
            shape = _role_shape(graph, source.name)
            if shape is not None:
                found[source.name] = shape if source.dims is None else shape or (1,)
    return found


def _role_shape(graph: Graph, name: str) -> tuple[int, ...] | None:
    tensors = [name]
    for tensor in tensors:
        for node, slot in graph.uses(tensor):
            if node.op_type in ("Cast", "Identity") and len(tensors) < _MOST_COPIES:
                tensors += node.output
            elif (role := find(_ROLES, node, slot)) and (shape := role(graph, node)) is not None:
                return shape
    return None


def _rank(graph: Graph, tensor: str) -> int | None:
    shape = graph.shape(tensor)
    return None if shape is None else len(shape)


def _ranks(graph: Graph, node: NodeProto) -> tuple[int | None, int | None]:
    return _rank(graph, operand(node, 0)), _rank(graph, node.output[0]) if node.output else None


def _length(graph: Graph, node: NodeProto, *slots: int) -> int | None:
    """Return the length of the first of some operands that has a fixed one."""
    shapes = (graph.shape(operand(node, slot)) or [""] for slot in slots)
    return next((shape[0] for shape in shapes if isinstance(shape[0], int) and shape[0] > 0), None)


def _fixed(*shape: int) -> _Role:
    return lambda graph, node: shape


def _of_result(graph: Graph, node: NodeProto) -> tuple[int, ...]:
    data, result = _ranks(graph, node)
    is_data = node.op_type != "ConstantOfShape"
    return (result or (data if is_data else None) or 2,)


def _per_axis(times: int = 1, *fellows: int) -> _Role:
    """One number, or two, for each axis of the data, or for each that the node names."""

    def role(graph: Graph, node: NodeProto) -> tuple[int, ...] | None:
        data, result = _ranks(graph, node)
        axes = len(ints_attribute(node, "axes")) or _length(graph, node, *fellows) or data or result
        return (times * axes,) if axes else None

    return role


def _padded_axes(graph: Graph, node: NodeProto) -> tuple[int, ...] | None:
    pads = _length(graph, node, 1)
    return (pads // 2,) if pads else _per_axis()(graph, node)


def _region(graph: Graph, node: NodeProto) -> tuple[int, ...] | None:
    return _per_axis(1 if len(node.input) == 2 else 2)(graph, node)


def _changed_axes(graph: Graph, node: NodeProto) -> tuple[int, ...]:
    before, after = (graph.shape(name) for name in (operand(node, 0), *node.output[:1]))
    if before is None or after is None:
        return (1,)
    if len(before) != len(after):
        return (abs(len(before) - len(after)),)
    return (sum(new == 1 != old for old, new in zip(before, after, strict=True)) or 1,)


_MOST_COPIES = 16
_SCALAR = _fixed()
_ROLES: dict[Key, _Role] = {
    **each("Expand Reshape", 1, _of_result),
    **each("CenterCropPad Tile Upsample", 1, _per_axis()),
    **each(f"Squeeze Unsqueeze {REDUCTIONS}", 1, _changed_axes),
    **each("BlackmanWindow HammingWindow HannWindow If Loop Range", 0, _SCALAR),
    **each("Clip CumProd CumSum DFT Dropout Loop OneHot Range STFT Trilu", 1, _SCALAR),
    **each("Clip DFT Dropout NonMaxSuppression Range", 2, _SCALAR),
    **each("NonMaxSuppression STFT", 3, _SCALAR),
    **{("Slice", slot): _per_axis(1, 1, 2, 3, 4) for slot in (1, 2, 3, 4)},
    **{("MelWeightMatrix", slot): _SCALAR for slot in range(5)},
    ("NonMaxSuppression", 4): _SCALAR,
    ("ConstantOfShape", 0): _of_result,
    ("MaxUnpool", 2): _per_axis(),
    ("AffineGrid", 1): lambda graph, node: (_ranks(graph, node)[1] or 4,),
    ("Resize", 1): _region,
    ("Resize", 2): _per_axis(),
    ("Resize", 3): _per_axis(),
    ("Pad", 1): _per_axis(2, 3),
    ("Pad", 2): _SCALAR,
    ("Pad", 3): _padded_axes,
    ("Split", 1): lambda graph, node: (len(node.output),),
    ("TopK", 1): _fixed(1),
    ("OneHot", 2): _fixed(2),
    ("CropAndResize", 3): _fixed(2),
    ("GroupQueryAttention", 6): _SCALAR,
}
