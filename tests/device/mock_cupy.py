"""Just enough of CuPy's interface, over the driver, to stand for a framework with its own streams.

It tests samefeed's side of the hand-over. The real CuPy is in test_frameworks.py.
"""

import math
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import driver
import numpy as np


class ndarray:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.strides = np.empty(shape, dtype).strides
        self.flags = SimpleNamespace(c_contiguous=True)
        self.memory = driver.Memory(size=math.prod(shape) * self.dtype.itemsize)
        self.data, self.device = SimpleNamespace(ptr=self.memory.pointer), SimpleNamespace(id=0)
        self.allocated_for = sys.modules["cupy"].current.handle

    def read_on(self, stream):
        return stream.read(self.data.ptr, self.shape, self.dtype)


class Stream:
    """As in CuPy 13, it has no `__cuda_stream__`."""

    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id

    def __enter__(self):
        cupy = sys.modules["cupy"]
        self.before, cupy.current = cupy.current, driver.Stream(handle=self.ptr)

    def __exit__(self, *error):
        sys.modules["cupy"].current = self.before


def install(monkeypatch):
    """Gives the module, whose `current` stream a test may change."""
    cupy = SimpleNamespace(__version__="13.6.0", ndarray=ndarray, empty=ndarray, __spec__=None)
    cupy.current = driver.Stream()
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_all_blocks=lambda: None)
    cupy.cuda = SimpleNamespace(
        Device=nullcontext,
        Stream=Stream,
        ExternalStream=Stream,
        get_current_stream=lambda device: Stream(cupy.current.handle),
        runtime=SimpleNamespace(getDevice=lambda: 0),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    return cupy
