"""A whole array where ONNX Runtime reads it, and windows of its consecutive rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from samefeed._device import CPU
from samefeed._dtypes import Array
from samefeed._sources.transfer import upload
from samefeed._targets import View, view_of
from samefeed._targets.buffer import Buffer, device_buffer
from samefeed._targets.ort import OrtTarget


class Resident(ABC):
    """Every C `OrtValue` made here keeps its own memory alive."""

    def __init__(self, view: View, target: OrtTarget) -> None:
        self._view, self._target = view, target
        self.dtype, self.row_shape = view.dtype.numpy, view.shape[1:]
        self._row_bytes = view.row_bytes
        self.whole = self._value(0, view.shape[0])

    @abstractmethod
    def locate(self, first: int, rows: int) -> tuple[object, int]:
        """What keeps these rows alive, and their address."""

    def values(self) -> Callable[[int, int], Any]:
        """The function from a first row and a row count to a C value."""
        return self._value

    def _value(self, first: int, rows: int) -> Any:
        owner, pointer = self.locate(first, rows)
        shape, view = (rows, *self.row_shape), self._view
        return self._target.c_value(Buffer(owner, pointer, shape, view.dtype, view.device))


class _OnHost(Resident):
    def locate(self, first: int, rows: int) -> tuple[object, int]:
        return self._view.owner, self._view.pointer + first * self._row_bytes

    def values(self) -> Callable[[int, int], Any]:
        # NumPy's own capsules cost a quarter of ours, but it exports only plain, writable numbers.
        if not (self._view.writable and self.dtype.kind in "iuf" and self.dtype.isbuiltin == 1):
            return self._value
        array: Any = self._view.owner
        take_over = type(self.whole).from_dlpack
        return lambda first, rows: take_over(array[first : first + rows].__dlpack__())


class _OnDevice(Resident):
    def locate(self, first: int, rows: int) -> tuple[object, int]:
        view = self._view
        pointer = view.pointer + first * self._row_bytes
        if pointer % self._target.view_alignment == 0:
            return view.owner, pointer
        aligned = device_buffer((rows, *self.row_shape), view.dtype, view.device)._view()
        view.device.gpu.copy(aligned.pointer, pointer, aligned.nbytes)
        return aligned.owner, aligned.pointer


def make_resident(name: str, array: Array, target: OrtTarget) -> Resident:
    """Shares a contiguous array's memory on the host, or uploads it."""
    view = view_of(array, name)
    if not target.supports(view.dtype):
        raise TypeError(
            f"{name} is {array.dtype}, which this ONNX Runtime cannot take; convert it to a "
            "numeric dtype with astype()"
        )
    if target.device == CPU:
        return _OnHost(view, target)
    return _OnDevice(upload(view, target.device), target)
