"""Views of host arrays, laid out the same way on the device."""

from contextlib import contextmanager

import driver
import numpy as np
from twins import same_bytes

import samefeed as sf
from samefeed._device import Device
from samefeed._dtypes import DTYPES
from samefeed._targets.buffer import Buffer

# Each takes an array of pictures, as NHWC.
STRIDED = {
    "transposed": lambda x: x.transpose(0, 3, 1, 2),
    "cropped and transposed": lambda x: x[:, 1:, 2:-2].transpose(0, 3, 1, 2),
    "mirrored": lambda x: x[:, :, ::-1],
    "one channel": lambda x: x[..., 1],
    "a step": lambda x: x.reshape(len(x), -1)[::-1, 1::3],
    "Fortran order": lambda x: x.reshape(x.shape[::-1]).T,
    "broadcast": lambda x: np.broadcast_to(x[..., :1], (*x.shape[:3], 4)),
}


def noise(shape, dtype):
    """Any bit pattern, NaNs and denormals included."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(1).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    return (raw & 1 if dtype.kind == "b" else raw).view(dtype)[..., 0]


@contextmanager
def on_device(whole, view, skew=0):
    """`view`, of a copy of the dense `whole` that begins `skew` bytes into its allocation."""
    memory = driver.Memory(np.frombuffer(bytes(skew) + whole.tobytes(), np.uint8))
    offset = skew + view.ctypes.data - whole.ctypes.data
    yield driver.Foreign(memory, view.shape, view.dtype, offset, view.strides)
    memory.free()


def check_gather(whole, view, batch_size, dtype=None, order="shuffle", skew=0, out_skew=0):
    """The last batch is the view's rows as the CPU converts them, and nothing else is written."""
    options = {"order": order, "dtypes": {"x": dtype} if dtype else {}}
    on_host = sf.Feed(sf.Arrays({"x": view}), batch_size, **options)
    rows = on_host[-1]["x"] if dtype else view[on_host.rows(-1)]
    expected = np.frombuffer(b"Z" * out_skew + rows.tobytes() + b"Z" * 32, np.uint8)
    memory = driver.Memory(np.full_like(expected, ord("Z")))
    out = driver.Foreign(memory, rows.shape, rows.dtype, out_skew)
    if dtype:  # the array interface has no bfloat16
        out = Buffer(memory, memory.pointer + out_skew, rows.shape, DTYPES[dtype], Device("cuda"))
    with on_device(whole, view, skew) as tensor:
        feed = sf.Feed(sf.Arrays({"x": tensor}), batch_size, device="cuda", to="dlpack", **options)
        feed.batch(-1, out={"x": out})
        same_bytes(memory.read(), expected)
    memory.free()
