"""Tells a file's format by its content. A new format is one file and one line here."""

from pathlib import Path

from samefeed._formats.hdf5 import Hdf5Table
from samefeed._formats.npy_files import NpySamplesTable, NpyTable
from samefeed._formats.npz import NpzTable
from samefeed._formats.polygraphy_table import PolygraphyTable
from samefeed._formats.safetensors import SafetensorsTable
from samefeed._formats.table import Request, Table, head_of

# The surest signatures first: a safetensors file may begin with any byte, "{" included.
_FORMATS: dict[str, type[Table]] = {
    ".npy": NpyTable,
    ".npz": NpzTable,
    "safetensors": SafetensorsTable,
    "HDF5": Hdf5Table,
    "a folder of .npy files": NpySamplesTable,
    "Polygraphy's saved inputs": PolygraphyTable,
}


def open_table(
    path: Path, names: list[str] | None, chunk_bytes: int, hints: tuple[str, ...] = ()
) -> Table:
    folder = path.is_dir()
    if not folder and path.exists() and not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, which cannot seek; save it to a file")
    request = Request(path, b"" if folder else head_of(path)[0], names, chunk_bytes, hints)
    for kind in _FORMATS.values():
        if kind.recognizes(request):
            return kind(request)
    found = f"begins with {request.head[:16]!r}" if request.head else "is empty"
    raise ValueError(
        f"{path} {'holds no .npy or .json files' if folder else found}; the formats that can be "
        f"opened are {', '.join(_FORMATS)}"
    )
