"""Base64, decoded by NumPy: twice as fast as `binascii`, and other threads run meanwhile."""

import binascii
import string
from functools import cache

import numpy as np

from samefeed._dtypes import Array

_ALPHABET = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_FOREIGN = 1 << 12
_PIECE = 128 << 10  # characters; the temporaries stay in the cache
_SHORT = 16 << 10  # below this, NumPy's calls cost more than they save


def from_base64(text: str) -> Array:
    """Writable bytes. The text must be padded, in the standard alphabet, and unbroken."""
    if len(text) % 4:
        raise ValueError(f"its base64 text is damaged: {len(text)} characters is no multiple of 4")
    data = np.empty(len(text) // 4 * 3 - text[-2:].count("="), np.uint8)
    body = len(text) - 4 if len(text) >= _SHORT else 0  # has no padding
    try:
        for start in range(0, body, _PIECE):
            stop = min(start + _PIECE, body)
            _decode_into(data[start // 4 * 3 : stop // 4 * 3], text[start:stop].encode("ascii"))
        # This decoder skips foreign characters, but then its result is too short to assign.
        data.data[body // 4 * 3 :] = binascii.a2b_base64(text[body:])
    except ValueError:
        raise ValueError("its base64 text is damaged: it has a foreign character") from None
    return data


def _decode_into(out: Array, text: bytes) -> None:
    halves = _bits_of_pair().take(np.frombuffer(text, "<u2"), mode="wrap")
    if halves.max() >= _FOREIGN:
        raise ValueError
    both = halves.view("<u4")
    group = both << 20 | both >> 16 << 8  # three bytes, at the top
    np.ndarray(len(group), ">u2", out, strides=(3,))[:] = group >> 16
    out[2::3] = group >> 8


@cache
def _bits_of_pair() -> Array:
    """The 12 bits of each two characters, by the little-endian number that they spell."""
    table = np.full((256, 256), _FOREIGN, "<u2")
    codes, bits = np.frombuffer(_ALPHABET, np.uint8), np.arange(64)
    table[codes[:, None], codes] = bits << 6 | bits[:, None]
    return table.ravel()
