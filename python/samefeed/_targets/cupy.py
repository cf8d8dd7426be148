"""CuPy arrays. They come from CuPy's allocator, on its current or a given stream."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from samefeed._device import Device, StreamRef, cuda_device
from samefeed._dtypes import Array, DType, Shape, from_numpy
from samefeed._extras import is_instance, require
from samefeed._targets.base import Shortcut, Target
from samefeed._targets.buffer import Buffer
from samefeed._targets.view import OutputView, View


class CupyTarget(Target):
    name = "cupy"
    devices = ("cuda",)

    def __init__(self, device: Device, stream: StreamRef | None = None) -> None:
        super().__init__(device, stream)
        self._cupy = require("cupy")
        self._cupy_stream: Any = nullcontext()
        if stream is not None:
            cuda = self._cupy.cuda
            if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream
                self._cupy_stream = cuda.Stream.from_external(stream)
            else:
                self._cupy_stream = cuda.ExternalStream(stream.handle)

    @staticmethod
    def view(tensor: Any) -> View | None:
        if not is_instance(tensor, "cupy", "ndarray"):
            return None
        device = cuda_device(tensor.device.id)
        dtype = from_numpy(tensor.dtype)
        view = View(tensor, tensor.data.ptr, tensor.shape, tensor.strides, dtype, device)
        view.stream = sys.modules["cupy"].cuda.get_current_stream(device.index).ptr
        return view

    @staticmethod
    def shortcut(kind: type) -> Shortcut | None:
        is_plain = kind is getattr(sys.modules.get("cupy"), "ndarray", None)
        return Shortcut(_output_view) if is_plain else None

    @staticmethod
    def current_device() -> int:
        try:
            return int(require("cupy").cuda.runtime.getDevice())
        except (ImportError, RuntimeError):  # making the target says what is missing
            return 0

    @staticmethod
    def empty_cache(device: Device) -> None:
        if cupy := sys.modules.get("cupy"):
            with cupy.cuda.Device(device.index):
                cupy.get_default_memory_pool().free_all_blocks()

    def supports(self, dtype: DType) -> bool:
        if dtype.name == "bfloat16":
            # CuPy leaves it out under an older NumPy, which would crash.
            recent = np.lib.NumpyVersion(np.__version__) >= "2.1.2"
            return recent and int(self._cupy.__version__.partition(".")[0]) >= 14
        return dtype.dlpack is not None and not dtype.name.startswith("float8")

    def from_host(self, array: Array, dtype: DType) -> Any:
        return array  # CuPy's host arrays are NumPy's

    def from_buffer(self, buffer: Buffer) -> Any:
        with self._cupy.cuda.Device(self.device.index):
            return self._cupy.from_dlpack(buffer)

    def default_stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.device.index).ptr)

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        with self._cupy.cuda.Device(self.device.index), self._cupy_stream:
            yield

    def allocate(self, layouts: Sequence[tuple[Shape, DType]]) -> list[tuple[Any, int]]:
        with self.on_stream():
            arrays = [self._cupy.empty(shape, dtype.numpy) for shape, dtype in layouts]
        return [(array, array.data.ptr) for array in arrays]


def _output_view(array: Any) -> OutputView | None:
    view = CupyTarget.view(array) if array.flags.c_contiguous else None
    return view.output if view else None
