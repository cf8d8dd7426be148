"""Where a batch lives and whose type it has. A new framework is one file and one line here."""

from functools import lru_cache
from typing import Any

from samefeed._device import Device, parse_device, parse_stream, stream_device
from samefeed._errors import one_of
from samefeed._machine import apply_environment
from samefeed._targets.base import NumpyTarget, Shortcut, Target
from samefeed._targets.cupy import CupyTarget
from samefeed._targets.jax import JaxTarget
from samefeed._targets.ort import OrtTarget
from samefeed._targets.protocols import protocol_view
from samefeed._targets.torch import TorchTarget
from samefeed._targets.view import View

__all__ = ["Target", "View", "empty_framework_caches", "make_target", "shortcut_for", "view_of"]

_TARGETS: dict[str, type[Target]] = {
    target.name: target
    for target in (NumpyTarget, TorchTarget, CupyTarget, JaxTarget, OrtTarget, Target)
}
_READERS = tuple(dict.fromkeys(target.view for target in _TARGETS.values()))


def make_target(to: str, device: Any, stream: Any = None) -> Target:
    apply_environment()
    kind = _TARGETS[one_of("target", to, _TARGETS)]
    place = parse_device(device)
    if place.kind == "cuda":  # before the check, which takes memory on the device that it opens
        index = stream_device(stream)
        place = parse_device(device, kind.current_device() if index is None else index)
    given = parse_stream(stream, place)
    place.check()
    if place.kind not in kind.devices:
        able = ", ".join(repr(n) for n, each in _TARGETS.items() if place.kind in each.devices)
        raise ValueError(f"to={to!r} has no tensors on {place}; there, `to` may be {able}")
    return kind(place, given)


def empty_framework_caches(device: Device) -> None:
    for kind in _TARGETS.values():
        kind.empty_cache(device)


@lru_cache(maxsize=32)
def shortcut_for(kind: type) -> Shortcut:
    """For tensors of this type. With most it gives nothing, and `view_of` must be asked."""
    found = (target.shortcut(kind) for target in _TARGETS.values())
    return next(filter(None, found), Shortcut(lambda tensor: None))


def view_of(tensor: Any, what: str, stream: int | None = None) -> View:
    """The memory of any tensor. Errors start with `what`.

    A DLPack producer is asked to make it ready on `stream`.
    """
    try:
        for read in _READERS:
            if (view := read(tensor)) is not None:
                return view
        if (view := protocol_view(tensor, stream)) is not None:
            return view
    except (TypeError, BufferError) as error:
        raise TypeError(f"{what}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from error
    raise TypeError(
        f"{what} is a {type(tensor).__name__}; use a NumPy, torch or CuPy array, an OrtValue, or "
        "an object with __dlpack__"
    )
