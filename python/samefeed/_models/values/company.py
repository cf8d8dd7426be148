"""What an input's fellow inputs say about it: the sequence, the past or the picture it is for."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from samefeed._models.conventions import SAMPLE_RATE, Role, is_for_encoder, role
from samefeed._models.names import words_of
from samefeed._models.signature import Dynamic, Input

_STATE = r"\b(past|cached?|kv|states?|hidden|mems?)\b|^[hc]( in)?$"


@dataclass(frozen=True)
class Company:
    """All inputs with their whole shapes. Each answer is worked out once, for all that ask."""

    inputs: Mapping[str, Input]
    shapes: Mapping[str, tuple[int, ...]]
    caches: Mapping[str, Dynamic]  # The inputs that the model appends to, and along what.
    boundaries: Collection[str]  # The inputs that say where packed sequences start and end.

    @cached_property
    def words(self) -> dict[str, str]:
        return {name: words_of(name) for name in self.inputs}

    @cached_property
    def has_sample_rate(self) -> bool:
        return any(self._named(SAMPLE_RATE))

    @cached_property
    def past(self) -> int:
        """How many earlier tokens a key and value cache holds."""
        for source in self._named(r"\b(past|kv|cached?)\b"):
            is_own = not is_for_encoder(source)
            if is_own and source.dtype.kind == "f" and len(self.shapes[source.name]) >= 3:
                return self._length(source, default_axis=-2)
        for name, dim in self.caches.items():
            return self.shapes[name][(self.inputs[name].dims or ()).index(dim)]
        return 0

    def first_position(self, tokens: int) -> int:
        """Return the place of the first new token. A mask tells it for a cache of fixed size."""
        return max(self._mask_length - tokens, 0) if self.past and self._mask_length else self.past

    @cached_property
    def picture(self) -> tuple[int, int] | None:
        """The height and width of the first input that looks like an image."""
        for shape in self.shapes.values():
            if len(shape) in (3, 4) and shape[-3] in (1, 3, 4) and min(shape[-2:]) > 4:
                return shape[-2], shape[-1]
            if len(shape) in (3, 4) and shape[-1] in (1, 3, 4) and min(shape[-3:-1]) > 4:
                return shape[-3], shape[-2]
        return None

    @cached_property
    def listed(self) -> int:
        """How many ids there are in the shortest flat list of them."""
        lists = self._named(r"\b(indices|ids|values|input)\b")
        return min((math.prod(self.shapes[source.name]) for source in lists), default=0)

    def packed(self, sequences: int) -> int:
        """Return how many tokens some sequences share, in one list or in a row each."""
        shapes = [shape for name, shape in self.shapes.items() if name not in self.boundaries]
        lists = (shape[0] for shape in shapes if shape and shape[0] > sequences)
        return next(lists, 0) or max((math.prod(shape[:2]) for shape in shapes), default=0)

    def sequence(self, lengths: Input, near: float = math.nan) -> tuple[str, int] | None:
        """Return the input that some lengths describe, and its length: by name, else the first.

        With `near`, which the graph gives, only a length close to that will do.
        """
        stem = _stem(lengths.name)
        names = (self._by_stem.get(stem), self._by_stem.get(_stem(stem)), *self._by_length.values())
        fitting = [
            (name, self._sequences[name])
            for name in names
            if name and name != lengths.name and not abs(self._sequences[name] - near) > near / 10
        ]
        return min(fitting, key=lambda found: found[1] != near, default=None)

    @cached_property
    def _by_stem(self) -> dict[str, str]:
        names = list(self._sequences)[::-1]
        return {_stem(name): name for name in names} | {name: name for name in names}

    @cached_property
    def _by_length(self) -> dict[int, str]:
        """The first input of each length."""
        firsts: dict[int, str] = {}
        for name, size in self._sequences.items():
            firsts.setdefault(size, name)
        return firsts

    @cached_property
    def _sequences(self) -> dict[str, int]:
        """The length of each input that may be a sequence. Batches come before flat lists."""
        states = {source.name for source in self._named(_STATE)}
        sources = [source for source in self.inputs.values() if self.shapes[source.name]]
        sources.sort(key=lambda source: (len(self.shapes[source.name]) < 2, source.name in states))
        return {
            source.name: self._length(
                source, default_axis=min(len(self.shapes[source.name]), 2) - 1
            )
            for source in sources
            if not re.search(r"\blen(gth)?s?$", self.words[source.name])
        }

    @cached_property
    def _mask_length(self) -> int:
        masks = (self.shapes[each.name] for each in self._named(r"^(decoder )?attention mask$"))
        return next((shape[-1] for shape in masks if shape), 0)

    def _length(self, source: Input, default_axis: int) -> int:
        """Return the size of the dynamic axis that is not the batch."""
        shape = self.shapes[source.name]
        roles = {axis: role(dim) for axis, dim in source.dynamic_axes() if axis < len(shape)}
        dynamic = [axis for axis, found in roles.items() if found is Role.TOKENS]
        if not dynamic:
            batch = [axis for axis, found in roles.items() if found is Role.BATCH] or [0]
            dynamic = [axis for axis in roles if axis not in batch]
        axis = default_axis % len(shape)
        return shape[axis if axis in dynamic or not dynamic else dynamic[-1]]

    def _named(self, pattern: str) -> Iterator[Input]:
        return (
            self.inputs[name] for name, words in self.words.items() if re.search(pattern, words)
        )


def _stem(name: str) -> str:
    """Drop a name's last word: "src_tokens" and "srcLengths" are both about "src"."""
    return re.sub(r"([_.][A-Za-z]+|[A-Z][a-z]+)(:\d+)?$", "", name)
