"""`samefeed bench`."""

from __future__ import annotations

import argparse
import json
import os
import socket
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

from samefeed._cli.data_flags import add_data_flags, data_words, fitted_data
from samefeed._cli.demo import demo_model
from samefeed._cli.input_flags import add_input_flags, at_least, describe_inputs, input_words
from samefeed._cli.providers import PROVIDERS, open_session, with_outputs_on
from samefeed._cli.ranks import Job, Shard, joined_job, parse_shard
from samefeed._cli.report import Json, data_facts, figures, input_facts, show_report
from samefeed._cli.terminal import complain, progress, shell_command
from samefeed._cli.timing import StepError, Timings, time_steps
from samefeed._device import Device, parse_device
from samefeed._feed import Feed
from samefeed._fitting import Fit
from samefeed._sources import Random

if TYPE_CHECKING:
    from onnxruntime import IOBinding

HELP = "Time an ONNX model in ONNX Runtime, with a fresh batch every step."


class _Result(NamedTuple):
    """What one rank measured."""

    shard: Shard
    machine: str
    device: str
    timings: Timings
    from_host: Timings | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="an ONNX file (default: a small built-in network)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")
    add_input_flags(parser)
    add_data_flags(parser)

    steps = parser.add_argument_group("steps", "A batch depends on the seed and the step alone.")
    for flag, minimum, default, meaning in (
        ("--seed", 0, 0, "the seed of every input"),
        ("--start", 0, 0, "the number of the first step"),
        ("--warmup", 0, 5, "steps to run before timing"),
        ("--steps", 1, 50, "steps to time"),
    ):
        steps.add_argument(
            flag,
            type=at_least(minimum),
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    steps.add_argument(
        "--shard",
        type=parse_shard,
        metavar="RANK/WORLD",
        help="run alone on the batches that one rank gets under torchrun",
    )

    device = parser.add_argument_group("device")
    device.add_argument(
        "--device",
        default="cpu",
        metavar="cpu|cuda[:N]",
        help="where batches are made and the model runs (default: cpu)",
    )
    device.add_argument(
        "--provider",
        choices=PROVIDERS,
        help="ONNX Runtime's execution provider (default: the device's own)",
    )
    device.add_argument(
        "--compare-host",
        action="store_true",
        help="also time batches that are made on the host and copied to the GPU",
    )


def run(args: argparse.Namespace) -> int:
    model = demo_model() if args.model is None else args.model
    with joined_job(args.shard) as job, fitted_data(model, args) as fit:
        try:
            report = _measure(args, job, model, fit)
        except StepError as error:
            replay = _replay(args, error.step, job.shard)
            complain("error", f"{_whose(job.shard)}{error}", f"Replay it with: {replay}")
            return 1
    # torchrun stops every rank as soon as one fails, so only the one that prints may.
    return _print(args, report, job) if job.leads else 0


def _print(args: argparse.Namespace, report: Json, job: Job) -> int:
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show_report(report)
    if (found := report["not_finite"]) is not None:
        whose = _whose(job.shard._replace(rank=found.get("rank", 0)))
        complain(
            "error",
            f"{whose}output {found['output']!r} is not finite at step {found['step']} "
            f"(NaN or infinity in {found['count']} of {args.warmup + args.steps} steps)",
            f"Replay it with: {found['replay']}",
        )
        return 1
    return 0


def _whose(shard: Shard) -> str:
    return f"rank {shard.rank}: " if shard.world > 1 else ""


def _measure(args: argparse.Namespace, job: Job, model: str | bytes, fit: Fit | None) -> Json:
    device, provider = _placement(args, job)
    description = describe_inputs(model, args) if fit is None else fit.description
    size = description.batch_size

    def feed_on(where: str) -> Feed:
        source = Random(description.fields) if fit is None else fit.source
        return Feed(source, size, seed=args.seed, shard=job.shard, device=where, to="ort")

    # The feed comes first: it refuses bad input at once, and a session can take minutes to build.
    feed = feed_on(str(device))
    session = open_session(model, device, provider)
    total = args.warmup + args.steps

    def timed(label: str, bindings: Iterator[IOBinding]) -> Timings:
        steps = range(args.start, args.start + total)
        with progress(label, total) if job.leads else nullcontext(lambda: None) as advance:
            return time_steps(session, bindings, device, steps, args.warmup, advance, job.wait)

    timings = timed("Running", feed.bind(session, start=args.start))
    from_host = None
    if args.compare_host:
        bindings = with_outputs_on(device, session, feed_on("cpu").bind(session, start=args.start))
        from_host = timed("Running from the host", bindings)
    results = job.gather(_Result(job.shard, socket.gethostname(), str(device), timings, from_host))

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
    if fit is not None:
        report |= data_facts(fit, args.data, (args.start + total) * size * job.shard.world)
    if args.shard is not None:
        report["shard"] = list(args.shard)
    if job.launched:
        report["ranks"] = [
            {"rank": each.shard.rank, "machine": each.machine, "device": each.device}
            | _summary(args, [each], size)
            for each in results
        ]
    return report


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
    first = {"step": step, "output": output, "count": count, "replay": _replay(args, step, shard)}
    return first | {"rank": shard.rank} if shard.world > 1 else first


def _replay(args: argparse.Namespace, step: int, shard: Shard) -> str:
    """Return the command that runs one step alone, on the same bytes."""
    words = ["samefeed", "bench"]
    if args.model is not None:
        words.append(os.path.join(".", args.model) if args.model.startswith("-") else args.model)
    words += input_words(args) + data_words(args)
    if args.device != "cpu":
        words += ["--device", args.device]
    if args.provider is not None:
        words += ["--provider", args.provider]
    if shard.world > 1:
        words += ["--shard", f"{shard.rank}/{shard.world}"]
    words += ["--seed", str(args.seed), "--start", str(step), "--warmup", "0", "--steps", "1"]
    return shell_command(words)
