"""One tensor as `torch.save` writes it, read without torch.

Its pickle is never loaded. The opcodes are read as a description: a global stays a name, and a
call stays a record of its arguments.
"""

import pickletools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from samefeed._dtypes import Array, numpy_dtype
from samefeed._formats.npy import is_shape
from samefeed._formats.small_zip import SmallZip

MAX_PICKLE_BYTES = 4096

_STORAGES = {
    "torch BoolStorage": "bool",
    "torch ByteStorage": "uint8",
    "torch CharStorage": "int8",
    "torch ShortStorage": "int16",
    "torch IntStorage": "int32",
    "torch LongStorage": "int64",
    "torch HalfStorage": "float16",
    "torch BFloat16Storage": "bfloat16",
    "torch FloatStorage": "float32",
    "torch DoubleStorage": "float64",
    "torch ComplexFloatStorage": "complex64",
    "torch ComplexDoubleStorage": "complex128",
}
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_NEWER_DTYPES = {f"torch {name}": name for name in ("uint16", "uint32", "uint64", *_FLOAT8)}
_UNTYPED = "torch.storage UntypedStorage"
_REBUILD_TYPED = "torch._utils _rebuild_tensor_v2"
_REBUILD_UNTYPED = "torch._utils _rebuild_tensor_v3"
_HOOKS = "collections OrderedDict"
_KNOWN = {*_STORAGES, *_NEWER_DTYPES, _UNTYPED, _REBUILD_TYPED, _REBUILD_UNTYPED, _HOOKS}

_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE")
_NOT_A_TENSOR = "its pickle does not describe a plain dense tensor"


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(frozen=True)
class _Call:
    function: object
    arguments: object


def saved_tensor(data: Array) -> Array:
    """A strided view of the saved storage, in native byte order."""
    archive = SmallZip(data)
    folder = archive.names[0].partition("/")[0] if archive.names else "archive"
    name, key, offset, shape, strides = _tensor_in(_described(archive.read(f"{folder}/data.pkl")))
    dtype = numpy_dtype(name)
    stored = archive.read(f"{folder}/data/{key}")
    storage = np.frombuffer(stored, dtype, len(stored) // dtype.itemsize)

    marker = f"{folder}/byteorder"
    order = archive.read(marker) if marker in archive.names else b"little"
    if order not in (b"little", b"big"):
        raise ValueError(f"its byte order is {order[:20]!r}; it is damaged")
    if order.decode() != sys.byteorder:
        word = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        storage = storage.view(f"u{word}").byteswap().view(dtype)
    return _strided(storage, offset, shape, strides)


def _strided(storage: Array, offset: int, shape: Any, strides: Any) -> Array:
    if not (is_shape(shape, storage.itemsize) and len(strides) == len(shape)):
        raise ValueError("its tensor has an impossible shape; it is damaged")
    if not all(type(number) is int and number >= 0 for number in (offset, *strides)):
        raise ValueError("its tensor has impossible strides; it is damaged")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    axes = list(zip(shape, strides, strict=True))
    needed = offset + sum((size - 1) * stride for size, stride in axes) + 1
    if needed > storage.size:
        raise ValueError(
            f"its tensor claims {needed} elements of a storage of {storage.size}; it is truncated "
            "or damaged"
        )
    steps = [stride * storage.itemsize if size > 1 else 0 for size, stride in axes]
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps
    )


def _tensor_in(described: object) -> tuple[str, str, int, object, object]:
    """The dtype, the storage's member, and the offset, shape and strides in elements."""
    match described:
        case _Call(
            _Global(function),
            (("storage", _Global(kind), str(key), _, _), int(offset), shape, tuple(strides), *rest),
        ):
            match rest:  # after requires_grad and the hooks
                case [_, _] if function == _REBUILD_TYPED and kind in _STORAGES:
                    return _STORAGES[kind], key, offset, shape, strides
                case [_, _, _Global(dtype)] if function == _REBUILD_UNTYPED and kind == _UNTYPED:
                    if dtype in _NEWER_DTYPES:
                        return _NEWER_DTYPES[dtype], key, offset, shape, strides
    raise ValueError(_NOT_A_TENSOR)


def _described(pickled: bytes) -> object:
    if len(pickled) > MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle has {len(pickled)} bytes; the limit is {MAX_PICKLE_BYTES}")
    try:
        steps = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(pickled)]
    except ValueError as error:
        raise ValueError(f"its pickle is damaged ({error!s:.120})") from None
    try:
        return _follow(steps)
    except LookupError:
        raise ValueError(_NOT_A_TENSOR) from None


def _follow(steps: list[tuple[str, Any]]) -> object:
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[int, object] = {}
    for opcode, argument in steps:
        if opcode in _LITERALS:
            stack.append(argument)
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode == "GLOBAL":
            stack.append(_known_global(argument))
        elif opcode == "MARK":
            marks.append(len(stack))
        elif opcode.startswith("TUPLE"):
            start = marks.pop() if opcode == "TUPLE" else -int(opcode[-1])
            stack[start:] = [tuple(stack[start:])]
        elif opcode == "REDUCE":
            stack[-2:] = [_Call(stack[-2], stack[-1])]
        elif opcode == "BINPUT":
            memo[argument] = stack[-1]
        elif opcode == "BINGET":
            stack.append(memo[argument])
        elif opcode not in ("PROTO", "BINPERSID", "STOP"):  # a storage stays its persistent id
            raise ValueError(f"{_NOT_A_TENSOR}: it has the opcode {opcode}")
    return stack[-1]


def _known_global(name: str) -> _Global:
    if name not in _KNOWN:
        raise ValueError(f"{_NOT_A_TENSOR}: it names {name.replace(' ', '.')!r:.80}")
    return _Global(name)
