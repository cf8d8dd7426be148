"""A bare feed's loops where rows could be lost or repeated: each is right, or warns once."""

import copy
import pickle
import warnings
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest
import torch.distributed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import samefeed as sf

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")


def shuffled(rows=40, **options):
    return sf.Feed(sf.Arrays(np.arange(rows)), 4, **{"order": "shuffle", **options})


def rows_of(batches):
    return [row for batch in batches for row in batch.tolist()]


@contextmanager
def warns_once(message):
    with pytest.warns(UserWarning, match=message) as caught:
        yield
    ours = [each for each in caught if "This DataLoader" not in str(each.message)]
    assert [each.filename for each in ours] == [__file__]


def in_workers(dataset, workers=2, **options):
    options.setdefault("multiprocessing_context", "fork" if workers else None)  # for lambdas
    return DataLoader(dataset, None, num_workers=workers, **options)


# Epochs that are never finished


def test_zip_with_a_shorter_feed_warns_at_its_third_epoch():
    long, short = shuffled(), shuffled(12)
    for _ in range(2):
        list(zip(long, short, strict=False))
    with warns_once(r"same epoch yet again.*feed\.loader\(\)"):
        for _ in range(3):
            list(zip(long, short, strict=False))


def test_a_few_peeks_do_not_warn_but_training_on_peeks_does():
    feed = shuffled()
    for _ in range(4):
        next(iter(feed))
    assert rows_of(feed) == rows_of(shuffled())
    with warns_once("same epoch yet again"):
        for _ in range(9):
            next(iter(feed))


def test_what_is_plainly_meant_does_not_warn():
    ordered, pinned, side_by_side = shuffled(order="sequential"), shuffled(), shuffled()
    loops = [iter(side_by_side) for _ in range(9)]
    for loop in loops:
        pinned.set_epoch(0)
        assert rows_of(islice(pinned, 2)) == rows_of(islice(loop, 2))
        assert rows_of(islice(ordered, 2)) == list(range(8))


# Workers that are started for each pass


def test_a_second_pass_with_the_same_order_warns():
    feed = shuffled(400)
    loader = in_workers(feed)
    next(iter(loader))
    first = rows_of(loader)
    with warns_once(r"every pass has the same order.*feed\.loader"):
        assert rows_of(loader) == rows_of(loader) == first
    with warns_once(r"does not say how far.*feed\.loader"):
        feed.state_dict()
    feed.set_epoch(1)
    assert feed.state_dict()["epoch"] == 1 and rows_of(loader) != first


def test_passes_that_never_finish_warn_too():
    loader = in_workers(shuffled(400), 1)
    for _ in range(2):
        next(iter(loader))
    with warns_once("every pass has the same order"):
        next(iter(loader))


class Reporting(IterableDataset):
    """Yields the batches of `make()`, and then each warning that they caused in this worker."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield from self.make()
        yield from (str(each.message) for each in caught)


def reported(make, workers=2):
    found = list(in_workers(Reporting(make), workers))
    messages = [each for each in found if isinstance(each, str)]
    return sorted(rows_of(each for each in found if not isinstance(each, str))), messages


def test_a_feed_built_before_the_workers_is_divided_and_warns_only_when_it_repeats():
    feed = shuffled()
    assert reported(lambda: copy.copy(feed)) == reported(lambda: feed) == (list(range(40)), [])
    (message,) = reported(lambda: feed)[1]
    assert "every pass has the same order" in message and reported(lambda: feed)[1] == []


def own_files(**options):
    for first in range(10 * get_worker_info().id, 40, 10 * get_worker_info().num_workers):
        yield from sf.Feed(sf.Arrays(np.arange(first, first + 10)), 5, **options)


def test_a_feed_built_in_a_worker_is_divided_with_one_warning():
    rows, (message,) = reported(own_files)
    assert len(rows) == 20 and "split_workers=False" in message
    assert reported(own_files, 1) == (list(range(40)), [])


def test_split_workers_settles_it_either_way():
    assert reported(lambda: own_files(split_workers=False)) == (list(range(40)), [])
    assert reported(lambda: shuffled(split_workers=True)) == (list(range(40)), [])
    whole = pickle.loads(pickle.dumps(shuffled(8, split_workers=False)))
    assert sorted(rows_of(in_workers(whole))) == sorted([*range(8)] * 2)
    with pytest.raises(TypeError, match="True, False or None"):
        shuffled(split_workers=2)


def test_a_feed_inside_a_transform_is_whole():
    helper = shuffled()

    def count(batch):
        return np.array([len(rows_of(helper)), len(rows_of(shuffled()))])

    outer = shuffled(8, transform=count)
    assert reported(lambda: outer) == ([40] * 4, [])
    assert reported(lambda: [outer[0], outer.batch(1)], 2) == ([40] * 8, [])


def test_a_state_taken_in_a_worker_is_the_whole_feeds():
    feed = shuffled()
    states = list(in_workers(Reporting(lambda: (feed.state_dict() for _ in feed))))
    resumed = shuffled()

    def resuming():
        resumed.load_state_dict(states[2])
        return resumed

    assert rows_of(in_workers(Reporting(resuming))) == rows_of(shuffled())[12:]


# Ranks that start after the feed is built


@pytest.fixture
def join_job(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def join():
        for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            monkeypatch.setattr(torch.distributed, name, lambda value=value: value)

    return join


USES = [len, rows_of, repr, lambda feed: feed[1].tolist(), lambda feed: feed.rows(1).tolist()]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("order", ["shuffle", "windows"])
def test_auto_finds_a_process_group_that_starts_later(use, order, join_job):
    feed = pickle.loads(pickle.dumps(shuffled(order=order, shard="auto")))
    feed.set_epoch(2)
    unsharded, wanted = shuffled(), shuffled(order=order, shard=(1, 2))
    wanted.set_epoch(2)
    assert feed.shard == (0, 1)
    join_job()
    assert use(feed) == use(wanted)
    assert (feed.shard, unsharded.shard) == ((1, 2), (0, 1))


@pytest.mark.parametrize("wrap", [iter, sf.Feed.loader])
def test_a_rank_that_does_not_know_its_number_yet(wrap, join_job, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    feed = shuffled(shard="auto")
    with warns_once("this loop has every row"):
        assert len(rows_of(wrap(feed))) == 40
    join_job()
    assert len(rows_of(wrap(feed))) == 20


def test_the_repr_shows_the_shard_and_the_epoch():
    feed = shuffled(shard=(1, 2))
    feed.set_epoch(3)
    assert "order='shuffle', seed=0, shard=(1, 2), epoch=3, device='cpu'" in repr(feed)
