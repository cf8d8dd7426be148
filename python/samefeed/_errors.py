"""Checks and messages that several modules share."""

import operator
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

_MAX_LISTED = 20
# These only pass batches on, so they are not the caller.
WRAPPERS = ("samefeed.", "torch.", "torchdata.", "accelerate.", "tqdm.", "abc.")


def warn(message: str) -> None:
    """Points at the caller, however many of our frames and of wrappers lie between."""
    frame: FrameType | None = sys._getframe(1)
    level = 2
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(WRAPPERS):
        if frame.f_code.co_name == "_worker_loop":  # above it are a forked worker's parent's
            break
        frame, level = frame.f_back, level + 1
    del frame  # it would keep the caller's batches alive if the warning were raised
    warnings.warn(message, stacklevel=level)


def unknown_name(what: str, name: object, known: Iterable[object]) -> ValueError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    from difflib import get_close_matches

    names = list(known)
    by_spelling = {str(each).lower(): each for each in names}
    near = get_close_matches(str(name).lower(), by_spelling, n=1)
    hint = f"; did you mean {by_spelling[near[0]]!r}?" if near else "."
    choices = f"Choose from {name_list(names)}" if names else "There is none to choose from"
    return ValueError(f"there is no {what} {name!r}{hint} {choices}")


def name_list(names: Sequence[object]) -> str:
    """For a message, which a wide table's columns would fill."""
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more


def whole_number(what: str, value: Any, minimum: int | None = 0, bits: int | None = None) -> int:
    """`value` as an int, at least `minimum` and below 2**`bits`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {number}")
    if bits is not None and number >> bits > 0:
        raise ValueError(f"{what} must be below 2**{bits}, not {number}")
    return number


def one_of(what: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise unknown_name(what, value, choices)
    return value


def byte_count(count: int) -> str:
    """A size for a message, such as '1.5 GiB'."""
    units = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.4g} {units[power]}"


def one_line(error: BaseException) -> str:
    """An error's message without its line breaks."""
    return " ".join(str(error).split())
