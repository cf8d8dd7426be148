"""The flags that several subcommands share: a model's inputs, real data, and `--json`."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from samefeed._cli.report import Json
from samefeed._data_mapping import Fit
from samefeed._data_mapping.files import DataPreparation, fit_file
from samefeed._fields import Integers, parse_values, values_forms
from samefeed._models import Description, ModelLike, declared_inputs, describe

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Setting:
    """One NAME=VALUE argument."""

    name: str
    value: object


def add_input_flags(
    parser: argparse.ArgumentParser, sweep: bool = False, varying: bool = True
) -> None:
    """With `sweep`, the batch size and each dimension's size are lists."""
    about = "Whatever is not given is read from the model."
    more = "[,N...]" if sweep else ""
    group = parser.add_argument_group(
        "inputs", f"{about} Lists of sizes are swept, in every combination." if sweep else about
    )
    group.add_argument(
        "--batch-size",
        type=listed(at_least(1)) if sweep else at_least(1),
        metavar=f"N{more}",
        help="samples in a step (default: 1)",
    )
    forms = ", ".join(f"{kind}:{form}" for kind, form in values_forms().items())
    sizes = partial(_size, listed(_whole) if sweep else _whole)
    drawn = "; LOW..HIGH or choice:N,N,... draws it each step" * varying
    for flag, form, parse, meaning in (
        ("--dim", f"NAME=N{more}", sizes, f"the size of a named dimension{drawn}"),
        ("--shape", "INPUT=1x3x224x224", _shape, "an input's whole shape"),
        ("--values", "INPUT=uniform:-1,1", parse_values, f"an input's values, as one of {forms}"),
    ):
        group.add_argument(
            flag,
            type=_setting(form, parse),
            action="append",
            default=[],
            metavar=form,
            help=f"{meaning}; may be repeated",
        )


def input_choices(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags as keywords of `inspect`."""
    flags = {"dims": args.dim, "values": args.values, "shapes": args.shape}
    return {key: {each.name: each.value for each in settings} for key, settings in flags.items()}


def describe_inputs(model: ModelLike, args: argparse.Namespace) -> Description:
    chosen = args.batch_size is not None
    return describe(model, args.batch_size or 1, **input_choices(args), explicit_batch_size=chosen)


def at_least(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers from `minimum` up."""

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if int(text) >= minimum:
                return int(text)
        raise argparse.ArgumentTypeError(f"expected a whole number from {minimum} up, not {text!r}")

    return parse


def listed(parse: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    return lambda text: list(dict.fromkeys(map(parse, text.split(","))))


def _setting(form: str, parse: Callable[[str], object]) -> Callable[[str], _Setting]:
    def read(text: str) -> _Setting:
        # A name may hold any character, but no value holds "=", unless it is text.
        name, equals, value = text.rpartition("=")
        if (
            parse is parse_values
            and "=text:" in name
            and value.partition(":")[0] not in values_forms()
        ):
            name, _, rest = text.partition("=text:")
            value = f"text:{rest}"
        if not equals:
            raise argparse.ArgumentTypeError(f"expected {form}, not {text!r}")
        try:
            return _Setting(name, parse(value))
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{name!r}: {error}") from None

    return read


def _size(parse_fixed: Callable[[str], object], text: str) -> object:
    low, dots, high = text.partition("..")
    if dots:
        return Integers(_whole(low), _whole(high))
    return parse_values(text) if ":" in text else parse_fixed(text)


def _whole(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"expected a whole number, not {text!r}") from None


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.split("x")) if text else ()
    except ValueError:
        raise ValueError(f"expected sizes joined by x, as in 1x3x224x224, not {text!r}") from None


class _OnePath(argparse.Action):
    """By default the last would win, and the others' rows be left out unnoticed."""

    def __call__(self, _: Any, args: argparse.Namespace, path: Any, flag: Any = None) -> None:
        if args.data not in (None, path):
            raise argparse.ArgumentError(
                self,
                f"given {args.data!r} and {path!r}; give one folder, or a quoted pattern",
            )
        args.data = path


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data", "Real data is fitted to the model's inputs.")
    group.add_argument(
        "--data",
        action=_OnePath,
        metavar="PATH",
        help="Parquet, Arrow, CSV, JSON Lines, HDF5, .npy, .npz, safetensors, torch.save, any "
        "export, a folder, or a quoted pattern of shards; a folder of pictures, or a .txt file",
    )
    group.add_argument(
        "--field",
        type=_with_equals,
        action="append",
        default=[],
        metavar="INPUT=NAME",
        help="the field that feeds an input, if their names differ; or a table's columns to join, "
        "as A,B,C or FIRST..LAST or a pattern such as 'pixel*'; may be repeated",
    )
    group.add_argument(
        "--preprocess",
        metavar="imagenet|unit|raw|FILE",
        help="how to resize and scale pictures; FILE is a preprocessor_config.json",
    )
    group.add_argument(
        "--tokenizer",
        metavar="FILE_OR_NAME",
        help="turns text into ids: a tokenizer.json, or a model on the Hugging Face Hub",
    )


@contextmanager
def fitted_data(
    model: ModelLike, args: argparse.Namespace, streaming: bool = False, pad: bool = False
) -> Iterator[Fit | None]:
    preparation = DataPreparation.of(args.preprocess, args.tokenizer)
    if args.data is None:
        preparation.refuse_without_data()
        if args.field:
            raise ValueError("--field needs --data: it names a field of that file")
        yield None
        return
    fields, choices = chosen_fields(model, args), input_choices(args)
    choices |= {"streaming": streaming, "pad": pad, "preparation": preparation}
    with fit_file(model, args.data, fields, batch_size=args.batch_size, **choices) as fit:
        fit.warn_of_lacking("--field or --values")
        yield fit


def chosen_fields(model: ModelLike | None, args: argparse.Namespace) -> dict[str, str]:
    ambiguous = any(text.count("=") > 1 for text in args.field)
    inputs = [source.name for source in declared_inputs(model)] if model and ambiguous else []
    return dict(_split(text, inputs) for text in args.field)


def _with_equals(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"expected INPUT=NAME, not {text!r}")
    return text


def _split(text: str, inputs: Collection[str]) -> tuple[str, str]:
    """Either name may hold "=", so split after the longest input that the text starts with."""
    starts = (name for name in inputs if text.startswith(f"{name}="))
    name = max(starts, key=len, default=text.partition("=")[0])
    return name, text[len(name) + 1 :]


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")


def print_report(args: argparse.Namespace, report: Json, draw: Callable[[Json], None]) -> None:
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        draw(report)
