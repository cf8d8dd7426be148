"""How `--field` names several columns: a list `a,b`, a range `first..last`, or a pattern `f*`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

from samefeed._errors import unknown_name

_COMMA = re.compile(r"(?<!\\),")


def spelled_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    """Python's `fields` as `--field` takes them, so that a replay command can hold them."""
    spelled = {}
    for input, given in fields.items():
        if isinstance(given, set | frozenset):
            raise TypeError(f"the columns of input {input!r} need an order; give a list, not a set")
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            spelled[input] = str(given)
        elif names := [str(name) for name in given]:
            spelled[input] = ",".join(map(_escaped, names))
        else:
            raise ValueError(f"input {input!r} is given no columns; name at least one")
    return spelled


def listed_names(text: str) -> list[str]:
    return [part.replace("\\,", ",") for part in _COMMA.split(text)]


def named_columns(text: str, fields: Sequence[str]) -> tuple[str, ...]:
    """A field's own name always wins, whatever characters it has."""
    places = {name: place for place, name in enumerate(fields)}
    if text in places:
        return (text,)
    columns = [name for part in listed_names(text) for name in _expanded(part, places)]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise ValueError(f"{text!r} names column {twice[0]!r} twice; name each column once")
    return tuple(columns)


def _expanded(part: str, places: Mapping[str, int]) -> list[str]:
    if part in places or (part := part.strip()) in places:
        return [part]
    cuts = [(part[:at], part[at + 2 :]) for at in range(len(part)) if part.startswith("..", at)]
    ranges = [(first, last) for first, last in cuts if first in places and last in places]
    if len(ranges) > 1:
        raise ValueError(f"{part!r} can be read as several ranges; list its columns with commas")
    if ranges:
        ((first, last),) = ranges
        if places[first] > places[last]:
            raise ValueError(
                f"column {last!r} comes before {first!r} in the data, so {part!r} is empty; swap "
                "them, or list the columns with commas for another order"
            )
        return list(places)[places[first] : places[last] + 1]
    if matching := [name for name in places if fnmatchcase(name, part)]:
        return matching
    unknown = next((end for end in cuts[0] if end not in places), part) if cuts else part
    raise unknown_name("field", unknown, places)


def spell_columns(columns: Sequence[str], fields: Sequence[str]) -> str:
    """A short text that `named_columns` reads as these: neighbours become a range."""
    places = {name: place for place, name in enumerate(fields)}
    parts = []
    for _, neighbours in groupby(enumerate(columns), lambda each: places[each[1]] - each[0]):
        run = [name for _, name in neighbours]
        span = f"{run[0]}..{run[-1]}"
        is_plain = span not in places and len(re.findall(r"(?=\.\.)", span)) == 1
        parts += [span] if len(run) > 2 and is_plain else run
    return ",".join(map(_escaped, parts))


def _escaped(name: str) -> str:
    return name.replace(",", "\\,")
