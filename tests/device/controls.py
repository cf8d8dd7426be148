"""What only the stand-in can do: count calls, fail them, and change the machine."""

import ctypes
from contextlib import contextmanager

from driver import library

_WATCHED = (
    "cudaLaunchKernelEx",
    "cudaMalloc",
    "cudaMallocHost",
    "cudaFree",
    "cudaStreamSynchronize",
    "cudaDeviceSynchronize",
    "copy from host",
    "copy to host",
)


def _long(name, *arguments):
    function = getattr(library(), name)
    function.restype = ctypes.c_long
    return function(*arguments)


@contextmanager
def counted():
    """Gives a dict that, after the block, has each costly call that was made and how often."""
    before = {name: _long("standin_calls", name.encode()) for name in _WATCHED}
    made = {}
    yield made
    for name, earlier in before.items():
        if count := _long("standin_calls", name.encode()) - earlier:
            made[name] = count


def fail(call, error, times=1):
    library().standin_fail(call.encode(), error, times)


@contextmanager
def setting(name, value):
    """`name` is "driver" (its CUDA version), "devices" or "memory"."""
    before = _long("standin_set", name.encode(), ctypes.c_long(value))
    try:
        yield
    finally:
        _long("standin_set", name.encode(), ctypes.c_long(before))
