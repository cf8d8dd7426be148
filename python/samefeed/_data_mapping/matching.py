"""Which field of the data feeds which input, or which columns side by side."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from samefeed._data_mapping.column_names import named_columns, spell_columns
from samefeed._errors import name_list, unknown_name
from samefeed._inputs import ModelInput
from samefeed._text import flag_words, shell_command

# The shape of a row of each field, or None where it has none.
RowShapes = Mapping[str, Sequence[int] | None]

_LABEL_OR_INDEX = re.compile(
    r"(.*[_ ])?(id|idx|index|labels?|targets?)|class|y|unnamed: \d+|__index_level_\d+__", re.I
)
_UNASKED = "in the data's order"


class Match(NamedTuple):
    """With `columns`, which are joined, `field` is how `--field` spells them."""

    field: str
    reason: str
    columns: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return self.columns or (self.field,)

    @property
    def is_unasked_join(self) -> bool:
        return self.reason == _UNASKED


def match_fields(
    declared: Sequence[ModelInput],
    rows: RowShapes,
    chosen: Mapping[str, str | Match],
    given: Collection[str],
    numbers: Sequence[str] = (),
) -> dict[str, Match]:
    """In the model's order. Inputs whose values are `given` by the caller take no field.

    `numbers` are a table's columns of plain numbers, which may be joined unasked. A `Match` among
    the `chosen` was made against all the data's fields, and stands.
    """
    inputs, fields = [input.name for input in declared], list(rows)
    if not fields:
        raise ValueError("the data holds no arrays; save it with NumPy, h5py or safetensors")
    matches = {}
    for name, field in chosen.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        matches[name] = field if isinstance(field, Match) else _as_given(field, fields)
        if name in given:
            raise ValueError(f"input {name!r} is given both a field and values; choose one")

    # One column cannot feed its input, even under that name, as in a table of x, y and z.
    is_table_model = len(inputs) == 1 < len(numbers) and feature_count(declared[0]) > 1
    for name in inputs:
        if name in chosen or name in given:
            continue
        if name in fields and not (is_table_model and name in numbers):
            matches[name] = Match(name, "by name")
        elif len(inputs) == len(fields) == 1:
            matches[name] = Match(fields[0], "the only field")
        elif len(inputs) == 1 and len(alike := _shaped_like(declared[0], rows)) == 1:
            matches[name] = Match(alike[0], "the only field of its shape")

    used = {field for match in matches.values() for field in match.fields}
    spare = [name for name in numbers if name not in used]
    wide = [e for e in declared if e.name not in (*matches, *given) and feature_count(e) > 1]
    if len(wide) == 1 and len(spare) == feature_count(wide[0]) and not _doubt(spare):
        matches[wide[0].name] = Match(spell_columns(spare, fields), _UNASKED, tuple(spare))
    if not matches:
        if len(wide) == 1 and len(spare) > 1:
            raise ValueError(_how_to_join(wide[0], spare, fields))
        raise ValueError(
            f"no input takes anything from the data: the model's inputs are {inputs}, and "
            f"the data's fields are [{name_list(fields)}]; {_how_to_match(rows)}"
        )
    return {name: matches[name] for name in inputs if name in matches}


def settled(matches: Mapping[str, Match]) -> dict[str, Match]:
    """The joins, to be chosen again among fewer fields, where a range would mean other columns."""
    return {name: match for name, match in matches.items() if match.columns}


def feature_count(input: ModelInput) -> int:
    """The width of an input that is [batch, features], or 0."""
    dims = input.dims or ()
    return dims[1] if len(dims) == 2 and isinstance(dims[1], int) else 0


def _as_given(text: str, fields: Sequence[str]) -> Match:
    columns = named_columns(text, fields)
    if len(columns) == 1:
        return Match(columns[0], "as given")
    return Match(spell_columns(columns, fields), "as given", columns)


def _labels_and_indices(columns: Sequence[str]) -> list[str]:
    found = [name for name in columns if _LABEL_OR_INDEX.fullmatch(name)]
    unnamed = [name for name in columns if re.fullmatch(r"column\d+", name)]
    if len(unnamed) == 1:  # pandas' index has no name in a CSV file
        found.insert(0, unnamed[0])
    return [name for name in found if name != "y" or "x" not in columns]


def _doubt(columns: Sequence[str]) -> str | None:
    """Why columns that are as many as the features may still not be those, in order."""
    if others := _labels_and_indices(columns):
        return f"{others[0]!r} looks like a label or an index"
    series = {re.sub(r"\d+", "0", name) for name in columns}
    counted = [[int(n) for n in re.findall(r"\d+", name)] for name in columns]
    if len(series) == 1 and counted != sorted(counted):  # as when f10 is sorted before f2
        return "they are not in the order of their numbers"
    return None


def _how_to_join(input: ModelInput, columns: Sequence[str], fields: Sequence[str]) -> str:
    def flag(kept: Sequence[str]) -> str:
        text = f"{input.name}={spell_columns(kept, fields)}"
        return shell_command(flag_words("--field", [text]))

    width, others = feature_count(input), _labels_and_indices(columns)
    rest = [name for name in columns if name not in others]
    start = (
        f"input {input.name!r} takes {width} features, and the data has {len(columns)} columns "
        "of numbers"
    )
    if len(columns) == width:
        cure = f", but {_doubt(columns)}. To join them as they stand, add {flag(columns)}"
    elif len(rest) == width:
        cure = f". To leave out {name_list(others)}, add {flag(rest)}"
    elif len(kept := rest if len(rest) > width else list(columns)) == width + 1:
        cure = (
            f". To leave out {kept[-1]!r}, add {flag(kept[:-1])} or, to leave out {kept[0]!r}, "
            f"add {flag(kept[1:])}"
        )
    else:
        left = [name for name in fields if name not in columns]
        cure = f": {name_list(columns)}"
        cure += f". These are pandas' index or not plain numbers: {name_list(left)}" * bool(left)
        cure += f". Name the features with --field {input.name}=FIRST..LAST or A,B,C"
    return f"{start}{cure} (in Python, fields={{{input.name!r}: ...}} takes the same text)"


def _how_to_match(rows: RowShapes) -> str:
    has_columns = sum(row == () for row in rows.values()) > 1
    return (
        "pair them with --field INPUT=NAME (fields={INPUT: NAME} in Python)"
        + ", or join columns with --field INPUT=FIRST..LAST or A,B,C" * has_columns
    )


def _shaped_like(input: ModelInput, rows: RowShapes) -> list[str]:
    """Only a fixed size past the first axis counts as evidence: labels could match any other."""
    sample = (input.dims or ())[1:]
    if not any(isinstance(dim, int) and dim > 1 for dim in sample):
        return []

    def fits(row: Sequence[int]) -> bool:
        pairs = zip(reversed(sample), reversed(row), strict=False)
        return len(row) - len(sample) in (0, 1) and all(
            dim == size for dim, size in pairs if isinstance(dim, int)
        )

    return [field for field, row in rows.items() if row is not None and fits(row)]
