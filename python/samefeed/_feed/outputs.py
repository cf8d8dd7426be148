"""The caller's own tensors as outputs: checked first, then written in the right order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from samefeed._device import CPU, Device
from samefeed._dtypes import STRING, Shape
from samefeed._errors import unknown_name
from samefeed._sources import Name, Spec
from samefeed._sources.reader import require_fixed_shapes
from samefeed._targets import View, view_of
from samefeed._targets.buffer import writers
from samefeed._targets.protocols import is_immutable
from samefeed._targets.torch import note_written


def writable_view(tensor: Any, what: str, stream: int | None) -> View:
    if is_immutable(tensor):
        raise ValueError(
            f"{what} is a JAX or TensorFlow array, which must never change; take new batches from "
            "a Feed (to='jax'), or write into a NumPy array"
        )
    view = view_of(tensor, what, stream)
    if not view.writable:
        raise ValueError(
            f"{what} is read-only, or requires gradients; use a writable copy, or torch.no_grad()"
        )
    if not view.contiguous:
        raise ValueError(
            f"{what} is strided (shape {view.shape}, strides {view.strides} in bytes); use a "
            "C-contiguous tensor"
        )
    if view.swapped:
        raise ValueError(f"{what} is not in native byte order; use a tensor that is")
    return view


def checked_outputs(
    out: Any,
    specs: Mapping[Name, Spec],
    shapes: Mapping[Name, Shape],
    device: Device,
    sources: Mapping[tuple[int, int], Name],
    stream: int | None,
) -> dict[Name, View]:
    """`sources` has the bounds of the memory that the batch is read from.

    `stream` is the one to write on, if the caller named it.
    """
    if not isinstance(out, Mapping):
        raise TypeError(f"out must map field names to tensors, but is a {type(out).__name__}")
    views = {}
    for name, tensor in out.items():
        if name not in specs:
            raise unknown_name("field", name, specs)
        spec, what = specs[name], f"out[{name!r}]"
        require_fixed_shapes({name: spec}, "out=", "leave it out of out=")
        views[name] = view = writable_view(tensor, what, stream)
        place, shape = CPU if spec.host else device, shapes[name]
        if view.device != place:
            raise ValueError(f"{what} is on {view.device}, but must be on {place}; move it there")
        if view.dtype != spec.dtype:
            if spec.dtype == STRING:
                raise TypeError(f"{what}: strings cannot be written in place; leave that field out")
            raise TypeError(f"{what} has dtype {view.dtype.name}, but needs {spec.dtype.name}")
        if view.shape != shape:
            raise ValueError(f"{what} has shape {view.shape}, but this batch needs {shape}")
    placed = sorted((v.pointer, v.nbytes, repr(n)) for n, v in views.items() if v.nbytes)
    for (start, size, name), (next_start, _, next_name) in pairwise(placed):
        if start + size > next_start:
            raise ValueError(f"out[{name}] and out[{next_name}] overlap; give each its own memory")
    first = 0  # the first tensor that ends after the source begins
    for (low, high), source in sorted(sources.items()):
        while first < len(placed) and placed[first][0] + placed[first][1] <= low:
            first += 1
        if first < len(placed) and placed[first][0] < high:
            raise ValueError(
                f"out[{placed[first][2]}] lies in the source's array {source!r}, which it would "
                "overwrite; give it its own memory"
            )
    return views


def shared_stream(streams: Iterable[int | None]) -> int | None:
    """The one stream that all are on, if there is one."""
    distinct = set(streams)
    return distinct.pop() if len(distinct) == 1 else None


@contextmanager
def writing(tensors: Sequence[Any], device: Device, stream: int | None) -> Iterator[int]:
    """Gives the stream to write on. If none is known, it waits on both sides."""
    if device == CPU:
        yield 0
    elif stream is None:
        gpu = device.gpu
        gpu.order_after_all()
        yield gpu.stream
        gpu.wait(gpu.stream)
    else:
        # A buffer's consumers wait for its own stream alone.
        others = writers(tensors) - {stream}
        for other in others:
            device.gpu.order(other, stream)
        yield stream
        for other in others:
            device.gpu.order(stream, other)
    note_written(tensors)
