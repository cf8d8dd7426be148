"""Which of the data's fields feeds which of the model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from samefeed._errors import unknown_name
from samefeed._models.signature import Input

# The shape of a row of each field, or None where it has none.
RowShapes = Mapping[str, Sequence[int] | None]


class Match(NamedTuple):
    field: str
    reason: str


def match_fields(
    declared: Sequence[Input], rows: RowShapes, chosen: Mapping[str, str], given: Collection[str]
) -> dict[str, Match]:
    """In the model's order. Inputs whose values are `given` by the caller take no field."""
    inputs, fields = [source.name for source in declared], list(rows)
    if not fields:
        raise ValueError("the data holds no arrays; save it with NumPy, h5py or safetensors")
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
        elif len(inputs) == 1 and len(alike := _shaped_like(declared[0], rows)) == 1:
            matches[name] = Match(alike[0], "the only field of its shape")
    if not matches:
        raise ValueError(
            f"no input takes anything from the data: the model's inputs are {inputs}, and "
            f"the data's fields are {fields}; pair them with --field INPUT=NAME "
            "(fields={INPUT: NAME} in Python)"
        )
    return matches


def _shaped_like(source: Input, rows: RowShapes) -> list[str]:
    """Only a fixed size past the first axis counts as evidence: labels could match any other."""
    sample = (source.dims or ())[1:]
    if not any(isinstance(dim, int) and dim > 1 for dim in sample):
        return []

    def fits(row: Sequence[int]) -> bool:
        pairs = zip(reversed(sample), reversed(row), strict=False)
        return len(row) - len(sample) in (0, 1) and all(
            dim == size for dim, size in pairs if isinstance(dim, int)
        )

    return [field for field, row in rows.items() if row is not None and fits(row)]
