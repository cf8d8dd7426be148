"""An array's form in a pickle. A memory map travels as its path, not as its contents."""

import os
from typing import Any

import numpy as np

from samefeed._device import CPU
from samefeed._extras import is_instance
from samefeed._sources.columns import IN_ORDER, gather_plan
from samefeed._targets import View
from samefeed._targets.buffer import device_buffer


def store_array(array: Any, view: View) -> tuple[str, Any]:
    whole = array
    while isinstance(getattr(whole, "base", None), np.ndarray):
        whole = whole.base
    # A copy-on-write map may differ from its file, and a deleted file cannot be opened again.
    if isinstance(whole, np.memmap) and whole.mode != "c" and os.path.exists(whole.filename or ""):
        start = whole.offset + view.pointer - whole.ctypes.data
        return "map", (str(whole.filename), start, array.dtype, view.shape, view.strides)
    frameworks = (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray"))
    if any(is_instance(array, *kind) for kind in frameworks):
        return "array", array
    return "array", host_copy(view)


def restore_array(form: str, stored: Any) -> Any:
    if form == "array":
        return stored
    path, start, dtype, shape, strides = stored
    try:
        return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), start, strides)
    except (TypeError, ValueError) as error:
        raise OSError(f"{path} is too short for the {dtype}{list(shape)} it once held") from error


def host_copy(view: View) -> Any:
    plan = gather_plan([(view, view.dtype)], IN_ORDER, view.device)
    everything = (0, view.shape[0], 0, 0)
    if view.device == CPU:
        copy = np.empty(view.shape, view.dtype.numpy)
        plan.run(everything, [copy.ctypes.data], 0)
        return copy
    dense = device_buffer(view.shape, view.dtype, view.device)
    view.device.gpu.order_after_all()
    plan.run(everything, [dense._pointer], view.device.gpu.stream)
    return dense.numpy()
