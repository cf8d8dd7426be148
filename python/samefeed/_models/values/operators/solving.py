"""The arithmetic that rules for shapes have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from samefeed._models.flow import Shape
from samefeed._models.values.demand import INF, Basis, Demand, exactly, span
from samefeed._models.values.site import Site

OPEN_SIZE = 8  # A size that nothing in the model speaks of.
MOST_TRIES = 4096


def shaping(
    site: Site,
    what: str,
    solved: Sequence[float | None],
    usual: Sequence[float] | None = None,
    *,
    least: float = -INF,
    others: tuple[float, ...] = (),
) -> Demand:
    """Ask for a tensor that the runtime reads on the host. `usual` fills what is not solved."""
    usual = [OPEN_SIZE] * len(solved) if usual is None else usual
    value = [guess if found is None else found for found, guess in zip(solved, usual, strict=True)]
    reason = f"the {what} of {site.operator}"
    if not value:
        return Demand(reason, host=True)
    if None not in solved:
        return exactly(value, reason, legal=span(least), host=True)
    floor = [min(size, 1) for size in value] if least == 0 else least  # Nothing is left empty.
    return exactly(
        value, reason, Basis.GUESS, safe=span(floor), legal=span(least), others=others, host=True
    )


def unsolved(site: Site, what: str, usual: float = 1) -> Demand:
    """Ask for one number throughout, where not even the rank of the data is known."""
    return shaping(site, what, [None], [usual])


def result_like(site: Site, rank: int, index: int = 0) -> Shape:
    """Return the declared shape of an output, or unknown sizes, in the rank that it must have."""
    declared = site.result(index)
    return declared if declared is not None and len(declared) == rank else (None,) * rank


def suited(site: Site, rank: int) -> Shape:
    """Like `result_like`, with the sizes that suit the operator which next takes the result."""
    wanted = ((None,) * rank + site.facts.wanted(site.node.output[0], rank))[-rank:] if rank else ()
    pairs = zip(result_like(site, rank), wanted, strict=True)
    return tuple(other if size is None else size for size, other in pairs)


def agree(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def find_axes(rank: int, count: int, fits: Callable[[tuple[int, ...]], bool]) -> list[int] | None:
    """Return `count` axes that pass a test, preferring the last ones."""
    tries = itertools.combinations(range(rank - 1, -1, -1), count)
    found = next(filter(fits, itertools.islice(tries, MOST_TRIES)), None)
    return None if found is None else sorted(found)


def changed_axes(site: Site, slot: int, count: int, data: Shape) -> list[int] | None:
    """Return the axes that an operand names, or must name for the data to become the result."""
    rank = len(data)
    if not site.name(slot):
        axes = site.attribute("axes", list(range(count)))
    elif (axes := site.whole_numbers(slot)) is None:
        result = result_like(site, rank)
        changed = {axis for axis in range(rank) if not agree([data[axis]], [result[axis]])}
        axes = find_axes(rank, count, changed.issubset) or list(range(count))
    valid = len(axes) == count and all(-rank <= axis < rank for axis in axes)
    return [axis % rank for axis in axes] if valid else None


def even_factors(number: int, count: int) -> list[int]:
    """Return `count` factors of a number that are about as large as one another."""
    factors = []
    for left in range(count, 1, -1):
        root = math.floor(max(number, 0) ** (1 / left) + 1e-9)
        tries = range(root, max(root - MOST_TRIES, 0), -1)
        factors.append(next((n for n in tries if number % n == 0), 1))
        number //= factors[-1]
    return [*factors, number][:count]


def even_parts(total: int, count: int) -> list[int]:
    return [total // count + (part < total % count) for part in range(count)]
