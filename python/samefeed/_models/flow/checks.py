"""What operators demand of the sizes that reach them. To cover another, add a line to `CHECKS`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from samefeed._models.flow.step import Step

Check = Callable[[Step], None]


def _broadcast(step: Step, slots: range | None = None, skip: int = 0) -> None:
    if step.attribute("broadcast"):  # Before opset 7, axes did not line up from the right.
        return
    shapes = {slot: step.shape(slot) for slot in slots or range(len(step.inputs))}
    for axis in range(-max(map(len, shapes.values())), -skip):
        sizes = {slot: shape[axis] for slot, shape in shapes.items() if len(shape) >= -axis}
        wide = {slot: size for slot, size in sizes.items() if size is not None and size != 1}
        first, *others = [*wide.values()] or [1]
        other = next((size for size in others if size != first), first)
        if not step.demand(first, other, "cannot broadcast {got} against {needed}"):
            for slot in wide:
                step.resize(slot, axis, max(wide.values()))


def _concat(step: Step) -> None:
    rank = len(step.shape(0))
    # Runtimes pass over the empty vector with which exporters start a cache.
    if not rank or (0,) in (tensor.shape for tensor in step.inputs):
        return
    for slot in range(1, len(step.inputs)):
        if step.require_rank(slot, rank):
            for axis in range(rank):
                if axis != step.attribute("axis", 1) % rank:
                    step.require_size(slot, axis, step.size(0, axis))


def _matmul(step: Step, weights: int = 1) -> None:
    if step.require_rank(0, 1, or_more=True):
        inner = step.size(weights, -min(2, len(step.shape(weights))))
        step.require_size(0, -1, inner, "features")
        _broadcast(step, range(0, weights + 1, weights), skip=2)


def _gemm(step: Step) -> None:
    takes_any_rank = step.operator.opset >= 29
    if (takes_any_rank or step.require_rank(0, 2)) and step.require_rank(1, 2):
        inner = step.size(1, step.attribute("transB", 0))
        step.require_size(0, -1 - step.attribute("transA", 0), inner, "features")


def _window(step: Step, kernel: list[int | None], pools: bool = False) -> None:
    if step.attribute("auto_pad", b"").startswith(b"SAME") or step.attribute("ceil_mode"):
        return
    rank = len(kernel)
    pads = step.attribute("pads") or [0] * 2 * rank
    dilations = step.attribute("dilations") or [1] * rank
    strides = step.attribute("strides") or [1] * rank
    for axis, width in enumerate(kernel):
        least = ((width or 1) - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + rank]
        _at_least(step, 2 + axis, least - (strides[axis] - 1 if pools else 0))


def _at_least(step: Step, axis: int, least: int) -> None:
    size = step.size(0, axis)
    wording = f"needs at least {{needed}} along axis {axis}, not {{got}}"
    if not step.demand(size, least, wording, (size or 0) >= least):
        step.resize(0, axis, least)


def _conv(step: Step, weights: int = 1) -> None:
    shape = step.shape(weights)
    if len(shape) > 2 and step.require_rank(0, len(shape)):
        step.require_size(0, 1, shape[1] and shape[1] * step.attribute("group", 1), "channels")
        _window(step, list(shape[2:]))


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


def _gather(step: Step) -> None:
    indices, rows = step.tensor(1).value, step.size(0, step.attribute("axis", 0))
    if indices is not None and indices.size and rows is not None:
        reach = max(int(indices.max()) + 1, -int(indices.min()))
        step.demand(reach, rows, "reads {got} rows of {needed}", reach <= rows)


def _squeeze(step: Step) -> None:
    for axis in step.ints(1, "axes") or ():
        step.require_size(0, axis, 1)


def _split(step: Step) -> None:
    axis = step.attribute("axis", 0)
    if parts := step.ints(1, "split"):
        step.require_size(0, axis, sum(parts))
    elif not step.has(1) and not step.attribute("num_outputs"):
        _multiple(step, axis, len(step.operator.outputs))


def _multiple(step: Step, axis: int, factor: int) -> None:
    size = step.size(0, axis)
    step.require_size(0, axis, size and math.ceil(size / factor) * factor)


def _space_to_depth(step: Step) -> None:
    if step.require_rank(0, 4):
        for axis in (2, 3):
            _multiple(step, axis, step.attribute("blocksize"))


def _depth_to_space(step: Step) -> None:
    if step.require_rank(0, 4):
        _multiple(step, 1, step.attribute("blocksize") ** 2)


def _transpose(step: Step) -> None:
    if order := step.attribute("perm"):
        step.require_rank(0, len(order))


def _pad(step: Step) -> None:
    pads = step.ints(1, "pads")
    if pads and not step.has(3) and step.require_rank(0, rank := len(pads) // 2):
        for axis in range(rank if step.attribute("mode") == b"reflect" else 0):
            _at_least(step, axis, max(pads[axis], pads[axis + rank]) + 1)


def _top_k(step: Step) -> None:
    for count in step.ints(1) or [step.attribute("k", 0)]:
        _at_least(step, step.attribute("axis", -1), count)


def _stft(step: Step) -> None:
    _at_least(step, 1, step.size(2, 0) or (step.ints(3) or [0])[0])


def _einsum(step: Step) -> None:
    sizes: dict[str, int] = {}
    terms = step.attribute("equation").decode().replace(" ", "").partition("->")[0].split(",")
    for slot, term in enumerate(terms):
        if "." not in term and step.require_rank(slot, len(term)):
            for axis, (letter, size) in enumerate(zip(term, step.shape(slot), strict=False)):
                if size is not None and size != 1:
                    step.require_size(slot, axis, sizes.setdefault(letter, size))


def _same_rows(step: Step) -> None:
    """Scores and their labels, or an image and its sampling grid."""
    step.require_size(1, 0, step.size(0, 0), "rows")


def _attention(step: Step) -> None:
    if step.operator.node.domain == "com.microsoft":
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


ELEMENTWISE = (
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "PRelu",
    "Pow", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip
CHECKS: dict[str, Check] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv", "FusedConv"), _conv),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _per_channel),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embed_layer_norm),
    **dict.fromkeys(
        ("GridSample", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _same_rows
    ),
    "Attention": _attention,
    "Concat": _concat,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMulNBits": lambda step: step.require_size(0, -1, step.attribute("K"), "features"),
    "Pad": _pad,
    "QLinearConv": partial(_conv, weights=3),
    "QLinearMatMul": partial(_matmul, weights=3),
    "STFT": _stft,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "TopK": _top_k,
    "Transpose": _transpose,
}
