"""Indices, class labels and the keys of dictionaries."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from samefeed._extras import require
from samefeed._models.values.demand import Basis, Demand, covering, exactly, span
from samefeed._models.values.operators.solving import suited
from samefeed._models.values.operators.table import Key, Rule, each
from samefeed._models.values.site import Site, complete

_CLASSES = 10  # Of a OneHot whose depth is left to us.
_KEY_LISTS = (
    "keys_int64s", "keys_floats", "keys_strings", "keys_tensor", "cats_int64s", "cats_strings",
    "pool_int64s", "pool_strings",
)  # fmt: skip


def rows_of(site: Site, slot: int, axis: int = 0, *, wraps: bool = False) -> Demand:
    """Ask for indices into one axis of an operand. If they wrap, negative ones are legal."""
    rows, table = site.extent(slot, axis), site.label(slot)
    if not rows:
        return Demand(f"indexes {table}, of unknown size", span(0), whole=True)
    legal = span(-rows if wraps else 0, rows - 1)
    return covering(0, rows - 1, f"indexes {table}, {rows} rows", legal=legal)


def indexes(slot: int, axis: int = 0) -> Rule:
    return lambda site: rows_of(site, slot, axis)


def _along(attribute: str) -> Rule:
    return lambda site: rows_of(site, 0, site.attribute(attribute, 0), wraps=True)


def _coordinates(site: Site) -> Demand | None:
    first, count = site.attribute("batch_dims", 0), site.extent(1, -1)
    sizes = complete((site.shape(0) or ())[first : first + (count or 0)])
    if count == 1:
        return rows_of(site, 0, first, wraps=True)
    if not sizes or len(sizes) != count:
        return _first_place(site)
    reason = f"indexes {site.label(0)}, {' x '.join(map(str, sizes))}"
    ends = np.array(sizes)
    return covering(0, ends - 1, reason, legal=span(-ends, ends - 1))


def _first_place(site: Site) -> Demand:
    return exactly(0, f"a place in {site.label(0)}", Basis.GUESS)


def _labels(site: Site) -> Demand | None:
    classes, ignored = site.extent(0, 1), site.attribute("ignore_index")
    if not classes:
        return None
    low, high = 0, classes - 1
    legal = span(low, high) if ignored is None else span(min(low, ignored), max(high, ignored))
    # The mean loss of a batch that has only ignored labels is NaN.
    if ignored is not None and low <= ignored <= high and classes > 1:
        low, high = (ignored + 1, high) if ignored < high - ignored else (low, ignored - 1)
    return covering(low, high, f"class labels, {classes} classes", legal=legal)


def _one_hot(site: Site) -> Demand:
    stated = site.number(1)
    axis = site.attribute("axis", -1)
    wanted = suited(site, 1)[0] if not stated and axis == -1 else None
    depth = int(stated or site.result_extent(axis) or wanted or _CLASSES)
    if site.slot == 0:
        return covering(0, depth - 1, f"class labels, {depth} classes", legal=span())
    return exactly(depth, "the depth of OneHot", legal=span(1), host=True)


def _unpooled(site: Site) -> Demand | None:
    sizes = complete(site.result()) or site.sizes(0)
    if sizes is None:
        return None
    places = int(np.prod(sizes))
    return covering(0, places - 1, f"places in the output of MaxUnpool, {places}", legal=span(0))


def _write_places(site: Site) -> Demand | None:
    axis = site.attribute("axis", -2)
    room, written = site.extent(0, axis), site.extent(1, axis)
    if room is None or written is None:
        return _first_place(site)
    reason = f"where {written} entries go in {site.label(0)}, which holds {room}"
    return covering(0, room - written, reason, legal=span(0))


def _regions(site: Site) -> Demand:
    scale = site.attribute("spatial_scale", 1.0) or 1.0
    corner = [((site.extent(0, axis) or 2) - 1) / scale for axis in (-1, -2)]
    picture = [0] if site.operator == "MaxRoiPool" else []
    return exactly([*picture, 0, 0, *corner], f"boxes in {site.label(0)}: all of it")


def _keys(site: Site) -> Demand | None:
    """Unknown keys are legal as a rule, but they would all take one path through the model."""
    dtype = site.facts.dtype(site.name(0))
    for attribute in _KEY_LISTS:
        keys = site.attribute(attribute, [])
        if not isinstance(keys, list):
            keys = require("onnx").numpy_helper.to_array(keys).ravel().tolist()
        if not keys or isinstance(keys[0], (bytes, str)) != bool(dtype and dtype.kind == "O"):
            continue
        reason = f"keys that {site.operator} knows"
        if isinstance(keys[0], (bytes, str)):
            texts = (key if isinstance(key, str) else key.decode(errors="replace") for key in keys)
            return Demand(reason, texts=(tuple(texts),))
        if run := _longest_run(keys):
            return covering(run[0], run[-1], reason, legal=span())
        return exactly(keys[0], reason, Basis.GUESS)
    return None


def _longest_run(keys: list[float]) -> list[int]:
    """Return the most consecutive whole numbers among some keys."""
    whole = sorted({int(key) for key in keys if float(key).is_integer()})
    runs = itertools.groupby(enumerate(whole), lambda pair: pair[1] - pair[0])
    return max(([key for _, key in run] for _, run in runs), key=len, default=[])


def _parsed(site: Site) -> Demand | None:
    source = site.facts.dtype(site.name(0))
    if source is None or source.kind != "O" or site.attribute("to") == source.onnx:
        return None
    return Demand("text that Cast reads as a number", texts=(("1",),))


def _selects(site: Site) -> Demand | None:
    kept, length = site.result_extent(site.attribute("axis", 0)), site.length(1)
    if kept is None or length is None:
        return None
    return exactly(np.arange(length) < kept, f"selects the {kept} that the output declares")


def _picture_numbers(site: Site) -> Demand:
    return replace(rows_of(site, 0), reason=f"picks pictures of {site.label(0)}")


RULES: dict[Key, Rule] = {
    **each("Gather GatherElements Scatter ScatterElements", 1, _along("axis")),
    **each("GatherND ScatterND", 1, _coordinates),
    **each("GatherPacked TorchEmbedding", 1, indexes(0)),
    **each("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 1, _labels),
    **each("CropAndResize RoiAlign", 2, _picture_numbers),
    **each("MaxRoiPool RoiAlign", 1, _regions),
    **each("CategoryMapper LabelEncoder OneHotEncoder TfIdfVectorizer", 0, _keys),
    **each("SequenceAt SequenceErase", 1, _first_place),
    ("SequenceInsert", 2): _first_place,
    ("GatherBlockQuantized", 1): _along("gather_axis"),
    ("ArrayFeatureExtractor", 1): indexes(0, -1),
    ("GroupedMatMul", 2): indexes(1),
    ("WordConvEmbedding", 0): indexes(3),
    ("NGramRepeatBlock", 0): indexes(1, -1),
    ("OneHot", 0): _one_hot,
    ("OneHot", 1): _one_hot,
    ("OneHot", 2): lambda site: exactly([0, 1], "the off and on values of OneHot"),
    ("MaxUnpool", 1): _unpooled,
    ("TensorScatter", 2): _write_places,
    ("Compress", 1): _selects,
    ("Cast", 0): _parsed,
}
