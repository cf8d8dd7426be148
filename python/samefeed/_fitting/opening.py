"""Opens only those of a file's entries that a model takes. The others may have any shape."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from samefeed._fitting.fit import Fit, fit_data
from samefeed._fitting.matching import match_fields
from samefeed._models import ModelLike
from samefeed._models.loading import load
from samefeed._sources import file


@contextmanager
def fit_file(
    model: ModelLike,
    path: str | os.PathLike[str],
    fields: Mapping[str, str] | None = None,
    values: Mapping[str, Any] | None = None,
    **choices: Any,
) -> Iterator[Fit]:
    """`fit_data` for anything that `open` reads."""
    entries = _entries(path)
    inputs = [source.name for source in load(model).inputs]
    matches = match_fields(inputs, entries, fields or {}, values or {})
    with file.open(path, [match.field for match in matches.values()]) as data:
        fit = fit_data(model, data, fields=fields, values=values, **choices)
        yield replace(fit, ignored=[entry for entry in entries if entry not in data._specs])


def _entries(path: str | os.PathLike[str]) -> list[str]:
    from samefeed._formats.registry import open_table

    with closing(open_table(Path(os.path.abspath(path)), None, chunk_bytes=1)) as table:
        return list(table.shapes)
