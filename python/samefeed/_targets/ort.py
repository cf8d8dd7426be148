"""ONNX Runtime's `OrtValue`. It waits for no stream, so a batch is finished before it gets one."""

from typing import Any

from samefeed._device import CPU, Device, StreamRef
from samefeed._dtypes import DTYPES, Array, DType, from_onnx
from samefeed._extras import is_instance, require
from samefeed._targets.base import Target
from samefeed._targets.buffer import Buffer, host_buffer
from samefeed._targets.view import View, byte_strides

C_MODULE = "onnxruntime.capi._pybind_state"
# NumPy's own capsule is made in a tenth of the time that a `Buffer`'s takes.
_EXPORTED_BY_NUMPY = {name for name in DTYPES if not name.startswith(("bool", "bfloat", "float8"))}


class OrtTarget(Target):
    name = "ort"
    view_alignment = 256  # TensorRT demands it, and some CUDA kernels fault on less
    waits = True  # `bind` turns this off for a session that reads on the batch's own stream

    def __init__(self, device: Device, stream: StreamRef | None = None) -> None:
        super().__init__(device, stream)
        runtime = require("onnxruntime")
        self._wrap = runtime.OrtValue
        c_class = require(C_MODULE).OrtValue
        if not hasattr(c_class, "from_dlpack"):
            raise ImportError(
                f"onnxruntime {runtime.__version__} cannot take over memory; install 1.21 or later"
            )
        self._from_dlpack = c_class.from_dlpack
        self._every_dtype = tuple(map(int, runtime.__version__.split(".")[:2])) >= (1, 32)

    @staticmethod
    def view(tensor: Any) -> View | None:
        value = tensor._ortvalue if is_instance(tensor, "onnxruntime", "OrtValue") else tensor
        if not is_instance(value, C_MODULE, "OrtValue"):
            return None
        dtype = from_onnx(value.element_type()) if value.is_tensor() else None
        if dtype is None or dtype.code is None:
            raise TypeError(f"it is an OrtValue of {value.data_type()}; use a numeric tensor")
        on_host = value.device_name().lower() == "cpu"
        device = CPU if on_host else Device("cuda", value.__dlpack_device__()[1])
        shape = tuple(value.shape())
        return View(tensor, value.data_ptr(), shape, byte_strides(shape, dtype), dtype, device)

    def supports(self, dtype: DType) -> bool:
        return dtype.onnx is not None and (self._every_dtype or "float8" not in dtype.name)

    def from_host(self, array: Array, dtype: DType) -> Any:
        return self._wrap(self.c_value_of(array, dtype))

    def c_value_of(self, array: Array, dtype: DType) -> Any:
        if dtype.name in _EXPORTED_BY_NUMPY and array.size and array.flags.writeable:
            return self._from_dlpack(array.__dlpack__())
        return self.c_value(host_buffer(array, dtype))

    def c_value(self, buffer: Buffer) -> Any:
        """Through DLPack on the host too: a C value made from an array does not keep it alive."""
        if buffer._dtype.kind != "b" or self._every_dtype:
            return self._from_dlpack(buffer._capsule())
        as_bytes = Buffer(buffer, buffer._pointer, buffer.shape, DTYPES["uint8"], buffer._device)
        return self._from_dlpack(as_bytes._capsule(), True)

    def from_buffer(self, buffer: Buffer) -> Any:
        return self._wrap(self.c_value(buffer))

    def hand_over(self, tensors: dict[Any, Any]) -> dict[Any, Any]:
        if self.waits:
            self.device.gpu.wait(self.stream())
        return {name: self.from_buffer(buffer) for name, buffer in tensors.items()}


class OrtCTarget(OrtTarget):
    """On the host: ONNX Runtime's C values, without their Python wrappers."""

    from_host = OrtTarget.c_value_of
