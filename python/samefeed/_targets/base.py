"""What a target is: the framework whose tensors a batch is made of."""

from typing import Any, ClassVar

from samefeed._device import Device
from samefeed._dtypes import Array, DType, Shape
from samefeed._targets.buffer import Buffer, device_buffer, host_buffer
from samefeed._targets.view import View


class Target:
    """The defaults use the library's own buffers, which makes this the "dlpack" target."""

    name: ClassVar[str] = "dlpack"
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    view_alignment: ClassVar[int] = 1  # in bytes, for a view into device memory

    def __init__(self, device: Device) -> None:
        self.device = device

    @staticmethod
    def view(tensor: Any) -> View | None:
        """The memory of `tensor`, if it is of this framework. Imports nothing."""
        return tensor._view() if isinstance(tensor, Buffer) else None

    @staticmethod
    def current_device() -> int:
        """The CUDA device that plain "cuda" means. Starts no device, and never raises."""
        return 0

    def supports(self, dtype: DType) -> bool:
        return dtype.dlpack is not None

    def from_host(self, array: Array, dtype: DType) -> Any:
        """Shares a contiguous array's memory."""
        return self.from_buffer(host_buffer(array, dtype))

    def from_buffer(self, buffer: Buffer) -> Any:
        """Shares the memory of a buffer that is finished."""
        return buffer

    def stream(self) -> int:
        """Where the next batch is queued."""
        return self.device.gpu.stream

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        """Device memory that is ready for use on `stream()`, and its address."""
        buffer = device_buffer(shape, dtype, self.device)
        return buffer, buffer._pointer

    def hand_over(self, tensors: dict[Any, Any]) -> dict[Any, Any]:
        """What `empty` gave, as the caller gets it, once the work on it is queued."""
        return tensors
