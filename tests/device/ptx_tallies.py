"""Which path a kernel takes, and what it reads, by the tally that translated PTX keeps.

tests/native/test_cuda_ptx.py runs these. A count is of the PTX instructions that all threads run,
set-up included, for each 16 bytes of output. With -rP they are printed. The ceilings leave up to a
fifth for other compilers; a general path takes several times as many.
"""

import ctypes
import itertools
import os

import driver
import numpy as np
import pytest
from layouts import STRIDED, noise, on_device
from twins import every_distribution

import samefeed as sf
from samefeed._dtypes import DTYPES


class Tally(ctypes.Structure):
    """As in tests/native/ptx/instructions.h."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in ("instructions", "stores", "watch_from", "watch_to", "read_from", "read_to")
    )


@pytest.fixture
def tally():
    return Tally.in_dll(ctypes.CDLL(os.environ["SAMEFEED_STANDIN_KERNELS"]), "tally")


def cost(tally, source, batch_size, step=0, **options):
    """Instructions and stores, for each 16 bytes of a batch."""
    feed = sf.Feed(source, batch_size, device="cuda", to="dlpack", **options)
    tally.instructions = tally.stores = 0
    cells = feed[step]["x"].numpy().nbytes / 16
    print(f"{tally.instructions / cells:.0f} instructions, {tally.stores / cells:.2f} stores")
    return tally.instructions / cells, tally.stores / cells


def random_rows(elements, dtype="float32", values=None):
    return sf.Random({"x": sf.Field((elements,), dtype, values)}, rows=1000)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_a_fill_out_of_phase_costs_little_more(tally, dtype):
    elements = (1 << 17) // DTYPES[dtype].itemsize + 1
    # Whole numbers in a float field are converted, on the general path.
    samplers = sf.Bernoulli | (sf.Uniform | sf.Normal if "float" in dtype else sf.Integers)
    for values in every_distribution(dtype, elements):
        if isinstance(values, samplers):
            source = random_rows(elements, dtype, values)
            in_phase, _ = cost(tally, source, 1, step=0)
            out_of_phase, _ = cost(tally, source, 1, step=1)
            assert out_of_phase < 1.1 * in_phase + 60, values


@pytest.mark.parametrize(
    ("elements", "rows", "options", "ceiling", "stores"),
    [
        (3 * 299 * 299, 1, {}, 230, 1.01),
        (3 * 299 * 299, 1, {"dtypes": {"x": "float16"}}, 460, 2.01),
        (3 * 99 * 99, 5, {"order": "shuffle"}, 220, 1.01),
        (4001, 40, {"order": "shuffle"}, 240, 1.03),
    ],
    ids=["one picture", "to float16", "shuffled", "more rows than the device has teams for"],
)
def test_fills_of_partial_cells(tally, elements, rows, options, ceiling, stores):
    found = cost(tally, random_rows(elements), rows, step=1, **options)
    assert found[0] <= ceiling and found[1] <= stores


def gather_cost(tally, whole, view, dtype=None):
    with on_device(whole, view) as tensor:
        options = {"order": "shuffle", "dtypes": {"x": dtype} if dtype else {}}
        return cost(tally, sf.Arrays({"x": tensor}), len(view), **options)


@pytest.mark.parametrize(
    ("width", "stored", "dtype", "ceiling", "stores"),
    [
        (16, "uint8", None, 285, 1),
        (64, "uint8", None, 105, 1),
        (256, "uint8", None, 52, 1),
        (4096, "uint8", None, 42, 1),
        (101, "uint8", None, 330, 4.2),
        (1001, "uint8", None, 120, 1.4),
        (1001, "float32", None, 120, 1.2),
        (1001, "uint8", "float32", 210, 4),
    ],
)
def test_dense_rows(tally, width, stored, dtype, ceiling, stores):
    whole = noise(((1 << 20) // (width * DTYPES[dtype or stored].itemsize), width), stored)
    found = gather_cost(tally, whole, whole, dtype)
    assert found[0] <= ceiling and found[1] <= stores


@pytest.mark.parametrize(
    ("layout", "side", "stored", "ceiling", "stores"),
    [
        ("transposed", 32, "uint8", 88, 1),
        ("transposed", 33, "uint8", 265, 4),
        ("cropped and transposed", 32, "uint8", 98, 1),
        ("a step", 32, "float32", 116, 1),
        ("Fortran order", 32, "float32", 250, 4),
    ],
)
def test_strided_rows(tally, layout, side, stored, ceiling, stores):
    whole = noise((96, side, side, 3), stored)
    found = gather_cost(tally, whole, STRIDED[layout](whole), "float32")
    assert found[0] <= ceiling and found[1] <= stores


@pytest.mark.parametrize("width", [69, 70, 84])  # margins of 21, 22 and 36 bytes
def test_no_byte_outside_the_array_is_read(tally, width):
    """A guard page cannot see into the word or the cell in which an array ends."""
    whole, out = noise((2, width), np.uint8), driver.Memory(size=256)
    for skew, out_skew in itertools.product(range(16, 20), range(16)):
        with on_device(whole, whole, skew) as tensor:
            start = tensor.memory.pointer + skew
            tally.watch_from, tally.watch_to = start - skew, start + whole.nbytes + 32
            tally.read_from, tally.read_to = tally.watch_to, tally.watch_from
            feed = sf.Feed(sf.Arrays({"x": tensor}), 2, order="shuffle", device="cuda", to="dlpack")
            feed.batch(0, out={"x": driver.Foreign(out, whole.shape, np.uint8, out_skew)})
            out.read()
            assert (tally.read_from, tally.read_to) == (start, start + whole.nbytes)
    out.free()
