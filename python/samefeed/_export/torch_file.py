"""What `torch.save` writes for one tensor, without torch, for the dtypes that .npy cannot name."""

import pickle
import struct
import sys
import zipfile
from math import prod
from typing import BinaryIO

from samefeed._dtypes import Array

DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def save(file: BinaryIO, array: Array) -> None:
    members = {
        "data.pkl": _pickled(array),
        "byteorder": sys.byteorder.encode(),
        "data/0": array.tobytes(),
        "version": b"3\n",
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)


def _pickled(array: Array) -> bytes:
    """Opcode by opcode, since `pickle` imports every name that it writes."""
    if array.dtype.name == "bfloat16":
        rebuild, storage_type, dtype = "_rebuild_tensor_v2", _name("torch", "BFloat16Storage"), b""
    else:  # an untyped storage counts bytes, which here are elements
        rebuild, storage_type = "_rebuild_tensor_v3", _name("torch.storage", "UntypedStorage")
        dtype = _name("torch", array.dtype.name)
    storage = _tuple(_text("storage"), storage_type, _text("0"), _text("cpu"), _int(array.size))
    strides = (prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
    no_hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(
        storage + pickle.BINPERSID,
        _int(0),  # offset
        _tuple(*map(_int, array.shape)),
        _tuple(*map(_int, strides)),
        pickle.NEWFALSE,  # requires_grad
        no_hooks,
        dtype,
    )
    call = _name("torch._utils", rebuild) + arguments + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _int(number: int) -> bytes:
    if number < 2**31:
        return pickle.BININT + struct.pack("<i", number)
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
