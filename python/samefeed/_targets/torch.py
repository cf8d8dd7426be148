"""torch tensors. On a GPU they come from torch's allocator, on its current or a given stream."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from samefeed._device import CPU, LEGACY_STREAM, Device, StreamRef, cuda_device
from samefeed._dtypes import DTYPES, Array, DType, Shape, from_numpy, resolve
from samefeed._extras import is_instance, require
from samefeed._targets.base import Shortcut, Target
from samefeed._targets.buffer import Buffer
from samefeed._targets.view import OutputView, View, byte_strides

# NumPy has these only through ml_dtypes, which torch does not know.
_PASSED_AS = {"bfloat16": np.int16, "float8_e4m3fn": np.uint8, "float8_e5m2": np.uint8}


class TorchTarget(Target):
    name = "torch"

    def __init__(self, device: Device, stream: StreamRef | None = None) -> None:
        super().__init__(device, stream)
        self._torch = require("torch")
        if device != CPU:
            _check_cuda(self._torch)
            self._place = self._torch.device("cuda", device.index)
            self._torch_stream = stream and _as_torch_stream(self._torch, stream, self._place)

    @staticmethod
    def view(tensor: Any) -> View | None:
        if not is_instance(tensor, "torch", "Tensor"):
            return None
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            raise TypeError("it is a sparse or lazily conjugated tensor; use a plain dense one")
        if tensor.device.type not in TorchTarget.devices:
            raise ValueError(f"it is on {tensor.device}; use a tensor on the CPU or a CUDA device")
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(
                "it has no memory of its own, as a DTensor has none; use a plain tensor"
            )
        name = str(tensor.dtype).removeprefix("torch.")
        dtype = from_numpy(np.dtype(name)) if name in ("complex64", "complex128") else resolve(name)
        shape = tuple(tensor.shape)
        strides = byte_strides(shape, dtype, tensor.stride())
        view = View(tensor, tensor.data_ptr(), shape, strides, dtype, CPU)
        view.writable = not (tensor.requires_grad and torch.is_grad_enabled())
        if tensor.is_cuda:
            view.device = cuda_device(tensor.device.index)
            view.stream = _current_stream(torch, view.device.index)
        return view

    @staticmethod
    def shortcut(kind: type) -> Shortcut | None:
        torch: Any = sys.modules.get("torch")
        if kind is not getattr(torch, "Tensor", None):
            return None
        # From 2.6 on one call takes them all, and passes over inference tensors by itself.
        at_once = torch.__version__ >= "2.6"
        return Shortcut(
            _output_view, torch.autograd.graph.increment_version if at_once else note_written
        )

    @staticmethod
    def current_device() -> int:
        torch = sys.modules.get("torch")
        return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0

    @staticmethod
    def empty_cache(device: Device) -> None:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            with torch.cuda.device(device.index):  # else it may start a context on another GPU
                torch.cuda.empty_cache()

    def supports(self, dtype: DType) -> bool:
        return dtype.dlpack is not None and hasattr(self._torch, dtype.name)

    def from_host(self, array: Array, dtype: DType) -> Any:
        if dtype.name not in _PASSED_AS:
            return self._torch.from_numpy(array)
        bits = self._torch.from_numpy(array.view(_PASSED_AS[dtype.name]))
        return bits.view(getattr(self._torch, dtype.name))

    def from_buffer(self, buffer: Buffer) -> Any:
        return self._torch.from_dlpack(buffer)

    def default_stream(self) -> int:
        return _current_stream(self._torch, self.device.index)

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        if self.device == CPU:
            yield
            return
        with self._torch.cuda.device(self._place), self._torch.cuda.stream(self._torch_stream):
            yield

    def allocate(self, layouts: Sequence[tuple[Shape, DType]]) -> list[tuple[Any, int]]:
        if self.given_stream is None or self.given_stream.handle == self.default_stream():
            tensors = [self._empty(*layout) for layout in layouts]
        else:  # torch's allocator reuses memory in the order of the stream that was current
            with self.on_stream():
                tensors = [self._empty(*layout) for layout in layouts]
        return [(tensor, tensor.data_ptr()) for tensor in tensors]

    def _empty(self, shape: Shape, dtype: DType) -> Any:
        torch, place = self._torch, self._place
        if not torch.are_deterministic_algorithms_enabled():
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=place)
        # In that mode torch.empty fills what it allocates, which would double the writes.
        storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device=place)
        return torch.empty(0, dtype=getattr(torch, dtype.name), device=place).set_(
            storage, 0, shape
        )


def _output_view(tensor: Any) -> OutputView | None:
    try:
        pointer, shape, dtype = tensor.data_ptr(), tensor.shape, _real_dtype(tensor.dtype)
        is_dense = tensor.is_contiguous() and not tensor.is_neg()
    except RuntimeError:  # it is sparse or nested
        return None
    if not (pointer and dtype and is_dense) or tensor.requires_grad:
        return None
    if tensor.is_cpu:
        return pointer, shape, dtype, CPU, None
    if not tensor.is_cuda:
        return None
    index = tensor.get_device()
    return pointer, shape, dtype, cuda_device(index), _current_stream(sys.modules["torch"], index)


@cache
def _real_dtype(dtype: Any) -> DType | None:
    name = str(dtype).removeprefix("torch.")
    return resolve(name) if name in DTYPES else None


def _as_torch_stream(torch: Any, stream: StreamRef, place: Any) -> Any:
    if isinstance(stream.owner, torch.cuda.Stream):
        return stream.owner
    if stream.handle <= LEGACY_STREAM:  # ExternalStream(0) would take a new stream from the pool
        return torch.cuda.default_stream(place)
    return torch.cuda.ExternalStream(stream.handle, place)


def _current_stream(torch: Any, index: int) -> int:
    # The call that torch.compile's code uses. The public one builds a Stream object each time.
    handle_of = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(handle_of(index) if handle_of else torch.cuda.current_stream(index).cuda_stream)


def _check_cuda(torch: Any) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"torch {torch.__version__} cannot use the GPU; install a CUDA build of torch that "
            "suits the driver, or use to='dlpack', which needs no framework"
        )


def storage_bytes(tensor: Any) -> Any:
    """A host tensor's whole storage as a NumPy array. torch then refuses to resize it."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def note_written(tensors: Iterable[Any]) -> None:
    """Lets autograd refuse a backward pass through values that were overwritten."""
    for tensor in tensors:
        if is_instance(tensor, "torch", "Tensor") and not tensor.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(tensor)
