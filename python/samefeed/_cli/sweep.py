"""Runs a benchmark at every combination of the listed sizes. One point's failure ends no other."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

from samefeed._cli.input_flags import input_choices, with_sizes
from samefeed._cli.measuring import Bench
from samefeed._cli.providers import SessionError, abridged
from samefeed._cli.ranks import Failure, PeerError, whose
from samefeed._cli.replay import failed_step
from samefeed._cli.report import Json
from samefeed._cli.timing import StepError

MOST_POINTS = 256
_SHARED = ("provider", "device", "threads", "io_binding", "shard")


@dataclass(frozen=True)
class Sweep:
    """The sizes that the flags list."""

    batch_sizes: list[int]  # empty if none was given
    dims: dict[str, list[int]]

    @classmethod
    def of(cls, args: argparse.Namespace) -> Sweep:
        sweep = cls(args.batch_size or [], input_choices(args)["dims"])
        if sweep.size > MOST_POINTS:
            raise ValueError(
                f"these sizes make {sweep.size:,} points, and a sweep may have {MOST_POINTS}; "
                "list fewer, or run several sweeps"
            )
        return sweep

    @property
    def size(self) -> int:
        return max(len(self.batch_sizes), 1) * prod(map(len, self.dims.values()))

    @property
    def swept_dims(self) -> list[str]:
        return [name for name, sizes in self.dims.items() if len(sizes) > 1]

    def points(self, args: argparse.Namespace) -> Iterator[argparse.Namespace]:
        """Yield the flags of each point. The last dimension changes fastest."""
        batch_sizes: list[int | None] = [*self.batch_sizes] or [None]
        for batch_size, sizes in product(batch_sizes, product(*self.dims.values())):
            yield with_sizes(args, batch_size, dict(zip(self.dims, sizes, strict=True)))


def measure_points(bench: Bench, sweep: Sweep, args: argparse.Namespace) -> Iterator[Json]:
    """Yield each point's report, or its sizes and `error`. All ranks get the same."""
    for number, flags in enumerate(sweep.points(args), 1):
        outcome = _attempt(bench, flags, f"Point {number} of {sweep.size}")
        dims = input_choices(flags)["dims"]
        if not isinstance(outcome, Failure):
            yield outcome | {"dims": dims | outcome["dims"], "error": None}
            continue
        if re.search("alloc|memory", outcome.message, re.IGNORECASE):
            bench.release_memory()
        sizes = {"batch_size": flags.batch_size, "dims": dims}
        yield sizes | {"error": outcome.message, "replay": outcome.replay}


def _attempt(bench: Bench, flags: argparse.Namespace, label: str) -> Json | Failure:
    job = bench.job
    try:
        return bench.measure(flags, label)
    except PeerError as error:
        return Failure(*error.args[0])
    except SessionError:
        raise
    except StepError as error:
        failure = failed_step(flags, error, job.shard)
        return job.fail(failure._replace(message=abridged(failure.message)))
    except (IndexError, MemoryError, RuntimeError, ValueError) as error:
        return job.fail(Failure(whose(job.shard) + (str(error) or "out of memory")))


def sweep_report(sweep: Sweep, args: argparse.Namespace, points: list[Json]) -> Json:
    ran = next((point for point in points if point["error"] is None), {})
    return {
        "model": args.model,
        "provider": None,
        "device": args.device,
        **{key: ran[key] for key in _SHARED if key in ran},
        **{key: getattr(args, key) for key in ("seed", "start", "warmup", "steps")},
        "sweep": {"batch_size": sweep.batch_sizes, "dims": sweep.dims},
        "complete": len(points) == sweep.size,
        "points": points,
    }
