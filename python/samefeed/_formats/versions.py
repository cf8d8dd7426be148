"""Notices a file that changes while it is open, since what was read of its layout is then stale."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# By its descriptor, a file that has been replaced or deleted is still the same one.
Place = Path | str | int
Version = tuple[int, int, int]  # size, time of the last write, inode


def version_of(place: Place) -> Version:
    status = os.stat(place)
    return status.st_size, status.st_mtime_ns, status.st_ino


def check_version(name: Path | str, place: Place, version: Version) -> None:
    if (found := version_of(place)) == version:
        return
    if found[0] < version[0] and found[2] == version[2]:
        raise OSError(
            f"{name} was cut from {version[0]} to {found[0]} bytes while it was open; open it "
            "again once it is whole"
        )
    raise OSError(f"{name} has changed since it was opened; open it anew")


@contextmanager
def unchanged(path: Path, version: Version) -> Iterator[None]:
    """Checks after the read, so that a change during it counts, and explains its failure."""
    try:
        yield
    finally:
        check_version(path, path, version)
