"""The files of a folder, in the order that a person would count them."""

import os
import re
from pathlib import Path

_NUMBER = re.compile(r"([0-9]+)")


def files_in(folder: str | os.PathLike[str], suffix: str) -> list[Path]:
    """Those that end in `suffix`, in any case, and are not hidden. `b_9` comes before `b_10`."""
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if entry.name.lower().endswith(suffix.lower())
            and not entry.name.startswith(".")
            and not entry.is_dir()
        ]
    names.sort(key=lambda name: (_counted(name[: len(name) - len(suffix)]), name))
    return [Path(folder, name) for name in names]


def _counted(stem: str) -> list[str | int]:
    """Text and numbers take turns, so two such lists always compare."""
    return [int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(stem))]
