"""Dimensions whose names are formulas, such as "past_sequence_length + 1" or "2*s0"."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

from samefeed._models.signature import Dim, Dynamic

SizeOf = Callable[[Dim], int]
Formula = Callable[[SizeOf], int]

_LONGEST = 200
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor, "ceiling": math.ceil, "ceil": math.ceil, "min": min, "max": max,
}  # fmt: skip


def formula_of(dim: Dynamic, names: Collection[Dynamic]) -> Formula | None:
    """Return how to compute a dimension, if its name is arithmetic on other `names`."""
    if not isinstance(dim, str) or dim.strip().isidentifier() or len(dim) > _LONGEST:
        return None
    try:
        tree = ast.parse(dim.strip(), mode="eval").body
        sample: dict[Dim, int] = {name: 1000 + i for i, name in enumerate(names)}
        _evaluate(tree, sample.__getitem__)
    except (ArithmeticError, KeyError, SyntaxError, TypeError, ValueError):
        return None

    def formula(size_of: SizeOf) -> int:
        try:
            return max(int(_evaluate(tree, size_of)), 0)
        except ArithmeticError:
            return 0

    return formula


def _evaluate(node: ast.expr, size_of: SizeOf) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return size_of(name)
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)](_evaluate(operand, size_of))
        case ast.BinOp(left=left, op=sign, right=right):
            return _OPERATORS[type(sign)](_evaluate(left, size_of), _evaluate(right, size_of))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return _FUNCTIONS[name.lower()](*(_evaluate(each, size_of) for each in arguments))
    raise ValueError("not arithmetic")
