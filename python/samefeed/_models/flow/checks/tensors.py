"""What operators demand that combine, cut, move and index tensors."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from samefeed._models.flow.step import Check, Step


def broadcast(step: Step, slots: range | None = None, skip: int = 0) -> None:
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


def _gather(step: Step) -> None:
    reaches(step, step.tensor(1).value, step.size(0, step.attribute("axis", 0)))


def reaches(step: Step, indices: NDArray[Any] | None, rows: int | None) -> None:
    if indices is not None and indices.size and rows is not None:
        reach = max(int(indices.max()) + 1, -int(indices.min()))
        step.demand(reach, rows, "reads {got} rows of {needed}", reach <= rows)


def _squeeze(step: Step) -> None:
    for axis in step.ints(1, "axes") or ():
        step.require_size(0, axis, 1)


def _slice(step: Step) -> None:
    """A cut beyond the end is legal, but what is computed from nothing is seldom finite."""
    starts, ends = step.ints(1, "starts"), step.ints(2, "ends")
    if not starts or not ends or step.operator.is_only_joined or step.tensor(0).value is not None:
        return
    axes = step.ints(3, "axes") if step.has(3) else step.attribute("axes", range(len(starts)))
    strides = step.ints(4) if step.has(4) else [1] * len(starts)
    for axis, start, end, stride in zip(axes or (), starts, ends, strides or (), strict=False):
        size, cut = step.size(0, axis), slice(start, end, stride)
        # Keep as much as is skipped, unless the cut says how much it keeps.
        skipped = max(start, 0) + max(-end, 0) if stride > 0 else max(-start, 0) + max(end, 0)
        stated = max(abs(start), abs(end))
        needed = stated if skipped < stated <= 4 * skipped else 2 * skipped
        is_fine = bool(range(size or 0)[cut]) or needed <= (size or 0) or not range(needed)[cut]
        step.wish(size, needed, f"keeps nothing of {{got}} along axis {axis}", is_fine)


def _split(step: Step) -> None:
    axis = step.attribute("axis", 0)
    if parts := step.ints(1, "split"):
        step.require_size(0, axis, sum(parts))
    elif not step.has(1) and not step.attribute("num_outputs"):
        step.require_multiple(axis, len(step.operator.outputs))


def _space_to_depth(step: Step) -> None:
    if step.require_rank(0, 4):
        for axis in (2, 3):
            step.require_multiple(axis, step.attribute("blocksize"))


def _depth_to_space(step: Step) -> None:
    if step.require_rank(0, 4):
        step.require_multiple(1, step.attribute("blocksize") ** 2)


def _transpose(step: Step) -> None:
    if order := step.attribute("perm"):
        step.require_rank(0, len(order))


def _pad(step: Step) -> None:
    pads = step.ints(1, "pads")
    if pads and not step.has(3) and step.require_rank(0, rank := len(pads) // 2):
        for axis, sides in enumerate(zip(pads[:rank], pads[rank:], strict=False)):
            if step.attribute("mode") == b"reflect":
                step.require_at_least(axis, max(sides) + 1)
            if sum(sides) < 0:
                size, cropped = step.size(0, axis), -sum(sides)
                wording = f"crops {cropped} of {{got}} along axis {axis}"
                step.demand(size, 2 * cropped, wording, (size or 0) >= cropped)


def _top_k(step: Step) -> None:
    for count in step.ints(1) or [step.attribute("k", 0)]:
        step.require_at_least(step.attribute("axis", -1), count)


def _einsum(step: Step) -> None:
    sizes: dict[str, int] = {}
    terms = step.attribute("equation").decode().replace(" ", "").partition("->")[0].split(",")
    for slot, term in enumerate(terms):
        if "." not in term and step.require_rank(slot, len(term)):
            for axis, (letter, size) in enumerate(zip(term, step.shape(slot), strict=False)):
                if size is not None and size != 1:
                    step.require_size(slot, axis, sizes.setdefault(letter, size))


def _same_rows(step: Step) -> None:
    step.require_size(1, 0, step.size(0, 0), "rows")


def _loss(step: Step) -> None:
    """ONNX Runtime does not compare labels with their scores: it reads past the end."""
    _same_rows(step)
    for axis in range(1, len(step.shape(1))):
        step.require_size(1, axis, step.size(0, axis + 1))
    step.require_size(2, 0, step.size(0, 1), "class weights")


def _grid_sample(step: Step) -> None:
    _same_rows(step)
    step.require_size(1, -1, len(step.shape(1)) - 2, "coordinates")


def _regions(step: Step) -> None:
    step.require_size(1, 1, 4, "coordinates")
    step.require_size(2, 0, step.size(1, 0), "regions")


def _suppression(step: Step) -> None:
    _same_rows(step)
    step.require_size(0, 2, 4, "coordinates")
    step.require_size(1, 2, step.size(0, 1), "boxes")


def _coordinates(step: Step) -> None:
    """Check what GatherND and ScatterND share: the leading axes, and places that are known."""
    shared, places = step.attribute("batch_dims", 0), step.tensor(1).value
    for axis in range(shared):
        step.require_size(1, axis, step.size(0, axis))
    if step.shape(0):
        count, most = step.size(1, -1), len(step.shape(0)) - shared
        step.demand(count, most, "takes {needed} coordinates, not {got}", (count or 0) <= most)
    if places is not None and places.size:
        for column in range(places.shape[-1]):
            reaches(step, places[..., column], step.size(0, shared + column))


def _scatter_nd(step: Step) -> None:
    _coordinates(step)
    if step.shape(0) and (count := step.size(1, -1)) is not None:
        needed = (*step.shape(1)[:-1], *step.shape(0)[count:])
        if step.require_rank(2, len(needed)):
            for axis, size in enumerate(needed):
                step.require_size(2, axis, size)


def _unpool(step: Step) -> None:
    for axis, size in enumerate(step.shape(0)):
        step.require_size(1, axis, size)


def _square(step: Step) -> None:
    step.require_size(0, -1, step.size(0, -2), "columns")


def _scatter_elements(step: Step) -> None:
    _gather(step)
    for axis in range(len(step.shape(1))):
        step.require_size(2, axis, step.size(1, axis))
        if axis != step.attribute("axis", 0) % len(step.shape(1)):
            step.require_at_least(axis, step.size(1, axis) or 0)


def _gather_elements(step: Step) -> None:
    _gather(step)
    for axis in range(len(step.shape(1))):
        if axis != step.attribute("axis", 0) % len(step.shape(1)):
            step.require_at_least(axis, step.size(1, axis) or 0)


def _reverse_sequence(step: Step) -> None:
    step.require_size(1, 0, step.size(0, step.attribute("batch_axis", 1)), "sequence lengths")


_ELEMENTWISE = (
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "PRelu",
    "Pow", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip
CHECKS: dict[str, Check] = {
    **dict.fromkeys(_ELEMENTWISE, broadcast),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _loss),
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Det": _square,
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _coordinates,
    "GridSample": _grid_sample,
    "MaxUnpool": _unpool,
    "NonMaxSuppression": _suppression,
    "Pad": _pad,
    "ReverseSequence": _reverse_sequence,
    "RoiAlign": _regions,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "TopK": _top_k,
    "Transpose": _transpose,
}
