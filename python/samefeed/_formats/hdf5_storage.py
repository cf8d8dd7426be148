"""The files that hold an HDF5 dataset's bytes. HDF5 reads what they lack as zeros, in silence."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from samefeed._extras import require
from samefeed._formats.versions import check_version, version_of


class _Holder(NamedTuple):
    name: str
    place: str | int  # a path, or HDF5's own descriptor
    size: int  # the least that it must have
    rows: range  # that depend on it


class Storage:
    def __init__(self, dataset: Any) -> None:
        file, rows = dataset.file, range(len(dataset))
        descriptor = file.id.get_vfd_handle()
        own = _Holder(file.filename, descriptor, os.fstat(descriptor).st_size, rows)
        self._holders = [own, *_others(dataset, rows, set())]
        self._versions = {holder.place: version_of(holder.place) for holder in self._holders}
        self.check(0, len(rows))

    def check(self, first: int, stop: int) -> None:
        for name, place, size, rows in self._holders:
            if rows.start >= stop or first >= rows.stop:
                continue
            found = version_of(place)
            if found[0] < size:
                raise OSError(f"{name} has {found[0]} of its {size} bytes; it is cut short")
            if found != self._versions[place]:
                check_version(name, place, self._versions[place])


def _others(dataset: Any, rows: range, above: set[tuple[str, str]]) -> Iterator[_Holder]:
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        if used := min(size, left):
            prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
            path = os.path.join(prefix, name)
            yield _Holder(path, path, offset + used, rows)
            left -= used
    if dataset.is_virtual and dataset.size:
        yield from _sources(dataset, rows, above)


def _sources(dataset: Any, rows: range, above: set[tuple[str, str]]) -> Iterator[_Holder]:
    h5py, plist = require("h5py"), dataset.id.get_create_plist()
    for index in range(plist.get_virtual_count()):
        names = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
        if any("%b" in name for name in names):
            continue  # a series, which is as long as the files that exist
        file_name, entry = (name.replace("%%", "%") for name in names)
        path = _source_path(dataset, file_name)
        key = (os.path.realpath(path), entry)
        if key in above:
            raise OSError(f"its source, {entry!r} in {path}, is made of itself")
        served = rows if above else _rows_in(plist.get_virtual_vspace(index), rows)
        yield _Holder(path, path, os.stat(path).st_size, served)
        if os.path.samefile(path, dataset.file.filename):
            yield from _others(_source(dataset.file, entry), served, above | {key})
        else:
            with h5py.File(path, "r") as file:
                yield from _others(_source(file, entry), served, above | {key})


def _source(file: Any, entry: str) -> Any:
    if not isinstance(source := file.get(entry), require("h5py").Dataset):
        raise OSError(f"its source, {entry!r} in {file.filename}, is missing or damaged")
    return source


def _rows_in(selection: Any, rows: range) -> range:
    try:
        bounds = selection.get_select_bounds()
    except (RuntimeError, ValueError):  # a selection without end
        return rows
    return range(bounds[0][0], bounds[1][0] + 1) if bounds else range(0)


def _source_path(dataset: Any, name: str) -> str:
    """Searches as HDF5 does."""
    own: str = dataset.file.filename
    if name == ".":
        return own
    if os.path.isabs(name):
        if os.path.isfile(name):
            return name
        name = os.path.basename(name)
    for folder in (
        *filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)),
        os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()) or os.path.dirname(own),
        os.path.dirname(own),
        os.getcwd(),
        os.path.dirname(os.path.realpath(own)),
    ):
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise OSError(f"its source file {name!r} is missing; put it beside {own}")
