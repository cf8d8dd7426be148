"""Fits whatever the caller holds to the model: a path, a source, arrays, a feed or an iterable."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from samefeed._data_mapping import Fit, fit_data
from samefeed._data_mapping.batches import fit_batches
from samefeed._data_mapping.column_names import spelled_fields
from samefeed._data_mapping.files import (
    DataPreparation,
    fit_file,
    fit_prepared,
    naming_the_flag,
    release_pages,
    releasing_pages,
)
from samefeed._data_mapping.matching import Match, feature_count, match_fields, settled
from samefeed._dtypes import STRING
from samefeed._extras import is_instance
from samefeed._feed import Feed, pipeline_of
from samefeed._formats.table import HostBatch
from samefeed._inputs import Description
from samefeed._models import ModelLike
from samefeed._onnx.loading import load
from samefeed._sources import Arrays, Random, Source, Spec, storage_of, subset_of
from samefeed._sources.file import reopen_streaming
from samefeed._text import user_path
from samefeed.calibration._batches import FeedSteps, Spool, repeatable_batches


def is_random(data: Any) -> bool:
    """None stands for generated inputs."""
    return data is None or isinstance(data.source if isinstance(data, Feed) else data, Random)


def random_fit(description: Description, steps: int) -> Fit:
    """No data: every input is generated."""
    if description.sequences:
        name = next(iter(description.sequences))
        raise TypeError(f"input {name!r} is a sequence, which a calibration cannot feed")
    samples = steps * description.batch_size
    return Fit(Random(description.fields), samples, description, {}, [], [], lambda numbers: {})


@contextmanager
def fitted(
    model: ModelLike,
    data: Any,
    steps: int | None,
    fields: Mapping[str, Any],
    preparation: DataPreparation,
    cures: str = "fields= or values=",
    **choices: Any,
) -> Iterator[Fit]:
    """`steps` cuts a feed or an iterable short. A table stays whole.

    `cures` names the options that a warning of an input without data points to.
    """
    if data is None:
        raise TypeError(
            "data is None; give real data, or Feed.for_model(model, steps=32) for timing only"
        )
    if is_instance(data, "h5py", "Group"):
        raise TypeError(
            f"data is an open HDF5 file or group; give its path, {data.file.filename!r}, and name "
            "the datasets with fields="
        )
    if _lists_columns(data):
        raise TypeError(
            "data is a list, which means a list of batches, but its arrays differ in rank or "
            "dtype; if they are inputs and labels, give tuple(data)"
        )
    fields = spelled_fields(fields)
    matcher = _FieldMatcher(model, fields, choices["values"] or {})
    choices |= {"pad": True, "empty_cache": True}
    with ExitStack() as stack:
        if _is_paths(model, data):
            choices |= {"streaming": True, "any_shapes": True, "preparation": preparation}
            fit = stack.enter_context(fit_file(model, data, fields, **choices))
        elif any(preparation):
            table = _streaming(_whole_table(model, data), stack)
            fit = fit_prepared(model, table, fields, preparation, **choices)
            fit = releasing_pages(fit, table)
        elif is_table(model, data):
            with naming_the_flag(model, lambda: nullcontext(_whole_table(model, data))):
                table = _streaming(_as_source(data, matcher), stack)
                fit = fit_data(model, table, fields=matcher.fields, **choices)
            fit = replace(releasing_pages(fit, table), ignored=matcher.ignored)
        else:
            fit = _fit_batches(model, data, steps, matcher, choices, stack)
        fit.warn_of_lacking(cures, stacklevel=6)
        yield fit


class _FieldMatcher:
    """Which key feeds which input. Numbered ones do so in order, unless the caller says."""

    def __init__(self, model: ModelLike, fields: Mapping[str, str], values: Any) -> None:
        self._inputs, self._values = load(model).inputs, values
        self.fields: Mapping[str, str | Match] = fields
        self.ignored: list[str] = []

    def keys_among(self, tensors: Mapping[Any, Any], is_table: bool = False) -> dict[str, Any]:
        """Those that the model takes, by their spelling. The others may hold anything."""
        spelled = {str(key): key for key in tensors}
        rows = {name: _row_shape(tensors[key]) for name, key in spelled.items()}
        # In a batch that is one sample, a vector would pass for a column.
        columns = (name for name, row in rows.items() if is_table and row == ())
        numbers = [name for name in columns if _is_numeric(tensors[spelled[name]])]
        are_features = len(numbers) == len(rows) and all(feature_count(e) > 1 for e in self._inputs)
        if not self.fields and not are_features and all(isinstance(key, int) for key in tensors):
            open_inputs = [each.name for each in self._inputs if each.name not in self._values]
            self.fields = dict(zip(open_inputs, spelled, strict=False))
        matches = match_fields(self._inputs, rows, self.fields, self._values, numbers)
        self.fields = {name: match.field for name, match in matches.items()} | settled(matches)
        keys = {field: spelled[field] for match in matches.values() for field in match.fields}
        self.ignored = [name for name in spelled if name not in keys]
        return keys


def _is_numeric(value: Any) -> bool:
    """torch's dtypes have no kind, and are all numbers."""
    is_codes = isinstance(value, Spec) and value.categories is not None
    return not is_codes and getattr(getattr(value, "dtype", None), "kind", "f") in "biuf"


def _row_shape(value: Any) -> tuple[int, ...] | None:
    shape = getattr(value, "shape", None)
    if not isinstance(shape, tuple):
        return None
    return shape if isinstance(value, Spec) else shape[1:]


def _is_paths(model: ModelLike, data: Any) -> bool:
    """Whether it is a path or a list of shards. Strings may also be samples for a model of text."""
    if not isinstance(data, list | tuple):
        return isinstance(data, str | os.PathLike)
    if not data or not all(isinstance(each, str | os.PathLike) for each in data):
        return False
    takes_text = any(each.dtype == STRING for each in load(model).inputs)
    return not takes_text or all(os.path.exists(user_path(each)) for each in data)


def is_table(model: ModelLike, data: Any) -> bool:
    """Whether it is rows, and not batches."""
    if _is_paths(model, data):
        return True
    if isinstance(data, tuple):
        return bool(data) and all(hasattr(part, "shape") for part in data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        return True
    return isinstance(data, Source | Mapping | np.ndarray) or is_instance(data, "torch", "Tensor")


def _lists_columns(data: Any) -> bool:
    """Whether it is a list such as [x, y]: as many rows in each, and too unlike to be batches."""
    if not isinstance(data, list) or not all(getattr(part, "ndim", 0) for part in data):
        return False
    kinds = {(part.ndim, str(getattr(part, "dtype", None))) for part in data}
    return len(kinds) == len(data) > 1 and len({len(part) for part in data}) == 1


def _as_source(table: Any, matcher: _FieldMatcher) -> Source:
    if isinstance(table, Mapping):
        return Arrays({name: table[key] for name, key in matcher.keys_among(table, True).items()})
    if is_instance(table, "pandas", "DataFrame"):  # `Arrays` would refuse an unused column of text
        keys = matcher.keys_among(dict(table.items()), True)
        return Arrays(table[list(keys.values())])
    source = table if isinstance(table, Source) else Arrays(table)
    if subset_of(source).rows is None:
        raise ValueError("the source is endless; slice it, as in source[:1000]")
    matcher.keys_among(storage_of(source).specs, True)
    return source


def _whole_table(model: ModelLike, data: Any) -> Source:
    if not is_table(model, data):
        raise TypeError(
            "preprocess= and tokenizer= take a path or a table, such as {'text': sentences}, and "
            "not batches"
        )
    return data if isinstance(data, Source) else Arrays(data)


def _streaming(source: Source, stack: ExitStack) -> Source:
    duplicate = reopen_streaming(source)
    return source if duplicate is None else stack.enter_context(duplicate)


def _fit_batches(
    model: ModelLike,
    data: Any,
    steps: int | None,
    matcher: _FieldMatcher,
    choices: Mapping[str, Any],
    stack: ExitStack,
) -> Fit:
    if isinstance(data, Feed):
        data = _for_one_pass(data, stack)
    batches = repeatable_batches(data, steps, matcher.keys_among)
    if isinstance(batches, Spool):
        stack.enter_context(closing(batches))
        return fit_batches(model, batches, fields=matcher.fields, **choices)
    return fit_batches(model, _ReleasingSteps(batches), fields=matcher.fields, **choices)


class _ReleasingSteps:
    """A feed's batches, which leave none of its files' pages in memory."""

    def __init__(self, steps: FeedSteps) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: int) -> HostBatch:
        batch = self._steps[step]
        release_pages(self._steps.feed.source)
        return batch


def _for_one_pass(feed: Feed, stack: ExitStack) -> Feed:
    """A copy at the same epoch that never wraps, or a row held out would be calibrated on too."""
    options = pipeline_of(feed).options()
    if options["last"] == "wrap" and options["transform"] is None:
        options["last"] = "short"
    duplicate = Feed(
        _streaming(feed.source, stack) if options["order"] == "sequential" else feed.source,
        **options,
    )
    duplicate.set_epoch(feed.epoch)
    return duplicate
