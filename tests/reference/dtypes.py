"""The fifteen dtypes."""

import ml_dtypes
import numpy as np

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NARROW_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16")
FLOATS = (*NARROW_FLOATS, "float32", "float64")
ALL = ("bool", *INTEGERS, *FLOATS)


def bits(values):
    """The same memory, as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def every_value(dtype):
    """Each bit pattern of a dtype of 16 bits or fewer."""
    size = np.dtype(dtype).itemsize
    return np.arange(2 if dtype == "bool" else 256**size).astype(f"u{size}").view(dtype)


def widened(floats):
    """The same numbers in float64, which holds them all."""
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return floats.astype(np.float64)


def finite_values(dtype):
    """The distinct finite values of a narrow float, ascending, as float64."""
    values = widened(every_value(dtype))
    return np.unique(values[np.isfinite(values)])


def largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def whole_range(dtype):
    """The ends of the widest range in which the dtype holds every whole number."""
    if dtype == "bool":
        return 0, 1
    if dtype in INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    end = 2 ** (int(ml_dtypes.finfo(dtype).nmant) + 1)
    return -end, end
