"""Slices and splits of a source, as a few numbers instead of a list of rows."""

from typing import NamedTuple

from samefeed import _core


class Stage(NamedTuple):
    """Index i becomes `offset + stride * p(i)`, where p permutes `size` rows, if any."""

    size: int = 0
    seed: int = 0
    offset: int = 0
    stride: int = 1


class Subset(NamedTuple):
    rows: int | None  # None if endless
    # From the subset to the whole source. The first stage leaves its permutation to the order.
    stages: tuple[Stage, ...] = (Stage(),)

    def sliced(self, cut: slice) -> "Subset":
        rows = self.rows
        if rows is None:
            if cut.stop is None or min(cut.start or 0, cut.stop, cut.step or 1) < 0:
                raise ValueError("a slice of an endless source needs a stop, and nothing negative")
            rows = cut.stop
        kept = range(rows)[cut]
        outer, *inner = self.stages
        offset = outer.offset + outer.stride * kept.start if kept else 0
        stride = outer.stride * kept.step if len(kept) > 1 else 1
        return Subset(len(kept), (Stage(offset=offset, stride=stride), *inner))

    def shuffled(self, seed: int) -> "Subset":
        assert self.rows is not None
        if len(self.stages) == _core.MAX_STAGES:
            raise ValueError(f"splits can be nested {_core.MAX_STAGES - 1} deep, and no deeper")
        outer, *inner = self.stages
        return Subset(self.rows, (Stage(), outer._replace(size=self.rows, seed=seed), *inner))

    def stored(self) -> tuple[int | None, list[list[int]]]:
        """In built-in types only, for pickles and state dicts."""
        return self.rows, [list(stage) for stage in self.stages]

    @staticmethod
    def restored(rows: int | None, stages: list[list[int]]) -> "Subset":
        return Subset(rows, tuple(Stage(*stage) for stage in stages))


def in_order(seed: int = 0) -> _core.Order:
    """The order in which each position is its own row."""
    sequential, endless, no_window = 0, 0, 0
    return _core.Order(sequential, seed, endless, no_window, [Stage()])
