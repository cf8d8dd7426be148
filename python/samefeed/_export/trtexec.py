"""Raw files for trtexec's `--loadInputs`. They are numbered, and inputs.json has their names."""

import json
import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path

from samefeed._dtypes import from_numpy
from samefeed._export.batches import Batches

ENTRIES = r"step_\d+(/input_\d+\.bin|/inputs\.json)?"
_INDEX = "inputs.json"
# trtexec splits at every comma and counts the quotes, and neither can be escaped.
_UNSPEAKABLE = re.compile("[,']")


def is_folder(path: str) -> bool:
    return True


def write(batches: Batches, path: Path) -> None:
    for step, batch in enumerate(batches):
        folder = path / f"step_{step}"
        folder.mkdir()
        index = {}
        for number, (name, array) in enumerate(batch.items()):
            if from_numpy(array.dtype).code is None:
                kind = "string" if array.dtype.kind == "U" else array.dtype
                raise TypeError(
                    f"field {name!r} is {kind}, which TensorRT lacks; use another format"
                )
            file = f"input_{number}.bin"
            (folder / file).write_bytes(array.tobytes())
            index[name] = {"file": file, "dtype": array.dtype.name, "shape": array.shape}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def arguments(path: str, dynamic: Collection[str]) -> list[str]:
    """What makes trtexec load step 0 of the export at `path`. It wants no static input's shape."""
    folder = os.path.join(path, "step_0")
    index = json.loads(Path(folder, _INDEX).read_text())
    if _UNSPEAKABLE.search(folder):
        warnings.warn(
            f"trtexec takes no comma or quote in a path, so run it inside {folder!r}", stacklevel=2
        )
        folder = ""
    files, shapes = [], []
    for name, entry in index.items():
        if (spelled := _spelling(name, index)) is None:
            warnings.warn(
                f"trtexec takes no comma or quote in a name, so the argument leaves out {name!r} "
                f"({entry['file']}); rename that input in the model",
                stacklevel=2,
            )
            continue
        files.append(f"{_quoted(spelled, folder)}:{os.path.join(folder, entry['file'])}")
        if name in dynamic:
            shapes.append(f"{_quoted(spelled)}:{'x'.join(map(str, entry['shape']))}")
    flags = {"--loadInputs": files, "--shapes": shapes}
    return [f"{flag}={','.join(entries)}" for flag, entries in flags.items() if entries]


def _spelling(name: str, names: Collection[str]) -> str | None:
    """The name itself, or else a pattern with trtexec's one wildcard that fits no other input."""
    head, *rest = _UNSPEAKABLE.split(name)
    if not rest:
        return name
    tail = rest[-1]
    fitting = [each for each in names if each.startswith(head) and each.endswith(tail)]
    return f"{head}*{tail}" if fitting == [name] and "*" not in head else None


def _quoted(name: str, folder: str = "") -> str:
    """Unquoted, an entry is split at its last colon."""
    return f"'{name}'" if ":" in name + folder else name
