"""The timed loop: make a batch, run the model, check what came out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from samefeed._cli.providers import one_line, to_host
from samefeed._device import Device
from samefeed._dtypes import from_onnx

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, IOBinding


class StepError(RuntimeError):
    """The model refused the batch of one step."""

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(f"step {step} failed: {cause}")
        self.step = step


class NotFinite(NamedTuple):
    """A step that gave NaN or infinity, and the first output to hold one."""

    step: int
    output: str


@dataclass
class Timings:
    """Seconds for each timed step, and what went wrong in any step, warm-up included."""

    feed: list[float] = field(default_factory=list)
    run: list[float] = field(default_factory=list)
    not_finite: list[NotFinite] = field(default_factory=list)


def time_steps(
    session: InferenceSession,
    bindings: Iterator[IOBinding],
    device: Device,
    steps: range,
    warmup: int,
    advance: Callable[[], None],
    warmed_up: Callable[[], None],
) -> Timings:
    """Run one binding for each of `steps`, and time all but the first `warmup`.

    `warmed_up` is called before the first timed step, and `advance` after each step.
    """

    def clock() -> float:
        device.synchronize()  # Otherwise we would time launches, not work.
        return perf_counter()

    names = [output.name for output in session.get_outputs()]
    timings = Timings()
    for step in steps:
        if step == steps.start + warmup:
            warmed_up()
        began = clock()
        binding = next(bindings)
        fed = clock()
        try:
            session.run_with_iobinding(binding)
            ran = clock()  # A device reports a kernel's fault only when we wait for it.
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise StepError(step, one_line(error)) from None

        if step >= steps.start + warmup:
            timings.feed.append(fed - began)
            timings.run.append(ran - fed)
        if (output := _first_not_finite(names, binding)) is not None:
            timings.not_finite.append(NotFinite(step, output))
        advance()
    return timings


def _first_not_finite(names: list[str], binding: IOBinding) -> str | None:
    # One output at a time: copy_outputs_to_cpu() crashes on strings and refuses bfloat16.
    for name, value in zip(names, binding.get_outputs(), strict=True):
        dtype = from_onnx(value.element_type()) if value.has_value() and value.is_tensor() else None
        if dtype is None or dtype.kind != "f":
            continue
        array = to_host(value, dtype)
        if array is None:
            warnings.warn(
                f"output {name!r} is not checked for NaN or infinity: "
                f"reading {dtype.name} needs a newer ONNX Runtime",
                stacklevel=1,
            )
        elif not np.isfinite(array).all():
            return name
    return None
