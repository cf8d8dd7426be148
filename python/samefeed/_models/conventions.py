"""What the names of inputs and dimensions usually mean, for all that the graph does not say."""

from __future__ import annotations

import enum
import re

from samefeed._models.signature import Dim, Input, Unnamed
from samefeed._values import Constant, Values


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


def usual_values(source: Input) -> tuple[Values, str] | None:
    """Return the values that an input of this name usually has, and what it was taken for."""
    words = _words(source.name)
    # PyTorch's key padding masks mark what to ignore, and ignoring everything gives NaN.
    if re.search(r"\bkey padding mask$", words):
        return Constant(0), "a padding mask: nothing is padding"
    if re.search(r"\b(attention|attn) ?masks?\b", words) or (
        re.search(r"\bmasks?$", words) and not _could_be_picture(source)
    ):
        return Constant(1), "an attention mask: every token counts"
    if source.dtype.kind != "f" and re.search(r"\btoken types?\b|\b(type|segment) ids?$", words):
        return Constant(0), "token types: one segment"
    return None


def role(dim: Dim) -> Role | None:
    """Return what a dimension counts, if its name tells."""
    if not isinstance(dim, str) or is_anonymous(dim):
        return None
    words = _words(dim)
    return next((found for pattern, found in _ROLES.items() if re.search(pattern, words)), None)


def is_anonymous(dim: Dim) -> bool:
    """Tell whether a dimension is dynamic, with no name that a person chose."""
    return isinstance(dim, Unnamed) or (isinstance(dim, str) and bool(_GENERATED.fullmatch(dim)))


def _could_be_picture(source: Input) -> bool:
    return source.dtype.kind == "f" and len(source.dims or ()) >= 4


def _words(name: str) -> str:
    """Spell a name as lower-case words: "bert/inputMask_1:0" is "bert input mask"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
