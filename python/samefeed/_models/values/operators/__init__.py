"""Two tables, keyed by an operator and the slot at which a tensor arrives.

`RULES` says what an operator asks of that tensor. `PASSES` turns what is asked of an operator's
output into what that asks of the tensor. To cover another operator, add a line to one module.
"""

from samefeed._models.values.operators import (
    arithmetic,
    axes,
    branches,
    counts,
    domains,
    functions,
    indices,
    lengths,
    moving,
    shapes,
    transformers,
)
from samefeed._models.values.operators.table import find

RULES = {
    **indices.RULES,
    **domains.RULES,
    **shapes.RULES,
    **axes.RULES,
    **counts.RULES,
    **lengths.RULES,
    **branches.RULES,
    **transformers.RULES,
}
PASSES = {
    **moving.PASSES,
    **functions.PASSES,
    **arithmetic.PASSES,
    **counts.PASSES,
    **branches.PASSES,
}

__all__ = ["PASSES", "RULES", "find"]
