"""Turns a model and the caller's choices into fields."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samefeed._errors import whole_number
from samefeed._field import Field
from samefeed._models.drafts import Settled
from samefeed._models.loading import ModelLike, load
from samefeed._models.request import check_request
from samefeed._models.settling import make_field, settle
from samefeed._models.shapes.batch import Batch, find_batch
from samefeed._models.shapes.guesses import Sizes
from samefeed._models.shapes.ranks import with_ranks
from samefeed._models.shapes.survey import survey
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

    Where the graph cannot tell whether sizes fit, they are tried on the model in a child process.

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
        ValueError: The file is not ONNX, a name is unknown, sizes conflict, or the model
            refuses every guess.
        TypeError: An input is of a type that samefeed cannot make, such as a sequence or a map.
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
    found = survey(loaded.graph, with_ranks(loaded.graph, loaded.inputs, request))
    sizes = Sizes(loaded.graph, found, request, find_batch(found, request))
    settled = settle(loaded, sizes)
    description = _description(sizes, settled)

    cautions = [choice.warning for choice in settled.choices.values() if choice.warning]
    if asked not in (None, description.batch_size):
        cause = "the model has no dynamic batch axis"
        if sizes.batch_dim is not None:
            cause = (
                f"the model's batch size is not dynamic ({settled.changes[sizes.batch_dim].reason})"
            )
        cautions.append(
            f"{cause}, so it keeps its own shapes: "
            f"the batch size is {description.batch_size}, not {asked}"
        )
    for caution in (*settled.warnings, *cautions):
        warnings.warn(caution, stacklevel=3)
    return description


def _description(sizes: Sizes, settled: Settled) -> Description:
    changes, inputs, batch = settled.changes, sizes.survey.inputs, sizes.batch
    if sizes.batch_dim is not None and sizes.batch_dim in changes:
        batch = Batch(sizes.size(sizes.batch_dim, changes), [])
    shapes = sizes.shapes(changes)
    fields = {}
    for source in inputs:
        shape, choice = shapes[source.name], settled.choices[source.name]
        # A feed stacks rows along the first axis. A tensor batched any other way is made whole.
        batch_axes = [axis for axis, dim in source.dynamic_axes() if dim in batch.dims]
        batched = batch_axes == [0] and shape[0] == batch.size and not choice.whole
        fields[source.name] = make_field(source, shape, choice, batched)
    return Description(
        fields,
        batch.size,
        reasons={name: choice.reason for name, choice in settled.choices.items()},
        dims={d: sizes.size(d, changes) for d in sizes.survey.leaders if isinstance(d, str)},
        shape_reasons={source.name: sizes.reason(source, changes) for source in inputs},
        notes=settled.notes,
    )
