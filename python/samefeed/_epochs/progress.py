"""How far a feed's loops have come, and the checkpoint that says so."""

import warnings
from collections.abc import Mapping
from typing import Any

from samefeed._epochs.schedule import Mark, Schedule
from samefeed._errors import whole_number

_VERSION = 1


class Progress:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._begun_in_worker: Mark | None = None
        self._go_to(schedule.start_of(0))

    def _go_to(self, mark: Mark) -> None:
        self.start = mark  # of every loop, until the epoch ends
        self._received = 0  # steps after it, by the loop that got furthest

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("the epoch", epoch, bits=63)
        if epoch != self.start.epoch:
            self._go_to(self._schedule.start_of(epoch))

    def begin_in_worker(self) -> Mark:
        """A persistent worker's every pass is a new epoch.

        Workers read ahead, so after a `break` some have finished the epoch and some have not.
        """
        if self._begun_in_worker is self.start:
            self.set_epoch(self.start.epoch + 1)
        self._begun_in_worker = self.start
        return self.start

    def note(self, start: Mark, received: int, finished: bool) -> None:
        """A loop that began at `start` has got `received` steps past it."""
        if start is not self.start:
            return  # the feed has moved on since
        if finished:
            self.set_epoch(start.epoch + 1)
        elif received > self._received:
            self._received = received

    def _fingerprint(self) -> dict[str, Any]:
        """All that decides which row lies at a position."""
        schedule = self._schedule
        rows, stages = schedule.subset.stored()
        window = schedule.stride if schedule.order == "windows" else None
        order = schedule.order
        return {
            "seed": schedule.seed,
            "order": order if isinstance(order, str) else f"Blocks{schedule.block_shape}",
            "rows": rows,
            "subset": stages,
            "window": window,
        }

    def state(self) -> dict[str, Any]:
        mark = self._schedule.after(self.start, self._received)
        set_up = {"epoch_rows": self._schedule.end, "fingerprint": self._fingerprint()}
        return {"version": _VERSION, **mark._asdict(), **set_up}

    def load(self, state: Mapping[str, Any]) -> None:
        keys = ("version", "epoch_rows", "fingerprint", *Mark._fields)
        if isinstance(state, Mapping) and state.get("version", _VERSION) != _VERSION:
            raise ValueError(
                f"the state has version {state['version']!r}, and this samefeed reads version "
                f"{_VERSION}; upgrade samefeed"
            )
        if not isinstance(state, Mapping) or not all(key in state for key in keys):
            raise ValueError(f"{state!r:.120} did not come from a feed's state_dict()")
        saved = state["fingerprint"] if isinstance(state["fingerprint"], Mapping) else {}
        differences = [
            f"{key} is {saved.get(key)!r} in the state and {here!r} here"
            for key, here in self._fingerprint().items()
            if saved.get(key) != here
        ]
        if differences:
            raise ValueError(
                f"the state is from another set-up: {'; '.join(differences)}. Build the feed as it "
                "was, or start an epoch afresh with set_epoch()"
            )
        mark = Mark(*(whole_number(f"the state's {key}", state[key]) for key in Mark._fields))
        whole_number("the state's epoch", mark.epoch, bits=63)
        if state["epoch_rows"] != self._schedule.end:
            warnings.warn(
                f"an epoch has {state['epoch_rows'] or 'endless'} rows in the state and "
                f"{self._schedule.end or 'endless'} here, so rows may be repeated or left out; "
                "keep steps * batch_size * world as it was",
                stacklevel=3,
            )
        if self._schedule.short_rows(mark) != self._schedule.short_rows(Mark(0)):
            self._schedule.warn_of_empty_batches(mark)
        used_up = mark.row > 0 and self._schedule.steps_after(mark) == 0
        self._go_to(self._schedule.start_of(mark.epoch + 1) if used_up else mark)

    def stored(self) -> tuple[list[int], int]:
        """For a pickle, whose copy carries on exactly as the original would."""
        return list(self.start), self._received

    def restore(self, start: list[int], received: int) -> None:
        self.start, self._received = Mark(*start), received
