"""The shapes of an operator's outputs: ONNX's inference, and rules where that falls short."""

from __future__ import annotations

import math
from collections.abc import Callable

from samefeed._extras import require
from samefeed._models.flow.step import FLOAT, INT32, Step, Tensor
from samefeed._models.signature import declared_dims

_LONGEST_OPERAND = 64  # No operand that sets a shape is longer.


class Inference:
    """ONNX's own inference, a node at a time. Answers are kept, since layers repeat."""

    def __init__(self) -> None:
        self._onnx = require("onnx")
        self._answers: dict[object, list[Tensor]] = {}

    def __call__(self, step: Step) -> list[Tensor]:
        if (rule := _RULES.get(step.operator.type)) and (outputs := rule(step)):
            return outputs
        inputs = [
            each if each.value is None or each.value.size <= _LONGEST_OPERAND else Tensor(*each[:2])
            for each in step.inputs
        ]
        facts = ((*each[:2], each.value is not None and each.value.tobytes()) for each in inputs)
        key = (step.operator.signature, *facts)
        if key not in self._answers:
            self._answers[key] = self._infer(step, inputs)
        return self._answers[key]

    def _infer(self, step: Step, inputs: list[Tensor]) -> list[Tensor]:
        onnx, operator = self._onnx, step.operator
        named = {name: each for name, each in zip(operator.inputs, inputs, strict=True) if name}
        if not all(each.element for each in named.values()):
            return []
        node, version = operator.node, operator.opset
        if operator.type == "FusedConv":
            node = onnx.helper.make_node("Conv", operator.inputs[:2], operator.outputs)
            kept = (each for each in operator.node.attribute if "activation" not in each.name)
            node.attribute.extend(kept)
            version = 11
        domain = domain_of(node.domain)
        types = {
            name: onnx.helper.make_tensor_type_proto(*each[:2]) for name, each in named.items()
        }
        data = {
            name: onnx.numpy_helper.from_array(each.value)
            for name, each in named.items()
            if each.value is not None
        }
        try:
            schema = onnx.defs.get_schema(node.op_type, version, domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ):
            return []  # Runtimes accept more than ONNX does, so this proves nothing.
        outputs = []
        for name in operator.outputs:
            kind = found.get(name) or onnx.TypeProto()
            dims = declared_dims(kind)
            sizes = (size if isinstance(size, int) and size >= 0 else None for size in dims or ())
            outputs.append(Tensor(kind.tensor_type.elem_type, None if dims is None else (*sizes,)))
        return outputs


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _reshape(step: Step) -> list[Tensor]:
    source, target = step.tensor(0), step.ints(1, "shape")
    if target is None or min(target, default=0) < -1:
        return []
    copies = not step.attribute("allowzero")
    shape = [step.size(0, i) if size == 0 and copies else size for i, size in enumerate(target)]
    count, needed = source.elements, math.prod(size or 0 for size in shape if size != -1)
    if count is None or None in shape:
        return [Tensor(source.element, tuple(None if size == -1 else size for size in shape))]
    if -1 in shape:
        shape[shape.index(-1)] = rest = -(-count // needed) if needed else 0
        needed *= rest
    # A constant target that does not fit most likely holds the sizes that the model was traced at.
    traced = count != needed and step.operator.has_fixed_operand and -1 not in target
    for axis in range(len(shape) if len(shape) == len(step.shape(0)) else min(len(shape), 1)):
        wording = f"needs {{needed}} along axis {axis}, not {{got}}"
        step.demand(step.size(0, axis), shape[axis], wording, not traced)
    if len(step.shape(0)) >= 4 and len(target) == 2 and target[0] == -1:
        _flattens_samples(step, count, shape[1] or 1)
    step.demand(count, needed, "needs {needed} elements, not {got}")
    return [Tensor(source.element, tuple(shape))]


def _flattens_samples(step: Step, count: int, features: int) -> None:
    """`view(-1, 400)` means 400 features a sample, though any multiple of 400 elements runs."""
    sizes = [size or 1 for size in step.shape(0)]
    rest = features
    while len(sizes) > 1 and rest % sizes[-1] == 0:
        rest //= sizes.pop()
    is_aligned = sizes[-1] % rest == 0
    # Rows that straddle samples by chance are no fault, but a search should not settle for them.
    got = None if count % features == 0 and not is_aligned else count // sizes[0]
    step.demand(got, features, "needs {needed} elements a sample, not {got}", is_aligned)


def _expand(step: Step) -> list[Tensor]:
    source, target = step.tensor(0), step.ints(1)
    if target is None or source.shape is None or min(target, default=0) < 0:
        return []
    shape: list[int | None] = [*[1] * (len(source.shape) - len(target)), *target]
    for axis in range(-len(source.shape), 0):
        size, wanted = source.shape[axis], shape[axis]
        step.demand(size, wanted, "cannot broadcast {got} against {needed}", 1 in (size, wanted))
        shape[axis] = size if wanted == 1 else wanted
    return [Tensor(source.element, tuple(shape))]


def _like_input(step: Step) -> list[Tensor]:
    return [Tensor(*step.tensor(0)[:2])] * len(step.operator.outputs)


def _with_features(step: Step, element: int, features: int | None) -> list[Tensor]:
    return [Tensor(element, (*step.shape(0)[:-1], features))] if step.shape(0) else []


def _embedded(step: Step) -> list[Tensor]:
    rows = step.shape(0)
    return [Tensor(FLOAT, (*rows, step.size(2, 1))), Tensor(INT32, rows[:1])] if rows else []


# A rule that returns nothing leaves the node to ONNX. Most are for ONNX Runtime's own operators.
_RULES: dict[str, Callable[[Step], list[Tensor]]] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "MatMulNBits": lambda step: _with_features(step, step.tensor(0).element, step.attribute("N")),
    "EmbedLayerNormalization": _embedded,
    "QEmbedLayerNormalization": _embedded,
    "LayerNormalization": lambda step: _like_input(step) if len(step.operator.outputs) < 2 else [],
    **dict.fromkeys(
        (
            "BiasGelu", "FastGelu", "Gelu", "GroupNormalization", "QuickGelu", "RotaryEmbedding",
            "SimplifiedLayerNormalization", "SkipLayerNormalization",
            "SkipSimplifiedLayerNormalization",
        ),
        _like_input,
    ),
}  # fmt: skip
