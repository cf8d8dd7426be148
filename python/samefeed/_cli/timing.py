"""The timed loop: make a batch, run the model, check what came out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np

from samefeed._cli.providers import one_line
from samefeed._cli.runners import Runner
from samefeed._device import Device
from samefeed._dtypes import Array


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
    runner: Runner,
    device: Device,
    steps: range,
    warmup: int,
    advance: Callable[[], None],
    warmed_up: Callable[[], None],
) -> Timings:
    """Run one batch for each of `steps`, and time all but the first `warmup`.

    `warmed_up` is called before the first timed step, and `advance` after each step.
    """

    def clock() -> float:
        device.synchronize()  # Otherwise we would time launches, not work.
        return perf_counter()

    timings = Timings()
    for step in steps:
        if step == steps.start + warmup:
            warmed_up()
        began = clock()
        batch = next(runner.batches)
        fed = clock()
        try:
            outputs = runner.run(batch)
            ran = clock()  # A device reports a kernel's fault only when we wait for it.
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise StepError(step, one_line(error)) from None

        if step >= steps.start + warmup:
            timings.feed.append(fed - began)
            timings.run.append(ran - fed)
        if (output := _first_not_finite(runner.floats(batch, outputs))) is not None:
            timings.not_finite.append(NotFinite(step, output))
        del outputs  # off the clock
        advance()
    return timings


def _first_not_finite(outputs: Iterable[tuple[str, Array]]) -> str | None:
    return next((name for name, array in outputs if not np.isfinite(array).all()), None)
