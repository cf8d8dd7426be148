"""The flags that say what a model's inputs get, for every subcommand that takes a model."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from samefeed._errors import unknown_name
from samefeed._models import Description, ModelLike, describe
from samefeed._values import Bernoulli, Constant, Integers, Normal, Prefix, Uniform, Values

_DISTRIBUTIONS: dict[str, tuple[Callable[..., Values], str]] = {
    "uniform": (Uniform, "LOW,HIGH"),
    "normal": (Normal, "MEAN,STD"),
    "integers": (Integers, "LOW,HIGH"),
    "bernoulli": (Bernoulli, "P"),
    "constant": (Constant, "VALUE"),
    "prefix": (Prefix, "LOW,HIGH"),
    "text": (Constant, "TEXT"),
}


@dataclass(frozen=True)
class _Setting:
    """One NAME=VALUE argument, with the text that it was read from."""

    name: str
    value: object
    text: str


def add_input_flags(parser: argparse.ArgumentParser, sweep: bool = False) -> None:
    """With `sweep`, the batch size and each dimension's size are lists."""
    about = "Whatever is not given is read from the model."
    more = "[,N...]" if sweep else ""
    group = parser.add_argument_group(
        "inputs", f"{about} Lists of sizes are swept, in every combination." if sweep else about
    )
    group.add_argument(
        "--batch-size",
        type=_listed(at_least(1)) if sweep else at_least(1),
        metavar=f"N{more}",
        help="samples in a step (default: 1)",
    )
    forms = ", ".join(f"{kind}:{form}" for kind, (_, form) in _DISTRIBUTIONS.items())
    sizes: Callable[[str], object] = _listed(_whole) if sweep else _whole
    for flag, form, parse, meaning in (
        ("--dim", f"NAME=N{more}", sizes, "the size of a named dimension"),
        ("--shape", "INPUT=1x3x224x224", _shape, "an input's whole shape"),
        ("--values", "INPUT=uniform:-1,1", _values, f"an input's values, as one of {forms}"),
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


def with_sizes(
    args: argparse.Namespace, batch_size: int | None, dims: Mapping[str, int]
) -> argparse.Namespace:
    """Return the flags of one point of a sweep."""
    settings = [_Setting(name, size, f"{name}={size}") for name, size in dims.items()]
    return argparse.Namespace(**vars(args) | {"batch_size": batch_size, "dim": settings})


def describe_inputs(model: ModelLike, args: argparse.Namespace) -> Description:
    chosen = args.batch_size is not None
    return describe(model, args.batch_size or 1, **input_choices(args), explicit_batch_size=chosen)


def input_words(args: argparse.Namespace) -> list[str]:
    """Return the command-line words that give these inputs again."""
    words = [] if args.batch_size is None else ["--batch-size", str(args.batch_size)]
    for flag, settings in (("--dim", args.dim), ("--shape", args.shape), ("--values", args.values)):
        words += flag_words(flag, [setting.text for setting in settings])
    return words


def flag_words(flag: str, texts: Iterable[str]) -> list[str]:
    words = []
    for text in texts:
        # On its own, a word that starts with a dash would be read as a flag.
        words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def at_least(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers from `minimum` up."""

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if int(text) >= minimum:
                return int(text)
        raise argparse.ArgumentTypeError(f"expected a whole number from {minimum} up, not {text!r}")

    return parse


def _listed(parse: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: list(dict.fromkeys(map(parse, text.split(","))))


def _setting(form: str, parse: Callable[[str], object]) -> Callable[[str], _Setting]:
    def read(text: str) -> _Setting:
        # A name may hold any character, but no value holds "=", unless it is text.
        name, equals, value = text.rpartition("=")
        if parse is _values and "=text:" in name and value.partition(":")[0] not in _DISTRIBUTIONS:
            name, _, rest = text.partition("=text:")
            value = f"text:{rest}"
        if not equals:
            raise argparse.ArgumentTypeError(f"expected {form}, not {text!r}")
        try:
            return _Setting(name, parse(value), text)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{name!r}: {error}") from None

    return read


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


def _values(text: str) -> Values:
    kind, _, listed = text.partition(":")
    if kind not in _DISTRIBUTIONS:
        raise unknown_name("distribution", kind, _DISTRIBUTIONS)
    build, form = _DISTRIBUTIONS[kind]
    if kind == "text":
        return build(listed)
    try:
        numbers = [_number(part) for part in listed.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != len(form.split(",")):
        raise ValueError(f"expected {kind}:{form}, with numbers, not {text!r}")
    return build(*numbers)


def _number(text: str) -> int | float:
    try:
        return int(text)  # A float would round 64-bit bounds.
    except ValueError:
        return float(text)
