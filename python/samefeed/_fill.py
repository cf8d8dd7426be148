"""`fill`: a stretch of one field's stream, written into the caller's tensor."""

from math import prod
from typing import Any, TypeVar

from samefeed import _core
from samefeed._device import parse_device, parse_stream, release_finished, stream_handle
from samefeed._errors import whole_number
from samefeed._feed.outputs import writable_view, writing
from samefeed._fields import STREAM_ELEMENTS, Values, repeated_recipe, stream_id
from samefeed._machine import apply_environment
from samefeed._targets import shortcut_for

_Tensor = TypeVar("_Tensor")


def fill(
    out: _Tensor,
    values: Values,
    *,
    seed: int = 0,
    name: str = "",
    start: int = 0,
    device: Any = None,
    stream: Any = None,
) -> _Tensor:
    """Writes elements `start...` of the stream of field `name` into `out`, and returns it.

    Args:
        out: Any writable contiguous tensor. It is filled where it lies.
        values: A distribution, such as `Normal(0, 1)`.
        seed: With `name`, it chooses the stream, as a feed's seed does.
        name: The field's name.
        start: The element of the stream that comes first.
        device: If it is given, a tensor that lies elsewhere is an error.
        stream: On a GPU, the CUDA stream to queue the work on, with no wait: a handle, a torch or
            CuPy stream, or an object with `__cuda_stream__`.

    Example:
        sf.fill(np.empty((2, 3), np.float32), sf.Normal(0, 1), seed=7)
    """
    apply_environment()
    release_finished()
    kind: type = type(out)
    output_of, note_written = shortcut_for(kind)
    view = None  # may hold a DLPack capsule, which must outlast the write
    if (output := output_of(out)) is None:
        view = writable_view(out, "out", None if stream is None else stream_handle(stream))
        output = view.output
    pointer, shape, dtype, place, own_stream = output
    if device is not None:
        wanted = parse_device(device, place.index)
        wanted.check()
        if wanted != place:
            raise ValueError(f"out is on {place}, but device is {wanted}; move it there")
    given = None if stream is None else parse_stream(stream, place)
    if dtype.code is None:
        raise TypeError(f"out has dtype {dtype.name}; use a bool, integer or float tensor")
    recipe, size = repeated_recipe(values, dtype, shape), prod(shape)
    start, seed = whole_number("start", start, 0, 64), whole_number("the seed", seed, 0, 64)
    if start + size > STREAM_ELEMENTS:
        raise ValueError(
            f"{size} elements from {start} pass the end of the stream, which has 2**64"
        )

    work = recipe, stream_id(name), seed, start, size, pointer
    if view is None and place.kind == "cpu":
        _core.fill(*work, 0, None)
        if note_written:
            note_written((out,))
        return out
    with writing([out], place, given.handle if given else own_stream) as handle:
        _core.fill(*work, handle, None if place.kind == "cpu" else place.gpu)
    return out
