"""Any framework's tensor, as the kernels see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from samefeed._device import CPU, Device
from samefeed._dtypes import Array, DType, Shape, from_numpy

# What writing to a dense tensor takes: a `View`'s pointer, shape, dtype, device and stream.
OutputView = tuple[int, Shape, DType, Device, int | None]


@dataclass(slots=True)
class View:
    owner: object  # keeps the memory alive
    pointer: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    device: Device
    writable: bool = True
    swapped: bool = False  # not in native byte order
    stream: int | None = None  # on which its framework now queues work, if that is known

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest address that it touches, and the one past the highest."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        start = self.pointer + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        dense = byte_strides(self.shape, self.dtype)
        pairs = zip(self.shape, self.strides, dense, strict=True)
        return (
            self.strides == dense or 0 in self.shape or all(n == 1 or a == b for n, a, b in pairs)
        )

    @property
    def output(self) -> OutputView:
        return self.pointer, self.shape, self.dtype, self.device, self.stream

    def as_row(self) -> "View":
        """The only row of a table, so that a gather can copy a tensor of any rank."""
        return replace(self, shape=(1, *self.shape), strides=(0, *self.strides))


def byte_strides(shape: Shape, dtype: DType, in_elements: Sequence[int] | None = None) -> Shape:
    """From strides in elements, or those of C order."""
    if in_elements is None:
        in_elements = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple([stride * dtype.itemsize for stride in in_elements])


def dense_view(owner: object, pointer: int, shape: Shape, dtype: DType, device: Device) -> View:
    return View(owner, pointer, shape, byte_strides(shape, dtype), dtype, device)


def array_view(array: Array) -> View:
    return View(
        array,
        array.ctypes.data,
        array.shape,
        array.strides,
        from_numpy(array.dtype),
        CPU,
        writable=array.flags.writeable,
        swapped=not array.dtype.isnative,
    )
