"""Tensors that say how long each sequence in a batch is."""

from __future__ import annotations

import math

import numpy as np

from samefeed._models.values.demand import Basis, Demand, covering, exactly, span
from samefeed._models.values.facts import CONVERTS, RESHAPES
from samefeed._models.values.operators.table import ANY, Key, Rule, each
from samefeed._models.values.site import Site

_SPREADS = CONVERTS | RESHAPES | {"Expand", "Tile", "Transpose"}


def lengths_of(site: Site, slot: int, axis: int) -> Demand:
    """Ask for the lengths of the sequences that lie along one axis of an operand."""
    size = site.extent(slot, axis)
    reason = f"sequence lengths in {site.operator}"
    if size is None:
        return Demand(reason, span(1), span(0), whole=True, basis=Basis.LENGTH)
    bounds = {"safe": span(min(size, 1), size), "legal": span(0, size)}
    return exactly(size, f"{reason}, at most {size}", Basis.LENGTH, whole=True, **bounds)


def _recurrent(site: Site) -> Demand:
    return lengths_of(site, 0, site.attribute("layout", 0))


def _places_compared(site: Site) -> float | None:
    """Return how many places 0, 1, 2... the other operand counts: NaN if that is not known."""
    facts = site.facts
    source = facts.origin(site.name(1 - site.slot), _SPREADS)
    value = facts.value(source)
    if value is not None and value.size > 1:
        return value.size if (value.ravel() == np.arange(value.size)).all() else None
    maker = facts.graph.producer(source)
    if maker is None or maker.op_type != "Range":
        return None
    return (facts.shape(source) or (None,))[0] or math.nan


def _makes_mask(site: Site) -> Demand | None:
    if (places := _places_compared(site)) is None:
        return None
    reason = "sequence lengths, from which a mask is made"
    return exactly(places, reason, Basis.LENGTH, safe=span(0), whole=True)


def _makes_one_hot(site: Site) -> Demand | None:
    places = _places_compared(site)
    if places is None or math.isnan(places):
        return None
    return covering(0, places - 1, f"class labels, {places} classes", legal=span())


RULES: dict[Key, Rule] = {
    **each("AttnLSTM DynamicQuantizeLSTM GRU LSTM RNN", 4, _recurrent),
    **each("Greater GreaterOrEqual Less LessOrEqual", ANY, _makes_mask),
    ("Equal", ANY): _makes_one_hot,
    ("ReverseSequence", 1): lambda site: lengths_of(site, 0, site.attribute("time_axis", 0)),
    ("AttnLSTM", 12): lambda site: lengths_of(site, 11, 1),
    ("Attention", 6): lambda site: lengths_of(site, 1, -2),
    ("RemovePadding", 1): lambda site: lengths_of(site, 0, 1),
}
