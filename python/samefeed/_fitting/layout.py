"""Where the samples lie in a field's rows, and so what shape the model gets."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from samefeed._dtypes import Shape
from samefeed._models.request import Request
from samefeed._models.shapes.batch import Batch
from samefeed._models.signature import Dim, Input


@dataclass(frozen=True)
class Layout:
    """How the rows of one field become the tensors of one input."""

    input: Input
    field: str
    rows: int
    row: Shape
    axis: int | None  # the input's batch axis; without one, a row is its whole tensor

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

    def misfit(self, detail: str = "") -> ValueError:
        return ValueError(
            f"field {self.field!r} has shape {[self.rows, *self.row]}, or {list(self.row)} a row, "
            f"which does not fit input {self.input.name!r} of shape "
            f"{self.input.declared_shape()}{detail}"
        )


def find_layout(
    source: Input, field: str, rows: int, row: Shape, batch: Batch, request: Request
) -> Layout:
    layout = Layout(source, field, rows, row, _batch_axis(source, batch, request))
    shape, dims = layout.shape(batch.size), source.dims or ()
    if len(shape) != len(dims) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(dims, shape, strict=True)
    ):
        wanted = "the whole tensor" if layout.axis is None else "one sample, or a batch of them"
        raise layout.misfit(
            f"; a row must be {wanted}{_cure(row, dims[1:]) if layout.axis == 0 else ''}"
        )
    if request.shapes.get(source.name, shape) != shape:
        raise layout.misfit(f", which was asked to be {list(request.shapes[source.name])}")
    return layout


def _cure(row: Shape, sample: tuple[Dim, ...]) -> str:
    """For the usual slips. They are not mended here, since the model may want other values too."""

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


def check_named_dims(layout: Layout, batch_size: int, sizes: Mapping[str, int]) -> None:
    """A dimension's name binds it to the caller's choice, and to the other inputs."""
    for axis, dim in layout.input.dynamic_axes():
        if isinstance(dim, str) and layout.shape(batch_size)[axis] != sizes[dim]:
            raise layout.misfit(f", where {dim} is {sizes[dim]}")


def _batch_axis(source: Input, batch: Batch, request: Request) -> int | None:
    if not batch.dims:
        return 0 if (source.dims or ())[:1] == (batch.size,) else None
    given = request.shapes.get(source.name)
    axes = [
        axis
        for axis, dim in source.dynamic_axes()
        if dim in batch.dims
        # The caller may size a dimension apart from the batch.
        and (given[axis] if given else request.dims.get(str(dim), batch.size)) == batch.size
    ]
    return axes[0] if len(axes) == 1 else None
