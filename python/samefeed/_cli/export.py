"""`samefeed export`."""

from __future__ import annotations

import argparse

from samefeed._cli.flags import (
    add_data_flags,
    add_input_flags,
    at_least,
    describe_inputs,
    fitted_data,
)
from samefeed._cli.report import data_rows, input_table
from samefeed._cli.terminal import complain, progress, show, table
from samefeed._export import HostBatches, write_batches
from samefeed._export.commands import perf_test_copies, trtexec_arguments
from samefeed._export.staging import check_not_an_input
from samefeed._feed import Feed
from samefeed._formats.registry import WRITERS
from samefeed._models.torch_export.program import is_program
from samefeed._onnx.loading import load
from samefeed._sources import Random
from samefeed._text import path_word, shell_command

HELP = "Write the batches that `bench` would run, in a form that another tool reads."
_NO_SEQUENCES = ("onnx-test", "trtexec", "polygraphy")  # Their readers go by the inputs' names.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, or a .pt2 file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="the file or folder to create"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=WRITERS,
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
    add_data_flags(parser)


def run(args: argparse.Namespace) -> int:
    if is_program(args.model) and args.format in ("onnx-test", "trtexec"):
        raise ValueError(
            f"--format {args.format} is for tools that run ONNX models, and {args.model!r} is a "
            "torch program; use polygraphy or npz, or export it to ONNX first"
        )
    if args.preprocess or args.tokenizer:  # the feed knows nothing of their files
        check_not_an_input(args.output, data=args.data)
        check_not_an_input(args.output, data=[args.preprocess, args.tokenizer])
    with fitted_data(args.model, args, streaming=True, pad=True) as fit:
        description = describe_inputs(args.model, args) if fit is None else fit.description
        if description.sequences and args.format in _NO_SEQUENCES:
            raise TypeError(
                f"input {next(iter(description.sequences))!r} is a sequence, which --format "
                f"{args.format} cannot hold; npz has a field for each of its tensors"
            )
        source = Random(description.fields) if fit is None else fit.source
        feed = Feed(source, description.batch_size, seed=args.seed)
        with progress("Writing", args.steps) as advance:
            batches = HostBatches(feed, args.steps, advance, args.model)
            write_batches(batches, args.output, args.format, args.force)
    facts = {"inputs": description.input_facts()}
    if fit is not None:
        facts = fit.facts(args.data, args.steps * description.batch_size)
        for note in (*fit.unasked_joins(), *fit.unscaled_pictures()):
            complain("note", note)

    written = [
        ("Wrote", args.output),
        ("Format", args.format),
        *(row for row in (data_rows(facts["data"]) if fit else ()) if row[1]),
        ("Steps", f"{args.steps} with batch size {description.batch_size}, seed {args.seed}"),
    ]
    show(table(written), input_table(facts["inputs"]))
    # Last and unwrapped, for copying and for `tail -1`.
    if args.format == "trtexec":
        varies = any("min_shape" in each for each in facts["inputs"].values())
        which = ", at step 0; other steps have other --shapes" * varies
        line = shell_command(trtexec_arguments(args.output, load(args.model)))
        print(f"\nFor trtexec{which}:\n{line}")
    elif args.format == "onnx-test":
        copies, model = perf_test_copies(args.model, args.output)
        commands = [*(["cp", *paths] for paths in copies), ["onnxruntime_perf_test", model]]
        line = " && ".join(shell_command([*map(path_word, words)]) for words in commands)
        print(f"\nThe data must lie beside the model:\n{line}")
    return 0
