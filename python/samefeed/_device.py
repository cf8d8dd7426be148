"""Devices, their streams, and memory that their queued work still uses."""

import re
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any

from samefeed import _core
from samefeed._errors import whole_number
from samefeed._extras import is_instance


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @property
    def gpu(self) -> _core.Gpu:
        """Starts CUDA on first use."""
        return _core.open_gpu(self.index)

    def check(self) -> None:
        """Raises RuntimeError, with the cause and the cure, if the device cannot be used."""
        if self.kind == "cuda":
            _core.open_gpu(self.index)

    def plan(self, order: _core.Order, once: bool = False) -> _core.Plan:
        """An empty plan that writes this device's memory. Building one for `once` never waits."""
        return _core.Plan(order, self.gpu if self.kind == "cuda" else None, once)

    def synchronize(self) -> None:
        if self.kind == "cuda":
            self.gpu.wait_all()


CPU = Device("cpu")


@cache
def cuda_device(index: int) -> Device:
    """Always the same object, which is quicker to find than to build."""
    return Device("cuda", index)


def parse_device(device: Any, current: int | None = None) -> Device:
    """From "cpu", "cuda", "cuda:1", or a torch, CuPy or ONNX Runtime device.

    Plain "cuda" is device `current`, or 0.
    """
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d{1,4}))?", _spelling(device))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return cuda_device(int(match[2] or current or 0)) if match[1] else CPU


def _spelling(device: Any) -> str:
    if isinstance(device, str | Device) or is_instance(device, "torch", "device"):
        return str(device)
    if is_instance(device, "cupy.cuda", "Device"):
        return f"cuda:{device.id}"
    if is_instance(device, "onnxruntime", "OrtDevice"):
        device = device._get_c_device()
    if is_instance(device, "onnxruntime.capi._pybind_state", "OrtDevice"):
        kind = {device.cpu(): "cpu", device.cuda(): "cuda"}.get(device.device_type(), "other")
        return f"{kind}:{device.device_id()}"
    raise TypeError(f"device must be a name such as 'cuda:0', or a device object, not {device!r}")


LEGACY_STREAM = 1  # CUDA also takes 0 for it, but DLPack does not


@dataclass(frozen=True, slots=True)
class StreamRef:
    """A CUDA stream that the caller named with `stream=`."""

    handle: int
    owner: object = None  # keeps the stream alive

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def parse_stream(stream: Any, device: Device) -> StreamRef | None:
    """From a handle, an object with `__cuda_stream__`, or a torch or CuPy stream."""
    if stream is None:
        return None
    if device == CPU:
        raise ValueError(
            "stream= names a CUDA stream, but this work is on the CPU; leave it out, or use a GPU"
        )
    index = stream_device(stream)
    if index not in (None, device.index):
        raise ValueError(
            f"the stream belongs to cuda:{index}, but this work is on {device}; use a stream of "
            "that device"
        )
    return StreamRef(stream_handle(stream), stream)


def stream_handle(stream: Any) -> int:
    return whole_number("stream", _handle(stream), bits=64)


def stream_device(stream: Any) -> int | None:
    """The index of the stream's device, if its framework tells."""
    if is_instance(stream, "torch.cuda", "Stream"):
        return int(stream.device.index)
    if _is_cupy_stream(stream) and stream.device_id >= 0:  # the default streams have none
        return int(stream.device_id)
    return None


def _is_cupy_stream(stream: Any) -> bool:
    return any(is_instance(stream, "cupy.cuda", name) for name in ("Stream", "ExternalStream"))


def _handle(stream: Any) -> Any:
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        # The protocol's first form was an attribute.
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"the stream's __cuda_stream__ has version {version}; pass its handle")
        return handle
    if is_instance(stream, "torch.cuda", "Stream"):
        return stream.cuda_stream
    if _is_cupy_stream(stream):
        return stream.ptr
    if isinstance(stream, Integral) and not isinstance(stream, bool):
        return stream
    raise TypeError(
        "stream must be a CUDA stream's handle, a torch or CuPy stream, or an object with "
        f"__cuda_stream__, not {stream!r:.80}"
    )


# Memory of queued work, so that no finalizer has to wait for it.
_held: dict[_core.Launches | _core.Replay, object] = {}


def hold(work: _core.Launches | _core.Replay, memory: object) -> None:
    """Keeps `memory` until a `release_finished` after the work is done, if it is not yet."""
    if not work.done:
        _held[work] = memory


def release_finished() -> None:
    """Every call that uses a device starts with this. It never waits."""
    for work in list(_held) if _held else ():  # a finalizer may add to it meanwhile
        if work.done:
            _held.pop(work, None)
