"""Operators that change values in a way that can be undone, so that demands pass through."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samefeed._dtypes import Array, from_onnx, largest, whole_range
from samefeed._models.values.demand import INF, Basis, Demand, Span, columns, span
from samefeed._models.values.facts import CONVERTS, RESHAPES
from samefeed._models.values.operators.moving import by_column
from samefeed._models.values.operators.table import ANY, Key, Pass, each
from samefeed._models.values.site import Site


def _other_columns(site: Site, demand: Demand) -> Array | None:
    """Return the constant that an operand is combined with, if it differs by column at most."""
    value = site.value(1 - site.slot) if len(site.node.input) == 2 else None
    if value is None or not value.size or not np.isfinite(value).all():
        return None
    if (value == value.flat[0]).all():
        return columns(value.flat[0])
    fits = value.size == value.shape[-1] and demand.width in (1, value.size)
    return value.ravel() if fits else None


def _shared(site: Site, demand: Demand, share: Callable[[Array], Array]) -> Demand | None:
    """Split bounds between operands that all come from inputs."""
    low, high = demand.safe.common()
    if low < 0 or low > high or not _all_from_inputs(site):
        return None
    # Ids fill their share only if the other operands are sure to keep to theirs.
    plain = CONVERTS | RESHAPES | {"Expand", "Gather", "Mul", "Slice"}
    direct = all(site.facts.origin(name, plain) in site.facts.inputs for name in site.node.input)
    safe = span(share(columns(low)), share(columns(high)))
    return replace(demand.bounds_only(), safe=safe, spread=demand.spread and direct)


def _apart(site: Site, demand: Demand) -> Demand | None:
    """Keep a difference of inputs positive, as that of a box's corners must be."""
    low, high = demand.safe.common()
    if low < 0 or demand.spread or high < low + 2 or not _all_from_inputs(site):
        return None
    return replace(demand.bounds_only(), safe=span(0, 1) if site.slot else span(low + 1, high))


def _all_from_inputs(site: Site) -> bool:
    return all(name in site.facts.reached for name in site.node.input)


def _added(site: Site, demand: Demand) -> Demand | None:
    other = _other_columns(site, demand)
    subtracts = site.operator == "Sub"
    if other is None:
        return _added_to_many(site, demand, -1 if subtracts and site.slot else 1)
    demand = replace(demand, whole=demand.whole and bool((other == other.round()).all()))
    if subtracts and site.slot == 1:
        return by_column(site, demand.before(lambda y: other - y, rising=False))
    return by_column(site, demand.before(lambda y: y + other if subtracts else y - other))


def _added_to_many(site: Site, demand: Demand, sign: int) -> Demand | None:
    """Handle a sum with a tensor that is not one number a column."""
    if demand.basis == Basis.MASK:  # Masks that are added up must each add nothing.
        return replace(demand, safe=span()) if sign > 0 else None
    value = site.value(1 - site.slot) if len(site.node.input) == 2 else None
    if value is None or not value.size:
        count = len(site.node.input)
        if site.operator == "Sub":
            return _apart(site, demand)
        return _shared(site, demand, lambda y: y / count)
    if site.operator == "Sub" and site.slot == 0:
        value = -value
    low, high = demand.safe.common()
    low, high = sorted((sign * (low - value.min()), sign * (high - value.max())))
    return replace(demand.bounds_only(), safe=span() & span(low, high))


def _multiplied(site: Site, demand: Demand) -> Demand | None:
    other = _other_columns(site, demand)
    if other is None:
        if demand.basis == Basis.MASK or site.name(0) == site.name(1):
            return None
        return _shared(site, demand, np.sqrt)
    if not other.all():
        return None
    before = demand.before(lambda y: y / other, rising=other > 0)
    return by_column(site, replace(before, whole=demand.whole and bool((abs(other) == 1).all())))


def _divided(site: Site, demand: Demand) -> Demand | None:
    other = _other_columns(site, demand)
    if other is None or not other.all():
        return None
    before = demand.before(lambda y: y * other, rising=other > 0)
    if not site.is_float(0):  # The remainder is dropped, so more values give the same result.
        slack = abs(other) - 1
        low, high = _rounded(site, demand).before(lambda y: y * other, rising=other > 0).safe
        before = replace(
            before,
            safe=Span(low, high + np.where(high < 0, 0, slack)),
            legal=Span(before.legal.low - slack, before.legal.high + slack),
        )
    return by_column(site, replace(before, whole=demand.whole and bool((other >= 1).all())))


def _wrapped(site: Site, demand: Demand) -> Demand | None:
    """Values below the modulus, or within a mask of low bits, come out as they went in."""
    other = _other_columns(site, demand)
    if other is None or other.min() <= 0:
        return None
    if site.operator == "BitwiseAnd":
        other = other + 1
    kept = span(0, other - 1 if demand.whole or not site.is_float(0) else other)
    return by_column(site, replace(demand.lenient(), safe=demand.safe & kept))


def _limited(site: Site, demand: Demand) -> Demand | None:
    """Clip, Max, Min and Relu meet a bound themselves, if theirs is as strict."""
    least, most = _limits(site)
    demand = by_column(site, demand).lenient()
    low, high = demand.safe
    if demand.spread:  # Beyond the limits, every id would be the same one.
        return replace(demand, safe=demand.safe & span(least, most))
    # A floor just above zero is the author's own guard against dividing by it.
    guarded = (least >= low) | ((least > 0) & (demand.basis == Basis.NONE) & (low < 1))
    safe = span(np.where(guarded, -INF, low), np.where(most <= high, INF, high))
    if safe.common() == (-INF, INF) and demand.basis == Basis.NONE:
        return None
    return replace(demand, safe=safe)


def _limits(site: Site) -> tuple[float, float]:
    if site.operator == "Relu":
        return 0, INF
    if site.operator == "Clip":
        least, most = (site.number(slot) for slot in (1, 2))
        return (
            site.attribute("min", -INF) if least is None else least,
            site.attribute("max", INF) if most is None else most,
        )
    other = site.number(1 - site.slot) if len(site.node.input) == 2 else None
    if other is None:
        return -INF, INF
    return (other, INF) if site.operator == "Max" else (-INF, other)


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
    before = _rounded(site, demand) if site.is_float(0) else demand
    return replace(before, safe=before.safe & span(*whole_range(dtype)))


def _rounded(site: Site, demand: Demand) -> Demand:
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


def _summed(site: Site, demand: Demand) -> Demand | None:
    """Counts are summed to give a divisor or a length. Sums of floats are left alone."""
    source = site.facts.origin(site.name(0), CONVERTS | RESHAPES | {"Expand", "Tile"})
    dtype = site.facts.dtype(source)
    if dtype is None or dtype.kind == "f":
        return None
    low, high = demand.safe.common()
    if demand.basis in (Basis.LENGTH, Basis.POSITIONS) or demand.spread:
        return None
    ceiling = high / (site.elements(0) or 1) if high < INF else INF
    reason = f"summed to give {demand.reason}"
    return Demand(reason, span(min(low, 1), ceiling)) if low > 0 else None


PASSES: dict[Key, Pass] = {
    **each("Add Sub Sum", ANY, _added),
    **each("Max Min", ANY, _limited),
    **each("Clip Relu", 0, _limited),
    **each("Ceil Floor Round", 0, _rounded),
    **each("CumSum ReduceSum", 0, _summed),
    ("Mul", ANY): _multiplied,
    ("Div", 0): _divided,
    ("Mod", 0): _wrapped,
    ("BitwiseAnd", ANY): _wrapped,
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
