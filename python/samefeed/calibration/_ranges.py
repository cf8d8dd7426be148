"""Runs the float model, a batch at a time, to find the range of each activation."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from samefeed._dtypes import Array
from samefeed._extras import require
from samefeed.calibration._graphs import namer, prune, set_nodes
from samefeed.calibration._preparing import Layer
from samefeed.calibration._rows import Rows, Step
from samefeed.calibration._thresholds import Bins, Magnitudes
from samefeed.calibration._workshop import Workshop

if TYPE_CHECKING:
    from onnx import ModelProto

METHODS = ("minmax", "entropy", "percentile")
# Entropy's bins end at this multiple of this percentile, or one far outlier would make them all
# too coarse for the other values.
_REACH, _BULK = 8, 99.9
_FAR_OUTLIER = 4  # times the threshold


def find_ranges(
    model: ModelProto,
    layers: list[Layer],
    rows: Rows,
    method: str,
    percentile: float,
    workshop: Workshop,
) -> dict[str, float]:
    """The largest magnitude that INT8 is to hold. It is 0 for a tensor that was always zero."""
    tensors = list(dict.fromkeys(layer.activation for layer in layers))
    largest, ranges = _survey(_Probe(model, tensors, workshop), rows, method, percentile)
    far = {name: top for name, top in ranges.items() if largest[name] > _FAR_OUTLIER * top}
    if not far or len(tensors) == 1:
        return ranges
    # One far outlier spreads into many values of later layers, where it is no longer rare. The
    # quantized model clips it before that, so look again at what those layers will really get.
    probe = _Probe(_clipping(model, layers, far), tensors, workshop)
    return _survey(probe, rows, method, percentile, " again, with outliers clipped")[1]


def _survey(
    probe: _Probe, rows: Rows, method: str, percentile: float, remark: str = ""
) -> tuple[dict[str, float], dict[str, float]]:
    """Each tensor's largest magnitude, and its threshold."""
    largest = dict.fromkeys(probe.tensors, 0.0)
    counted = {name: Magnitudes() for name in largest if method != "minmax"}
    for step in rows.for_calibration(f"Finding ranges{remark}"):
        for name, magnitudes in probe.magnitudes(step):
            top = float(magnitudes.max(initial=0))
            if not np.isfinite(top):
                raise _not_finite(name, step)
            largest[name] = max(largest[name], top)
            if counted:
                counted[name].add(magnitudes)
    if method == "minmax":
        return largest, largest

    def bounded(times: int, percent: float) -> dict[str, float]:
        live = ((name, top) for name, top in largest.items() if top > 0)
        return {name: min(top, times * counted[name].percentile(percent)) for name, top in live}

    if method == "percentile":
        return largest, largest | bounded(1, percentile)
    bins = {name: Bins(top) for name, top in bounded(_REACH, _BULK).items()}
    for step in rows.for_calibration(f"Counting values{remark}"):
        for name, magnitudes in probe.magnitudes(step):
            if name in bins:
                bins[name].add(magnitudes)
    return largest, largest | {name: each.least_divergent() for name, each in bins.items()}


def _clipping(model: ModelProto, layers: list[Layer], bounds: dict[str, float]) -> ModelProto:
    """A copy whose layers get these tensors clipped."""
    helper, clipping = require("onnx").helper, copy.deepcopy(model)
    graph, fresh = clipping.graph, namer(model.graph)
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    layer_at = {layer.output: layer for layer in layers if layer.activation in bounds}
    nodes = []
    for node in graph.node:
        if (layer := layer_at.get(next(iter(node.output), ""))) is not None:
            name, ends = layer.activation, [fresh("low"), fresh("high")]
            for end, bound in zip(ends, (-bounds[name], bounds[name]), strict=True):
                graph.initializer.append(helper.make_tensor(end, types[layer.weight], [], [bound]))
            nodes.append(helper.make_node("Clip", [name, *ends], [fresh("clipped")]))
            node.input[list(node.input).index(name)] = nodes[-1].output[0]
        nodes.append(node)
    set_nodes(graph, nodes)
    return clipping


class _Probe:
    """The model, with the activations as its outputs."""

    def __init__(self, model: ModelProto, tensors: list[str], workshop: Workshop) -> None:
        inputs = {value.name for value in model.graph.input}
        self.tensors, self._computed = tensors, [name for name in tensors if name not in inputs]
        if self._computed:
            probe = copy.deepcopy(model)
            del probe.graph.output[:]
            for name in self._computed:
                probe.graph.output.add(name=name)
            prune(probe.graph)
            self._session = workshop.session(probe, "the model")

    def magnitudes(self, step: Step) -> Iterator[tuple[str, Array]]:
        values = step.inputs | (self._session.run(self._computed, step) if self._computed else {})
        for name in self.tensors:
            yield name, np.abs(values.pop(name).ravel(), dtype=np.float32)


def _not_finite(tensor: str, step: Step) -> ValueError:
    floats = (name for name, array in step.inputs.items() if array.dtype.kind == "f")
    if faulty := [name for name in floats if not np.isfinite(step.inputs[name]).all()]:
        return ValueError(
            f"the data for input {faulty[0]!r} holds NaN or infinity in {step.place()}, so "
            f"{tensor!r} has no range; remove or repair such rows"
        )
    return ValueError(
        f"the float model itself makes NaN or infinity in {tensor!r} on {step.place()}; check that "
        "the data is scaled as it was in training"
    )
