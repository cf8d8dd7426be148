"""Each loop of the kernels for several turns on a real card.

An H100's resident threads cover 2.16 MB in one turn. The stand-in's first device is so small that
the other tests make its threads loop.
"""

import numpy as np
import pytest
from layouts import STRIDED, check_gather, noise
from test_fill_loops import CARRY, FLOATS, HALVES, edges_of_shortcuts, random_of
from twins import check_twins, every_distribution

import samefeed as sf
from samefeed._dtypes import DTYPES

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu]

BYTES = 9 << 20


def rows_of(width, dtype):
    return BYTES // (width * DTYPES[dtype].itemsize) + 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1008, 1001], ids=["in phase", "out of phase"])
def test_every_sampler_across_a_carry_in_the_counter(dtype, width):
    values = every_distribution(dtype, width)
    values += edges_of_shortcuts(dtype) if dtype in FLOATS else []
    rows = rows_of(width, dtype) | 1
    while CARRY // (rows * width) % 2 == 0:  # so that an odd width begins at an odd element
        rows += 2
    check_twins(random_of(values, (width,), dtype), rows, at=(CARRY // (rows * width),))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    ("width", "order"),
    [
        (1008, "shuffle"),
        (1 << 18, "shuffle"),
        (1001, "shuffle"),
        (3 * 299 * 299, "shuffle"),
        (1001, "sequential"),
    ],
    ids=["whole cells", "long rows", "partial cells", "long odd rows", "out of phase"],
)
def test_every_layout(dtype, width, order):
    source = random_of(every_distribution(dtype, width), (width,), dtype, rows=2**30)
    check_twins(source, rows_of(width, dtype) | 1, at=(1,), order=order)


@pytest.mark.parametrize("stored", [*HALVES, "float64"])
@pytest.mark.parametrize("order", ["sequential", "shuffle"])
@pytest.mark.parametrize("width", [1008, 1001])
def test_float32_stored_otherwise(stored, order, width):
    source = random_of(edges_of_shortcuts("float32"), (width,), "float32", rows=2**30)
    dtypes = dict.fromkeys(source.fields, stored)
    check_twins(source, rows_of(width, stored) | 1, at=(1,), order=order, dtypes=dtypes)


def test_several_waves_of_blocks():
    check_twins(sf.Random({"x": sf.Field((1 << 20,))}), 37, at=(3,))


@pytest.mark.parametrize("width", [1, 16, 64, 101, 1001, 1 << 16, 3 * 299 * 299])
@pytest.mark.parametrize(
    ("stored", "dtype"), [("float32",) * 2, ("uint8",) * 2, ("uint8", "float16")]
)
def test_gathers(width, stored, dtype):
    rows = rows_of(width, dtype)
    table = sf.fill(np.empty((2 * rows, width), stored), sf.Integers(0, 255))
    check_twins(sf.Arrays({"x": table}), rows, at=(1,), order="shuffle", dtypes={"x": dtype})


@pytest.mark.parametrize("layout", STRIDED)
@pytest.mark.parametrize("side", [224, 299])
@pytest.mark.parametrize(("stored", "dtype"), [("float32", None), ("uint8", "float32")])
def test_strided_gathers(layout, side, stored, dtype):
    whole = noise((rows_of(side * side, "float32"), side, side, 3), stored).copy()
    check_gather(whole, STRIDED[layout](whole), len(whole), dtype)


@pytest.mark.parametrize("width", [256, 1001])
def test_the_longest_tiles(width):
    """An H100's warps take 512 units at a time once a batch has 8.7 million."""
    table = sf.fill(np.empty((16 * BYTES // width, width), np.uint8), sf.Integers(0, 255))
    check_twins(sf.Arrays({"x": table}), len(table), order="shuffle")
