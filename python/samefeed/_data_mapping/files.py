"""Opens only the entries of a file that a model takes, and streams through them in flat memory."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from samefeed._data_mapping import Fit, fit_data
from samefeed._data_mapping.batches import fit_batches
from samefeed._data_mapping.column_names import listed_names
from samefeed._data_mapping.matching import RowShapes, match_fields, settled
from samefeed._dtypes import Array
from samefeed._errors import unknown_name
from samefeed._formats.table import Table
from samefeed._models import ModelLike, declared_inputs
from samefeed._sources import Arrays, Source, Spec, file, storage_of
from samefeed._text import user_path

_PREPROCESS = (
    "say how the model wants them with --preprocess imagenet, unit, raw or a "
    "preprocessor_config.json (preprocess= in Python)"
)
_TOKENIZE = "give the model's tokenizer with --tokenizer FILE_OR_NAME (tokenizer= in Python)"


class DataPreparation(NamedTuple):
    """`--preprocess` and `--tokenizer`. The modules that carry them out are loaded on first use."""

    preprocess: str | None
    tokenizer: str | None

    @classmethod
    def of(cls, preprocess: Any, tokenizer: Any) -> "DataPreparation":
        if preprocess is not None and tokenizer is not None:
            raise ValueError("--preprocess is for pictures, and --tokenizer for text; give one")
        for name, given in (("preprocess", preprocess), ("tokenizer", tokenizer)):
            if not isinstance(given, str | os.PathLike | None):
                raise TypeError(f"{name} must be a name or a path, not {given!r:.80}")
            if given == "":
                raise ValueError(f"--{name} is empty")
        return cls(preprocess and user_path(preprocess), tokenizer and user_path(tokenizer))

    def refuse_without_data(self) -> None:
        if any(self):
            raise ValueError(f"--{'preprocess' if self.preprocess else 'tokenizer'} needs --data")


NO_PREPARATION = DataPreparation(None, None)


@contextmanager
def fit_file(
    model: ModelLike,
    path: str | os.PathLike[str],
    fields: Mapping[str, str] | None = None,
    values: Mapping[str, Any] | None = None,
    streaming: bool = False,
    preparation: DataPreparation = NO_PREPARATION,
    any_shapes: bool = False,
    **choices: Any,
) -> Iterator[Fit]:
    """`fit_data` for anything that `open` reads. With `streaming`, what was read is let go.

    With `any_shapes`, saved batches may differ in shape, and are then fitted by `fit_batches`.
    """
    fields, choices = fields or {}, choices | {"values": values}
    with ExitStack() as stack:
        if preparation.tokenizer is not None:
            fit = _fit_text_file(model, path, fields, preparation.tokenizer, choices)
        elif preparation.preprocess is not None:
            pictures = _fit_pictures(
                model, path, fields, preparation.preprocess, streaming, choices
            )
            fit = stack.enter_context(pictures)
        else:
            with naming_the_flag(model, lambda: file.open(path), path):
                arrays = _fit_arrays(model, path, fields, streaming, any_shapes, **choices)
                fit = stack.enter_context(arrays)
        yield fit


def fit_prepared(
    model: ModelLike,
    data: Source,
    fields: Mapping[str, str],
    preparation: DataPreparation,
    **choices: Any,
) -> Fit:
    """`fit_data`, through the tokenizer or the preprocessing of pictures."""
    specs = storage_of(data).specs
    if preparation.tokenizer is None:
        from samefeed._data_mapping.pictures import Preprocessing

        pictures = Preprocessing(model, str(preparation.preprocess), fields, choices)
        rows = {str(name): spec.shape for name, spec in specs.items()}
        return pictures.fit(data, pictures.field_among(rows))
    from samefeed._data_mapping import text

    ids = text.ids_input(model, fields)
    column = text.choose_column(data, ids.name, fields)
    texts = partial(text.cells, data, column)
    fit = text.fit_text(model, texts, column, ids, preparation.tokenizer, **choices)
    return replace(fit, ignored=[str(name) for name in specs if str(name) != column])


def _fit_text_file(
    model: ModelLike, path: Any, fields: Mapping[str, str], tokenizer: str, choices: dict[str, Any]
) -> Fit:
    from samefeed._data_mapping import text

    if text.is_text_file(path):
        ids, texts = text.ids_input(model, fields), partial(text.lines, user_path(path))
        if (column := fields.get(ids.name, "text")) != "text":
            raise unknown_name("field", column, ["text"])
        return text.fit_text(model, texts, column, ids, tokenizer, **choices)
    with file.open_streaming(path, list(fields.values()) or None) as data:
        return fit_prepared(model, data, fields, DataPreparation(None, tokenizer), **choices)


@contextmanager
def _fit_pictures(
    model: ModelLike,
    path: Any,
    fields: Mapping[str, str],
    preprocess: str,
    streaming: bool,
    choices: Mapping[str, Any],
) -> Iterator[Fit]:
    from samefeed._data_mapping.pictures import Preprocessing

    pictures = Preprocessing(model, preprocess, fields, choices)
    if (folder := _picture_folder(path)) is not None:
        with pictures.fit_folder(folder, streaming) as fit:
            yield fit
        return
    hints = tuple(fields.get(each.name, each.name) for each in declared_inputs(model))
    entries = _entries(path, hints).rows
    field = pictures.field_among(entries)
    used = list(dict.fromkeys([field, *(name for name in hints if name in entries)]))
    with (file.open_streaming if streaming else file.open)(path, used) as data:
        fit = pictures.fit(data, field)
        fit = releasing_pages(fit, data) if streaming else fit
        yield replace(fit, ignored=[entry for entry in entries if entry not in used])


def _picture_folder(path: Any) -> Path | None:
    from samefeed._formats.picture_listing import holds_pictures

    place = file.location_of(path)
    return place if isinstance(place, Path) and holds_pictures(place) else None


@contextmanager
def naming_the_flag(
    model: ModelLike, opened: Callable[[], AbstractContextManager[Source]], path: Any = None
) -> Iterator[None]:
    """If the data does not fit since it is pictures or text, the error says which flag it needs."""
    try:
        yield
    except (TypeError, ValueError) as error:
        from samefeed._data_mapping import pictures, text

        inputs = declared_inputs(model)
        has_pictures = path is not None and _picture_folder(path) is not None
        if text.is_text_file(path) and text.ids_inputs(inputs):
            raise ValueError(f"{path} is text, and the model takes ids; {_TOKENIZE}") from None
        cure = None
        with suppress(Exception), warnings.catch_warnings():  # it is `error` that counts
            warnings.simplefilter("ignore")
            with opened() as data:
                has_pictures = False  # they only lie beside the data
                specs = storage_of(data).specs.items()
                uint8 = {str(n): spec.shape for n, spec in specs if spec.dtype.name == "uint8"}
                if pictures.picture_fields(uint8) and pictures.picture_inputs(inputs):
                    cure = f"For uint8 pictures, {_PREPROCESS}"
                elif text.text_columns(data) and text.ids_inputs(inputs):
                    cure = f"For text, {_TOKENIZE}"
        if has_pictures:
            raise ValueError(f"{path} holds pictures; {_PREPROCESS}") from None
        if cure is None:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{error}. {cure}") from None


@contextmanager
def _fit_arrays(
    model: ModelLike,
    path: str | os.PathLike[str],
    fields: Mapping[str, str],
    streaming: bool,
    any_shapes: bool,
    values: Mapping[str, Any] | None,
    **choices: Any,
) -> Iterator[Fit]:
    inputs = declared_inputs(model)
    hints = tuple(fields.get(source.name, source.name) for source in inputs)
    hints += tuple(name for text in fields.values() if "," in text for name in listed_names(text))
    entries, last_row, numbers = _entries(path, hints)
    matches = match_fields(inputs, entries, fields, values or {}, numbers)
    used = list(dict.fromkeys(field for match in matches.values() for field in match.fields))
    chosen = {name: matches[name].field for name in fields} | settled(matches)
    choices |= {"fields": chosen, "values": values}
    if any_shapes and last_row:
        with closing(_table(path, hints)) as table:
            taking = (each for each in inputs if each.name in matches)
            ranks = {name: len(i.dims or ()) for i in taking for name in matches[i.name].fields}
            if (saved := _SavedBatches(table, used)).differ(ranks):
                fit = fit_batches(model, saved, **choices)
                yield replace(fit, ignored=[entry for entry in entries if entry not in used])
                return
    with (file.open_streaming if streaming else file.open)(path, used) as data:
        rows: Source = data
        last, ranks = None, {source.name: len(source.dims or ()) for source in inputs}
        if all(name in last_row for name in used) and any(
            _is_short_batch(last_row[match.field], storage_of(data).specs[match.field], ranks[name])
            for name, match in matches.items()
            if not match.columns
        ):
            rows, last = data[:-1], Arrays({name: last_row[name][None] for name in used})
        fit = fit_data(model, rows, last=last, **choices)
        if streaming:
            fit = releasing_pages(fit, data)
        yield replace(
            fit, ignored=[entry for entry in entries if entry not in storage_of(data).specs]
        )


class _SavedBatches:
    """The rows of a table that stores them one by one, each in the shape that it was saved in."""

    def __init__(self, table: Any, fields: list[str]) -> None:
        self._table, self._fields = table, fields

    def __len__(self) -> int:
        return int(self._table.shapes[self._fields[0]][0])

    def __getitem__(self, row: int) -> dict[str, Array]:
        return {n: array for n, array in self._table.sample(row).items() if n in self._fields}

    def differ(self, ranks: Mapping[str, int]) -> bool:
        """In a way that padding a sample's first axis does not mend. `ranks` are the inputs'."""
        first = self[0]
        return any(
            array.shape[skipped:] != first[name].shape[skipped:]
            for row in range(1, len(self))
            for name, array in self[row].items()
            for skipped in [int(array.ndim < ranks[name])]
        )


def _table(path: str | os.PathLike[str], hints: tuple[str, ...]) -> Table:
    from samefeed._formats.registry import open_table

    return open_table(file.location_of(path), None, 1, hints)


def _is_short_batch(last: Array, spec: Spec, rank: int) -> bool:
    """A ragged row with an axis less than its input is one sample, and only needs padding."""
    return last.shape != spec.shape and not (spec.ragged and last.ndim < rank)


class _Entries(NamedTuple):
    rows: RowShapes  # of every entry, readable or not
    last_row: Mapping[str, Array]  # if rows are saved one by one
    numbers: list[str]  # a table's columns of plain numbers


def _entries(path: str | os.PathLike[str], hints: tuple[str, ...]) -> _Entries:
    from samefeed._formats.folders import numeric_key
    from samefeed._formats.samples import SampleTable

    with closing(_table(path, hints)) as table:
        shapes = {name: shape[1:] for name, shape in table.shapes.items()}
        entries = shapes | dict.fromkeys(table.unreadable)
        if numbers := table.number_columns():
            return _Entries(entries, {}, numbers)
        if list(shapes) == sorted(shapes):  # as in HDF5, where a range would have f10 before f2
            entries = {name: entries[name] for name in sorted(entries, key=numeric_key)}
        if shapes and isinstance(table, SampleTable):
            return _Entries(entries, table.sample(table.shapes[next(iter(shapes))][0] - 1), [])
        return _Entries(entries, {}, [])


def release_pages(data: Source) -> None:
    """Unmaps those of its files. The system still caches them."""
    for each in storage_of(data).maps() if hasattr(mmap, "MADV_DONTNEED") else []:
        with suppress(OSError):  # locked pages
            each.madvise(mmap.MADV_DONTNEED)


def releasing_pages(fit: Fit, data: Source) -> Fit:
    """After each read."""

    def read(numbers: Array) -> Mapping[str, Array]:
        tensors = fit.read(numbers)
        release_pages(data)
        return tensors

    return replace(fit, read=read)
