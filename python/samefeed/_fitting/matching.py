"""Which of the data's fields feeds which of the model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from samefeed._errors import unknown_name


class Match(NamedTuple):
    field: str
    reason: str


def match_fields(
    inputs: Sequence[str], fields: Sequence[str], chosen: Mapping[str, str], given: Collection[str]
) -> dict[str, Match]:
    """In the model's order. Inputs whose values are `given` by the caller take no field."""
    for name, field in chosen.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if field not in fields:
            raise unknown_name("field", field, fields)
        if name in given:
            raise ValueError(f"input {name!r} is given both a field and values; choose one")

    matches = {}
    for name in inputs:
        if name in chosen:
            matches[name] = Match(chosen[name], "as given")
        elif name in given:
            continue
        elif name in fields:
            matches[name] = Match(name, "by name")
        elif len(inputs) == len(fields) == 1:
            matches[name] = Match(fields[0], "the only field")
    if not matches:
        raise ValueError(
            f"no input takes anything from the data: the model's inputs are {list(inputs)}, and "
            f"the data's fields are {list(fields)}; pair them with --field INPUT=NAME"
        )
    return matches
