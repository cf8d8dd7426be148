"""Polygraphy's own types, where it is installed. It is imported late, and never required."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from samefeed._targets.buffer import Buffer

ERRORS = (TypeError, ValueError, RuntimeError, MemoryError, ImportError)


def _find(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"polygraphy.{module}"), name)
    except ImportError:
        return None


def reported(error: Exception) -> Exception:
    """`error` as a `PolygraphyException` too, and logged.

    Polygraphy logs its errors as it raises them, so its command line and its calibrator catch them
    without a word.
    """
    logger = _find("logger", "G_LOGGER")
    if logger is None:
        return error
    logger.error(str(error))
    return _joint_error(tuple(kind for kind in ERRORS if isinstance(error, kind)), str(error))


def _joint_error(kinds: tuple[type, ...], message: str) -> Exception:
    return _joint_class(*kinds, _find("exception", "PolygraphyException") or Exception)(message)


@cache
def _joint_class(*bases: type) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:  # pickle cannot find the class by name
        return _joint_error, (bases[:-1], str(error))

    members = {"__module__": "samefeed", "__reduce__": reduce}
    return type(f"Polygraphy{bases[0].__name__}", bases, members)


def device_viewer(dtype: str) -> Callable[[Buffer], Any] | None:
    """What turns a finished buffer of that dtype into a `DeviceView` that keeps it alive."""
    view_class = _find("cuda", "DeviceView")
    if view_class is None:
        return None
    their_dtype = getattr(_find("datatype", "DataType"), dtype.replace("_", "").upper())

    def view_of(buffer: Buffer) -> Any:
        view = view_class(buffer._pointer, buffer.shape, their_dtype)
        view._samefeed_buffer = buffer
        return view

    return view_of
