"""Operators that move, pick or join values. Demands pass through, by column where they can."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from samefeed._dtypes import Array
from samefeed._models.values.demand import Basis, Demand, span
from samefeed._models.values.facts import RESHAPES
from samefeed._models.values.operators.table import ANY, Key, Pass, each
from samefeed._models.values.site import Site

_MOST_COLUMNS = 1024


def _unchanged(site: Site, demand: Demand) -> Demand:
    return demand


def _shuffled(site: Site, demand: Demand) -> Demand:
    return demand.mixed()


def by_column(site: Site, demand: Demand) -> Demand:
    """Keep columns apart only if the operand has the same ones."""
    keeps_columns = demand.width == 1 or site.extent(site.slot, -1) == demand.width
    return demand if keeps_columns else demand.mixed()


def _transposed(site: Site, demand: Demand) -> Demand:
    order = site.attribute("perm")
    return demand if order and order[-1] == len(order) - 1 else demand.mixed()


def _some(site: Site, demand: Demand) -> Demand:
    """Pass a demand to a tensor of which only some elements, we do not know which, are taken."""
    return replace(demand.mixed().lenient(), host=False)


def _is_last(site: Site, axis: int, slot: int = 0) -> bool | None:
    if axis < 0:
        return axis == -1
    shape = site.shape(slot)
    return None if shape is None else axis == len(shape) - 1


def _placed(site: Site, demand: Demand, picks: slice | list[int]) -> Demand:
    """Pass a demand to the columns that were picked, and ask nothing of the others."""
    width = site.extent(0, -1)
    if not width or width > _MOST_COLUMNS:
        return _some(site, demand)
    places = np.arange(width)[picks] if isinstance(picks, slice) else np.array(picks, int)
    if not places.size or places.min() < -width or places.max() >= width:
        return _some(site, demand)

    def place(numbers: Array, blank: float) -> Array:
        result = np.full(width, blank)
        result[places] = numbers
        return result

    return (demand if demand.width == places.size else demand.mixed()).rearranged(place)


def _gathered(site: Site, demand: Demand) -> Demand:
    is_last = _is_last(site, site.attribute("axis", 0 if site.operator == "Gather" else -1))
    picks = site.whole_numbers(1)
    if is_last and picks is not None:
        return _placed(site, demand, picks)
    return demand.lenient() if is_last is False and picks is not None else _some(site, demand)


def _sliced(site: Site, demand: Demand) -> Demand:
    starts = site.attribute("starts") or site.whole_numbers(1)
    ends = site.attribute("ends") or site.whole_numbers(2)
    every = range(len(starts or ()))
    axes = site.whole_numbers(3) if site.name(3) else site.attribute("axes", every)
    steps = site.whole_numbers(4) if site.name(4) else [1 for _ in every]
    if not (starts and ends and axes and steps and all(steps)):
        return _some(site, demand)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=False):
        if _is_last(site, axis) is not False:
            return _placed(site, demand, slice(*bounds))
    return demand.lenient()


def _split(site: Site, demand: Demand) -> Demand:
    if _is_last(site, site.attribute("axis", 0)) is False:
        return demand.lenient()
    parts = len(site.node.output)
    even = [-(-(site.extent(0, -1) or 0) // parts)] * parts
    sizes = site.whole_numbers(1) if site.name(1) else site.attribute("split", even)
    if sizes is None or len(sizes) != parts:
        return _some(site, demand)
    start = sum(sizes[: site.output])
    return _placed(site, demand, slice(start, start + sizes[site.output]))


def _edges(site: Site) -> list[int]:
    """Return where each operand of a Concat starts and the last one ends, if that is known."""
    widths = [site.extent(slot, -1) for slot in range(len(site.node.input))]
    return [] if None in widths else [0, *itertools.accumulate(width or 0 for width in widths)]


def _joined(site: Site, demand: Demand) -> Demand:
    if demand.width == 1 or _is_last(site, site.attribute("axis", 0), site.slot) is False:
        return demand
    edges = site.once(_edges)
    if not edges or edges[-1] != demand.width or edges[site.slot] == edges[site.slot + 1]:
        return demand.mixed()
    part = slice(edges[site.slot], edges[site.slot + 1])
    return demand.rearranged(lambda numbers, _: numbers[part] if len(numbers) > 1 else numbers)


def _chosen(site: Site, demand: Demand) -> Demand | None:
    """Where may replace what is out of range, as it does the -100 of ignored labels."""
    if demand.basis == Basis.MASK:
        return None
    return by_column(site, demand).lenient()


def _extreme(site: Site, demand: Demand) -> Demand | None:
    """The largest of many lengths may give a shape, but they are data, and stay on the device."""
    low, high = demand.legal.common()
    legal = span(high=high) if site.operator == "ReduceMax" else span(low=low)
    if site.is_float(0) and not demand.whole:
        return None  # Dividing by the largest pixel asks next to nothing of each.
    return replace(_some(site, demand), legal=legal)


PASSES: dict[Key, Pass] = {
    **each("CastLike Dropout Identity Optional OptionalGetElement", 0, _unchanged),
    **each(" ".join(RESHAPES), 0, by_column),
    **each("DepthToSpace Pad ReverseSequence SpaceToDepth Tile Unique", 0, _shuffled),
    **each("Compress GatherElements GatherND TopK Trilu", 0, _some),
    **each("ConcatFromSequence SequenceAt SplitToSequence", 0, _some),
    **each("ScatterElements ScatterND", 0, _some),
    **each("ScatterElements ScatterND", 2, _some),
    **each("ReduceMax ReduceMin", 0, _extreme),
    ("SequenceConstruct", ANY): _some,
    ("Expand", 0): by_column,
    ("Transpose", 0): _transposed,
    **each("ArrayFeatureExtractor Gather", 0, _gathered),
    ("Slice", 0): _sliced,
    ("Split", 0): _split,
    ("Concat", ANY): _joined,
    ("Where", 1): _chosen,
    ("Where", 2): _chosen,
}
