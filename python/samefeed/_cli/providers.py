"""Every ONNX Runtime call that depends on the device: all that needs onnxruntime-gpu is here."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from samefeed._device import Device
from samefeed._dtypes import DType
from samefeed._extras import require
from samefeed._making.binding import is_numeric

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession, IOBinding, OrtValue

# The provider asked for comes first. TensorRT leaves the nodes that it cannot take to CUDA.
PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}
_FATAL_ONLY = 4
_NUMPY_FLOATS = ("float16", "float32", "float64")
_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:(.*?) Status Message:"
)
# A source line and, up to the end of its arguments, a C++ function.
_NOISE = re.compile(
    r"Error in execution: |\S+\.(?:cc|cu|h):\d+ [^()]*\([^()]*\)( const)?( \[with [^]]*\])? "
)


class SessionError(RuntimeError):
    """The model cannot run here, whatever its inputs."""


def open_session(
    model: str | bytes, device: Device, provider: str, threads: int | None = None
) -> InferenceSession:
    """Load a model on a provider, or fail: ONNX Runtime's own answer is to use the CPU."""
    runtime = require("onnxruntime")
    names = PROVIDERS[provider]
    if names[0] not in (available := runtime.get_available_providers()):
        raise SessionError(
            f"this ONNX Runtime has no {names[0]}, only {', '.join(available)}; "
            "run `pip uninstall onnxruntime` and `pip install onnxruntime-gpu`"
        )
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # It logs each error that it also raises.
    if threads is not None:
        options.intra_op_num_threads = threads
    settings = {"device_id": device.index} if device.kind == "cuda" else {}

    # ONNX Runtime prints its advice to stdout, which belongs to the report.
    with contextlib.redirect_stdout(sys.stderr):
        if device.kind == "cuda" and hasattr(runtime, "preload_dlls"):  # from 1.21
            runtime.preload_dlls()
        try:
            session = runtime.InferenceSession(
                model, options, providers=[(name, settings) for name in names], enable_fallback=0
            )
        except Exception as error:  # Its errors have no base class of their own.
            what = repr(model) if isinstance(model, str) else "the model"
            raise SessionError(f"ONNX Runtime cannot load {what}: {one_line(error)}") from None

    if (running := session.get_providers()[0]) != names[0]:
        libraries = "CUDA, cuDNN and TensorRT" if provider == "tensorrt" else "CUDA and cuDNN"
        raise SessionError(
            f"{names[0]} did not start, and ONNX Runtime fell back to {running}; install the "
            f"versions of {libraries} that onnxruntime-gpu {runtime.__version__} was built for"
        )
    return session


def with_outputs_on(
    device: Device, session: InferenceSession, bindings: Iterable[IOBinding]
) -> Iterator[IOBinding]:
    """Leave outputs on the device, so that a host feed pays for copying its inputs alone."""
    names = [output.name for output in session.get_outputs() if is_numeric(output)]
    for binding in bindings:
        for name in names:
            binding.bind_output(name, device.kind, device.index)
        yield binding


def to_host(value: OrtValue, dtype: DType) -> NDArray[Any] | None:
    """Return a float tensor from any device, or None if this ONNX Runtime cannot hand it over."""
    if dtype.name in _NUMPY_FLOATS:
        array: NDArray[Any] = value.numpy()
        return array
    # numpy() refuses bfloat16, so lend ONNX Runtime an array to copy the bits into.
    bits = np.empty(value.shape(), f"u{dtype.itemsize}")
    try:
        lent = type(value).ortvalue_from_numpy_with_onnx_type(bits, dtype.onnx)
        lent.update_inplace(value)
    except (AttributeError, TypeError):  # Older releases lack one call or the other.
        return None
    return bits.view(dtype.numpy)


def abridged(message: str) -> str:
    """Drop what only ONNX Runtime's own developers need from its message."""
    return _NOISE.sub("", _NODE.sub(r"\1 node \2:", message))


def one_line(error: Exception) -> str:
    """Return ONNX Runtime's message without its line breaks."""
    return " ".join(str(error).split())
