"""Measures a model at one set of sizes after another, on one session."""

from __future__ import annotations

import argparse
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from samefeed._cli.data_flags import fitted_data
from samefeed._cli.demo import demo_model
from samefeed._cli.input_flags import describe_inputs
from samefeed._cli.providers import open_session
from samefeed._cli.ranks import Job, Shard
from samefeed._cli.replay import replay_command
from samefeed._cli.report import Json, data_facts, figures, input_facts
from samefeed._cli.resources import memory_capped, share_cores
from samefeed._cli.runners import Runner, can_bind, make_runner
from samefeed._cli.terminal import progress
from samefeed._cli.timing import Timings, time_steps
from samefeed._device import CPU, Device, parse_device
from samefeed._feed import Feed
from samefeed._fitting import Fit
from samefeed._sources import Random

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class _Result(NamedTuple):
    """What one rank measured."""

    shard: Shard
    machine: str
    device: str
    timings: Timings
    from_host: Timings | None


class Bench:
    """What all points share. In a sweep, a point that cannot run as asked must raise."""

    def __init__(self, args: argparse.Namespace, job: Job, sweep: bool) -> None:
        self.job, self._sweep = job, sweep
        self._model = demo_model() if args.model is None else args.model
        self._device, self._provider = _placement(args, job)
        self._threads = share_cores(job, args.threads)
        self._session: InferenceSession | None = None

    def release_memory(self) -> None:
        """A session's arena keeps all that it ever took."""
        self._session = None

    def measure(self, args: argparse.Namespace, label: str = "Running") -> Json:
        """Return the report for flags that have one size each."""
        with fitted_data(self._model, args) as fit:
            return self._measure(args, fit, label)

    def _measure(self, args: argparse.Namespace, fit: Fit | None, label: str) -> Json:
        job, device = self.job, self._device
        description = describe_inputs(self._model, args) if fit is None else fit.description
        size = description.batch_size
        if self._sweep and args.batch_size not in (None, size):
            raise ValueError(f"the model takes a batch size of {size} here, not {args.batch_size}")

        def feed_on(where: Device) -> Feed:
            source = Random(description.fields) if fit is None else fit.source
            return Feed(source, size, seed=args.seed, shard=job.shard, device=str(where), to="ort")

        # The feed comes first: it refuses bad input at once, and a session can take minutes.
        feed = feed_on(device)
        if self._session is None:
            self._session = open_session(self._model, device, self._provider, self._threads)
        session = self._session
        timings = self._timed(args, label, make_runner(session, feed, args.start))
        from_host = None
        if args.compare_host:
            runner = make_runner(session, feed_on(CPU), args.start, outputs_on=device)
            from_host = self._timed(args, f"{label} from the host", runner)
        mine = _Result(job.shard, socket.gethostname(), str(device), timings, from_host)
        results = job.gather(mine)

        report = {
            "model": args.model,
            "provider": session.get_providers()[0],
            "device": str(device),
            "batch_size": size,
            "dims": description.dims,
            "seed": args.seed,
            "start": args.start,
            "warmup": args.warmup,
            "steps": args.steps,
            "inputs": input_facts(description),
            **_summary(args, results, size),
        }
        if self._threads is not None:
            report["threads"] = self._threads
        if not can_bind(session):
            report["io_binding"] = False
        if fit is not None:
            steps = args.start + args.warmup + args.steps
            report |= data_facts(fit, args.data, steps * size * job.shard.world)
        if args.shard is not None:
            report["shard"] = list(args.shard)
        if job.launched:
            report["ranks"] = [
                {"rank": each.shard.rank, "machine": each.machine, "device": each.device}
                | _summary(args, [each], size)
                for each in results
            ]
        return report

    def _timed(self, args: argparse.Namespace, label: str, runner: Runner) -> Timings:
        job, total = self.job, args.warmup + args.steps
        steps = range(args.start, args.start + total)
        bar: AbstractContextManager[Callable[[], None]]
        bar = progress(label, total) if job.leads else nullcontext(lambda: None)
        # A GPU reports its own lack of memory, and its driver maps far more than it uses.
        cap = memory_capped(job) if self._sweep and self._device == CPU else nullcontext()
        with bar as advance, cap:
            return time_steps(runner, self._device, steps, args.warmup, advance, job.wait)


def _summary(args: argparse.Namespace, results: list[_Result], batch_size: int) -> Json:
    summary = figures([result.timings for result in results], batch_size)
    summary["not_finite"] = _not_finite(args, results)
    if from_host := [result.from_host for result in results if result.from_host]:
        summary["host"] = figures(from_host, batch_size)
    return summary


def _placement(args: argparse.Namespace, job: Job) -> tuple[Device, str]:
    """Return a device that works, and the provider to run on it."""
    device = parse_device(args.device, job.local_rank)
    provider = args.provider or device.kind
    if (provider == "cpu") != (device.kind == "cpu"):
        needed = "cpu" if provider == "cpu" else "cuda"
        raise ValueError(f"--provider {provider} needs --device {needed}, not {device}")
    if args.compare_host and device.kind == "cpu":
        raise ValueError("--compare-host needs --device cuda: on the CPU there is nothing to copy")
    device.check()
    return device, provider


def _not_finite(args: argparse.Namespace, results: list[_Result]) -> Json | None:
    found = [(step, each.shard, name) for each in results for step, name in each.timings.not_finite]
    if not found:
        return None
    step, shard, output = min(found)
    count = len({step for step, _, _ in found})
    replay = replay_command(args, step, shard)
    first = {"step": step, "output": output, "count": count, "replay": replay}
    return first | {"rank": shard.rank} if shard.world > 1 else first
