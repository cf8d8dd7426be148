"""Closing, pickling, threads and processes."""

import gc
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import samefeed as sf
from support.feed_kinds import ALL_WRITERS, EXPECTED_WARNINGS, FILES, feed_of, plain
from support.saved_files import DATA, chunked, hdf5, same_batches

pytestmark = pytest.mark.filterwarnings(EXPECTED_WARNINGS)


def open_files():
    return len(os.listdir("/dev/fd"))


def shuffled(source):
    return sf.Feed(source, 16, order="shuffle")


EXPECTED = [shuffled(sf.Arrays(DATA))[step] for step in range(13)]


@pytest.mark.parametrize("form", ALL_WRITERS)
def test_a_closed_source_says_so_and_holds_no_file(tmp_path, form):
    path = ALL_WRITERS[form](tmp_path / "data")
    before = open_files()
    with sf.open(path) as source:
        feeds = [sf.Feed(source[:99], 8, copy=copy) for copy in (True, False)]
        kept = feeds[1][0]
    source.close()
    for feed in feeds:
        for use in (
            lambda f: f[0],
            list,
            lambda f: f.batch(0, out={}),
            lambda f: sf.Feed(f.source),
        ):
            with pytest.raises(ValueError, match="data is closed"):
                use(feed)
    same_batches([kept], [{name: array[:8] for name, array in DATA.items()}])
    del feeds, feed, kept
    gc.collect()
    assert open_files() <= before


@pytest.mark.parametrize("form", [form for form in FILES if form not in ALL_WRITERS])
def test_a_closed_source_says_so_through_ops_and_other_sources(tmp_path, form):
    opened = FILES[form](tmp_path / "data")
    before = open_files()
    with opened() as source:
        parts = source, source[[3, 1] * 9], sf.concat([source[9:], source[:9]])
        feeds = [*map(feed_of, parts), feed_of(sf.mix(parts, [1, 2, 3])[:60])]
        kept = [feed[0] for feed in feeds]
        copies = plain(kept)
    for feed in feeds:
        with pytest.raises(ValueError, match="data is closed"):
            feed[1]
    assert plain(kept) == copies
    del feeds, feed, parts
    gc.collect()
    assert open_files() <= before


@pytest.mark.parametrize("form", FILES)
def test_a_dropped_source_frees_its_files_without_waiting_for_the_collector(tmp_path, form):
    opened = FILES[form](tmp_path / "data")
    opened().close()  # so that its libraries have opened what they keep
    gc.disable()
    try:
        before = open_files()
        assert len(list(feed_of(opened()))) == 4
        assert open_files() <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("form", ["contiguous", "npz", "safetensors", "Arrow"])
@pytest.mark.parametrize("copy", [True, False])
def test_a_map_whose_file_was_cut_is_not_touched(tmp_path, form, copy):
    path = ALL_WRITERS[form](tmp_path / "data")
    feed = sf.Feed(sf.open(path), 8, copy=copy)
    os.truncate(path, 100)
    with pytest.raises(OSError, match=r"data was cut from \d+ to 100 bytes"):
        feed[20]


@pytest.mark.parametrize("form", ALL_WRITERS)
def test_a_pickle_holds_the_path_and_the_subset(tmp_path, monkeypatch, form):
    ALL_WRITERS[form](tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    feed = sf.Feed(sf.open("data", {"a": "x"}).split(0.7, seed=1)[0], 16, order="blocks")
    saved = pickle.dumps(feed)
    monkeypatch.chdir(tmp_path.parent)
    paths = sum(len(bytes(shard)) for shard in tmp_path.glob("data/part-*"))
    assert len(saved) < 1500 + paths and b"samefeed._" not in saved
    same_batches(pickle.loads(saved), feed)


def test_a_pickle_of_a_file_that_has_changed(tmp_path):
    with sf.open(hdf5(tmp_path / "data")) as source:
        saved = pickle.dumps(source[:5])
    hdf5(tmp_path / "data", {"x": DATA["x"][:9]})
    with pytest.raises(OSError, match=r"has changed.*203 rows.*9 rows"):
        pickle.loads(saved)


def test_blocks_resume(tmp_path):
    path = chunked(tmp_path / "data")
    first, second = (sf.Feed(sf.open(path, memory=9000), 16, order="blocks") for _ in range(2))
    loop = iter(first)
    next(loop), next(loop)
    second.load_state_dict(first.state_dict())
    same_batches(second, loop)


def finish(loops):
    for batches, expected in loops:
        same_batches(batches, expected)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_other_processes(tmp_path, method):
    forms = ["contiguous", "mixed", "compressed npz", "polygraphy"]
    forms += ["Parquet", "Parquet shards", "HDF5 shards"]
    feeds = [shuffled(sf.open(ALL_WRITERS[form](tmp_path / form), memory=5000)) for form in forms]
    loops = [iter(feed) for feed in feeds]
    for loop in loops:
        next(loop)  # so that threads are reading as the child starts
    work = [(feed, EXPECTED) for feed in feeds]
    if method == "fork":
        work += [(loop, EXPECTED[1:]) for loop in loops]
    child = multiprocessing.get_context(method).Process(target=finish, args=(work,), daemon=True)
    child.start()
    finish((loop, EXPECTED[1:]) for loop in loops)
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("form", ["mixed", "compressed npz", "Parquet", "Parquet shards"])
def test_threads_share_a_small_cache(tmp_path, form):
    feed = shuffled(sf.open(ALL_WRITERS[form](tmp_path / "data"), memory=5000))
    with ThreadPoolExecutor(4) as pool:
        same_batches(pool.map(feed.batch, list(range(13)) * 4), EXPECTED * 4)


@pytest.mark.parametrize("form", ["chunked", "contiguous", "Parquet", "Arrow shards"])
def test_an_abandoned_loop_leaves_no_thread(tmp_path, form):
    before = set(threading.enumerate())
    loop = iter(sf.Feed(sf.open(ALL_WRITERS[form](tmp_path / "data"), memory=5000), 8))
    next(loop)
    assert len(set(threading.enumerate()) - before) == 1
    del loop
    assert set(threading.enumerate()) <= before


def test_an_error_arrives_at_its_own_batch(tmp_path):
    path = chunked(tmp_path / "data.h5")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((40, 0, 0), b"not deflate")
    before, feed, seen = set(threading.enumerate()), sf.Feed(sf.open(path), 8), []
    with pytest.raises(OSError, match=r"data.h5, dataset 'x', rows 40 to 47, cannot be read"):
        for batch in feed:
            seen += batch["y"].tolist()
    assert seen == list(range(40)) and feed.state_dict()["step"] == 5
    assert set(threading.enumerate()) <= before
    np.testing.assert_array_equal(feed[6]["x"], DATA["x"][48:56])
