"""NumPy arrays."""

from typing import Any

import numpy as np

from samefeed._device import CPU
from samefeed._dtypes import Array, DType, from_numpy
from samefeed._targets.base import Target
from samefeed._targets.view import View


class NumpyTarget(Target):
    name = "numpy"
    devices = ("cpu",)

    @staticmethod
    def view(tensor: Any) -> View | None:
        return array_view(tensor) if isinstance(tensor, np.ndarray) else None

    def supports(self, dtype: DType) -> bool:
        return True

    def from_host(self, array: Array, dtype: DType) -> Any:
        return array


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
