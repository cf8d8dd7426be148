"""Turns a model and the caller's choices into fields."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from samefeed._errors import whole_number
from samefeed._field import Field
from samefeed._models.batch import Batch, find_batch
from samefeed._models.loading import ModelLike, load
from samefeed._models.request import check_request
from samefeed._models.signature import Input
from samefeed._models.sizes import size_dims, with_rank
from samefeed._models.values import Choice, choose_values, role_shapes
from samefeed._values import Values


@dataclass(frozen=True)
class Description:
    """What to feed a model. Inputs are in the model's order.

    Attributes:
        fields: The field of each input.
        batch_size: The samples in a step, which `dims`, `shapes` or the model may have set.
        reasons: Why each input has its values, in a few words.
        dims: The size of each named dimension.
        shape_reasons: Why each input has its shape, in a few words.
        notes: What else the user should know, such as a trial run that was skipped.
    """

    fields: dict[str, Field]
    batch_size: int
    reasons: dict[str, str]
    dims: dict[str, int]
    shape_reasons: dict[str, str]
    notes: list[str]

    def shape(self, name: str) -> tuple[int, ...]:
        """Return the shape in which the model receives an input."""
        field = self.fields[name]
        return (self.batch_size, *field.shape) if field.batched else field.shape


def inspect(
    model: ModelLike,
    batch_size: int = 1,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Values] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Field]:
    """Work out a field for each input of an ONNX model: its dtype, its shape and safe values.

    Args:
        model: A path, the bytes of a file, a `ModelProto` or an `InferenceSession`.
        batch_size: The size of the batch dimension. A model with no dynamic batch axis keeps its
            own shapes, with a warning if another size was asked for.
        dims: Sizes of named dimensions. Naming the batch dimension sets the batch size.
        values: The values of single inputs, in place of those worked out.
        shapes: Whole shapes of single inputs, batch axis included.

    Returns:
        The fields by input name, in the model's order. Inputs with an initializer are left out.

    Raises:
        ValueError: The file is not ONNX, a name is unknown, or sizes conflict.
        TypeError: An input is of a type that samefeed cannot make, such as a string or a sequence.
    """
    return describe(model, batch_size, dims, values, shapes).fields


def describe(
    model: ModelLike,
    batch_size: int = 1,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Values] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    explicit_batch_size: bool = False,
) -> Description:
    """Do what `inspect` does, and also return the batch size that results and the reasons.

    A `batch_size` of 1 is taken for the default, which gives way silently, unless
    `explicit_batch_size` says that the user chose it.
    """
    batch_size = whole_number("the batch size", batch_size, minimum=1)
    asked = batch_size if explicit_batch_size or batch_size != 1 else None
    loaded = load(model)
    request = check_request(loaded.inputs, asked, dims, values, shapes)
    fixed = role_shapes(loaded.graph, loaded.inputs)
    inputs = [
        replace(s, dims=fixed[s.name]) if s.name in fixed and s.name not in request.shapes else s
        for s in loaded.inputs
    ]
    inputs = [with_rank(source, request) for source in inputs]
    batch = find_batch(inputs, request)
    sizes = size_dims(inputs, loaded.graph, request, batch)

    whole = {
        source.name: request.shapes.get(
            source.name,
            tuple(dim if isinstance(dim, int) else sizes[dim] for dim in source.dims or ()),
        )
        for source in inputs
    }
    choices = choose_values(loaded.graph, inputs, whole, request.values)
    reasons = {name: choice.reason for name, choice in choices.items()}
    fields = {
        source.name: _field(source, whole[source.name], choices[source.name], batch)
        for source in inputs
    }

    for choice in choices.values():
        if choice.warning:
            warnings.warn(choice.warning, stacklevel=3)
    if asked not in (None, batch.size):
        warnings.warn(
            "the model has no dynamic batch axis, so it keeps its own shapes: "
            f"the batch size is {batch.size}, not {asked}",
            stacklevel=3,
        )
    named = {dim: size for dim, size in sizes.items() if isinstance(dim, str)}
    return Description(fields, batch.size, reasons, named, dict.fromkeys(fields, "as declared"), [])


def _field(source: Input, shape: tuple[int, ...], choice: Choice, batch: Batch) -> Field:
    # A feed stacks rows along the first axis. A tensor batched any other way is made whole.
    batch_axes = [axis for axis, dim in source.dynamic_axes() if dim in batch.dims]
    batched = batch_axes == [0] and shape[0] == batch.size and not choice.whole
    try:
        return Field(
            shape[1:] if batched else shape, source.dtype.name, choice.values, batched, choice.host
        )
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"input {source.name!r}: {error}") from None
