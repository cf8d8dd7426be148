"""One input of a Polygraphy file: a NumPy, torch or legacy entry, or plain JSON numbers."""

from contextlib import suppress
from typing import Any

import numpy as np

from samefeed._dtypes import Array
from samefeed._formats import npy, small_zip
from samefeed._formats.base64_text import from_base64
from samefeed._formats.torch_save import saved_tensor

_TAG, _LEGACY_TAG = "polygraphy_class", "__polygraphy_encoded_"
_PAYLOAD_OF = {"ndarray": "array", "Tensor": "tensor"}
_EXACT_IN_FLOAT = 2.0**53
_LATIN_1_STARTS = (npy.MAGIC.decode("latin-1"), small_zip.MAGIC.decode("latin-1"))


def tag_of(members: dict[str, Any]) -> str | None:
    """The class that Polygraphy saved as this JSON object."""
    if _TAG in members:
        return str(members[_TAG])
    return next((k.removeprefix(_LEGACY_TAG) for k in members if k.startswith(_LEGACY_TAG)), None)


def entry_array(entry: Any) -> Array:
    """In the layout and byte order that were saved. It may be read-only, and may repeat data."""
    if not isinstance(entry, dict):
        return _plain(entry)
    tag = tag_of(entry)
    if tag not in _PAYLOAD_OF:
        found = f"no {_TAG!r} tag" if tag is None else f"the unknown tag {tag!r:.80}"
        raise ValueError(f"it has {found}; an input is an 'ndarray', a 'Tensor' or plain numbers")
    text = entry.get(_PAYLOAD_OF[tag])
    if not isinstance(text, str):
        raise ValueError(f"its {_PAYLOAD_OF[tag]!r} text is missing; it is damaged")
    data = _from_latin_1(text) if text.startswith(_LATIN_1_STARTS) else from_base64(text)
    if tag == "Tensor":
        return saved_tensor(data)
    if data[:4].tobytes() != small_zip.MAGIC:
        return npy.npy_array(data, "its array")
    archive = small_zip.SmallZip(data)
    return npy.npy_array(archive.read(next(iter(archive.names), "arr_0.npy")), "its array")


def _from_latin_1(text: str) -> Array:
    try:
        return np.frombuffer(text.encode("latin-1"), np.uint8)
    except UnicodeEncodeError as error:
        raise ValueError(f"its latin-1 text is damaged at character {error.start}") from None


def _plain(value: Any) -> Array:
    # Checked first, since NumPy would widen every element to the longest string among them.
    if not _only_numbers(value):
        raise ValueError("it is neither a saved array nor plain numbers: it has text or null in it")
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError("its lists have unequal lengths; pad them") from None
    if array.dtype.hasobject:
        raise ValueError("it has a whole number that does not fit in 64 bits")
    if array.dtype.kind == "f" and (np.abs(array) >= _EXACT_IN_FLOAT).any():
        numbers = np.array(value, object).ravel().tolist()
        if not any(isinstance(number, float) for number in numbers):
            if min(numbers) < 0:
                raise ValueError("its whole numbers fit neither int64 nor uint64")
            return np.array(value, np.uint64)
        if any(isinstance(number, int) and float(number) != number for number in numbers):
            raise ValueError("it has fractions, and a whole number that float64 would round")
    return array


class PlainDtypes:
    """JSON does not tell 1 from 1.0, so an input of plain numbers gets one dtype for all feeds."""

    def __init__(self) -> None:
        self._kinds: dict[str, set[str]] = {}

    def note(self, entries: dict[str, Any]) -> None:
        for name, entry in entries.items():
            with suppress(ValueError):  # raised when its feed is read
                kind = "saved" if isinstance(entry, dict) else _plain(entry).dtype.kind
                self._kinds.setdefault(name, set()).add(kind)

    def widened(self, name: str, array: Array) -> Array:
        """As it is if a value would change."""
        kinds = self._kinds[name]
        if len(kinds) == 1 or "saved" in kinds:
            return array
        wide = array.astype("f8" if "f" in kinds else "u8" if "u" in kinds else "i8")
        return wide if array.dtype == wide.dtype or wide.tolist() == array.tolist() else array


def _only_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return isinstance(value, int | float)
    return set(map(type, value)) <= {bool, int, float} or all(map(_only_numbers, value))
