"""Reads the names that authors and exporters give to tensors and dimensions."""

import re


def words_of(name: str) -> str:
    """Spell a name as lower-case words: "bert/inputMask_1:0" is "bert input mask"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
