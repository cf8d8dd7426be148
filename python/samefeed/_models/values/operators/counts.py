"""Tensors that count: k, the bounds of a range, the turns of a loop, the frames of a signal."""

from __future__ import annotations

from dataclasses import replace

from samefeed._models.values.demand import Basis, Demand, columns, exactly, span
from samefeed._models.values.operators.solving import OPEN_SIZE, shaping, suited
from samefeed._models.values.operators.table import Key, Pass, Rule, each
from samefeed._models.values.site import Site

_TOP = 5
_WINDOW = 256
_SAMPLE_RATE = 16000


def _count(site: Site, what: str, solved: float | None, usual: float, least: int = 1) -> Demand:
    demand = shaping(site, what, [solved], [usual], least=least)
    return replace(demand, legal=span(0), whole=True)


def _top(site: Site) -> Demand:
    axis = site.attribute("axis", -1)
    demand = _count(site, "k", site.result_extent(axis), _TOP)
    if (size := site.extent(0, axis)) is None:
        return _count(site, "k", site.result_extent(axis), 1)
    return replace(demand, safe=span(min(size, 1), size), legal=span(0, size))


def _range(site: Site) -> Demand:
    start, limit, delta = (site.number(slot) for slot in range(3))
    (length,) = suited(site, 1)
    steps = OPEN_SIZE if length is None else length
    if site.slot == 2:
        gap = steps if limit is None or start is None else limit - start
        delta = gap / length if length else (1 if gap >= 0 else -1)
        return replace(shaping(site, "step", [delta]), forbidden=columns(0))
    delta = delta or 1
    if site.slot == 1:
        end = (start or 0) + steps * delta
        return shaping(site, "end", [None if length is None else end], [end])
    if limit is None or length is None:
        start = 0 if limit is None or limit * delta > 0 else limit - steps * delta
        return replace(shaping(site, "start", [None], [start]), safe=span(min(start, 0)))
    return shaping(site, "start", [limit - length * delta])


def _counting(site: Site, demand: Demand) -> Demand:
    """What a range or a loop's counter is used for bounds its start, and its end less one."""
    bounds = demand.mixed().bounds_only()
    is_start = site.operator == "Range" and site.slot == 0
    return bounds if is_start else bounds.before(lambda y: y + 1)


def _turns(site: Site) -> Demand:
    carried = max(len(site.node.input) - 2, 0)
    stacked = (site.result_extent(0, index) for index in range(carried, len(site.node.output)))
    return _count(site, "trip count", next(filter(None, stacked), None), OPEN_SIZE)


def _starts_loop(site: Site) -> Demand:
    body = site.attribute("body")
    goes_on = site.facts.origin(body.output[0].name, {"Identity"})
    if not site.name(0) and goes_on == body.input[1].name:
        return exactly(0, "Loop would never end", legal=span(0, 0))
    return exactly(1, "lets Loop start", Basis.FLAG)


def _window(site: Site) -> Demand:
    return _count(site, "size", suited(site, 1)[0], _WINDOW, least=2)


def _fourier(site: Site) -> Demand:
    rank = len(site.shape(0) or ())
    axis = _signal_axis(site)
    if site.slot == 2:
        return replace(
            shaping(site, "axis", [axis]), legal=span(-rank, rank - 2) if rank else span()
        )
    size, result = site.extent(0, axis), site.result_extent(axis)
    if result is not None and site.attribute("onesided", 0) and not site.attribute("inverse", 0):
        result = size if size and size // 2 + 1 == result else 2 * (result - 1)
    return _count(site, "length", result, size or OPEN_SIZE)


def _signal_axis(site: Site) -> int:
    stated = site.number(2) if site.name(2) else site.attribute("axis")
    if stated is not None:
        return int(stated)
    sizes = zip((site.shape(0) or ())[:-1], site.result() or (), strict=False)
    return next((axis for axis, (a, b) in enumerate(sizes) if a and b and a != b), -2)


def _frames(site: Site) -> Demand:
    samples, frames, bins = site.extent(0, 1), site.result_extent(1), site.result_extent(2)
    if bins is not None and site.attribute("onesided", 1):
        bins = 2 * (bins - 1)
    known = site.number(3) or (site.elements(2) if site.name(2) else None) or bins
    length = int(known or min(samples or _WINDOW, _WINDOW))
    if site.slot == 3:
        return _count(site, "frame length", known, length)
    step = (samples - length) // (frames - 1) if samples and frames and frames > 1 else None
    return _count(site, "frame step", step, max(length // 4, 1))


def _mel(site: Site) -> Demand:
    rate, bins = site.number(2) or _SAMPLE_RATE, site.result_extent(0)
    if site.slot == 0:
        return _count(site, "number of bands", site.result_extent(1), OPEN_SIZE)
    if site.slot == 1:
        return _count(site, "length", bins and 2 * (bins - 1), _WINDOW)
    if site.slot == 2:
        return _count(site, "sample rate", max(rate, 2 * (site.number(4) or 0)), rate)
    return shaping(site, "band edge", [0 if site.slot == 3 else rate / 2], least=0)


def _most_boxes(site: Site) -> Demand:
    groups = (site.extent(1, 0) or 1) * (site.extent(1, 1) or 1)
    declared = site.result_extent(0)
    return _count(site, "limit", declared and -(-declared // groups), 100)


def _bias_length(site: Site) -> Demand:
    return _count(site, "length", site.result_extent(site.slot + 1), OPEN_SIZE)


RULES: dict[Key, Rule] = {
    **each("BlackmanWindow HammingWindow HannWindow", 0, _window),
    **{("Range", slot): _range for slot in range(3)},
    **{("MelWeightMatrix", slot): _mel for slot in range(5)},
    **{("DFT", slot): _fourier for slot in (1, 2)},
    **{("STFT", slot): _frames for slot in (1, 3)},
    **{("RelativePositionBias", slot): _bias_length for slot in (1, 2)},
    ("TopK", 1): _top,
    ("Loop", 0): _turns,
    ("Loop", 1): _starts_loop,
    ("NonMaxSuppression", 2): _most_boxes,
}
PASSES: dict[Key, Pass] = {("Range", 0): _counting, ("Range", 1): _counting, ("Loop", 0): _counting}
