"""Reads metadata and ranges, which callers edit in place, into plain tuples.

It runs for every item. Fields are worked out from a snapshot alone, so equal snapshots may share a
feed. The caller's own objects would not do as a key: `np.dtype("float64") == None`, and
`np.float32(0.1) == 0.1`.
"""

import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

Dims = tuple[int | str | None, ...]
Entry = tuple[str | None, Dims | None, Dims | None]  # dtype, shape, the shape's min or else max
Metadata = tuple[tuple[str, Entry], ...]
Pair = tuple[float | None, float | None]  # whole bounds stay ints, for 64-bit dtypes
Ranges = tuple[tuple[str, Pair], ...]

STRING = "string"
_OUR_NAMES = {"float8e4m3fn": "float8_e4m3fn", "float8e5m2": "float8_e5m2"}
_NUMPY_SPELLINGS = (np.dtype, type, str)


def read_metadata(metadata: Any) -> Metadata:
    if metadata is None:
        return ()
    if not hasattr(metadata, "items"):
        raise TypeError(f"metadata must map names to (dtype, shape), not be {metadata!r:.80}")
    entries = []
    for name, entry in metadata.items():
        try:
            dtype, shape = entry
            limit = getattr(shape, "min", None)
            if limit is None:
                limit = getattr(shape, "max", None)
            limit = None if callable(limit) else _dims(limit)  # an array's `min` is a method
            entries.append((name, (_dtype_name(dtype), _dims(shape), limit)))
        except (TypeError, ValueError):
            raise TypeError(
                f"the metadata of input {name!r} must be (dtype, shape), such as "
                f"('float32', (1, 3)), not {entry!r:.80}"
            ) from None
    return tuple(entries)


def _dims(shape: Any) -> Dims | None:
    if shape is None:
        return None
    if isinstance(shape, str):
        raise TypeError
    return tuple([size if type(size) is int else _dim(size) for size in shape])


def _dim(size: Any) -> int | str | None:
    if size is None or isinstance(size, str):
        return size
    return operator.index(size) if hasattr(size, "__index__") else None


def _dtype_name(dtype: Any) -> str | None:
    """Not checked, since an override may yet replace it."""
    if dtype is None:
        return None
    if isinstance(dtype, _NUMPY_SPELLINGS):
        name = _numpy_name(dtype)
    else:
        name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    return _OUR_NAMES.get(name, name)


@lru_cache(maxsize=256, typed=True)  # NumPy takes microseconds to spell a name
def _numpy_name(dtype: Any) -> str:
    try:
        name = str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return str(dtype)
    return STRING if re.fullmatch(r"str\d*|object", name) else name


def read_ranges(val_range: Any) -> Ranges:
    """A single pair is filed under "", which stands for every input."""
    if type(val_range) is not tuple and isinstance(val_range, Mapping):
        return tuple([(name, read_pair(pair)) for name, pair in val_range.items()])
    return (("", read_pair(val_range)),)


def read_pair(pair: Any) -> Pair:
    if pair is None:
        return None, None
    try:
        low, high = pair
        return _bound(low), _bound(high)
    except (TypeError, ValueError):
        raise TypeError(
            f"val_range takes pairs of numbers, such as (0, 1) or {{'x': (0, 1)}}, not {pair!r:.80}"
        ) from None


def _bound(bound: Any) -> float | None:
    if bound is None or type(bound) is int:
        return bound
    if type(bound) is not float:
        if isinstance(bound, str | bytes):
            raise TypeError
        with suppress(TypeError):
            return operator.index(bound)
    return float(bound) + 0.0  # -0.0 equals 0.0, so it must give the same bytes
