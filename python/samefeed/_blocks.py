"""The order for data that is read a block at a time."""

from dataclasses import dataclass
from typing import Any

from samefeed._errors import whole_number
from samefeed._public import public


@public
@dataclass(frozen=True)
class Blocks:
    """Each row once: blocks of `rows` in shuffled order, their rows mixed over `span` blocks."""

    rows: int
    span: int

    def __post_init__(self) -> None:
        for name in ("rows", "span"):
            number = whole_number(f"Blocks' {name}", getattr(self, name), 1, bits=62)
            object.__setattr__(self, name, number)

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self.rows, self.span)
