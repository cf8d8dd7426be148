"""The fill kernel's fast path: each loop over several turns, and each side of every shortcut."""

import driver
import numpy as np
import pytest
from twins import check_twins, every_distribution, same_bytes

import samefeed as sf
from samefeed._device import Device
from samefeed._dtypes import DTYPES
from samefeed._sources.random import Overflowing
from samefeed._targets.buffer import Buffer

pytestmark = pytest.mark.gpu

FLOATS = [name for name in DTYPES if "float" in name and name != "float64"]
HALVES = ["float16", "bfloat16"]
CARRY = 2**36  # an element at which the counter's high word changes, for draws of every width


def random_of(values, shape, dtype, **options):
    return Overflowing(
        {f"f{i}": sf.Field(shape, dtype, v) for i, v in enumerate(values)}, **options
    )


def edges_of_shortcuts(dtype):
    import ml_dtypes

    info = ml_dtypes.finfo(DTYPES[dtype].numpy)
    ulp, most = float(info.eps), float(info.max)
    return [
        *(sf.Uniform(0, 1), sf.Uniform(-4, 3.999), sf.Uniform(-4, 4), sf.Uniform(0, 255)),
        # Clamps that are often needed: above, below, and at both ends.
        *(sf.Uniform(1, 1 + 2 * ulp), sf.Uniform(1 + 0.3 * ulp, 1 + 2.3 * ulp)),
        *(sf.Uniform(-1 - 2.7 * ulp, -1), sf.Uniform(-1e-60, 1e-60)),
        *(sf.Normal(0, 1), sf.Normal(-1e-60, 0), sf.Normal(0, most / 7.1), sf.Normal(0, most / 2)),
        *(sf.Normal(0.9 * most, most / 8), sf.Normal(-0.9 * most, most / 8)),
    ]


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "uint64", *FLOATS, "float64"])
def test_several_turns_across_a_carry_in_the_counter(dtype):
    width = 27000 // DTYPES[dtype].itemsize // 8 * 8 + 16
    source = random_of(every_distribution(dtype, width), (width,), dtype)
    check_twins(source, 1, at=(CARRY // width,))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "uint64", *FLOATS, "float64"])
def test_several_turns_out_of_phase_across_a_carry_in_the_counter(dtype):
    width = 27000 // DTYPES[dtype].itemsize | 1
    while CARRY // width % 2 == 0:  # so that the row begins at an odd element
        width += 2
    source = random_of(every_distribution(dtype, width), (width,), dtype)
    check_twins(source, 1, at=(CARRY // width,))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_every_phase(dtype):
    width = 1200 // DTYPES[dtype].itemsize + 1
    source = random_of(every_distribution(dtype, width), (width,), dtype)
    check_twins(source, 1, at=range(16 // DTYPES[dtype].itemsize))


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_side_of_the_float_shortcuts(dtype):
    check_twins(random_of(edges_of_shortcuts(dtype), (1025,), dtype), 1, at=(0, 1))


@pytest.mark.parametrize("dtype", ["bool", "float8_e5m2"])
def test_8_bit_coins(dtype):
    values = [sf.Bernoulli(n / 256) for n in (0, 1, 85, 127, 128, 129, 170, 255)]
    check_twins(random_of(values, (2048,), dtype), 1)


@pytest.mark.parametrize("stored", HALVES)
@pytest.mark.parametrize("order", ["sequential", "shuffle"])
@pytest.mark.parametrize("width", [1100, 1101])
def test_float32_stored_in_16_bits(stored, order, width):
    values = [*edges_of_shortcuts("float32"), sf.Normal(0, 4e4), sf.Uniform(-1e-4, 1e-4)]
    source = random_of(values, (width,), "float32", rows=50)
    check_twins(source, 3, at=(1, 2), order=order, dtypes=dict.fromkeys(source.fields, stored))


@pytest.mark.parametrize("offset", [*range(0, 16, 2), 5])
def test_float32_stored_in_16_bits_at_any_offset(offset):
    source, options = sf.Random({"x": sf.Field((41,))}), {"dtypes": {"x": "float16"}}
    feed = sf.Feed(source, device="cuda", to="dlpack", **options)
    for step in range(4):
        expected = np.full(offset + 82 + 32, 0x5A, np.uint8)
        memory = driver.Memory(expected)
        out = Buffer(memory, memory.pointer + offset, (1, 41), DTYPES["float16"], Device("cuda"))
        feed.batch(step, out={"x": out})
        expected[offset:-32] = sf.Feed(source, **options)[step]["x"][0].view(np.uint8)
        same_bytes(memory.read(), expected)
        memory.free()


@pytest.mark.parametrize("batch_size", [1, 5, 48, 49])  # a small device has teams for 48
@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_shuffled_rows_of_whole_cells(dtype, batch_size):
    width = 336 // DTYPES[dtype].itemsize
    source = random_of(every_distribution(dtype, width), (width,), dtype, rows=2**40)
    check_twins(source, batch_size, at=(3,), order="shuffle")


# A small device has teams for 12 of the short rows. The longer ones get more blocks.
@pytest.mark.parametrize(("row_bytes", "batch_size"), [(17, 3), (800, 12), (800, 13), (1100, 90)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_shuffled_rows_of_partial_cells(dtype, row_bytes, batch_size):
    width = row_bytes // DTYPES[dtype].itemsize | 1
    source = random_of(every_distribution(dtype, width), (width,), dtype, rows=2**40)
    check_twins(source, batch_size, at=(3,), order="shuffle")


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("width", [2000, 2001])
def test_a_shuffled_row_across_a_carry_in_the_counter(dtype, width):
    middle = CARRY // width
    source = random_of(every_distribution(dtype, width), (width,), dtype, rows=2 * middle)
    check_twins(source[middle - 2 : middle + 3], 5, order="shuffle")
