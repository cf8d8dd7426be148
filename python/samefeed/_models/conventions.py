"""What the names of dimensions usually mean, for all that the graph does not say."""

from __future__ import annotations

import enum
import re

from samefeed._models.names import words_of
from samefeed._models.signature import Dim, Unnamed


class Role(enum.Enum):
    """What a dynamic dimension counts."""

    BATCH = enum.auto()
    CHANNELS = enum.auto()
    PIXELS = enum.auto()
    TOKENS = enum.auto()


# Each pattern is searched for in a name's words, and the first that matches decides.
_ROLES = {
    r"\bbatch|^(b|bs|bsz)$": Role.BATCH,
    r"\bchannels?\b": Role.CHANNELS,
    r"\b(height|width)\b|\b[hw]$": Role.PIXELS,
    r"\b(seq|seqlen|sequence|len|length|tokens?|time|timesteps|frames)\b|^[lt]$": Role.TOKENS,
}
# Names that tf2onnx, Paddle2ONNX and PyTorch make up when the author gave none.
_GENERATED = re.compile(r"(unk__|.*DynamicDimension\.|.*_dynamic_axes_|.*_dim_?|[su])\d+")


def role(dim: Dim) -> Role | None:
    """Return what a dimension counts, if its name tells."""
    if not isinstance(dim, str) or is_anonymous(dim):
        return None
    words = words_of(dim)
    return next((found for pattern, found in _ROLES.items() if re.search(pattern, words)), None)


def is_anonymous(dim: Dim) -> bool:
    """Tell whether a dimension is dynamic, with no name that a person chose."""
    return isinstance(dim, Unnamed) or (isinstance(dim, str) and bool(_GENERATED.fullmatch(dim)))
