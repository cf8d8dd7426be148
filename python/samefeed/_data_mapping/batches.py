"""Fits batches that differ in shape, such as pictures of several sizes. Nothing is padded."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from samefeed._data_mapping import Fit, fit_data
from samefeed._data_mapping.matching import Match
from samefeed._data_mapping.samples import converted, side_by_side
from samefeed._dtypes import Array, Shape, field_dtype, from_numpy
from samefeed._feed import Feed
from samefeed._models import ModelLike, declared_inputs, describe
from samefeed._sources import Random, Source, Spec
from samefeed._sources.computed import Computed

_MAX_SHAPES_KEPT = 256


class IndexedBatches(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Mapping[str, Array]: ...


def fit_batches(model: ModelLike, batches: IndexedBatches, **choices: Any) -> Fit:
    """`choices` are those of `fit_data`. Only `read` gives all the samples, and not `source`."""
    fields = choices.get("fields") or {}
    if joins := {name: each for name, each in fields.items() if isinstance(each, Match)}:
        batches = _JoinedBatches(model, batches, joins)
        choices["fields"] = {**fields, **{n: Match(m.field, m.reason) for n, m in joins.items()}}
    first = fit_data(model, _first_row(batches), **choices)
    samples = _BatchSamples(model, batches, first, choices)
    joined = {name: replace(first.fitted[name], columns=m.columns) for name, m in joins.items()}
    fit = replace(first, fitted=first.fitted | joined)
    return replace(fit, samples=samples.count, read=samples, shapes_vary=samples.shapes_vary)


class _JoinedBatches:
    """Each batch with one more field for each input that takes several columns."""

    def __init__(
        self, model: ModelLike, batches: IndexedBatches, joins: Mapping[str, Match]
    ) -> None:
        self._batches = batches
        self._joins = {e: joins[e.name] for e in declared_inputs(model) if e.name in joins}

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, step: int) -> Mapping[str, Array]:
        batch = dict(self._batches[step])
        for input, match in self._joins.items():
            columns = {name: batch[name] for name in match.columns}
            shapes = {array.shape for array in columns.values()}
            if len(shapes) > 1 or max(map(len, shapes)) > 1:
                raise ValueError(
                    f"only columns of single values can be joined for input {input.name!r}, but "
                    f"those of batch {step} have the shapes {sorted(map(list, shapes))}"
                )
            batch[match.field] = side_by_side(columns, input)
        return batch


def _first_row(batches: IndexedBatches) -> Source:
    every = (batches[step] for step in range(len(batches)))
    first = next((each for each in every if any(array.size for array in each.values())), batches[0])
    rows = {
        name: (array.astype(str) if array.dtype.hasobject else array)[None]
        for name, array in first.items()
    }
    specs = {name: Spec(row.shape[1:], from_numpy(row.dtype)) for name, row in rows.items()}
    return Computed(specs, lambda numbers: rows, {})[:1]


class _BatchSamples:
    """Numbered through the batches in order. Those that are read together must be of one shape."""

    def __init__(
        self, model: ModelLike, batches: IndexedBatches, fit: Fit, choices: Mapping[str, Any]
    ) -> None:
        self._model, self._batches, self._fit, self._choices = model, batches, fit, choices
        self._axes = {name: each.axis for name, each in fit.fitted.items()}
        self._first = batches[0]
        self._tensors = lru_cache(1)(self._tensors_of)
        self._generated = lru_cache(_MAX_SHAPES_KEPT)(self._generated_for)
        self.shapes_vary, counts = False, np.empty(len(batches), np.int64)
        usual = self._sample_shapes(0)
        for step in range(len(batches)):
            counts[step] = self._count(step)
            self.shapes_vary |= self._sample_shapes(step) != usual
        size = fit.description.batch_size
        if self.shapes_vary and not fit.batch_axes and (counts % size).any():
            step = int(np.flatnonzero(counts % size)[0])
            raise ValueError(
                f"batch {step} has {counts[step]} samples, but the model takes {size} at a time, "
                "and batches of different shapes cannot fill each other; leave it out"
            )
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self.count = int(self._starts[-1])
        if self.count == 0:
            raise ValueError("the data has no samples")

    def _tensors_of(self, step: int) -> dict[str, Array]:
        """By input, in its dtype and with its batch axis."""
        batch, tensors = self._batches[step], {}
        for name, fitted in self._fit.fitted.items():
            if fitted.field not in batch:
                raise ValueError(f"batch {step} lacks {fitted.field!r}, which the first batch has")
            array, first = batch[fitted.field], self._first[fitted.field]
            if (array.dtype, array.ndim) != (first.dtype, first.ndim):
                raise ValueError(
                    f"{fitted.field!r} is {array.dtype}{list(array.shape)} in batch {step}, but "
                    f"{first.dtype}{list(first.shape)} in the first; batches may differ in their "
                    "sizes, but not in rank or dtype"
                )
            while fitted.axis is not None and array.ndim < len(self._fit.description.shape(name)):
                array = np.expand_dims(array, fitted.axis)
            dtype = field_dtype(self._fit.description.fields[name].dtype)
            what = f"field {fitted.field!r}, for input {name!r},"
            tensors[name] = converted(array, fitted.stored, dtype, what)
        return tensors

    def _count(self, step: int) -> int:
        tensors = self._tensors(step)
        counts = {n: tensors[n].shape[axis] for n, axis in self._axes.items() if axis is not None}
        if len(set(counts.values())) > 1:
            raise ValueError(f"the inputs of batch {step} differ in their samples: {counts}")
        return next(iter(counts.values()), self._fit.description.batch_size)

    def _sample_shapes(self, step: int) -> list[list[int]]:
        return [
            [size for axis, size in enumerate(tensor.shape) if axis != self._axes[name]]
            for name, tensor in self._tensors(step).items()
        ]

    def __call__(self, numbers: Array) -> dict[str, Array]:
        places = numbers.astype(np.int64)
        steps = np.searchsorted(self._starts, places, "right") - 1
        samples = list(map(self._sample, steps.tolist(), (places - self._starts[steps]).tolist()))
        tensors = {
            name: samples[0][name]
            if axis is None
            else np.concatenate([sample[name] for sample in samples], axis)
            for name, axis in self._axes.items()
        }
        if not self.shapes_vary or len(tensors) == len(self._fit.description.fields):
            return tensors
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())
        return {**self._generated(shapes)[int(places[0])], **tensors}

    def _sample(self, step: int, at: int) -> dict[str, Array]:
        return {
            name: tensor if (axis := self._axes[name]) is None else tensor.take([at], axis)
            for name, tensor in self._tensors(step).items()
        }

    def _generated_for(self, shapes: tuple[tuple[str, Shape], ...]) -> Feed:
        """The inputs that the data lacks follow its sizes, as a mask does its ids."""
        dims, values, given = (self._choices.get(key) for key in ("dims", "values", "shapes"))
        empty = {name: 0 for name, size in self._fit.description.dims.items() if size == 0}
        found = describe(
            self._model, 1, {**empty, **(dims or {})}, values, {**(given or {}), **dict(shapes)}
        )
        fields = {name: field for name, field in found.fields.items() if name not in self._axes}
        return Feed(Random(fields), found.batch_size)
