"""`Pad`: ragged rows, brought to one width."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal

import numpy as np

from samefeed._dtypes import DTYPES
from samefeed._errors import one_of, whole_number
from samefeed._ops.ragged_op import RaggedOp
from samefeed._ops.ragged_reader import Form, RaggedLayout, RaggedPart
from samefeed._pickling import public
from samefeed._sources.reader import Name, Spec


@public
@dataclass(frozen=True)
class Pad(RaggedOp):
    """An op that pads a ragged field to the longest row of this rank's batch, inside the gather.

        text = sf.Arrays({"input_ids": sf.Ragged([[5, 6, 7], [8]]), "labels": [0, 1]})
        feed = sf.Feed(text, 2, ops={"input_ids": sf.Pad(mask="attention_mask", multiple=8)})
        assert feed[0]["attention_mask"].shape == (2, 8)

    Args:
        value: The padding, which the field's dtype must hold once `dtypes=` has converted it.
        length: Fixes the width, as `out=` and `capture` need. Longer rows are cut at their end.
        multiple: Rounds the width up, so that there are fewer shapes.
        side: Where the padding goes: "right" or "left".
        mask: Names an int64 field to add, which is 1 for a row's own entries and 0 for padding.
        lengths: Names an int64 field to add, with each row's length after any cut.
    """

    value: float = 0
    _: KW_ONLY
    length: int | None = None
    multiple: int = 1
    side: Literal["right", "left"] = "right"
    mask: str | None = None
    lengths: str | None = None

    def __post_init__(self) -> None:
        value = self.value.item() if isinstance(self.value, np.generic) else self.value
        if not isinstance(value, Real):
            raise TypeError(f"Pad's value must be a number, not {value!r:.80}")
        try:
            float(value)
        except OverflowError:
            raise ValueError("Pad's value is too large for any dtype") from None
        multiple = whole_number("Pad's multiple", self.multiple, 1, bits=40)
        length = None if self.length is None else whole_number("Pad's length", self.length, 1, 40)
        if length is not None and length % multiple:
            raise ValueError(f"Pad's length, {length}, is not a multiple of {multiple}")
        one_of("Pad's side", self.side, ("right", "left"))
        self._check_names("mask", "lengths")
        vars(self).update(value=value, length=length, multiple=multiple)

    def _specs(self, name: Name, stored: Spec, batch_size: int) -> list[tuple[Name, Spec]]:
        width = self.length or -(-stored.shape[0] // self.multiple) * self.multiple
        varying = () if self.length else (0,)
        specs = [
            (name, Spec((width, *stored.shape[1:]), stored.dtype, varying=varying)),
            (self.mask, Spec((width,), DTYPES["int64"], varying=varying)),
            (self.lengths, Spec((), DTYPES["int64"])),
        ]
        return [(made, spec) for made, spec in specs if made is not None]

    def _forms(self, name: Name) -> dict[Name, Form]:
        layout = RaggedLayout.PAD_LEFT if self.side == "left" else RaggedLayout.PAD_RIGHT
        parts = {
            name: RaggedPart.VALUES,
            self.mask: RaggedPart.MASK,
            self.lengths: RaggedPart.LENGTHS,
        }
        return {
            made: Form(part, layout, self.length or 0, self.multiple, self.value)
            for made, part in parts.items()
            if made is not None
        }
