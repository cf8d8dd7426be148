"""ONNX's test data, which onnxruntime_perf_test reads: a `TensorProto` for each input and step."""

from pathlib import Path

from samefeed._dtypes import Array, from_numpy
from samefeed._errors import byte_count
from samefeed._export.batches import Batches
from samefeed._extras import require

ENTRIES = r"test_data_set_\d+(/input_\d+\.pb)?"
_MOST_BYTES = 2**31 - 2**16  # protobuf's limit, less room for the name and the shape


def is_folder(path: str) -> bool:
    return True


def write(batches: Batches, path: Path) -> None:
    for step, batch in enumerate(batches):
        folder = path / f"test_data_set_{step}"
        folder.mkdir()
        for index, (name, array) in enumerate(batch.items()):
            (folder / f"input_{index}.pb").write_bytes(_serialized(name, array))


def _serialized(name: str, array: Array) -> bytes:
    onnx = require("onnx")
    if array.nbytes > _MOST_BYTES:
        raise ValueError(
            f"field {name!r} has {byte_count(array.nbytes)} a step, and a TensorProto holds less "
            "than 2 GiB; use a smaller batch size, or another format"
        )
    # Older releases of `from_array` do not know ml_dtypes.
    if (number := from_numpy(array.dtype).onnx) is not None:
        tensor = onnx.TensorProto(
            name=name, data_type=number, dims=array.shape, raw_data=array.tobytes()
        )
    elif array.dtype.kind in "cU":
        # Old releases of onnx take strings only as objects.
        tensor = onnx.numpy_helper.from_array(
            array.astype(object) if array.dtype.kind == "U" else array, name
        )
    else:
        raise TypeError(f"field {name!r} is {array.dtype}, which ONNX lacks; use another format")
    serialized: bytes = tensor.SerializeToString()
    return serialized
