"""`samefeed calibrate`."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from samefeed._cli.flags import (
    add_data_flags,
    add_input_flags,
    add_json_flag,
    at_least,
    chosen_fields,
    describe_inputs,
    fitted_data,
    input_choices,
    print_report,
)
from samefeed._cli.report import Json, input_table
from samefeed._cli.terminal import progress, show, table
from samefeed._data_mapping import Fit
from samefeed._data_mapping.files import DataPreparation
from samefeed._device import parse_device
from samefeed._errors import byte_count
from samefeed._export.staging import check_not_an_input
from samefeed._inputs import fixed_size
from samefeed._text import user_path
from samefeed.calibration._calibrate import GivenData, quantize
from samefeed.calibration._data import fitted, random_fit
from samefeed.calibration._report import Calibration
from samefeed.calibration._settings import (
    DEFAULT_PERCENTILE,
    FLOAT_DTYPES,
    METHODS,
    TARGETS,
    CalibrationSettings,
)

HELP = "Quantize an ONNX model to INT8, and measure its error and its speed."

_RANDOM_STEPS = 32
_SENSITIVE_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, in float32 or float16")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT.onnx", help="the Q/DQ model to create"
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    add_json_flag(parser)
    add_data_flags(parser)
    add_input_flags(parser, varying=False)

    group = parser.add_argument_group("calibration")
    group.add_argument(
        "--target",
        choices=TARGETS,
        default="tensorrt",
        help="what will run the model: TensorRT, or ONNX Runtime on a CPU (default: tensorrt)",
    )
    group.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="leave sensitive layers in float, until every output is within E, such as 0.05",
    )
    group.add_argument(
        "--float-dtype",
        choices=FLOAT_DTYPES,
        help="for all that is not INT8, except where the values overflow it (default: the model's)",
    )
    group.add_argument(
        "--no-smoothing",
        action="store_true",
        help="plain scales, with no smoothing or bias correction",
    )
    group.add_argument(
        "--eval", metavar="PATH", help="rows to measure on, in place of those held out"
    )
    group.add_argument(
        "--device",
        default="cpu",
        metavar="cpu|cuda[:N]",
        help="where the float model runs while its ranges are collected (default: cpu)",
    )
    group.add_argument(
        "--method",
        choices=METHODS,
        default="minmax",
        help="minmax keeps every value that it saw; the others clip rare ones (default: minmax)",
    )
    group.add_argument(
        "--percentile",
        type=float,
        metavar="P",
        help=f"for --method percentile, the share to keep (default: {DEFAULT_PERCENTILE})",
    )
    group.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="NODE",
        help="a node to leave in float, or a pattern such as '/head/*'; may be repeated",
    )
    group.add_argument(
        "--steps",
        type=at_least(1),
        metavar="N",
        help=f"batches to use, spread over the data (default: all; {_RANDOM_STEPS} if random)",
    )
    group.add_argument(
        "--random",
        action="store_true",
        help="calibrate on generated inputs; the result is good for timing only",
    )
    group.add_argument(
        "--seed",
        type=at_least(0),
        default=0,
        metavar="N",
        help="picks the rows to hold out, and any generated values (default: 0)",
    )


def run(args: argparse.Namespace) -> int:
    if args.data is None and not args.random:
        raise ValueError(
            "give real inputs with --data PATH; or --random, whose result is good for timing only"
        )
    if args.data is not None and args.random:
        raise ValueError("--random is for when there is no --data; give one of them")
    if "" in (args.data, args.eval):  # an unset shell variable, which would mean this folder
        raise ValueError(f"the path of {'--data' if args.data == '' else '--eval'} is empty")
    settings = CalibrationSettings(
        *(args.method, args.percentile, args.exclude, args.steps, args.seed, args.force),
        *(args.target, args.max_error, args.float_dtype, not args.no_smoothing),
        parse_device(args.device),
    )
    check_not_an_input(args.output, data=[args.preprocess, args.tokenizer])
    data, others = GivenData(args.data, _fitting(args, args.data)), None
    if args.eval is not None:
        path = user_path(args.eval)
        others = GivenData(path, _fitting(args, path))
    done, fit = quantize(args.model, data, others, args.output, settings, _stage)
    print_report(args, _report(args, done, fit), _show)
    return 0


@contextmanager
def _fitting(args: argparse.Namespace, path: str | None) -> Iterator[Fit]:
    for each in args.dim:
        fixed_size(each.name, each.value)
    if path is None:
        with fitted_data(args.model, args):  # which refuses the flags that need data
            yield random_fit(describe_inputs(args.model, args), args.steps or _RANDOM_STEPS)
        return
    fields = chosen_fields(args.model, args)
    preparation = DataPreparation.of(args.preprocess, args.tokenizer)
    choices = {"batch_size": args.batch_size, **input_choices(args)}
    with fitted(
        args.model, path, None, fields, preparation, "--field or --values", **choices
    ) as fit:
        yield fit


@contextmanager
def _stage(label: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar in a terminal, and one line in a log."""
    if not sys.stderr.isatty():
        print(f"{label}: {total} {'step' if total == 1 else 'steps'}", file=sys.stderr, flush=True)
    with progress(label, total) as advance:
        yield advance


def _report(args: argparse.Namespace, done: Calibration, fit: Fit) -> Json:
    facts = asdict(done)
    for figures in (*facts["errors"].values(), facts["sensitivity"]):  # JSON has no infinity
        figures.update({key: "inf" for key, value in figures.items() if value == math.inf})
    report = {
        "model": args.model,
        "output": args.output,
        "method": args.method,
        "max_error": args.max_error,
        "float_dtype": args.float_dtype,
        "eval": args.eval,
        "timing_only": args.random,
        "batch_size": fit.description.batch_size,
        "inputs": fit.description.input_facts(),
        **facts,
    }
    if fit.padding is not None:
        report["padded"] = fit.padding.pads(fit.description.batch_size)
    return report if args.random else report | fit.facts(args.data, fit.samples)


def _show(report: Json) -> None:
    parts = [table(_setup(report)), input_table(report["inputs"])]
    if report["sensitivity"]:
        ranked = list(report["sensitivity"].items())[:_SENSITIVE_SHOWN]
        rows = [(n, _percent(e), "INT8" if n in report["layers"] else "float") for n, e in ranked]
        parts.append(table(rows, ("Most sensitive layers", "Error alone", "Runs in")))
    columns = [{"Output": name, **_cells(error)} for name, error in report["errors"].items()]
    headings = [heading for heading in columns[0] if any(row[heading] for row in columns)]
    parts.append(table(([row[heading] for heading in headings] for row in columns), headings))
    show(*parts, table(_speed(report)))


def _setup(report: Json) -> Iterator[tuple[str, str]]:
    size = byte_count(os.path.getsize(report["output"]))
    yield "Wrote", f"{report['output']} ({size}), for --target {report['target']}"
    if report["timing_only"]:
        yield "Data", "random, so the result is good for timing only"
    else:
        yield "Data", report["data"]["path"]
        if prepared := report["data"].get("prepared"):
            yield "Prepared", prepared
    if "padded" in report:
        yield "Padding", "does not count in the ranges or in the error"
    yield "Method", report["method"]
    source = "held out" if report["eval"] is None else f"of {report['eval']}"
    yield "Rows", f"{report['rows']} to calibrate, {report['rows_aside']} {source} for the error"
    yield (
        "INT8 layers",
        f"{len(report['layers'])}, with {_share(report['int8_share'])} of the multiply-adds; "
        f"{len(report['smoothed'])} smoothed, {len(report['bias_corrected'])} bias-corrected",
    )
    reasons = Counter(report["float_reasons"][name] for name in report["float_layers"])
    for number, (reason, count) in enumerate(reasons.most_common()):
        yield "" if number else "Float layers", f"{count}: {reason}"
    if report["float_dtype"] is not None:
        kept = len(report["float32_nodes"])
        yield (
            "Floats",
            report["float_dtype"] + f", but for {kept} nodes in float32" * bool(kept),
        )


def _percent(share: float | str | None) -> str:
    return "" if share is None else "not finite" if share == "inf" else f"{share:.2%}"


def _share(share: float) -> str:
    """Never rounded up to all."""
    return f"{share if share == 1 else min(share, 0.999):.1%}"


def _cells(error: Json) -> dict[str, str]:
    """An offset that all classes share makes the relative error of scores look small."""
    relative, top = _percent(error["relative"]), _percent(error["same_top"])
    if error["interval"] is not None:
        low, high = error["interval"]
        spread = f" ({low:.0%} to {high:.0%}, {_rows(error['rows'])})"
        if error["largest"] is None:
            relative += f" differ{spread}"
        else:
            top = _share(error["same_top"]) + spread
    cells = {
        "Relative error": relative,
        "Centred error": _percent(error["centred"]),
        "Largest error": "" if error["largest"] is None else f"{float(error['largest']):.3g}",
        "Same top class": top if error["kind"] == "scores" else "",
        "KL divergence": "" if error["kl_divergence"] is None else f"{error['kl_divergence']:.2g}",
        "Cosine": "" if error["cosine"] is None else f"{error['cosine']:.4f}",
        "On this CPU": _percent(error["error_on_this_cpu"]),
    }
    if error["centred"] is not None and float(error["centred"]) > 2 * float(error["relative"]):
        cells["Relative error"] = ""
    if error["reshaped_rows"]:
        changed = f"another shape in {error['reshaped_rows']} of {_rows(error['rows'])}"
        return dict.fromkeys(cells, "") | {"Relative error": changed}
    return cells


def _rows(count: int) -> str:
    return f"{count} {'row' if count == 1 else 'rows'}"


def _speed(report: Json) -> Iterator[tuple[str, str]]:
    speed = report["speed"]
    ratio = speed["speedup"]
    change = f"{ratio:.2f} times as fast as" if ratio >= 1 else f"{1 / ratio:.2f} times as slow as"
    times = f"{speed['int8_ms']:.3g} ms against {speed['float_ms']:.3g}"
    measured = f"{change} float: {times}, for a batch of {report['batch_size']}"
    if speed["is_target"]:
        yield (
            "Speed",
            f"{measured}, {'on this CPU' if report['target'] == 'cpu' else 'in TensorRT'}",
        )
        return
    yield "On this CPU", f"{measured}. For a CPU, use --target cpu."
    if report["float_dtype"] is None:
        yield "Floats", "TensorRT 11 keeps float32 as it is; --float-dtype float16 may be faster."
    yield "Speed", "TensorRT could not be timed here. That needs it installed, and --device cuda."
