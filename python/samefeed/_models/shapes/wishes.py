"""Changes sizes that the model would run with, but was not meant to."""

from __future__ import annotations

from collections.abc import Sequence

from samefeed._models.shapes.guesses import Changes
from samefeed._models.shapes.repair import Repairer
from samefeed._models.signature import Dynamic

_MOST_WISHES = 12  # Layers repeat, so later ones seldom say anything new.


def grant_wishes(repairer: Repairer, changes: Changes, movable: Sequence[Dynamic]) -> Changes:
    """Meet each wish that can be met at no cost to a demand, or to a wish that already is."""
    tried = set()
    found = repairer.walk(changes)
    for _ in range(0 if found.misfits else _MOST_WISHES):
        wish = next((each for each in found.wishes if each[2:] not in tried), None)
        if wish is None:
            break
        tried.add(wish[2:])
        others = {each[:2] for each in found.wishes if each is not wish}
        with repairer.heeding_wishes(but=others):
            mended, left = repairer.repair(changes, movable)
        if left is None:
            changes, found = mended, repairer.walk(mended)
    return changes
