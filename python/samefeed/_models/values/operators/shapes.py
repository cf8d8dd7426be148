"""Tensors that give a shape, sizes or scales. They are solved from declared shapes if need be."""

from __future__ import annotations

import itertools
import math

import numpy as np

from samefeed._models.values.demand import Demand
from samefeed._models.values.operators.solving import (
    MOST_TRIES,
    OPEN_SIZE,
    even_factors,
    result_like,
    shaping,
    suited,
    unsolved,
)
from samefeed._models.values.operators.table import Key, Rule
from samefeed._models.values.site import Site


def _reshape(site: Site) -> Demand:
    data, stated = site.sizes(0), site.entries(1)
    if not stated:
        return unsolved(site, "shape")
    sizes = list(result_like(site, len(stated)))
    if data is None:
        return shaping(site, "shape", sizes, [1] * len(sizes), least=-1)
    for axis, entry in enumerate(stated):
        copies = entry == 0 and axis < len(data) and not site.attribute("allowzero", 0)
        if entry is not None and entry >= 0:
            sizes[axis] = data[axis] if copies else entry
    # The operator that takes the result may need sizes too, if the elements allow them.
    pairs = zip(sizes, suited(site, len(sizes)), strict=True)
    wanted = [other if size is None else size for size, other in pairs]
    shape = _filled(wanted, data)
    if math.prod(size or 0 for size in shape) != math.prod(data):
        shape = _filled(sizes, data)
        clashes = any(
            size != 1 and other not in (None, size)
            for size, other in zip(shape, wanted, strict=True)
        )
        if clashes or math.prod(size or 0 for size in shape) != math.prod(data):
            # No shape suits this data. Say what is needed, so that the data's size can give way.
            rest = iter([-1])
            shape = [next(rest, 1) if size is None else size for size in wanted]
    return shaping(site, "shape", shape, least=-1)


def _filled(sizes: list[int | None], data: tuple[int, ...]) -> list[int | None]:
    """Share the elements that the known sizes leave between the open ones."""
    known = math.prod(size for size in sizes if size is not None)
    left = math.prod(data) // known if known else 1
    # The batch stays first, and between equal ranks every axis stays as it is where it can.
    for axis, size in enumerate(data if len(data) == len(sizes) else data[:1]):
        if sizes[axis] is None and sizes.count(None) > 1 and size and left % size == 0:
            sizes[axis], left = size, left // size
    factors = iter(even_factors(left, sizes.count(None)))
    return [next(factors) if size is None else size for size in sizes]


def _expand(site: Site) -> Demand:
    count, data = site.length(1), site.shape(0)
    if not count or data is None:
        return unsolved(site, "shape")
    result = suited(site, max(count, len(data)))[-count:]
    own = ((1,) * count + data)[-count:]
    solved = [size if size != 1 else wanted for size, wanted in zip(own, result, strict=True)]
    usual = [OPEN_SIZE if size == 1 else 1 for size in own]
    return shaping(site, "shape", solved, usual, least=0, others=(1,))


def _whole_result(site: Site) -> Demand:
    return shaping(site, "shape", suited(site, site.length(site.slot) or 1), least=0)


def _repeats(site: Site) -> Demand:
    data = site.shape(0)
    if not data:
        return unsolved(site, "repeats")
    pairs = zip(data, suited(site, len(data)), strict=True)
    solved = [
        max(after // size, min(after, 1)) if size and after is not None else None
        for size, after in pairs
    ]
    return shaping(site, "repeats", solved, [1] * (len(data) - 1) + [2], least=0, others=(1,))


def _resized(site: Site) -> list[tuple[int | None, int | None, int]]:
    """Return each resized axis's size before and after, and the factor that it usually gets."""
    data = site.shape(0) or ()
    rank, result = len(data), suited(site, len(data))
    # Runtimes interpolate along two or three axes only, and never along the channels.
    channels_last = rank == 4 and data[3] in (1, 3, 4) and data[1] not in (1, 3, 4)
    spatial = (1, 2) if channels_last else range(2 if rank > 2 else 0, rank)
    axes = [axis % rank for axis in site.attribute("axes", range(rank)) if -rank <= axis < rank]
    return [(data[axis], result[axis], 2 if axis in spatial else 1) for axis in axes]


def _scales(site: Site) -> Demand:
    axes = _resized(site)
    if not axes:
        return unsolved(site, "scales")
    solved = [_ratio(before, after) for before, after, _ in axes]
    return shaping(site, "scales", solved, [usual for *_, usual in axes], least=1e-6, others=(1,))


def _ratio(before: int | None, after: int | None) -> float | None:
    if not before or not after:
        return None
    # The new size is rounded down, so a ratio that float32 rounds down would lose a pixel.
    exact = float(np.float32(after / before)) * before == after
    return after / before if exact else (after + 0.25) / before


def _new_sizes(site: Site) -> Demand:
    axes = _resized(site)
    if not axes:
        return unsolved(site, "sizes")
    # The batch and the channels have no choice, whatever an input's name suggests.
    solved = [after or (before if factor == 1 else None) for before, after, factor in axes]
    usual = [(before or OPEN_SIZE) * factor for before, _, factor in axes]
    return shaping(site, "sizes", solved, usual, least=1)


def _region(site: Site) -> Demand:
    if len(site.node.input) == 2:  # Version 10 has its scales here.
        return _scales(site)
    half = (site.length(1) or 0) // 2
    return shaping(site, "region", [0] * half + [1] * half)


def _cropped(site: Site) -> Demand:
    axes = _resized(site)
    usual = [before or OPEN_SIZE for before, _, _ in axes]
    return shaping(site, "shape", [after for _, after, _ in axes], usual, least=1)


def _grid_size(site: Site) -> Demand:
    axes = site.extent(0, 1) or 2
    spatial = result_like(site, axes + 2)[1:-1]
    return shaping(site, "size", [site.extent(0, 0), 1, *spatial], least=1)


def _unpooled_shape(site: Site) -> Demand:
    data, kernel = site.shape(0) or (), site.attribute("kernel_shape", [])
    strides = site.attribute("strides", [1] * len(kernel))
    usual = [size or 1 for size in data]
    for axis, (size, stride) in enumerate(zip(kernel, strides, strict=False), start=2):
        if axis < len(usual):
            usual[axis] = (usual[axis] - 1) * stride + size
    return shaping(site, "shape", result_like(site, len(data)), usual, least=0)


def _folded(site: Site) -> Demand:
    """Col2Im's image and block must together explain both axes of its columns."""
    count, data = site.length(site.slot), site.sizes(0)
    if not count or data is None or len(data) != 3:
        return unsolved(site, "shape")
    result = result_like(site, count + 2)
    image: list[int | None] = [*(site.whole_numbers(1) or result[2:])]
    block = site.whole_numbers(2) or _block(site, data, result[1], image)
    if None in image and len(block) == count:
        places = even_factors(data[2], count)
        image = [_span(site, axis, block, places[axis]) for axis in range(count)]
    return shaping(site, "shape", image if site.slot == 1 else block, least=1)


def _span(site: Site, axis: int, block: list[int], places: int) -> int:
    """Return the least size along an axis in which a block has a number of places."""
    count = len(block)
    stride = site.attribute("strides", [1] * count)[axis]
    dilation = site.attribute("dilations", [1] * count)[axis]
    padding = sum(site.attribute("pads", [0] * 2 * count)[axis::count])
    return int((places - 1) * stride + dilation * (block[axis] - 1) + 1 - padding)


def _block(
    site: Site, data: tuple[int, ...], channels: int | None, image: list[int | None]
) -> list[int]:
    count, area = len(image), data[1] // (channels or 1)
    divisors = [n for n in range(1, min(area, 64) + 1) if area % n == 0]

    def fits(block: list[int]) -> bool:
        strides = site.attribute("strides", [1] * count)
        places = [
            ((size or 0) - _span(site, axis, block, 1)) // strides[axis] + 1
            for axis, size in enumerate(image)
        ]
        whole = math.prod(block) == area or (channels is None and area % math.prod(block) == 0)
        return whole and min(places) > 0 and math.prod(places) == data[2]

    tries = itertools.islice(itertools.product(divisors, repeat=count), MOST_TRIES)
    return next(filter(fits, map(list, tries)), even_factors(area, count))


def _crop_size(site: Site) -> Demand:
    return shaping(site, "crop size", result_like(site, 4)[2:], least=1)


RULES: dict[Key, Rule] = {
    ("Reshape", 1): _reshape,
    ("Expand", 1): _expand,
    ("ConstantOfShape", 0): _whole_result,
    ("Tile", 1): _repeats,
    ("Upsample", 1): _scales,
    ("Resize", 1): _region,
    ("Resize", 2): _scales,
    ("Resize", 3): _new_sizes,
    ("CenterCropPad", 1): _cropped,
    ("AffineGrid", 1): _grid_size,
    ("MaxUnpool", 2): _unpooled_shape,
    ("Col2Im", 1): _folded,
    ("Col2Im", 2): _folded,
    ("CropAndResize", 3): _crop_size,
}
