"""The two ways to give a session its batches: I/O binding, and `session.run` for strings."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from samefeed._cli.providers import to_host, with_outputs_on
from samefeed._device import Device
from samefeed._dtypes import STRING, Array, from_numpy, from_onnx
from samefeed._feed import Feed
from samefeed._making.binding import dtype_name

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, IOBinding


class Runner(NamedTuple):
    batches: Iterator[Any]
    run: Callable[[Any], Any]
    # From a batch and what `run` returned for it, each float tensor among the outputs.
    floats: Callable[[Any, Any], Iterator[tuple[str, Array]]]


def can_bind(session: InferenceSession) -> bool:
    return all(dtype_name(node) != STRING.name for node in session.get_inputs())


def make_runner(
    session: InferenceSession, feed: Feed, start: int, outputs_on: Device | None = None
) -> Runner:
    """Bound outputs stay on the feed's device, unless `outputs_on` names another."""
    names = [output.name for output in session.get_outputs()]
    if not can_bind(session):
        batches = map(feed.__getitem__, count(start))
        return Runner(batches, partial(session.run, names), partial(_returned_floats, names))
    bindings = feed.bind(session, start=start)
    if outputs_on is not None:
        bindings = with_outputs_on(outputs_on, session, bindings)
    return Runner(bindings, session.run_with_iobinding, partial(_bound_floats, names))


def _returned_floats(
    names: list[str], batch: object, outputs: list[Any]
) -> Iterator[tuple[str, Array]]:
    for name, value in zip(names, outputs, strict=True):
        if isinstance(value, np.ndarray) and from_numpy(value.dtype).kind == "f":
            yield name, value


def _bound_floats(names: list[str], binding: IOBinding, _: None) -> Iterator[tuple[str, Array]]:
    # One output at a time: copy_outputs_to_cpu() crashes on strings and refuses bfloat16.
    for name, value in zip(names, binding.get_outputs(), strict=True):
        dtype = from_onnx(value.element_type()) if value.has_value() and value.is_tensor() else None
        if dtype is None or dtype.kind != "f":
            continue
        if (array := to_host(value, dtype)) is not None:
            yield name, array
        else:
            warnings.warn(
                f"output {name!r} is not checked for NaN or infinity: "
                f"reading {dtype.name} needs a newer ONNX Runtime",
                stacklevel=1,
            )
