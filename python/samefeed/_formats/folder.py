"""What a folder's .npy files are. Where their names leave a doubt, the caller must say."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Literal

from samefeed._formats.listing import files_in
from samefeed._formats.table import Request, head_of

_NUMBER = re.compile(r"[0-9]+")
_ANY_NUMBER = "/"  # which no file's name has
_SAVED_ARRAY = re.compile(rb'polygraphy_(class|encoded)|"(array|tensor)"\s*:\s*"(k05VTVBZ|UEsDB)')


def npy_role(request: Request) -> Literal["fields", "samples"] | None:
    """None if there are none, or if they only lie beside the data."""
    folder, names = request.path, set(request.names or ())
    stems = [path.stem for path in files_in(folder, ".npy")]
    if not stems:
        return None
    if (names and names <= set(stems)) or set(request.hints) & set(stems):
        return "fields"
    if names == {folder.name}:
        return "samples"
    if saved := next(filter(_has_saved_arrays, files_in(folder, ".json")), None):
        if names or request.hints:
            return None
        raise ValueError(
            f"{folder} holds both Polygraphy's saved inputs ({saved.name}) and .npy files "
            f"({stems[0]}.npy); name the inputs or the .npy files with fields=[...]"
        )
    series = _series(stems)
    if len(series) == 1 and (len(stems) > 1 or stems[0].isdigit()):
        return "samples"
    all_numbered = all(_ANY_NUMBER in pattern for pattern in series)
    if names or len(stems) == 1 or (len(series) == len(stems) and not all_numbered):
        return "fields"
    examples = list({_pattern(stem): stem for stem in stems}.values())
    raise ValueError(
        f"{folder} holds .npy files of several kinds, such as {examples[:4]}, which may be fields "
        f"or samples; name the fields with fields=[...], pass fields=[{folder.name!r}] to read "
        "them as the samples of one field, or give each kind a folder of its own"
    )


def sample_files(folder: Path) -> list[Path]:
    """Beside a numbered series, a file without a number is no sample."""
    paths = files_in(folder, ".npy")
    others = [path.name for path in paths if not _NUMBER.search(path.stem)]
    if not others or max(_series([path.stem for path in paths]).values()) == 1:
        return paths
    warnings.warn(
        f"{folder}: {others!r:.200} are left out, since its samples are numbered and they are not",
        stacklevel=5,
    )
    return [path for path in paths if _NUMBER.search(path.stem)]


def _pattern(stem: str) -> str:
    return _NUMBER.sub(_ANY_NUMBER, stem)


def _series(stems: list[str]) -> Counter[str]:
    return Counter(map(_pattern, stems))


def _has_saved_arrays(path: Path) -> bool:
    """Without zero bytes, ASCII reads the same in UTF-16 and UTF-32."""
    return _SAVED_ARRAY.search(head_of(path)[0].replace(b"\0", b"")) is not None
