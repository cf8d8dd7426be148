"""A .npy file, or a folder of them with one for each field or one for each sample."""

from collections.abc import Mapping
from pathlib import Path

from samefeed._dtypes import Array
from samefeed._formats.listing import files_in
from samefeed._formats.npy import MAGIC, npy_array, npy_header
from samefeed._formats.samples import SampleTable
from samefeed._formats.table import Mapped, MappedFile, Request, Table, head_of


class NpyTable(Table):
    """Each file is a field, named after it."""

    @staticmethod
    def recognizes(request: Request) -> bool:
        if request.path.is_dir():
            return _holds_fields(request)
        return request.head.startswith(MAGIC)

    def __init__(self, request: Request) -> None:
        paths = files_in(request.path, ".npy") if request.path.is_dir() else [request.path]
        self._paths = {path.stem: path for path in paths}
        if request.names and set(request.names) <= set(self._paths):
            self._paths = {name: self._paths[name] for name in request.names}
        self._headers = {n: npy_header(*head_of(p), str(p)) for n, p in self._paths.items()}
        self.shapes = {name: header.shape for name, header in self._headers.items()}

    def column(self, name: str) -> Mapped:
        path, header = self._paths[name], self._headers[name]
        return MappedFile(path).column(
            str(path), header.offset, header.shape, header.dtype, header.fortran_order
        )


def _holds_fields(request: Request) -> bool:
    """Samples are numbered and fields are not, unless the names that are asked for say so."""
    stems = {path.stem for path in files_in(request.path, ".npy")}
    if request.names and set(request.names) <= stems:
        return True
    if request.names and set(request.names) == {request.path.name}:
        return False
    return not all(any(letter.isdigit() for letter in stem) for stem in stems)


class NpySamplesTable(SampleTable):
    """Each file is a row of one field, named after the folder."""

    @staticmethod
    def recognizes(request: Request) -> bool:
        return request.path.is_dir() and bool(files_in(request.path, ".npy"))

    def __init__(self, request: Request) -> None:
        self._name = request.path.name
        self._paths: list[Path] = files_in(request.path, ".npy")
        self.describe(len(self._paths))

    def sample(self, row: int) -> Mapping[str, Array]:
        return {self._name: npy_array(self._paths[row].read_bytes(), self.place_of(row))}

    def place_of(self, row: int) -> str:
        return str(self._paths[row])
