"""Changes sizes until the graph takes them.

A misfit is two numbers that should agree. Whichever dimensions move those numbers are searched for
a size at which they do, by walking the graph again. So no rule needs to be inverted: one search
serves sums, strides, flattened images and position tables alike.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from samefeed._models.conventions import Role
from samefeed._models.flow import Misfit, Operator, Step, Walk, walk
from samefeed._models.graph import Graph
from samefeed._models.shapes.guesses import Changes, Guess, Sizes, likely_sizes
from samefeed._models.signature import Dynamic

Known = Callable[[Changes], Mapping[str, Any]]

_MOST_STEPS = 400_000  # Nodes visited in all, a few seconds' work. A clock would not be repeatable.
_LARGEST = 2**20
_LARGEST_PICTURE = 4096
_NEARBY = 64
_DISTANT = 16  # Times the first guess.
_CHOICES = 3  # Sizes that mend one misfit, of which the one that gets furthest is kept.


class Repairer:
    """`known` gives the values of inputs that steer the graph, for any changes."""

    def __init__(self, graph: Graph, sizes: Sizes, known: Known) -> None:
        self._graph, self._sizes, self._known = graph, sizes, known
        self._steps_left = _MOST_STEPS
        self._unheeded: Collection[object] | None = None

    @contextlib.contextmanager
    def heeding_wishes(self, but: Collection[tuple[Operator, int]]) -> Iterator[None]:
        """Count wishes as misfits for a while, except those of some operators' checks."""
        self._unheeded = but
        try:
            yield
        finally:
            self._unheeded = None

    def walk(
        self,
        changes: Changes,
        until: Operator | None = None,
        watch: Callable[[Step], None] | None = None,
    ) -> Walk:
        found = walk(self._graph, self._sizes.shapes(changes), self._known(changes), until, watch)
        self._steps_left -= found.steps + len(self._sizes.survey.inputs)
        if self._unheeded is not None:
            found.misfits += (each for each in found.wishes if each[:2] not in self._unheeded)
            found.misfits.sort(key=lambda each: each.operator.place)
        return found

    def repair(self, changes: Changes, movable: Sequence[Dynamic]) -> tuple[Changes, Misfit | None]:
        """Return the changes that get furthest through the graph, and the misfit left, if any."""
        misfits = self.walk(changes).misfits
        best, seen = (changes, misfits), [self._sizes.shapes(changes)]
        while misfits and len(seen) < 8 + 3 * len(movable):
            step = self._best_step(changes, misfits, movable, seen)
            if step is None:
                break
            changes, misfits = step
            seen.append(self._sizes.shapes(changes))
            best = max(best, step, key=lambda each: _progress(each[1]))
        return best[0], next(iter(best[1]), None)

    def causes(self, changes: Changes, misfit: Misfit, among: Sequence[Dynamic]) -> list[Dynamic]:
        """Return the dimensions that have a part in a misfit."""
        upstream = self._graph.inputs_reaching(misfit.operator.node)
        survey = self._sizes.survey
        near = {
            survey.leaders[dim]
            for source in survey.inputs
            if source.name in upstream
            for _, dim in source.dynamic_axes()
        }
        near.update(survey.with_role(Role.PAST))  # Position ids count on from the cache.
        # Derived sizes are held still, so that only a dimension's own part shows.
        held = {dim: Guess(self._sizes.size(dim, changes), "") for dim in self._sizes.open}

        def matters(dim: Dynamic) -> bool:
            size = self._sizes.size(dim, changes)
            # A line of text is pooled to one row, and any greater height fails in the same way.
            low = [size // 8] if survey.role(dim) is Role.PIXELS and size >= 8 else []
            return any(differs(dim, other) for other in (2 * size + 31, size + 1, *low))

        def differs(dim: Dynamic, size: int) -> bool:
            found = self._outcome({**held, **changes, dim: Guess(size, "")}, misfit)
            # A size that adds to both sides, or multiplies both, brings them no closer.
            return found is None or (
                found.got - found.needed != misfit.got - misfit.needed
                and found.got * misfit.needed != misfit.got * found.needed
            )

        return [dim for dim in among if dim in near and matters(dim)]

    def _best_step(
        self,
        changes: Changes,
        misfits: list[Misfit],
        movable: Sequence[Dynamic],
        seen: list[dict[str, tuple[int, ...]]],
    ) -> tuple[Changes, list[Misfit]] | None:
        for misfit in (each for each in misfits if each.operator is misfits[0].operator):
            if misfit is not misfits[0]:  # More samples are no cure for samples of the wrong size.
                movable = [dim for dim in movable if dim not in self._sizes.batch.dims]
            moves = self._moves(self.causes(changes, misfit, movable))
            # A size of 1 broadcasts against anything, so it is the last resort.
            for small in (False, True):
                steps = []
                for move in moves:
                    found = self._mendings(changes, misfit, move, small)
                    fresh = (each for each in found if self._sizes.shapes(each) not in seen)
                    for mended in itertools.islice(fresh, _CHOICES):
                        steps.append((mended, self.walk(mended).misfits))
                        if not self._blames(steps[-1], move):
                            return steps[-1]
                if steps:
                    return max(steps, key=lambda each: _progress(each[1]))
        return None

    def _blames(self, step: tuple[Changes, list[Misfit]], move: list[Dynamic]) -> bool:
        """Tell whether the next misfit has to do with the sizes just chosen."""
        changes, misfits = step
        return bool(misfits and self.causes(changes, misfits[0], move))

    def _moves(self, causes: list[Dynamic]) -> list[list[Dynamic]]:
        """Return what to change: dimensions of a kind together, then each alone, the batch last."""
        sizes = self._sizes
        kinds: dict[Role | None, list[Dynamic]] = {}
        for dim in causes:
            role = sizes.survey.role(dim)
            if dim not in sizes.batch.dims and role is not Role.TOTAL:
                kinds.setdefault(None if role in (Role.PAST, Role.TOKENS) else role, []).append(dim)
        alone = sorted(
            [*reversed(causes)],  # Later inputs give way to earlier ones.
            key=lambda dim: (dim == sizes.batch_dim, sizes.survey.role(dim) is not Role.PAST),
        )
        return [dims for dims in kinds.values() if len(dims) > 1] + [[dim] for dim in alone]

    def _mendings(
        self, changes: Changes, misfit: Misfit, move: list[Dynamic], small: bool
    ) -> Iterator[Changes]:
        """Yield changes of the dimensions in `move` that mend a misfit, the likeliest first."""
        role, start = self._sizes.survey.role(move[0]), self._sizes.size(move[0], changes)
        least = 1 if misfit.needed == 1 else 2
        most = _LARGEST_PICTURE if role is Role.PIXELS else _LARGEST

        def changed(size: int) -> Changes:
            return {**changes, **dict.fromkeys(move, Guess(size, f"fits {misfit.operator}"))}

        def gap(size: int) -> int:
            found = self._outcome(changed(size), misfit)
            return 0 if found is None else found.got - found.needed

        distant: list[int] = []  # A search for a multiple may hit one only far out, by chance.

        def boundaries() -> Iterator[int]:
            for end in (most, least):
                for size in _first_change(
                    lambda size: gap(size) * (misfit.got - misfit.needed), start, end
                ):
                    if size > _DISTANT * start:
                        distant.append(size)
                        continue
                    if role is Role.PIXELS and size % 2 and not gap(size):
                        # Strides treat a run of sizes alike, and its even end was meant.
                        beyond = _first_change(lambda other: not gap(other), size, end)
                        lasts = (each - 1 if end > start else each + 1 for each in beyond)
                        yield from (each for each in lasts if each % 2 == 0)
                    yield size

        candidates: Iterator[int]
        if small:
            least, candidates = 0, iter((0, 1) if role is Role.PAST else (1,))
        else:
            likely = () if move[0] in self._sizes.batch.dims else likely_sizes(role)
            direct = _direct(start, misfit)
            # Many sizes pool down to the same features, and of those a round one was meant.
            first = (*likely, *direct) if role in (Role.PIXELS, Role.SAMPLES) else (*direct,)
            nearby = range(start + 1, start + _NEARBY)
            candidates = itertools.chain(
                first, boundaries(), likely, nearby, distant, [misfit.needed]
            )
        tried = {start}
        for size in candidates:
            if size not in tried and least <= size <= most:
                tried.add(size)
                if gap(size) == 0:
                    yield changed(size)

    def _outcome(self, changes: Changes, misfit: Misfit) -> Misfit | None:
        """Return what becomes of a misfit, which is None only if its demand is seen to be met."""
        if self._steps_left <= 0:
            return misfit
        last: deque[Step] = deque(maxlen=1)
        self.walk(changes, misfit.operator, last.append)
        if not last or last[0].operator is not misfit.operator:
            return None  # The graph took another branch.
        if misfit.check in last[0].met:
            return None
        unmet = (*last[0].misfits, *last[0].wishes)
        return next((each for each in unmet if each.check == misfit.check), misfit)


def _progress(misfits: list[Misfit]) -> tuple[float, int]:
    return (misfits[0].operator.place, abs(misfits[0].check)) if misfits else (math.inf, 0)


def _direct(size: int, misfit: Misfit) -> list[int]:
    """Return the answers if either side of a misfit is the size plus, or times, a constant."""
    sides = [(misfit.got, misfit.needed), (misfit.needed, misfit.got)]
    return [
        *(size + other - own for own, other in sides if own >= size or other > own),
        *(size * other // own for own, other in sides if own and size * other % own == 0),
    ]


def _first_change(measure: Callable[[int], int], start: int, end: int) -> Iterator[int]:
    """Yield the size nearest `start`, towards `end`, at which `measure` is no longer positive."""
    near = far = start
    while far == start or measure(far) > 0:
        if far == end:
            return
        near, far = far, min(2 * far + 1, end) if end > start else max(far // 2, end)
    while abs(far - near) > 1:
        middle = (near + far) // 2
        near, far = (middle, far) if measure(middle) > 0 else (near, middle)
    yield far
