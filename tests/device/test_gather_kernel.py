"""The gather kernel writes what indexing gives, and no more."""

import driver
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import STRIDED, check_gather, noise, on_device
from twins import check_twins, same_bytes

import samefeed as sf
from samefeed._dtypes import DTYPES

pytestmark = pytest.mark.gpu

LONG_TILES = 70_000  # units in a batch, for which a small device takes 512 at a time


@pytest.mark.parametrize("order", ["sequential", "shuffle", "windows", sf.Blocks(8, 5)])
def test_rows_of_every_size(order):
    widths = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 100, 256, 1000, 4099, 16400]
    arrays = {str(width): noise((301, width), np.uint8) for width in widths}
    feed = sf.Feed(sf.Arrays(arrays), 37, order=order, device="cuda", to="dlpack")
    for step in (0, 1, -1):
        for name, found in feed.batch(step, 3).items():
            same_bytes(found.numpy(), arrays[name][feed.rows(step, 3)])


def test_images_and_labels():
    arrays = {"image": noise((9, 3, 224, 224), np.float32), "label": np.arange(9, dtype=np.int32)}
    check_twins(sf.Arrays(arrays), 2, at=(0, -1), order="shuffle")


def test_many_short_rows():
    check_twins(sf.Arrays({"y": np.arange(30000, dtype=np.int32)}), 20000, order="shuffle")


@pytest.mark.parametrize("last", ["short", "drop", "wrap"])
def test_subsets_shards_and_last_batches(last):
    source = sf.Arrays({"x": noise((400, 5), np.float32)})[7:].split(0.6, 1)[0][::-3]
    for order in ("sequential", "shuffle"):
        check_twins(source, 8, at=(0, -1), epoch=1, order=order, last=last, shard=(2, 3))


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("width", [7, 8])
def test_every_conversion(stored, width):
    dtype = DTYPES[stored].numpy
    with np.errstate(all="ignore"):
        usual = np.linspace(-300, 300, 40 * width).reshape(40, width).astype(dtype)
    data = np.concatenate([noise((40, width), dtype), usual])
    source = sf.Arrays(dict.fromkeys(DTYPES, data))
    check_twins(source, 80, order="shuffle", dtypes={name: name for name in DTYPES})


def test_host_layouts_arrive_dense_and_native():
    x = np.arange(2400.0).reshape(20, 4, 5, 6)
    arrays = {"f": np.asfortranarray(x), "big": x.astype(">f4"), "cut": x[::-1, :, ::2]}
    check_twins(sf.Arrays(arrays | {"complex": x + 1j}), 6, at=(1,), order="shuffle")


def test_more_fields_than_one_launch_takes():
    arrays = {str(i): noise((10, i % 4), np.int16) for i in range(70)}
    check_twins(sf.Arrays(arrays), 4, at=(2,), order="shuffle")


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["uint8", "int16", "float32", "float64", "complex128"]))
def test_device_arrays_of_any_layout_into_any_alignment(data, dtype):
    shape = data.draw(st.lists(st.integers(1, 8), min_size=1, max_size=4))
    whole = noise(shape, dtype).copy()
    steps = [slice(None, None, data.draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape]
    array = whole[tuple(steps)].transpose(data.draw(st.permutations(range(len(shape)))))
    skew, out_skew = data.draw(st.sampled_from([0, 1, 4, 8])), data.draw(st.integers(0, 16))
    order = data.draw(st.sampled_from(["sequential", "shuffle"]))
    check_gather(whole, array, 3, order=order, skew=skew, out_skew=out_skew)


@pytest.mark.parametrize("order", ["sequential", "shuffle"])
@pytest.mark.parametrize("first_width", [56, 250, 2070])
def test_odd_rows_with_every_margin_and_shift(first_width, order):
    for n, width in enumerate(range(first_width, first_width + 17)):
        whole = noise((70, width), np.uint8)
        check_gather(whole, whole, 70, order=order, skew=n % 4, out_skew=5 * n % 16)
        check_gather(whole, whole[:, 3:-2], 70, order=order)


# Around the lengths, in units, at which a tile has 32 rows, or a row fills a tile.
@pytest.mark.parametrize("units", [1, 3, 4, 5, 15, 16, 17, 127, 511, 512, 513, 1500])
def test_long_tiles(units):
    rows = LONG_TILES // units if units > 5 else 500
    whole = noise((rows, units), np.uint64)
    check_gather(whole, whole, rows, out_skew=8)


@pytest.mark.parametrize("width", [16 * 16 + 37, 16 * 17 + 35, 16 * 513 + 21])
def test_long_tiles_of_odd_rows(width):
    whole = noise((LONG_TILES // (width // 16 - 2), width), np.uint8)
    check_gather(whole, whole, len(whole), skew=1)


@pytest.mark.parametrize("layout", STRIDED)
@pytest.mark.parametrize("side", [12, 13], ids=["packed", "single"])
def test_strided_rows(layout, side):
    cases = [(stored, None) for stored in ("uint8", "int16", "float32", "int64")]
    cases += [("uint8", "float32"), ("uint8", "float16"), ("uint8", "bfloat16")]
    cases += [("float32", "float16"), ("float16", "float32"), ("int16", "float64")]
    for stored, dtype in cases:
        whole = noise((7, side, side, 3), stored).copy()
        check_gather(whole, STRIDED[layout](whole), 7, dtype)


def test_strided_rows_that_the_loops_leave():
    whole = noise((5, 4, 4, 8, 4), np.uint8).copy()
    check_gather(whole, whole.transpose(0, 4, 3, 2, 1), 5, "float32")  # four axes
    check_gather(whole, whole[..., 0], 5, "float32", out_skew=4)
    check_gather(whole, whole[..., 0], 5, "float32", out_skew=2)


def test_odd_rows_that_two_columns_share():
    whole = noise((40, 2 * 101), np.uint8).copy()
    views = [whole[:, 1:102], whole[:, ::2]]
    with on_device(whole, views[0]) as dense, on_device(whole, views[1]) as strided:
        source = sf.concat([sf.Arrays(dense), sf.Arrays(strided)])
        for order in ("sequential", "shuffle"):
            feed = sf.Feed(source, 80, order=order, device="cuda", to="dlpack")
            same_bytes(feed[0].numpy(), np.concatenate(views)[feed.rows(0)])


@pytest.mark.huge
def test_rows_beyond_4_gib():
    memory = driver.Memory(size=2**32 + 2**20)
    tail = driver.Foreign(memory, (2**20,), np.uint8, offset=2**32)
    sf.fill(tail, sf.Integers(0, 255))
    source = sf.Arrays({"x": driver.Foreign(memory, (2**24 + 2**12, 256), np.uint8)})[2**24 :]
    feed = sf.Feed(source, 64, order="shuffle", device="cuda", to="dlpack")
    expected = sf.fill(np.empty((2**12, 256), np.uint8), sf.Integers(0, 255))
    same_bytes(feed[5]["x"].numpy(), expected[feed.rows(5) - 2**24])

    # And a strided row whose offsets are just too far apart for 32 bits.
    sf.fill(driver.Foreign(memory, (8,), np.uint8, offset=2**31), sf.Integers(0, 255), seed=1)
    source = sf.Arrays(driver.Foreign(memory, (8, 2), np.uint8, 2**31, strides=(1, 2**31)))
    expected = np.stack([memory.read(start=start, size=8) for start in (2**31, 2**32)], axis=1)
    same_bytes(sf.Feed(source, 8, device="cuda", to="dlpack")[0].numpy(), expected)
    memory.free()
