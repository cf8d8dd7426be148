"""`samefeed export`."""

from __future__ import annotations

import argparse
import os

from samefeed._cli.input_flags import add_input_flags, at_least, describe_inputs
from samefeed._cli.report import input_facts, input_table
from samefeed._cli.terminal import path_word, progress, shell_command, show, table
from samefeed._export import FORMATS, trtexec, write_batches
from samefeed._export.batches import Batches
from samefeed._export.staging import same_file
from samefeed._feed import Feed
from samefeed._models.loading import load
from samefeed._sources import Random

HELP = "Write the batches that `bench` would run, in a form that another tool reads."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="the file or folder to create"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=FORMATS,
        help="polygraphy is one file if PATH has an extension, and otherwise a folder",
    )
    parser.add_argument(
        "--steps", type=at_least(1), default=1, metavar="N", help="batches to write (default: 1)"
    )
    parser.add_argument(
        "--seed",
        type=at_least(0),
        default=0,
        metavar="N",
        help="the seed of every input (default: 0)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace a file, or the folder of an earlier export"
    )
    add_input_flags(parser)


def run(args: argparse.Namespace) -> int:
    description = describe_inputs(args.model, args)
    if same_file(args.output, args.model):
        raise ValueError(f"{args.output!r} is the model itself; export to another path")
    feed = Feed(Random(description.fields), description.batch_size, seed=args.seed)
    with progress("Writing", args.steps) as advance:
        write_batches(Batches(feed, args.steps, advance), args.output, args.format, args.force)

    written = [
        ("Wrote", args.output),
        ("Format", args.format),
        ("Steps", f"{args.steps} with batch size {description.batch_size}, seed {args.seed}"),
    ]
    show(table(written), input_table(input_facts(description)))
    # Last and unwrapped, for copying and for `tail -1`.
    if args.format == "trtexec":
        dynamic = [each.name for each in load(args.model).inputs if each.dynamic_axes()]
        print(f"\nFor trtexec:\n{shell_command(trtexec.arguments(args.output, dynamic))}")
    elif args.format == "onnx-test":
        beside = path_word(os.path.join(args.output, os.path.basename(args.model)))
        copy, test = ["cp", path_word(args.model), beside], ["onnxruntime_perf_test", beside]
        print(
            f"\nThe data must lie beside the model:\n{shell_command(copy)} && {shell_command(test)}"
        )
    return 0
