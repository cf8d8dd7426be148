"""`Arrays` gives what indexing gives, for any kind and layout of array."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samefeed as sf

DTYPES = ["?", "u1", "<i2", ">i2", ">f4", "<f8", ">u8", ">c8", "c16", ">U3", "S5", ">M8[s]", ">g"]
DTYPES += [ml_dtypes.bfloat16, [("a", ">i2"), ("b", "<f4")]]


def check(array, batch_size, **options):
    feed = sf.Feed(sf.Arrays({"x": array}), batch_size, **options)
    for step in range(len(feed)):
        found, expected = feed[step]["x"], array[feed.rows(step)]
        expected = expected.astype(options.get("dtypes", {}).get("x") or found.dtype)
        assert found.flags.c_contiguous and found.dtype.isnative and found.shape == expected.shape
        assert found.tobytes() == expected.tobytes() or np.array_equal(found, expected)
    return feed


@pytest.mark.isa
@settings(max_examples=400)
@given(st.data(), st.sampled_from(DTYPES), st.lists(st.integers(0, 7), min_size=1, max_size=6))
def test_any_rank_dtype_stride_and_byte_order(data, dtype, shape):
    array = (np.arange(np.prod(shape)) % 251).reshape(shape).astype(dtype)
    steps = tuple(slice(None, None, data.draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape)
    array = array[steps].transpose(data.draw(st.permutations(range(len(shape)))))
    feed = check(
        array,
        data.draw(st.integers(1, 9)),
        order=data.draw(st.sampled_from(["sequential", "shuffle"])),
        last=data.draw(st.sampled_from(["short", "wrap"])),
    )
    assert not feed or feed[0]["x"].dtype == array.dtype.newbyteorder("=")


@pytest.mark.parametrize("width", [*range(1, 35), 63, 64, 65, 511, 513, 9000, 140_001])
def test_rows_of_every_size(width, threads):
    threads(3)
    array = np.random.default_rng(width).integers(
        0, 256, (600 if width < 9000 else 70, width), "u1"
    )
    for order in ("sequential", "shuffle", "windows"):
        check(array, len(array) - 3, order=order)


PICTURE_VIEWS = {
    "planar": lambda x: x.transpose(0, 3, 1, 2),
    "planar and reversed": lambda x: x[..., ::-1].transpose(0, 3, 1, 2),
    "planar and cropped": lambda x: x[:, 1:-2, 3:].transpose(0, 3, 1, 2),
    "interleaved": lambda x: x.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1),
    "mirrored": lambda x: x[:, :, ::-1],
    "cropped": lambda x: x[:, 2:, :-3],
    "on its side": lambda x: x[..., 0].copy().transpose(0, 2, 1),
    "every axis reversed": lambda x: x.transpose(0, 3, 2, 1),
}


@pytest.mark.isa
@pytest.mark.parametrize("view", PICTURE_VIEWS)
@pytest.mark.parametrize("dtype", ["u1", "<i2", ">u2", "f4", "i8"])
def test_views_of_pictures(view, dtype, each_isa, threads):
    """The larger ones are cut within a line, by the staging and among the threads."""
    threads(3)
    generator = np.random.default_rng(0)
    shapes = [(5, 9, 37, channels) for channels in range(1, 6)] + [(3, 131, 151, 3)]
    arrays = [PICTURE_VIEWS[view](generator.integers(0, 256, s).astype(dtype)) for s in shapes]
    for _ in each_isa():
        for array in arrays:
            check(array, 3, order="shuffle")
            check(array, 3, dtypes={"x": "float32"})


@pytest.mark.parametrize("shape", [(70_000, 5), (9, 70_001), (40, 70, 71)])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda a: a.astype(">f4")])
@pytest.mark.parametrize("order", ["sequential", "shuffle"])
def test_large_batches_are_converted_across_threads(shape, layout, order, threads):
    threads(3)
    array = layout(np.random.default_rng(0).random(shape, np.float32))
    for dtype in ("float32", "float16", "float64"):
        check(array, len(array) - 1, order=order, dtypes={"x": dtype})


def test_tensors_frames_lists_and_dlpack():
    class OnlyDlpack:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__

    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    frame = pd.DataFrame(x, columns=["a", "b"], index=range(6, 0, -1))
    tensor = torch.from_numpy(x.T.copy()).T.requires_grad_()
    source = sf.Arrays((tensor, frame, x.tolist(), OnlyDlpack(x), tensor.to(torch.bfloat16)))
    feed = sf.Feed(source, 4, order="shuffle")
    for each in (feed, pickle.loads(pickle.dumps(feed))):
        assert isinstance(each[0], tuple)
        assert [found.tolist() for found in each[0]] == [x[feed.rows(0)].tolist()] * 5
    columns = sf.Feed(sf.Arrays(frame), 2)[1]
    assert {name: a.tolist() for name, a in columns.items()} == {"a": [4, 6], "b": [5, 7]}
    assert sf.Feed(sf.Arrays(frame["b"]), 2)[0].tolist() == [1, 3]


def test_a_frame_that_must_be_copied_is_copied_in_row_order():
    frame = pd.DataFrame({"a": np.arange(6, dtype="f4"), "b": np.arange(6, dtype="i2") * 2})
    batch = sf.Feed(sf.Arrays((frame,)), 3, copy=False)[1][0]
    assert batch.tolist() == [[3, 6], [4, 8], [5, 10]]
    assert not batch.flags.owndata  # only rows in C order can be handed out as views


def test_a_frame_of_one_block_is_read_where_it_lies():
    columns = np.zeros((2, 4))
    feed = sf.Feed(sf.Arrays((pd.DataFrame(columns.T, copy=False),)), 4)
    columns[1, 2] = 7
    assert feed[0][0][2].tolist() == [0, 7]


def test_a_memory_map_pickles_as_its_path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(300_000).reshape(-1, 3))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[::-7, 1:]
    feed = check(mapped, 5000, order="shuffle")
    stored = pickle.dumps(feed)
    assert len(stored) < 2000
    np.testing.assert_array_equal(pickle.loads(stored)[1]["x"], feed[1]["x"])
    del feed, mapped
    (tmp_path / "x.npy").write_bytes(bytes(100))
    with pytest.raises(OSError, match=r"x\.npy is too short"):
        pickle.loads(stored)


def test_the_owner_cannot_move_the_memory_away():
    array, tensor = np.arange(8.0), torch.arange(8.0)
    feed = sf.Feed(sf.Arrays((array, tensor)), 8)
    with pytest.raises(ValueError, match="resize"):
        array.resize(10**6, refcheck=False)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(10**6)
    del array, tensor
    assert [found.tolist() for found in feed[0]] == [list(range(8))] * 2


@pytest.mark.parametrize("to", ["numpy", "torch", "ort", "dlpack"])
def test_views_are_given_only_when_asked_for(to):
    x = np.arange(40.0).reshape(10, 4)

    def shares(step, **options):
        feed = sf.Feed(sf.Arrays({"x": x})[1:], 4, to=to, **options)
        found = torch.from_dlpack(feed[step]["x"]).numpy()
        np.testing.assert_array_equal(found, x[feed.rows(step)])
        return np.shares_memory(found, x)

    assert (
        shares(1, copy=False) and shares(2, copy=False) and shares(1, copy=False, order="windows")
    )
    assert not shares(1)
    assert not shares(1, copy=False, order="shuffle")
    assert not shares(2, copy=False, last="wrap")
    assert not shares(1, copy=False, dtypes={"x": "float32"})


def test_a_view_of_read_only_data_cannot_be_written():
    x = np.frombuffer(bytes(16), np.int32)
    assert not sf.Feed(sf.Arrays(x), 2, copy=False)[0].flags.writeable
    sf.Feed(sf.Arrays(x), 2, copy=False, to="torch")[0].fill_(1)
    assert not x.any()


def test_slices_and_splits():
    source = sf.Arrays(np.arange(100))

    def rows(subset):
        return [row for batch in sf.Feed(subset, 7) for row in batch.tolist()]

    assert rows(source[90:10:-3][2:][::2]) == list(range(100))[90:10:-3][2:][::2]
    train, held = source.split(0.8, seed=4)
    assert (len(train), len(held)) == (80, 20) and sorted(rows(train) + rows(held)) == rows(source)
    assert rows(held) != rows(source.split(0.8, seed=5)[1])
    assert sorted(sum(map(rows, train.split(0.5)), [])) == sorted(rows(train))  # noqa: RUF017
    for _ in range(4):
        source = source.split(0.9)[0]
    with pytest.raises(ValueError, match="nested 4 deep"):
        source.split(0.5)


@pytest.mark.parametrize("order", ["sequential", "shuffle", "windows", "blocks"])
@pytest.mark.parametrize("last", ["short", "drop", "wrap"])
def test_an_empty_dataset_gives_no_batches(order, last):
    for source in (sf.Arrays({"x": np.empty((0, 3))}), sf.Arrays(np.arange(5))[9:]):
        feed = sf.Feed(source, 4, order=order, last=last, shard=(1, 2))
        assert (len(feed), list(feed)) == (0, [])


def test_shuffled_random_rows_are_the_sequential_ones():
    source = sf.Random({"x": sf.Field((3,), "float16", sf.Normal(0, 1))}, rows=1000)
    table, feed = sf.Feed(source, 1000)[0]["x"], sf.Feed(source, 600, order="shuffle")
    np.testing.assert_array_equal(feed.batch(1, 5)["x"], table[feed.rows(1, 5)])


def test_a_pickled_map_never_reads_another_file(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(6))
    feed = sf.Feed(sf.Arrays(np.load(path, mmap_mode="r+")), 6, copy=False)
    before = pickle.dumps(feed)
    assert pickle.loads(before)[0].flags.writeable
    np.save(tmp_path / "other.npy", np.arange(6) * 1.5)
    (tmp_path / "other.npy").replace(path)
    assert pickle.loads(pickle.dumps(feed))[0].tolist() == list(range(6))
    with pytest.raises(OSError, match="has changed since it was pickled"):
        pickle.loads(before)


@pytest.mark.parametrize("copy", [True, False])
def test_out_may_not_lie_in_the_source(copy):
    x = np.arange(16)
    feed = sf.Feed(sf.Arrays({"x": x[:8][::-1] if copy else x[:8]}), 4, copy=copy)
    with pytest.raises(ValueError, match="lies in the source's array 'x'"):
        feed.batch(0, out={"x": x[7:11]})
    assert x.tolist() == list(range(16))
    assert feed.batch(0, out={"x": x[8:12]})["x"].tolist() == feed[0]["x"].tolist()


@pytest.mark.parametrize("take", [lambda x: sf.Arrays({"X": x}), lambda x: sf.OrtDataLoader(x, x)])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pd.Series([1, None], dtype="Int64"), "'X' has missing values"),
        (pd.DataFrame({"id": [2**60 + 1], "x": [0.5]}), "'id' has integers that float64 would"),
        (np.ma.masked_less([1, 2], 2), "masked values"),
        (np.ma.array(np.zeros(2, "i2,f4"), mask=[(0, 0), (0, 1)]), "masked values"),
    ],
)
def test_no_value_is_lost_on_the_way_in(take, given, message):
    with pytest.raises(ValueError, match=message):
        take(given)


def test_a_named_tuple_gives_named_tuples():
    pair = collections.namedtuple("Pair", "x y")([1, 2], [3, 4])
    assert sf.Feed(sf.Arrays(pair), 2)[0].y.tolist() == [3, 4]
