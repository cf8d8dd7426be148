"""Sums, products and limits. Demands pass back through them where the other operand allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samefeed._dtypes import Array
from samefeed._models.values.demand import INF, Basis, Demand, Span, columns, exactly, span
from samefeed._models.values.facts import CONVERTS, RESHAPES
from samefeed._models.values.operators.functions import rounded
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
    if low > high or not site.once(_all_from_inputs):
        return None
    # Ids fill their share only if the other operands are sure to keep to theirs.
    safe = span(share(columns(low)), share(columns(high)))
    return replace(demand.bounds_only(), safe=safe, spread=demand.spread and site.once(_all_direct))


def _apart(site: Site, demand: Demand) -> Demand | None:
    """Keep a difference of inputs positive, as that of a box's corners must be."""
    low, high = demand.safe.common()
    if low < 0 or demand.spread or high < low + 2 or not site.once(_all_from_inputs):
        return None
    return replace(demand.bounds_only(), safe=span(0, 1) if site.slot else span(low + 1, high))


def _all_direct(site: Site) -> bool:
    plain = CONVERTS | RESHAPES | {"Expand", "Gather", "Mul", "Slice"}
    return all(site.facts.origin(name, plain) in site.facts.inputs for name in site.node.input)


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
        if demand.basis == Basis.MASK:
            return None
        return _shared(site, demand, _root(2)) or _not_zero(demand)
    if not other.all():
        return None
    before = demand.before(lambda y: y / other, rising=other > 0)
    return by_column(site, replace(before, whole=demand.whole and bool((abs(other) == 1).all())))


def _root(power: float) -> Callable[[Array], Array]:
    return lambda y: np.maximum(y, 0) ** (1 / power)


def _raised(site: Site, demand: Demand) -> Demand | None:
    power = site.number(1)
    if power is None or power <= 0:
        return None
    return demand.bounds_only().before(_root(power))


def _not_zero(demand: Demand) -> Demand | None:
    """Whatever the other factor is, a zero here makes the result zero."""
    low, _ = demand.safe.common()
    return Demand(demand.reason, span(min(low, 0.1))) if low > 0 and not demand.spread else None


def _divided(site: Site, demand: Demand) -> Demand | None:
    other = _other_columns(site, demand)
    if other is None or not other.all():
        return _not_zero(demand) if site.is_float(0) else None
    before = demand.before(lambda y: y * other, rising=other > 0)
    if not site.is_float(0):  # The remainder is dropped, so more values give the same result.
        slack = abs(other) - 1
        low, high = rounded(site, demand).before(lambda y: y * other, rising=other > 0).safe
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
    safe = demand.safe & kept
    if demand.spread and safe.common() == kept.common():
        # Any remainder will do, so a hash such as `id * prime % rows` need not stay below it.
        safe = span(0, kept.high * _factor(site))
    return by_column(site, replace(demand.lenient(), safe=safe))


def _factor(site: Site) -> float:
    """Return the constant by which an operand was just multiplied, or 1."""
    maker = site.facts.graph.producer(site.name(site.slot))
    if maker is None or maker.op_type != "Mul":
        return 1
    product = Site(site.facts, maker, 0)
    return max(product.number(0) or product.number(1) or 1, 1)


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


def _summed(site: Site, demand: Demand) -> Demand | None:
    """Counts are summed to give a divisor or a length. Sums of floats are left alone."""
    source = site.facts.origin(site.name(0), CONVERTS | RESHAPES | {"Expand", "Tile"})
    dtype = site.facts.dtype(source)
    if dtype is None or dtype.kind == "f":
        return None
    low, high = demand.safe.common()
    counts = demand.basis in (Basis.LENGTH, Basis.POSITIONS) or demand.spread
    if (counts or low > 0) and _is_row_of_flags(site, source):
        reason = "a mask whose tokens are counted: all of them"
        return exactly(1, reason, Basis.MASK, safe=span() if counts else span(min(low, 1)))
    if counts:
        return None
    ceiling = high / (site.elements(0) or 1) if high < INF else INF
    reason = f"summed to give {demand.reason}"
    return Demand(reason, span(min(low, 1), ceiling)) if low > 0 else None


def _is_row_of_flags(site: Site, tensor: str) -> bool:
    """Whole numbers in `[batch, sequence]` that a model adds up are a mask, whatever their name."""
    source = site.facts.inputs.get(tensor)
    return source is not None and any(axis == 1 for axis, _ in source.dynamic_axes())


PASSES: dict[Key, Pass] = {
    **each("Add Sub Sum", ANY, _added),
    **each("Max Min", ANY, _limited),
    **each("Clip Relu", 0, _limited),
    **each("CumSum ReduceSum", 0, _summed),
    ("Mul", ANY): _multiplied,
    ("Div", 0): _divided,
    ("Pow", 0): _raised,
    ("Mod", 0): _wrapped,
    ("BitwiseAnd", ANY): _wrapped,
}
