"""Arranges a batch's tensors as the caller asked: tuples, lists and dicts of field names."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any


def names_in(structure: Any) -> Iterator[Any]:
    if isinstance(structure, Mapping):
        structure = list(structure.values())
    if isinstance(structure, tuple | list):
        for part in structure:
            yield from names_in(part)
    elif isinstance(structure, str | int):
        yield structure
    else:
        raise TypeError(f"structure must be made of names, tuples, lists and dicts: {structure!r}")


def arranger(structure: Any) -> Callable[[dict[Any, Any]], Any]:
    if isinstance(structure, Mapping):
        named = {key: arranger(part) for key, part in structure.items()}
        return lambda batch: {key: pick(batch) for key, pick in named.items()}
    if not isinstance(structure, tuple | list):
        return itemgetter(structure)
    kind = type(structure)
    if kind is tuple and len(structure) > 1 and all(isinstance(n, str | int) for n in structure):
        return itemgetter(*structure)
    build = getattr(kind, "_make", kind)
    picks = [arranger(part) for part in structure]
    return lambda batch: build([pick(batch) for pick in picks])
