"""Converts real data to a model's dtype. A float may round, but nothing wraps, clips or is cut."""

import numpy as np

from samefeed._dtypes import STRING, Array, DType, holds_magnitude, whole_range


def converted(array: Array, source: DType, dtype: DType, what: str) -> Array:
    if source == dtype:
        return array
    if dtype == STRING:
        return _strings(array, what)
    if source.kind == "f" and source.itemsize < 4:
        array = array.astype(np.float32)  # exact, and NumPy converts it to anything
    if (lost := _lost_value(array, source, dtype)) is not None:
        raise ValueError(
            f"{what} holds {lost}, which {dtype.name} cannot; check that it is the right field, "
            f"or save it as {dtype.name}"
        )
    return array.astype(dtype.numpy)


def _strings(array: Array, what: str) -> Array:
    try:
        return np.asarray(np.char.decode(array) if array.dtype.kind == "S" else array, object)
    except UnicodeDecodeError as error:
        raise ValueError(f"{what} holds {error.object!r:.80}, which is not UTF-8") from None


def _lost_value(array: Array, source: DType, dtype: DType) -> float | None:
    if array.size == 0 or (np.can_cast(array.dtype, dtype.numpy) and dtype.itemsize >= 4):
        return None
    if dtype.kind == "f":
        if source.kind == "f" and not np.isfinite(array).all():
            array = array[np.isfinite(array)]  # NaN and infinity are the data's own
        ends = (array.min(initial=0).item(), array.max(initial=0).item())
        return next((end for end in ends if not holds_magnitude(dtype, abs(end))), None)
    if source.kind == "f" and (fractions := array[array != np.trunc(array)]).size:
        return float(fractions[0])
    # As Python numbers, which compare exactly.
    low, high = whole_range(dtype)
    ends = (array.min().item(), array.max().item())
    return next((end for end in ends if not low <= end <= high), None)
