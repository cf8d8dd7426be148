"""A benchmark's result: one measure of samefeed, the same of its peers, and the targets."""

import math
import statistics
import time
from dataclasses import dataclass, field

ROUNDS = 15
_ROUND_SECONDS = 0.02  # short calls are repeated to fill this
BEST_PEER = "best peer"  # as a target's key: the faster of these
_RIVALS = ("NumPy", "torch")
_SCALES = {
    "seconds": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")),
}


@dataclass
class Figure:
    """Less is better. `targets` maps a peer's name to the least ratio of its measure to ours.

    `ceilings` has the greatest ratio, where ours should match the peer and not beat it. `budget`
    is a target that has no peer: the most that ours may be.
    """

    title: str
    ours: float
    peers: dict = field(default_factory=dict)
    targets: dict = field(default_factory=dict)
    unit: str = "seconds"
    ceilings: dict = field(default_factory=dict)
    budget: float | None = None

    def ratio(self, peer):
        rivals = [name for name in _RIVALS if name in self.peers] if peer == BEST_PEER else [peer]
        return min(self.peers[name] for name in rivals) / self.ours

    def cells(self):
        """Its title, our measure and the ratios, as text."""
        scales = _SCALES[self.unit]
        scale, unit = next((each for each in scales if self.ours >= each[0]), scales[-1])
        ratios = (f"{name} {shown(self.ratio(name))}x" for name in self.peers)
        measure = f"{shown(self.ours / scale)} {unit}"
        return self.title, measure, "; ".join(ratios)

    def verdicts(self):
        """On its targets. They are for whoever tunes, and stay out of the manual."""
        verdicts = [*map(self._verdict, self.targets)]
        if self.budget is not None:
            met = self.ours <= self.budget
            verdicts.append(f"{self.budget:g} {self.unit}: {'met' if met else 'MISSED'}")
        return "; ".join(verdicts)

    def _verdict(self, peer):
        low, high = self.targets[peer], self.ceilings.get(peer, math.inf)
        wanted = f"{low:.3g}x" if high == math.inf else f"{low:.3g}x to {high:.3g}x"
        return f"{wanted} {peer}: {'met' if low <= self.ratio(peer) <= high else 'MISSED'}"


def shown(number):
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f}"


def median_seconds(calls):
    """The time of each named call. Taking turns spreads a noisy machine's slow spells over all."""
    timers = {name: _timer(call) for name, call in calls.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in timers}


def _timer(function):
    def timed(calls):
        started = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - started) / calls

    timed(2)  # warms caches and pools
    calls = max(1, int(_ROUND_SECONDS / timed(1)))
    return lambda: timed(calls)
