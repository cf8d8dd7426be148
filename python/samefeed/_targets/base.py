"""What a target is: the framework whose tensors a batch is made of."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np

from samefeed import _core
from samefeed._device import CPU, Device, StreamRef
from samefeed._dtypes import Array, DType, Shape, from_numpy
from samefeed._targets.buffer import Buffer, device_buffers, host_buffer
from samefeed._targets.view import OutputView, View, array_view


class Shortcut(NamedTuple):
    """Writes to one ordinary type of tensor without a `View`, which is most of a small call."""

    output_of: Callable[[Any], OutputView | None]  # None unless surely dense and writable
    note_written: Callable[[Iterable[Any]], None] | None = None


class Target:
    """The defaults use the library's own buffers, which makes this the "dlpack" target."""

    name: ClassVar[str] = "dlpack"
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    view_alignment: ClassVar[int] = 1  # in bytes, for a view into device memory

    def __init__(self, device: Device, stream: StreamRef | None = None) -> None:
        self.device, self.given_stream = device, stream

    @staticmethod
    def view(tensor: Any) -> View | None:
        """The memory of `tensor`, if it is of this framework. Imports nothing."""
        return tensor._view() if isinstance(tensor, Buffer) else None

    @staticmethod
    def shortcut(kind: type) -> Shortcut | None:
        """For this framework's own type of tensor, and no subclass. Imports nothing."""
        return None

    @staticmethod
    def current_device() -> int:
        """The CUDA device that plain "cuda" means. Starts no device, and never raises."""
        return 0

    @staticmethod
    def empty_cache(device: Device) -> None:
        """Makes the framework give back its idle memory there, if it is in use. Imports nothing."""

    def supports(self, dtype: DType) -> bool:
        return dtype.dlpack is not None

    def check_dtype(self, what: str, dtype: DType) -> None:
        if not self.supports(dtype):
            raise TypeError(
                f"{what} is {dtype.name}, which to={self.name!r} cannot hold; convert it with "
                "dtypes=, or choose another `to`"
            )

    def from_host(self, array: Array, dtype: DType) -> Any:
        """Shares a contiguous array's memory."""
        return self.from_buffer(host_buffer(array, dtype))

    def from_buffer(self, buffer: Buffer) -> Any:
        """Shares the memory of a buffer that is finished."""
        return buffer

    def stream(self) -> int:
        """Where the next batch is queued."""
        return self.default_stream() if self.given_stream is None else self.given_stream.handle

    def default_stream(self) -> int:
        return self.device.gpu.stream

    def on_stream(self) -> AbstractContextManager[object]:
        """Makes the device, and the given stream, the framework's current ones."""
        return nullcontext()

    def allocate(self, layouts: Sequence[tuple[Shape, DType]]) -> list[tuple[Any, int]]:
        """A batch's tensors in device memory, ready for use on `stream()`, and their addresses."""
        buffers = device_buffers(layouts, self.device, self.given_stream)
        return [(buffer, buffer._pointer) for buffer in buffers]

    def hand_over(self, tensors: dict[Any, Any]) -> dict[Any, Any]:
        """What `allocate` gave, as the caller gets it, once the work on it is queued."""
        return tensors


class NumpyTarget(Target):
    name = "numpy"
    devices = ("cpu",)

    @staticmethod
    def view(tensor: Any) -> View | None:
        return array_view(tensor) if isinstance(tensor, np.ndarray) else None

    @staticmethod
    def shortcut(kind: type) -> Shortcut | None:
        return Shortcut(_output_view) if kind is np.ndarray else None

    def supports(self, dtype: DType) -> bool:
        return True

    def from_host(self, array: Array, dtype: DType) -> Any:
        return array


def _output_view(array: Array) -> OutputView | None:
    if (pointer := _core.plain_array_address(array)) and array.dtype.isnative:
        return pointer, array.shape, from_numpy(array.dtype), CPU, None
    return None
