"""Moves open sizes to suit the caller's values, solved shapes and the model's wishes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from samefeed._models.drafts import MOST_GROWTH, Drafts, Settled
from samefeed._models.graph import Graph
from samefeed._models.shapes.guesses import Changes, Guess, Sizes
from samefeed._models.shapes.repair import Repairer
from samefeed._models.shapes.wishes import grant_wishes

_MOST_GROWN = 16  # Dimensions tried for one of the caller's values.


class Refiner:
    def __init__(self, graph: Graph, sizes: Sizes, drafts: Drafts) -> None:
        self._graph, self._sizes, self._drafts = graph, sizes, drafts

    def refined(self, settled: Settled) -> Settled:
        """Keep only changes that leave fewer faults."""
        for propose in (self._roomier, self._for_solved_values, self._wished, self._wished_rows):
            faults = self._faults(settled)
            others = (each for each in propose(settled) if each != settled.changes)
            better = (
                each
                for each in map(self._drafts.with_values, others)
                if self._faults(each) < faults
            )
            settled = next(better, settled)
        return settled

    def _faults(self, settled: Settled) -> tuple[int, int, int]:
        wishes = self._drafts.walk(next(self._starts(settled))).wishes
        return bool(self._drafts.walk(settled).misfits), settled.objections, len(wishes)

    def _roomier(self, settled: Settled) -> Iterator[Changes]:
        """Yield sizes that may hold the lengths or indices that the caller gave."""
        if settled.objections:
            for size, dim in itertools.product(
                self._drafts.given_sizes(), self._drafts.free[:_MOST_GROWN]
            ):
                now = self._sizes.size(dim, settled.changes)
                if now < size <= MOST_GROWTH * now and dim not in self._sizes.batch.dims:
                    grown = {**settled.changes, dim: Guess(size, "fits the values given")}
                    yield self._drafts.repairer.repair(
                        grown, [d for d in self._drafts.free if d != dim]
                    )[0]

    def _for_solved_values(self, settled: Settled) -> Iterator[Changes]:
        if (
            self._drafts.walk(settled).misfits
            and not self._drafts.repairer.walk(settled.changes).misfits
        ):
            for start in self._starts(settled):
                mended = self._holding_values(start).repair(start.changes, self._drafts.free)[0]
                yield self._with_batch_of(settled, mended)

    def _wished(self, settled: Settled) -> Iterator[Changes]:
        movable = [dim for dim in self._drafts.free if dim not in self._sizes.batch.dims]
        if movable and self._drafts.walk(settled).wishes:
            start = next(self._starts(settled))
            for repairer in (
                Repairer(self._graph, self._sizes, self._drafts.known),
                self._holding_values(start),
            ):
                yield self._with_batch_of(settled, grant_wishes(repairer, start.changes, movable))

    def _wished_rows(self, settled: Settled) -> Iterator[Changes]:
        """A first axis that neither the model nor the caller calls a batch may be declared too."""
        sizes, first = self._sizes, self._sizes.batch_dim
        is_open = first in sizes.open and sizes.request.batch_size is None and sizes.batch.size == 1
        if first is not None and is_open and sizes.survey.role(first) is None:
            yield grant_wishes(self._drafts.repairer, settled.changes, [first])

    def _starts(self, settled: Settled) -> Iterator[Settled]:
        """One sample comes first, so that other sizes do not depend on the batch size."""
        if self._sizes.batch.size > 1 and self._sizes.batch_dim not in settled.changes:
            yield self._drafts.with_values({**settled.changes, **self._drafts.batch_of(1)})
        yield settled

    def _with_batch_of(self, settled: Settled, changes: Changes) -> Changes:
        return {**settled.changes, **self._drafts.as_asked(changes)}

    def _holding_values(self, settled: Settled) -> Repairer:
        known = functools.partial(self._drafts.known.with_all, choices=settled.choices)
        return Repairer(self._graph, self._sizes, known)
