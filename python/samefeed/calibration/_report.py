"""What `calibrate` returns, and what it warns of."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from samefeed.calibration._accuracy import OutputError
from samefeed.calibration._layers import EXPECTED, IN_SUBGRAPH
from samefeed.calibration._speed import Speed

_LARGE_ERROR = 0.1
_NEGLIGIBLE_ERROR = 0.01
_SLOWER = 0.9
_MIN_TIMED_MS = 1.0  # a shorter run is mostly the call


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` did.

    Attributes:
        rows: How many were calibrated on.
        rows_aside: How many others the errors were measured on. If 0, there were no others.
        layers: The names of the nodes that now run in INT8.
        errors: For each of the model's outputs.
        target: "tensorrt" or "cpu".
        float_layers: The names of the other nodes that multiply matrices or convolve.
        float_reasons: Why each of those stays float.
        int8_share: Of the multiply-adds. Those inside If, Loop and Scan are not counted.
        smoothed: The strength of each layer's smoothing, if it has any.
        bias_corrected: The layers whose bias was corrected.
        sensitivity: With `max_error`, the error of each layer alone in INT8, largest first.
        float32_nodes: With `float_dtype`, the nodes whose values overflow it, or that lack it.
        speed: Against the float model, on this machine.
    """

    rows: int
    rows_aside: int
    layers: list[str]
    errors: dict[str, OutputError]
    target: str
    float_layers: list[str]
    float_reasons: dict[str, str]
    int8_share: float
    smoothed: dict[str, float]
    bias_corrected: list[str]
    sensitivity: dict[str, float]
    float32_nodes: list[str]
    speed: Speed = field(compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What a pickle of version 0.1 did not measure is None."""
        vars(self).update(dict.fromkeys(self.__dataclass_fields__) | {"target": "tensorrt"} | state)


def by_reason(done: Calibration) -> dict[str, list[str]]:
    """The float layers."""
    found = defaultdict(list)
    for name in done.float_layers:
        found[done.float_reasons[name]].append(name)
    return found


def warnings_of(done: Calibration, has_budget: bool, is_real: bool) -> Iterator[str]:
    """The errors on random data mean nothing, so those are judged only if the data `is_real`."""
    total = len(done.layers) + len(done.float_layers)
    for reason, names in by_reason(done).items():
        if reason == IN_SUBGRAPH:
            yield (
                f"{len(names)} of the model's layers are {reason}, so they stay float; the share "
                "of the multiply-adds leaves them out"
            )
        elif reason not in EXPECTED:
            yield f"{len(names)} of {total} layers stay float ({reason}); the first is {names[0]!r}"
    if not done.rows_aside:
        yield (
            "there is too little data to hold any out, so the errors are those of the rows that "
            "were calibrated on"
        )
    if drawn := [name for name, each in done.errors.items() if each.random]:
        yield (
            f"output {drawn[0]!r} depends on the model's own random draws "
            f"({', '.join(done.errors[drawn[0]].random)}); both models were given the same, so the "
            "error leaves those out for as long as their shapes agree"
        )
    if is_real:
        yield from _of_errors(done, has_budget)
    else:
        yield (
            "the scales come from random data, so the result is good for timing only; calibrate on "
            "real data before using its outputs"
        )
    speed = done.speed
    if speed.is_target and speed.speedup < _SLOWER and speed.float_ms > _MIN_TIMED_MS:
        yield (
            f"the INT8 model is slower than the float one here ({speed.int8_ms:.3g} ms against "
            f"{speed.float_ms:.3g}); `samefeed bench --profile` shows where its time goes"
        )


def _of_errors(done: Calibration, has_budget: bool) -> Iterator[str]:
    compared = {name: each for name, each in done.errors.items() if not each.reshaped_rows}
    for name, each in done.errors.items():
        if name not in compared:
            yield (
                f"output {name!r} has another shape in INT8 for {each.reshaped_rows} of "
                f"{each.rows} rows, so its values cannot be compared there; leave the layers that "
                "decide its length in float with --exclude (exclude= in Python)"
            )
    if blank := [name for name, each in compared.items() if each.all_zero]:
        yield (
            f"the float model's output {blank[0]!r} is zero in all the rows measured, or empty, so "
            "its error shows nothing; measure on rows that it responds to, with --eval (eval= in "
            "Python)"
        )
    if any(e.error_on_this_cpu > 2 * e.error + _NEGLIGIBLE_ERROR for e in compared.values()):
        cure = (
            "its INT8 kernels saturate; TensorRT's do not. For a CPU, calibrate with --target cpu "
            "(target= in Python)"
        )
        yield "the error is larger in ONNX Runtime on this CPU" + f", where {cure}" * (
            done.target != "cpu"
        )
    worst = max(compared, key=lambda name: compared[name].error, default=None)
    if worst is not None and compared[worst].error > _LARGE_ERROR and not has_budget:
        yield (
            f"output {worst!r} is off by more than {_LARGE_ERROR:.0%}; --max-error {_LARGE_ERROR} "
            "(max_error= in Python) names the sensitive layers, and leaves them in float"
        )
