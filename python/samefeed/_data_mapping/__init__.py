"""Maps real data to a model's inputs: which field feeds which input, and as what source.

`matching` pairs them, and `column_names` reads a choice of several columns. `samples` finds the
samples in a field's rows and reads them in the model's dtypes, and `padding` those that differ in
length; `batches` takes whole batches, of any shapes. `files` opens only the entries of a file that
the model takes.
`text` and `pictures` first turn what people have into what a model takes.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samefeed._data_mapping.matching import Match, feature_count, match_fields
from samefeed._data_mapping.padding import (
    Padding,
    PadStyle,
    UnevenField,
    Width,
    derive,
    find_widths,
    ragged_rows,
)
from samefeed._data_mapping.samples import (
    Layout,
    Samples,
    batch_axis,
    check_convertible,
    check_named_dims,
    find_layout,
    joined_layout,
)
from samefeed._dtypes import STRING, DType, field_dtype
from samefeed._errors import name_list
from samefeed._fields import Values
from samefeed._inputs import (
    Description,
    InputRequest,
    ModelInput,
    check_request,
    fixed_size,
    with_rank,
)
from samefeed._inputs.dim_heuristics import BatchAxis, Role, roles_by_input_name
from samefeed._inputs.varying_sizes import VARYING_BATCH, split_varying
from samefeed._models import ModelLike, batch_axes, declared_inputs, describe
from samefeed._sources import Source, Spec, storage_of
from samefeed._sources.computed import Compute, Computed
from samefeed._sources.random import field_spec


@dataclass(frozen=True)
class Fitted:
    """The field that feeds one input, and what was done to it, in a few words."""

    field: str
    reason: str
    axis: int | None  # the input's batch axis; without one, a row is its whole tensor
    stored: DType
    columns: tuple[str, ...] = ()  # that are joined; `field` then spells them
    is_unasked_join: bool = False


@dataclass(frozen=True)
class Fit:
    """Data as a model takes it.

    Attributes:
        source: Every input of the model, a sample a row. It goes round the data without end, so
            `source[:samples]` is one pass. Feed it with `description.batch_size`.
        samples: How many the data holds.
        description: The inputs' shapes and dtypes, and the values of those not in `fitted`.
        fitted: The inputs that come from the data.
        lacking: The inputs that are generated because nothing was given for them.
        ignored: The data's other fields.
        read: Gives the inputs in `fitted` for any samples, by their numbers.
        padding: How uneven rows are padded, and the inputs that follow from their lengths.
        preparation: For a report, what a tokenizer or the preprocessing of pictures did.
        batch_axes: Each input's batch axis, if `read` may be given any number of samples.
        shapes_vary: Whether samples differ in shape, so that only neighbours can share a batch.
    """

    source: Source
    samples: int
    description: Description
    fitted: dict[str, Fitted]
    lacking: list[str]
    ignored: list[str]
    read: Compute
    padding: Padding | None = None
    preparation: Mapping[str, Any] | None = None
    batch_axes: Mapping[str, int | None] | None = None
    shapes_vary: bool = False

    def warn_of_lacking(self, options: str, stacklevel: int = 1) -> None:
        if self.lacking:
            warnings.warn(
                f"the data has no field for {', '.join(map(repr, self.lacking))}, so those values "
                f"are generated; choose with {options}",
                stacklevel=stacklevel + 1,
            )

    def notes(self) -> list[str]:
        padding = self.padding.notes() if self.padding else ()
        return [*padding, *self.unasked_joins(), *self.unscaled_pictures()]

    def unasked_joins(self) -> Iterator[str]:
        for name, each in self.fitted.items():
            if each.is_unasked_join:
                yield (
                    f"input {name!r} is the {len(each.columns)} columns of numbers, joined in the "
                    f"data's order: {each.field}"
                    + f", without {name_list(self.ignored)}"
                    * bool(self.ignored)
                    + ". If the model was trained on others, or in another order, name them with "
                    "--field (fields= in Python)"
                )

    def unscaled_pictures(self) -> Iterator[str]:
        for name, each in self.fitted.items():
            shape = self.description.shape(name)
            is_float = field_dtype(self.description.fields[name].dtype).kind == "f"
            is_picture = len(shape) == 4 and min(shape[1], shape[3]) <= 4
            if each.stored.name == "uint8" and is_float and is_picture:
                yield (
                    f"field {each.field!r} is uint8, and goes to input {name!r} unscaled; if it "
                    "holds pictures, say how to scale them with --preprocess"
                )

    def facts(self, path: str, samples_used: int) -> dict[str, Any]:
        """Return a report's `inputs`, with what was done to each field, and its `data`."""
        inputs = self.description.input_facts()
        for name, fitted in self.fitted.items():
            inputs[name] |= {"values": None, "field": fitted.field, "reason": fitted.reason}
            inputs[name] |= {"columns": list(fitted.columns)} if fitted.columns else {}
        for name, derived in self.padding.derived.items() if self.padding else ():
            inputs[name] |= {"values": "from the real lengths", "reason": derived.reason}
        repeats = samples_used > self.samples
        data = {"path": path, "samples": self.samples, "repeats": repeats, "ignored": self.ignored}
        if self.padding is not None:
            data["cut"] = max(width.cut for width in self.padding.widths)
        return {"inputs": inputs, "data": {**data, **(self.preparation or {})}}


def fit_data(
    model: ModelLike,
    data: Source,
    batch_size: int | None = None,
    fields: Mapping[str, str | Match] | None = None,
    dims: Mapping[str, int | Values] | None = None,
    values: Mapping[str, Values] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    last: Source | None = None,
    pad: bool = False,
    style: PadStyle | None = None,
    empty_cache: bool = False,
) -> Fit:
    """`fields` maps inputs to the data's fields. The other choices are those of `inspect`.

    `last` is one more row, which was saved with another batch size. Rows that differ in length are
    refused, unless they are to be padded for each batch. With a `style`, even rows are padded too.
    With `empty_cache`, a decoder's cache that nothing was given for holds no tokens, since random
    ones would change every activation.
    """
    declared = declared_inputs(model)
    largest, ranges = split_varying(dims)
    request = check_request(declared, batch_size, largest, values, shapes)
    specs = {str(name): spec for name, spec in storage_of(data).specs.items()}
    rows = {name: spec.shape for name, spec in specs.items()}
    matches = match_fields(declared, rows, fields or {}, request.values)
    if empty_cache:
        given = {*matches, *request.values, *request.shapes}
        dims = {**dict.fromkeys(_past_dims(declared, given), 0), **(dims or {})}
        request = check_request(declared, batch_size, split_varying(dims)[0], values, shapes)

    # Where the model declares no shape at all, a row is taken for one sample.
    inputs = [
        with_rank(source, 1 + _row_rank(matches[source.name], specs))
        if source.dims is None and source.name in matches and source.name not in request.shapes
        else source
        for source in declared
    ]
    inputs, batch = batch_axes(model, inputs, request)
    if any(dim.name == batch.first for dim in ranges):
        raise ValueError(VARYING_BATCH)
    taking = {source: matches[source.name].field for source in inputs if source.name in matches}
    joins = {source: columns for source in taking if (columns := _columns(source, matches, specs))}
    single = (each for each in taking.items() if each[0] not in joins)
    found = (_uneven(data, *each, batch, request, pad, style) for each in single)
    widths = find_widths([field for field in found if field is not None], request, ranges)
    width_of = {field.layout.input.name: width for width in widths for field in width.fields}
    bounded = {(f.layout.input.dims or ())[f.axis] for width in widths for f in width.fields}
    dims = {n: fixed_size(n, size) for n, size in (dims or {}).items() if n not in bounded}

    layouts, fitted = [], {}
    for source, field in taking.items():
        if source in joins:
            layouts.append(joined_layout(source, field, joins[source], len(data), batch, request))
            fitted[source.name] = _joined(layouts[-1], matches[source.name], specs)
            continue
        spec, width = specs[field], width_of.get(source.name)
        row = spec.shape if width is None else (width.high, *spec.shape[1:])
        layout = find_layout(source, field, len(data), row, batch, request)
        layouts.append(replace(layout, padded=width is not None))
        fitted[source.name] = _fitted(layout, matches[source.name], spec.dtype, width)
    samples = Samples(data, layouts, batch.size, last)

    # The data sizes the dynamic dimensions, of the generated inputs too.
    whole = request.shapes | {layout.input.name: layout.shape(batch.size) for layout in layouts}
    description = describe(
        model,
        batch_size or 1,
        dims,
        values,
        whole,
        explicit_batch_size=batch_size is not None,
        padded={n: s for width in widths for n, s in width.shapes(whole).items()},
    )
    for layout in layouts:
        check_named_dims(layout, batch.size, description.dims, description.dim_ranges)

    lacking = [each for each in inputs if each.name not in (*fitted, *request.values)]
    computed = {layout.input.name: _spec(layout, batch.size) for layout in layouts}
    read: Compute = samples
    padding = None
    if widths:
        axes = {each.name: batch_axis(each, batch, request) for each in lacking}
        derived = {n: d for n in axes if (d := derive(n, axes[n], description, widths))}
        padding = padded = Padding(widths, derived, len(data))
        computed |= {name: field_spec(description.fields[name]) for name in (*width_of, *derived)}
        read = lambda numbers: samples(numbers) | padded(numbers)  # noqa: E731
        for warning in padding.cuts():
            warnings.warn(warning, stacklevel=2)
    # What was said of an input's generated values no longer holds once the data gives it.
    fed = tuple(f"input {name!r} " for name in computed)
    notes = [note for note in description.notes if not note.startswith(fed)]
    description = replace(description, notes=notes)
    used = {field for match in matches.values() for field in match.fields}
    every_axis = {each.name: batch_axis(each, batch, request) for each in inputs}
    stacked = not padding or all(description.fields[name].batched for name in padding.derived)
    return Fit(
        Computed(computed, read, description.fields, padding, storage_of(data)),
        samples.count,
        description,
        fitted,
        lacking=[
            e.name for e in lacking if e.name not in computed and all(description.shape(e.name))
        ],
        ignored=[name for name in specs if name not in used],
        read=read,
        padding=padding,
        batch_axes=every_axis if batch.dims and stacked else None,
    )


def _row_rank(match: Match, specs: Mapping[str, Spec]) -> int:
    return 1 if match.columns else len(specs[match.field].shape)


def _past_dims(inputs: Sequence[ModelInput], given: Collection[str]) -> set[str]:
    """The names of the dimensions that count a cache's tokens, unless a `given` input has them."""
    fixed = {dim for each in inputs if each.name in given for dim in each.dims or ()}
    roles = (role for each in inputs for role in roles_by_input_name(each))
    return {dim for dim, role in roles if role is Role.PAST and isinstance(dim, str)} - fixed


def _uneven(
    data: Source,
    input: ModelInput,
    field: str,
    batch: BatchAxis,
    request: InputRequest,
    pad: bool,
    style: PadStyle | None,
) -> UnevenField | None:
    storage = storage_of(data)
    name = next(name for name in storage.specs if str(name) == field)
    spec = storage.specs[name]
    if not len(data) or not storage.may_be_uneven(name) or spec.dtype == STRING:
        return None
    lengths, values = ragged_rows(data, name)
    if (shortest := lengths.min()) == (longest := int(lengths.max())) and style is None:
        return None
    row, axis = (longest, *spec.shape[1:]), batch_axis(input, batch, request)
    start = f"field {field!r} has rows of different lengths, from {shortest} to {longest}"
    if not pad:
        raise ValueError(
            f"{start}, and one is needed; save it padded, with its mask, or give a feed "
            "with ops={name: sf.Pad(length=..., mask=...)}"
        )
    if axis is None or len(input.dims or ()) != len(row) + 1:
        raise ValueError(
            f"{start}. They can be padded if each is one sample, with an axis less than its input, "
            f"but a row is {list(spec.declared_shape)} and input {input.name!r} is "
            f"{input.declared_shape()}"
        )
    return UnevenField(
        Layout(input, field, len(data), row, axis), spec.dtype, lengths, values, style
    )


def _columns(
    input: ModelInput, matches: Mapping[str, Match], specs: Mapping[str, Spec]
) -> tuple[str, ...]:
    """Those to join. One alone is a matrix too, for an input that is [batch, 1]."""
    match = matches[input.name]
    for name in match.columns:
        if specs[name].shape:
            raise ValueError(
                f"field {name!r} is {list(specs[name].declared_shape)} a row, but only columns of "
                f"single values can be joined for input {input.name!r}; leave it out of --field"
            )
    if match.columns or (feature_count(input) == 1 and not specs[match.field].shape):
        return match.fields
    return ()


def _joined(layout: Layout, match: Match, specs: Mapping[str, Spec]) -> Fitted:
    input, axis = layout.input, layout.axis
    for name in layout.columns:
        check_convertible(name, specs[name].dtype, input)
    dtypes = list(dict.fromkeys(specs[name].dtype for name in layout.columns))
    done = [f"{len(match.columns)} columns, " * bool(match.columns) + match.reason]
    if (others := [each.name for each in dtypes if each != input.dtype]) and input.dtype != STRING:
        done.append(f"converted from {', '.join(others)}")
    stored = dtypes[0] if len(dtypes) == 1 else input.dtype
    return Fitted(match.field, "; ".join(done), axis, stored, match.columns, match.is_unasked_join)


def _fitted(layout: Layout, match: Match, dtype: DType, width: Width | None) -> Fitted:
    done = [match.reason]
    check_convertible(match.field, dtype, layout.input)
    if dtype != layout.input.dtype and layout.input.dtype != STRING:
        done.append(f"converted from {dtype.name}")
    if width is not None:
        uneven = next(each for each in width.fields if each.layout.input == layout.input)
        done.append(f"padded {'on the left ' * uneven.left}with {uneven.fill} {width.how}")
    elif layout.joined:
        done.append(f"saved in batches of {layout.samples_in_row}, joined along axis {layout.axis}")
    elif layout.axis is None:
        done.append("a whole row a step")
    return Fitted(match.field, "; ".join(done), layout.axis, dtype)


def _spec(layout: Layout, batch_size: int) -> Spec:
    shape, batched = layout.shape(batch_size), layout.axis == 0
    return Spec(shape[1:] if batched else shape, layout.input.dtype, batched)
