"""Element types, and their names in NumPy, ONNX and DLPack."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samefeed import _core
from samefeed._errors import unknown_name

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class DType:
    name: str
    spelling: str | np.dtype[Any]  # of `numpy`
    kind: str  # "b", "i", "u" or "f"; NumPy's letter for a dtype that is only copied
    itemsize: int
    code: int | None = None  # the native core's; None for a dtype that is only copied
    onnx: int | None = None
    dlpack: int | None = None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.spelling) if isinstance(self.spelling, str) else self.spelling

    @property
    def number(self) -> int:
        """`code`, for a dtype that is known to have one."""
        assert self.code is not None
        return self.code


def _is_foreign(name: str) -> bool:
    return name.startswith(("bfloat16", "float8_"))


def _ml_dtypes() -> Any:
    """Loaded on first use: its release 0.7.0 takes a second or more to import."""
    import ml_dtypes

    return ml_dtypes


def numpy_dtype(name: str) -> np.dtype[Any]:
    """By its name in NumPy or in ml_dtypes."""
    dtype: np.dtype[Any] = np.dtype(getattr(_ml_dtypes(), name) if _is_foreign(name) else name)
    return dtype


# Each dtype of csrc/core/dtype.h, with its number in ONNX and its type code in DLPack.
_ONNX_AND_DLPACK = {
    "bool": (9, 6),
    "int8": (3, 0),
    "int16": (5, 0),
    "int32": (6, 0),
    "int64": (7, 0),
    "uint8": (2, 1),
    "uint16": (4, 1),
    "uint32": (12, 1),
    "uint64": (13, 1),
    "float16": (10, 2),
    "bfloat16": (16, 4),
    "float8_e4m3fn": (17, 10),
    "float8_e5m2": (19, 12),
    "float32": (1, 2),
    "float64": (11, 2),
}
DTYPES = {
    name: DType(name, name, kind, itemsize, code, *_ONNX_AND_DLPACK[name])
    for code, (name, kind, itemsize) in enumerate(_core.DTYPES)
}
# Not among DTYPES, which the native core makes: strings are Python objects, and stay on the host.
STRING = DType("string", "object", "O", np.dtype(object).itemsize, onnx=8)
_COMPLEX = [DType(f"complex{8 * n}", f"complex{8 * n}", "c", n, dlpack=5) for n in (8, 16)]
_NUMBERS = (*DTYPES.values(), *_COMPLEX)
_BY_NUMPY = {dtype.numpy: dtype for dtype in _NUMBERS if not _is_foreign(dtype.name)}
_BY_ONNX = {dtype.onnx: dtype for dtype in (*DTYPES.values(), STRING)}
_BY_DLPACK = {(dtype.dlpack, 8 * dtype.itemsize): dtype for dtype in _NUMBERS}


def resolve(dtype: Any) -> DType:
    """A dtype that values can be made in, from its name or a NumPy, torch or ml_dtypes dtype."""
    name = str(dtype).removeprefix("torch.")
    if name == "float":  # NumPy and torch disagree on it
        raise ValueError("the dtype 'float' is ambiguous; use 'float32' or 'float64'")
    if name not in DTYPES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            if not isinstance(dtype, str) and not str(dtype).startswith("torch."):
                raise TypeError(f"{dtype!r} is not a dtype; use a name such as 'float32'") from None
    if name not in DTYPES:
        raise unknown_name("dtype", name, DTYPES)
    if _is_foreign(name):
        _ml_dtypes()  # from now on NumPy knows the name too, as in np.empty(3, field.dtype)
    return DTYPES[name]


def means_string(dtype: Any) -> bool:
    if isinstance(dtype, str):
        return dtype in ("string", "str")
    return dtype is str or dtype is np.str_


def field_dtype(dtype: Any) -> DType:
    """What `resolve` takes, or strings."""
    return STRING if means_string(dtype) else resolve(dtype)


def native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """Any NumPy dtype, in native byte order."""
    native = native_order(dtype)
    known = _BY_NUMPY.get(native) or DTYPES.get(native.type.__name__)  # `.name` is slow
    return known or DType(str(native), native, native.kind, native.itemsize)


def from_onnx(number: int) -> DType | None:
    return _BY_ONNX.get(number)


def from_dlpack(code: int, bits: int) -> DType:
    if (code, bits) not in _BY_DLPACK:
        raise TypeError(f"its DLPack dtype (code {code}, {bits} bits) is not supported")
    return _BY_DLPACK[code, bits]


@cache
def _float_info(dtype: DType) -> Any:
    finfo: Any = _ml_dtypes().finfo if _is_foreign(dtype.name) else np.finfo
    return finfo(dtype.numpy)


def whole_range(dtype: DType) -> tuple[int, int]:
    """The widest range in which the dtype holds every whole number."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        highest = 2 << int(_float_info(dtype).nmant)
        return -highest, highest
    info = np.iinfo(dtype.numpy)
    return int(info.min), int(info.max)


def largest(dtype: DType) -> float:
    return float(_float_info(dtype).max)


@cache
def _overflow_margin(name: str) -> tuple[float, float]:
    """A float dtype's largest value, and half of the step after it."""
    info = _float_info(DTYPES[name])
    return float(info.max), 2.0 ** (int(info.maxexp) - 2 - int(info.nmant))


def holds_magnitude(dtype: DType, magnitude: float) -> bool:
    """Whether `magnitude` rounds to one of a float dtype's finite values."""
    most, half_step = _overflow_margin(dtype.name)
    return magnitude - most < half_step
