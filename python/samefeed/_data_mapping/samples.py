"""Finds where the samples lie in a source's rows, and reads any run of them as a model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from samefeed._device import CPU
from samefeed._dtypes import STRING, Array, DType, Shape, from_numpy, holds_magnitude, whole_range
from samefeed._feed.batcher import Batch
from samefeed._inputs import InputDim, InputRequest, ModelInput
from samefeed._inputs.dim_heuristics import BatchAxis
from samefeed._orders.schedule import Schedule
from samefeed._sources import Slot, Source, storage_of


@dataclass(frozen=True)
class Layout:
    """How the rows of one field become the tensors of one input."""

    input: ModelInput
    field: str
    rows: int
    row: Shape
    axis: int | None  # the input's batch axis; without one, a row is its whole tensor
    padded: bool = False  # whether its rows are uneven, and so are read by `padding`
    columns: tuple[str, ...] = ()  # that make up a row, side by side; `field` then spells them

    @property
    def joined(self) -> bool:
        """Whether a row was saved with the batch axis."""
        return self.axis is not None and len(self.row) == len(self.input.dims or ())

    @property
    def samples_in_row(self) -> int:
        return self.row[self.axis or 0] if self.joined else 1

    def shape(self, batch_size: int) -> Shape:
        if self.axis is None:
            return self.row
        return (*self.row[: self.axis], batch_size, *self.row[self.axis + self.joined :])

    def mismatch(self, detail: str = "") -> ValueError:
        return ValueError(
            f"field {self.field!r} has shape {[self.rows, *self.row]}, or {list(self.row)} a row, "
            f"which does not fit input {self.input.name!r} of shape "
            f"{self.input.declared_shape()}{detail}"
        )


def find_layout(
    input: ModelInput, field: str, rows: int, row: Shape, batch: BatchAxis, request: InputRequest
) -> Layout:
    layout = Layout(input, field, rows, row, batch_axis(input, batch, request))
    shape, dims = layout.shape(batch.size), input.dims or ()
    if len(shape) != len(dims) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(dims, shape, strict=True)
    ):
        wanted = "the whole tensor" if layout.axis is None else "one sample, or a batch of them"
        raise layout.mismatch(
            f"; a row must be {wanted}{_cure(row, dims[1:]) if layout.axis == 0 else ''}"
        )
    if request.shapes.get(input.name, shape) != shape:
        raise layout.mismatch(f", which was asked to be {list(request.shapes[input.name])}")
    return layout


def joined_layout(
    input: ModelInput,
    field: str,
    columns: tuple[str, ...],
    rows: int,
    batch: BatchAxis,
    request: InputRequest,
) -> Layout:
    with suppress(ValueError):
        layout = find_layout(input, field, rows, (len(columns),), batch, request)
        if not layout.joined:  # or each column would pass for another sample
            return replace(layout, columns=columns)
    shape = request.shapes.get(input.name)
    raise ValueError(
        f"{field!r} is {len(columns)} {'column' if len(columns) == 1 else 'columns'}, for an input "
        f"of shape [batch, {len(columns)}], but input {input.name!r} is "
        f"{input.declared_shape() if shape is None else list(shape)}; name one column for each "
        "feature"
    )


def _cure(row: Shape, sample: tuple[InputDim, ...]) -> str:
    """For the usual slips. They are not fixed here, since the model may want other values too."""

    def fits(shape: Shape) -> bool:
        return len(shape) == len(sample) and all(
            dim == size for dim, size in zip(sample, shape, strict=True) if isinstance(dim, int)
        )

    if len(row) > 2 and fits((row[-1], *row[:-1])):
        return ". If its channels come last, save numpy.moveaxis(data, -1, 1)"
    if len(row) > 2 and fits((*row[1:], row[0])):
        return ". If its channels come first, save numpy.moveaxis(data, 1, -1)"
    sizes = [dim for dim in sample if isinstance(dim, int)]
    if len(row) != len(sizes) == len(sample) and prod(row) == prod(sizes):
        return f". If its values are in the model's order, save data.reshape{(-1, *sizes)}"
    return ""


def check_named_dims(
    layout: Layout, batch_size: int, sizes: Mapping[str, int], varying: Collection[str]
) -> None:
    """A dimension's name binds it to the caller's choice, and to the other inputs."""
    for axis, dim in layout.input.dynamic_axes():
        if isinstance(dim, str) and layout.shape(batch_size)[axis] != sizes[dim]:
            raise layout.mismatch(f", where {dim} is {sizes[dim]}")
        if dim in varying and not layout.padded:
            raise layout.mismatch(f", where {dim} follows the uneven rows of another field")


def batch_axis(input: ModelInput, batch: BatchAxis, request: InputRequest) -> int | None:
    if not batch.dims:
        return 0 if (input.dims or ())[:1] == (batch.size,) else None
    given = request.shapes.get(input.name)
    axes = [
        axis
        for axis, dim in input.dynamic_axes()
        if dim in batch.dims
        # The caller may size a dimension apart from the batch.
        and (given[axis] if given else request.dims.get(str(dim), batch.size)) == batch.size
    ]
    return axes[0] if len(axes) == 1 else None


class Samples:
    """Numbered through the rows in order. Past the last one, the numbers start over."""

    def __init__(
        self, data: Source, layouts: Sequence[Layout], batch_size: int, last: Source | None = None
    ) -> None:
        self._in_row = _samples_in_row(layouts, batch_size)
        self._layouts = layouts = [layout for layout in layouts if not layout.padded]
        self.count = self._before_last = len(data) * self._in_row
        self._last = None
        if last is not None:
            shorter = [_last_layout(layout, last, batch_size) for layout in layouts]
            self._last = Samples(last, shorter, batch_size)
            self.count += self._last.count
        if self.count == 0:
            raise ValueError("the data has no samples")
        self._names = {str(name): name for name in storage_of(data).specs}
        used = (self._names[name] for each in layouts for name in each.columns or [each.field])
        self._specs = {name: storage_of(data).specs[name] for name in used}
        self._reader = storage_of(data).reader(self._specs, Schedule(data).native, CPU)
        self._latest: tuple[tuple[int, int], Batch] = ((0, 0), {})

    def __call__(self, numbers: Array) -> dict[str, Array]:
        numbers = (numbers % np.uint64(self.count)).astype(np.int64)
        breaks = (np.diff(numbers) != 1) | (numbers[1:] == self._before_last)
        runs = np.split(numbers, np.flatnonzero(breaks) + 1)
        pieces = [self._read(int(run[0]) if run.size else 0, len(run)) for run in runs]
        tensors = {}
        for layout, arrays in zip(self._layouts, zip(*pieces, strict=True), strict=True):
            whole = layout.axis is None or len(arrays) == 1
            tensors[layout.input.name] = arrays[0] if whole else np.concatenate(arrays, layout.axis)
        return tensors

    def _read(self, first: int, count: int) -> list[Array]:
        if self._last is not None and first >= self._before_last:
            return self._last._read(first - self._before_last, count)
        row, skipped = divmod(first, self._in_row)
        rows = max(-(-(skipped + count) // self._in_row), 1)
        fields = self._rows(row, rows)
        arrays = []
        for layout in self._layouts:
            if layout.columns:
                columns = {name: fields[self._names[name]] for name in layout.columns}
                arrays.append(_cut(side_by_side(columns, layout.input), layout, skipped, count))
                continue
            name = self._names[layout.field]
            array = _cut(fields[name], layout, skipped, count)
            what = f"field {layout.field!r}, for input {layout.input.name!r},"
            arrays.append(converted(array, self._specs[name].dtype, layout.input.dtype, what))
        return arrays

    def _rows(self, first: int, count: int) -> Batch:
        """A row of many samples is read once, however small the batches that are cut from it."""
        place, fields = self._latest
        if place != (first, count):
            fields = self._reader.arrays(Slot(first, count))
            if self._in_row > 1:
                self._latest = ((first, count), fields)
        return fields


def _last_layout(layout: Layout, last: Source, batch_size: int) -> Layout:
    if layout.columns:
        return replace(layout, rows=1)
    found = replace(layout, rows=1, row=storage_of(last).specs[layout.field].shape)
    if len(found.row) != len(layout.row) or found.shape(batch_size) != layout.shape(batch_size):
        raise ValueError(
            f"field {layout.field!r} has shape {list(layout.row)} in its first row, but "
            f"{list(found.row)} in its last; only the batch axis may differ, so pad the others"
        )
    return found


def _cut(rows: Array, layout: Layout, skipped: int, count: int) -> Array:
    if layout.axis is None:
        return rows[0, ...]  # the tensor that was saved with the batch's first sample
    if layout.joined:
        rows = np.moveaxis(rows, layout.axis + 1, 1)
        rows = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    return np.moveaxis(rows[skipped : skipped + count], 0, layout.axis)


def _samples_in_row(layouts: Sequence[Layout], batch_size: int) -> int:
    sampled = [layout for layout in layouts if layout.axis is not None]
    if not sampled:
        return batch_size  # a row is then a step
    first = sampled[0]
    for layout in sampled:
        if layout.samples_in_row != first.samples_in_row:
            raise layout.mismatch(
                f": a row has {layout.samples_in_row} of its samples, but {first.samples_in_row} "
                f"of {first.field!r}. If that axis is no batch axis, size it with --dim or --shape"
            )
    return first.samples_in_row


def check_convertible(field: str, dtype: DType, input: ModelInput) -> None:
    if dtype.kind not in "SUO" if input.dtype == STRING else dtype.code is None:
        raise TypeError(
            f"field {field!r} is {dtype.name}, which cannot be converted to the "
            f"{input.dtype.name} of input {input.name!r}"
        )


def side_by_side(columns: Mapping[str, Array], input: ModelInput) -> Array:
    """Along a new last axis. Each goes straight to the input's dtype, so none is rounded twice."""
    names, arrays = list(columns), list(columns.values())
    places: dict[np.dtype[Any], list[int]] = {}
    for place, array in enumerate(arrays):
        places.setdefault(array.dtype, []).append(place)
    matrix = np.empty((len(arrays), *arrays[0].shape), input.dtype.numpy)
    for dtype, alike in places.items():  # together, as checking each alone is many times slower
        stored = STRING if dtype.hasobject else from_numpy(dtype)
        check_convertible(names[alike[0]], stored, input)
        try:
            matrix[alike] = converted(np.array([arrays[n] for n in alike]), stored, input.dtype, "")
        except ValueError:
            for place in alike:
                what = f"field {names[place]!r}, for input {input.name!r},"
                converted(arrays[place], stored, input.dtype, what)
            raise
    return np.ascontiguousarray(np.moveaxis(matrix, 0, -1))


def converted(array: Array, source: DType, dtype: DType, what: str) -> Array:
    if dtype == STRING:
        return _strings(array, what)
    if source == dtype:
        return array
    if source.kind == "f" and source.itemsize < 4:
        array = array.astype(np.float32)  # exact, and NumPy converts it to anything
    if (lost := _lost_value(array, source, dtype)) is not None:
        raise ValueError(
            f"{what} holds {lost}, which {dtype.name} cannot; check that it is the right field, "
            f"or save it as {dtype.name}"
        )
    return array.astype(dtype.numpy)


def _strings(array: Array, what: str) -> Array:
    try:
        texts = (each.decode() if isinstance(each, bytes) else str(each) for each in array.flat)
        return np.fromiter(texts, object, array.size).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise ValueError(f"{what} holds {error.object!r:.80}, which is not UTF-8") from None


def _lost_value(array: Array, source: DType, dtype: DType) -> float | None:
    if array.size == 0 or (np.can_cast(array.dtype, dtype.numpy) and dtype.itemsize >= 4):
        return None
    if dtype.kind == "f":
        if source.kind == "f" and not np.isfinite(array).all():
            array = array[np.isfinite(array)]  # NaN and infinity are the data's own
        ends = (array.min(initial=0).item(), array.max(initial=0).item())
        return next((end for end in ends if not holds_magnitude(dtype, abs(end))), None)
    if source.kind == "f" and (fractions := array[array != np.trunc(array)]).size:
        return float(fractions[0])
    # As Python numbers, which compare exactly.
    low, high = whole_range(dtype)
    ends = (array.min().item(), array.max().item())
    return next((end for end in ends if not low <= end <= high), None)
