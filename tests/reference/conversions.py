"""Conversions between dtypes. NumPy's casts are used only where they are exact."""

import ml_dtypes
import numpy as np

from reference import dtypes
from reference.arithmetic import round_to_odd

QUIET_NAN = {
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7E,
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float32": 0x7FC00000,
    "float64": 0x7FF8000000000000,
}


def convert(values, to):
    if values.dtype.name == to:
        return values.copy()
    if values.dtype.name == "bool":
        values = np.minimum(values.view(np.uint8), 1)
    from_float = values.dtype.name in dtypes.FLOATS
    if from_float:
        values = dtypes.widened(values)
    if to == "bool":
        return values != 0
    if to in dtypes.INTEGERS:
        return _truncate(values, to) if from_float else _wrap(values, to)
    return _round(values if from_float else _integers_to_round(values, to), to)


def _wrap(integers, to):
    size = np.dtype(to).itemsize
    return (integers.astype(object) % 256**size).astype(f"u{size}").view(to)


def _truncate(floats, to):
    low, high = dtypes.whole_range(to)
    whole = np.trunc(np.where(np.isnan(floats), 0, floats))
    # Unlike `high`, `high + 1` is a float64.
    above = whole >= float(high + 1)
    out = np.where(above, 0, np.maximum(whole, float(low))).astype(to)
    out[above] = high
    return out


def _integers_to_round(integers, to):
    """Float64 values that round to `to` as the integers do."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    exact = integers.astype(object)
    nearest = exact.astype(np.float64)  # Python's float(int) rounds to nearest even.
    if to == "float64":
        return nearest
    error = exact - np.frompyfunc(int, 1, 1)(nearest)
    return round_to_odd(nearest, error.astype(np.float64))


@np.errstate(all="ignore")
def _round(floats, to):
    info, top = ml_dtypes.finfo(to), dtypes.largest(to)
    last_place = np.maximum(np.frexp(floats)[1] - 1, int(info.minexp)) - int(info.nmant)
    rounded = np.ldexp(np.rint(np.ldexp(floats, -last_place)), last_place)
    beyond = top if to == "float8_e4m3fn" else np.inf
    out = np.where(np.abs(rounded) > top, np.copysign(beyond, rounded), rounded).astype(to)
    dtypes.bits(out)[np.isnan(floats)] = QUIET_NAN[to]
    return out
