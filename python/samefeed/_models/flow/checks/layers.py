"""What layers demand, most of them through their weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from samefeed._models.flow.checks.tensors import broadcast, reaches
from samefeed._models.flow.step import Check, Step


def _matmul(step: Step, weights: int = 1) -> None:
    if step.require_rank(0, 1, or_more=True):
        inner = step.size(weights, -min(2, len(step.shape(weights))))
        step.require_size(0, -1, inner, "features")
        broadcast(step, range(0, weights + 1, weights), skip=2)


def _gemm(step: Step) -> None:
    takes_any_rank = step.operator.opset >= 29
    if (takes_any_rank or step.require_rank(0, 2)) and step.require_rank(1, 2):
        inner = step.size(1, step.attribute("transB", 0))
        step.require_size(0, -1 - step.attribute("transA", 0), inner, "features")
        if len(step.shape(2)) == 2 and step.size(2, 0) != 1:
            step.require_size(0, step.attribute("transA", 0), step.size(2, 0), "rows")
        if step.size(2, -1) != 1:
            step.require_size(2, -1, step.size(1, 1 - step.attribute("transB", 0)), "biases")


def _spans(step: Step, kernel: Sequence[int | None]) -> Iterator[tuple[int, int, int]]:
    """Yield each spatial axis, the size that one window takes along it, and the stride."""
    rank = len(kernel)
    pads = step.attribute("pads") or [0] * 2 * rank
    dilations = step.attribute("dilations") or [1] * rank
    strides = step.attribute("strides") or [1] * rank
    for axis, width in enumerate(kernel):
        least = ((width or 1) - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + rank]
        yield 2 + axis, least, strides[axis]


def _window(step: Step, kernel: list[int | None], pools: bool = False) -> None:
    if step.attribute("auto_pad", b"").startswith(b"SAME") or step.attribute("ceil_mode"):
        return
    for axis, least, stride in _spans(step, kernel):
        step.require_at_least(axis, least - (stride - 1 if pools else 0))


def _conv(step: Step, weights: int = 1) -> None:
    shape = step.shape(weights)
    if len(shape) > 2 and step.require_rank(0, len(shape)):
        step.require_size(0, 1, shape[1] and shape[1] * step.attribute("group", 1), "channels")
        _window(step, list(shape[2:]))


def _deformable(step: Step) -> None:
    """There is an offset along each axis, and a mask, for each weight at each place."""
    _conv(step)
    kernel = step.shape(1)[2:]
    taps = step.attribute("offset_group", 1) * math.prod(width or 1 for width in kernel)
    for slot, channels in ((2, taps * len(kernel)), (4, taps)):
        step.require_size(slot, 0, step.size(0, 0), "rows")
        step.require_size(slot, 1, channels, "channels")
        for axis, least, stride in _spans(step, kernel):
            size = step.size(0, axis)
            step.require_size(slot, axis, size and (size - least) // stride + 1)


def _conv_transpose(step: Step) -> None:
    if step.shape(1) and step.require_rank(0, len(step.shape(1))):
        step.require_size(0, 1, step.size(1, 0), "channels")


def _pool(step: Step) -> None:
    kernel = step.attribute("kernel_shape", [])
    if step.require_rank(0, len(kernel) + 2):
        _window(step, kernel, pools=True)


def _per_channel(step: Step) -> None:
    if step.require_rank(0, 2, or_more=True):
        step.require_size(0, 1, step.size(1, 0), "channels")


def _layer_norm(step: Step) -> None:
    if step.size(1, -1) != 1 and len(step.shape(1)) == 1 and step.attribute("axis", -1) == -1:
        step.require_size(0, -1, step.size(1, -1), "features")


def _recurrent(step: Step) -> None:
    if not step.require_rank(0, 3):
        return
    batch_axis = 1 - step.attribute("layout", 0)
    rows = step.size(0, batch_axis)
    step.require_size(0, 2, step.size(1, 2), "features")
    if step.require_rank(4, 1):
        step.require_size(4, 0, rows, "sequence lengths")
    for state in (5, 6):
        if step.require_rank(state, 3):
            step.require_size(state, batch_axis, rows, "rows of state")
            step.require_size(state, 1 - batch_axis, step.size(1, 0), "directions")
            step.require_size(state, 2, step.size(2, 2), "hidden units")


def _stft(step: Step) -> None:
    step.require_at_least(1, step.size(2, 0) or (step.ints(3) or [0])[0])


def _per_axis_scale(step: Step) -> None:
    if len(step.shape(1)) == 1 and step.size(1, 0) != 1 and not step.attribute("block_size"):
        step.require_size(0, step.attribute("axis", 1), step.size(1, 0), "channels")


def _group_norm(step: Step) -> None:
    if step.operator.opset >= 21:
        _per_channel(step)
    else:
        step.require_multiple(1, step.attribute("num_groups"))


def _linear_model(step: Step) -> None:
    outputs = len(step.attribute("intercepts", [])) or step.attribute("targets", 1)
    step.require_size(0, -1, len(step.attribute("coefficients")) // outputs, "features")


def _one_a_feature(step: Step, attribute: str) -> None:
    if len(listed := step.attribute(attribute, [])) > 1:
        step.require_size(0, -1, len(listed), "features")


def _support_vectors(step: Step) -> None:
    count = step.attribute("n_supports") or sum(step.attribute("vectors_per_class", []))
    if count:
        step.require_size(0, -1, len(step.attribute("support_vectors")) // count, "features")
    else:  # A linear one has a row of coefficients for each class.
        labels = step.attribute("classlabels_ints") or step.attribute("classlabels_strings", [0])
        step.require_size(0, -1, len(step.attribute("coefficients")) // len(labels), "features")


def _skip_layer_norm(step: Step) -> None:
    step.require_size(0, -1, step.size(2, 0), "features")
    for axis in (-1, -2):
        step.require_size(1, axis, step.size(0, axis))


def _rotary(step: Step) -> None:
    if step.operator.node.domain == "com.microsoft":
        return
    slots = (3,) if step.has(3) else (1, 2)
    for slot in slots:
        step.require_size(slot, 0, step.size(0, 0), "rows")
        step.require_size(slot, 1, step.size(0, -2), "positions")
    if step.has(3):
        length, rows = step.size(0, -2), step.size(1, 0)
        step.demand(length, rows, "reads {got} rows of {needed}", (length or 0) <= (rows or 0))
        reaches(step, step.tensor(3).value, rows)


def _trees(step: Step) -> None:
    step.require_at_least(-1, max(step.attribute("nodes_featureids")) + 1)


def _attention(step: Step) -> None:
    if step.operator.node.domain == "com.microsoft":
        step.require_size(0, -1, step.size(1, 0), "features")
        if len(step.shape(3)) == 2 and not step.has(4):
            step.require_size(3, 0, step.size(0, 0), "rows")
            step.require_size(3, 1, step.size(0, 1), "tokens")
        return
    for slot in (1, 2, 4, 5):
        step.require_size(slot, 0, step.size(0, 0), "rows")
    step.require_size(2, -2, step.size(1, -2), "values")
    step.require_size(5, -2, step.size(4, -2), "past values")


def _embed_layer_norm(step: Step) -> None:
    for slot in (1, 7):
        for axis in (0, 1):
            step.require_size(slot, axis, step.size(0, axis))
    length, rows = step.size(0, 1), step.size(3, 0)
    step.demand(length, rows, "reads {got} rows of {needed}", (length or 0) <= (rows or 0))


CHECKS: dict[str, Check] = {
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv"), _conv),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _per_channel),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embed_layer_norm),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _per_axis_scale),
    **dict.fromkeys(("LinearClassifier", "LinearRegressor"), _linear_model),
    **dict.fromkeys(("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"), _trees),
    **dict.fromkeys(("SVMClassifier", "SVMRegressor"), _support_vectors),
    **dict.fromkeys(
        ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_layer_norm
    ),
    "Attention": _attention,
    "ConvTranspose": _conv_transpose,
    "DeformConv": _deformable,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "Imputer": partial(_one_a_feature, attribute="imputed_value_floats"),
    "MatMulNBits": lambda step: step.require_size(0, -1, step.attribute("K"), "features"),
    "QLinearConv": partial(_conv, weights=3),
    "QLinearMatMul": partial(_matmul, weights=3),
    "RotaryEmbedding": _rotary,
    "STFT": _stft,
    "Scaler": partial(_one_a_feature, attribute="scale"),
}
