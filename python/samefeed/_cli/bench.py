"""`samefeed bench`."""

from __future__ import annotations

import argparse
import sys
from functools import partial

from samefeed._cli.data_flags import add_data_flags
from samefeed._cli.input_flags import add_input_flags, at_least
from samefeed._cli.json_flag import add_json_flag, print_report
from samefeed._cli.measuring import Bench
from samefeed._cli.plot import check_plot, write_plot
from samefeed._cli.providers import PROVIDERS
from samefeed._cli.ranks import Failure, Job, joined_job, parse_shard
from samefeed._cli.replay import complain_of, failed_step, not_finite_failure
from samefeed._cli.report import Json, show_report
from samefeed._cli.sweep import Sweep, measure_points, sweep_report
from samefeed._cli.sweep_table import point_name, show_sweep
from samefeed._cli.timing import StepError

HELP = "Time an ONNX model in ONNX Runtime, with a fresh batch every step."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="an ONNX file (default: a small built-in network)"
    )
    add_json_flag(parser)
    parser.add_argument(
        "--plot", metavar="FILE", help="draw latency and throughput, as .png, .svg or .pdf"
    )
    add_input_flags(parser, sweep=True)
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
        "--threads",
        type=at_least(1),
        metavar="N",
        help="ONNX Runtime's threads (default: its own choice, or a rank's share of the cores)",
    )
    device.add_argument(
        "--compare-host",
        action="store_true",
        help="also time batches that are made on the host and copied to the GPU",
    )


def run(args: argparse.Namespace) -> int:
    sweep = Sweep.of(args)
    with joined_job(args.shard) as job:
        if args.plot is not None and job.leads:
            check_plot(args.plot, sweep, (args.model, args.data))
        bench = Bench(args, job, sweep=sweep.size > 1)
        return (_run_sweep if sweep.size > 1 else _run_one)(bench, sweep, args)


def _run_one(bench: Bench, sweep: Sweep, args: argparse.Namespace) -> int:
    (flags,) = sweep.points(args)
    try:
        report = bench.measure(flags)
    except StepError as error:
        complain_of(failed_step(flags, error, bench.job.shard))
        return 1
    # torchrun stops every rank as soon as one fails, so only the one that prints may.
    if not bench.job.leads:
        return 0
    print_report(args, report, show_report)
    if (failure := not_finite_failure(report, bench.job.shard)) is not None:
        complain_of(failure)
    if args.plot is not None:
        write_plot(args.plot, sweep, [report | {"error": None}])
    return int(failure is not None)


def _run_sweep(bench: Bench, sweep: Sweep, args: argparse.Namespace) -> int:
    points: list[Json] = []
    try:
        points.extend(measure_points(bench, sweep, args))
    except BaseException:  # Whatever ends it early, Ctrl-C included, the finished rows are kept.
        if points and bench.job.leads:
            _print_sweep(sweep, args, points, bench.job)
        raise
    if not bench.job.leads:
        return 0
    errors = {(point["error"], point.get("replay")) for point in points}
    if len(errors) == 1 and points[0]["error"] is not None:
        raise ValueError(points[0]["error"])  # It is not about the sizes.
    return _print_sweep(sweep, args, points, bench.job)


def _print_sweep(sweep: Sweep, args: argparse.Namespace, points: list[Json], job: Job) -> int:
    report = sweep_report(sweep, args, points)
    print_report(args, report, partial(show_sweep, sweep))
    sys.stdout.flush()
    failures = []
    for point in points:
        if point["error"] is None:
            failure = not_finite_failure(point, job.shard)
        else:
            failure = Failure(point["error"], point["replay"])
        if failure is not None:
            failures.append((point_name(sweep, point), failure))
    if failures:
        name, first = failures[0]
        complain_of(first, f"{len(failures)} of {sweep.size} points failed, first {name}: ")
    if args.plot is not None and any(point["error"] is None for point in points):
        write_plot(args.plot, sweep, points)
    return int(bool(failures))
