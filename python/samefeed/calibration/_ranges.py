"""Runs the float model, a batch at a time, to find the range of each activation."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from samefeed._dtypes import Array
from samefeed.calibration._graphs import prune
from samefeed.calibration._rows import Rows, Step
from samefeed.calibration._thresholds import Bins, Magnitudes
from samefeed.calibration._workshop import Workshop

if TYPE_CHECKING:
    from onnx import ModelProto

METHODS = ("minmax", "entropy", "percentile")
# Entropy's bins end at this multiple of this percentile, or one far outlier would make them all
# too coarse for the other values.
_REACH, _BULK = 8, 99.9


def find_ranges(
    model: ModelProto,
    tensors: list[str],
    rows: Rows,
    method: str,
    percentile: float,
    workshop: Workshop,
) -> dict[str, float]:
    """The largest magnitude that INT8 is to hold. It is 0 for a tensor that was always zero."""
    probe = _Probe(model, tensors, workshop)
    largest = dict.fromkeys(tensors, 0.0)
    counted = {name: Magnitudes() for name in tensors if method != "minmax"}
    for step in rows.for_calibration("Finding ranges"):
        for name, magnitudes in probe.magnitudes(step):
            top = float(magnitudes.max(initial=0))
            if not np.isfinite(top):
                raise _not_finite(name, step)
            largest[name] = max(largest[name], top)
            if counted:
                counted[name].add(magnitudes)
    if method == "minmax":
        return largest

    live = {name: top for name, top in largest.items() if top > 0}
    if method == "percentile":
        return largest | {n: min(top, counted[n].percentile(percentile)) for n, top in live.items()}
    bins = {n: Bins(min(top, _REACH * counted.pop(n).percentile(_BULK))) for n, top in live.items()}
    for step in rows.for_calibration("Counting values"):
        for name, magnitudes in probe.magnitudes(step):
            if name in bins:
                bins[name].add(magnitudes)
    return largest | {name: each.least_divergent() for name, each in bins.items()}


class _Probe:
    """The model, with the activations as its outputs."""

    def __init__(self, model: ModelProto, tensors: list[str], workshop: Workshop) -> None:
        inputs = {value.name for value in model.graph.input}
        self._tensors, self._computed = tensors, [name for name in tensors if name not in inputs]
        if self._computed:
            probe = copy.deepcopy(model)
            del probe.graph.output[:]
            for name in self._computed:
                probe.graph.output.add(name=name)
            prune(probe.graph)
            self._session = workshop.session(probe, "the model")

    def magnitudes(self, step: Step) -> Iterator[tuple[str, Array]]:
        values = step.inputs | (self._session.run(self._computed, step) if self._computed else {})
        for name in self._tensors:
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
