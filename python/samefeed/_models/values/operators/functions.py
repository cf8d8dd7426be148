"""Casts, roundings and monotonic functions of one argument. Demands pass back through them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samefeed._dtypes import Array, from_onnx, largest, whole_range
from samefeed._models.values.demand import INF, Basis, Demand, Span, span
from samefeed._models.values.operators.table import Key, Pass, each
from samefeed._models.values.site import Site


def _cast(site: Site, demand: Demand) -> Demand | None:
    dtype = from_onnx(site.attribute("to", 0))
    if dtype is None or dtype.kind == "O":
        return None
    if dtype.kind == "b":  # This asks whether values are zero, and passes nothing else on.
        asks = demand.basis in (Basis.FLAG, Basis.MASK, Basis.SOLVED)
        return replace(demand.lenient(), safe=span()) if asks else None
    if dtype.kind == "f":
        limits = whole_range(dtype) if demand.whole else (-largest(dtype), largest(dtype))
        return replace(demand, safe=demand.safe & span(*limits))
    before = rounded(site, demand) if site.is_float(0) else demand
    return replace(before, safe=before.safe & span(*whole_range(dtype)))


def rounded(site: Site, demand: Demand) -> Demand:
    """Between two whole numbers, any rounding stays between them."""
    safe = Span(np.ceil(demand.safe.low), np.floor(demand.safe.high))
    # Just short of one more may still be rounded into range.
    legal = Span(demand.legal.low - 1 + 1e-6, demand.legal.high + 1 - 1e-6)
    return replace(demand, safe=safe, legal=legal)


def _rising(inverse: Callable[[Array], Array], least: float = -INF, most: float = INF) -> Pass:
    """Undo a rising function whose results lie between `least` and `most`."""

    def undo(y: Array) -> Array:
        return np.where(y <= least, -INF, np.where(y >= most, INF, inverse(y)))

    def back(site: Site, demand: Demand) -> Demand | None:
        before = replace(demand.lenient().before(undo), whole=False, spread=False)
        low, high = before.safe.common()
        if low == INF or high == -INF or np.isinf(before.value).any():
            return None
        return before

    return back


def _negated(site: Site, demand: Demand) -> Demand:
    return demand.before(np.negative, rising=False)


def _positive(site: Site, demand: Demand) -> Demand:
    return replace(demand.lenient(), safe=demand.safe & span(0))


PASSES: dict[Key, Pass] = {
    **each("Ceil Floor Round", 0, rounded),
    ("Cast", 0): _cast,
    ("Neg", 0): _negated,
    ("Abs", 0): _positive,
    ("Exp", 0): _rising(np.log, least=0),
    ("Log", 0): _rising(np.exp),
    ("Log1p", 0): _rising(np.expm1),
    ("Sqrt", 0): _rising(np.square, least=0),
    ("Sigmoid", 0): _rising(lambda y: np.log(y / (1 - y)), least=0, most=1),
    ("Tanh", 0): _rising(np.arctanh, least=-1, most=1),
}
