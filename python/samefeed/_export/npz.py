"""One .npz file with an array for each field. A row is a sample, or else a whole step."""

import shutil
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from samefeed._dtypes import Array, from_numpy
from samefeed._export.batches import Batch, Batches

ENTRIES = ""


class _Column(NamedTuple):
    dtype: np.dtype[Any]
    row: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.row)}"


def is_folder(path: str) -> bool:
    return False


def write(batches: Batches, path: Path) -> None:
    # A zip's members are written one after another, so each field waits in a file of its own.
    spools: dict[str, Path] = {}
    widest: dict[str, np.dtype[Any]] = {}  # of each field of strings
    rows = 0
    for step, batch in enumerate(batches):
        if step == 0:
            _check_names(batch)
            spools = {name: path.with_name(str(index)) for index, name in enumerate(batch)}
            lengths = {array.shape[:1] for array in batch.values()}
            joined = batches.batched and len(lengths) == 1 and lengths != {()}
        table = batch if joined else {name: array[None] for name, array in batch.items()}
        found = {name: _column(array) for name, array in table.items()}
        if step == 0:
            columns = found
            _warn_of_widening(columns)
        if found != columns or len({array.shape[:1] for array in table.values()}) > 1:
            raise ValueError(
                f"an npz file needs rows of one shape, but step 0 has {columns} and step {step} "
                f"has {found}; use last='drop' for a short last batch, or another format"
            )
        rows += max(map(len, table.values()), default=0)
        for name, array in table.items():
            with spools[name].open("ab") as spool:
                if array.dtype.kind == "U":
                    widest[name] = np.promote_types(widest.get(name, array.dtype), array.dtype)
                    np.save(spool, array)
                else:
                    spool.write(_raw(array))

    with zipfile.ZipFile(path, "w") as archive:
        for name, file in spools.items():
            dtype = widest.get(name, columns[name].dtype)
            _add_member(archive, name, columns[name]._replace(dtype=dtype), rows, file)
            file.unlink()


def _column(array: Array) -> _Column:
    """Strings may have another width at each step."""
    return _Column(np.dtype(str) if array.dtype.kind == "U" else array.dtype, array.shape[1:])


def _add_member(
    archive: zipfile.ZipFile, name: str, column: _Column, rows: int, data: Path
) -> None:
    descr = npy.dtype_to_descr(_stored(column.dtype))
    header = {"descr": descr, "fortran_order": False, "shape": (rows, *column.row)}
    info = zipfile.ZipInfo(f"{name}.npy")  # undated, so that equal batches give equal files
    with archive.open(info, "w", force_zip64=True) as member, data.open("rb") as spool:
        npy.write_array_header_1_0(member, header)
        if column.dtype.kind != "U":
            shutil.copyfileobj(spool, member, 1 << 20)
            return
        while spool.peek(1):
            member.write(np.load(spool).astype(column.dtype).tobytes())


def _stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 holds every value of the floats that .npy cannot name."""
    foreign = from_numpy(dtype).kind == "f" and not issubclass(dtype.type, np.floating)
    return np.dtype(np.float32) if foreign else dtype


def _raw(array: Array) -> bytes:
    return array.astype(_stored(array.dtype), copy=False).tobytes()


def _warn_of_widening(columns: dict[str, _Column]) -> None:
    for name, (dtype, _) in columns.items():
        if _stored(dtype) != dtype:
            warnings.warn(
                f"npz has no {dtype.name}, so {name!r} is saved as float32, with the same values",
                stacklevel=5,
            )


def _check_names(batch: Batch) -> None:
    for name in batch:
        if "\0" in name or f"{name}.npy" in batch:
            raise ValueError(
                f"NumPy could not tell {name!r} from another name in an npz file; rename the "
                "field, or use another format"
            )
