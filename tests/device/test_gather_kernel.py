"""The gather kernel writes what indexing gives, and no more."""

import driver
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import check_twins, same_bytes

import samefeed as sf
from samefeed._dtypes import DTYPES

pytestmark = pytest.mark.gpu


def noise(shape, dtype):
    """Any bit pattern, NaNs and denormals included."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(1).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    return (raw & 1 if dtype.kind == "b" else raw).view(dtype)[..., 0]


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
    memory = driver.Memory(np.frombuffer(bytes(skew) + whole.tobytes(), np.uint8))
    offset = skew + array.ctypes.data - whole.ctypes.data
    tensor = driver.Foreign(memory, array.shape, dtype, offset, array.strides)
    order = data.draw(st.sampled_from(["sequential", "shuffle"]))
    feed = sf.Feed(sf.Arrays({"x": tensor}), 3, order=order, device="cuda", to="dlpack")

    rows = array[feed.rows(-1)]
    expected = np.frombuffer(b"Z" * out_skew + rows.tobytes() + b"Z" * 32, np.uint8)
    out = driver.Memory(np.full_like(expected, ord("Z")))
    feed.batch(-1, out={"x": driver.Foreign(out, rows.shape, dtype, out_skew)})
    same_bytes(out.read(), expected)
    memory.free()
    out.free()


@pytest.mark.huge
def test_rows_beyond_4_gib():
    memory = driver.Memory(size=2**32 + 2**20)
    tail = driver.Foreign(memory, (2**20,), np.uint8, offset=2**32)
    sf.fill(tail, sf.Integers(0, 255))
    source = sf.Arrays({"x": driver.Foreign(memory, (2**24 + 2**12, 256), np.uint8)})[2**24 :]
    feed = sf.Feed(source, 64, order="shuffle", device="cuda", to="dlpack")
    expected = sf.fill(np.empty((2**12, 256), np.uint8), sf.Integers(0, 255))
    same_bytes(feed[5]["x"].numpy(), expected[feed.rows(5) - 2**24])
    memory.free()
