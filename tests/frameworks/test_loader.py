"""`feed.loader()` in a plain loop. tests/integration/frameworks runs it in the frameworks."""

import gc
import json
import pickle
import warnings
import weakref
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

import samefeed as sf

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def no_outer_job(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def shuffled(batch_size=4, **options):
    return sf.Feed(sf.Arrays(np.arange(22)), batch_size, order="shuffle", **options)


def epoch_of(epoch, **options):
    feed = shuffled(**options)
    return [feed.rows(step, epoch).tolist() for step in range(len(feed))]


def taken(loader, steps=None):
    return [batch.tolist() for batch in islice(loader, steps)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["here", "workers", "persistent"],
)
def test_each_pass_is_an_epoch_and_the_state_is_what_the_loop_received(options):
    loader, resumed = shuffled().loader(**options), shuffled().loader(**options)
    assert isinstance(loader, DataLoader) and (len(loader), len(loader.dataset)) == (6, 22)
    assert taken(loader) == epoch_of(0)
    assert taken(loader, 2) == epoch_of(1)[:2]
    resumed.load_state_dict(saved(loader))
    assert taken(loader) == epoch_of(2)
    assert taken(resumed) == epoch_of(1)[2:]
    resumed.set_epoch(9)
    assert taken(resumed, 1) == epoch_of(9)[:1]


@pytest.mark.parametrize("owner", ["loader", "loader.sampler", "loader.dataset", "feed"])
def test_set_epoch_reaches_it_by_any_road(owner):
    feed = shuffled()
    loader = feed.loader()
    for epoch in (3, 3, 4, 0):
        eval(owner).set_epoch(epoch)
        assert (loader.epoch, feed.epoch, taken(loader, 2)) == (epoch, epoch, epoch_of(epoch)[:2])


def test_an_iterator_that_never_starts_takes_no_epoch():
    loader = shuffled().loader()
    iter(loader)
    early = iter(loader)
    loader.set_epoch(2)
    assert taken(early) == epoch_of(2)


def test_the_feed_keeps_up_with_its_loaders():
    feed = shuffled()
    assert [taken(feed.loader(), steps) for steps in (None, 2, 3)] == [
        epoch_of(0),
        epoch_of(1)[:2],
        epoch_of(2)[:3],
    ]
    assert (feed.epoch, saved(feed)["step"]) == (2, 3)
    assert taken(feed) == epoch_of(2)


@pytest.mark.parametrize("early", [False, True])
def test_a_feed_and_a_loader_load_each_others_state(early):
    first, second, third = shuffled(), shuffled(), shuffled()
    taken(first, 2)
    loader = second.loader() if early else None
    second.load_state_dict(saved(first))
    loader = loader or second.loader()
    assert taken(loader, 1) == epoch_of(0)[2:3]
    third.load_state_dict(saved(loader))
    assert taken(third) == epoch_of(0)[3:]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 17), st.integers(1, 6), st.sampled_from(["nothing", "mine", "the loader's"]))
def test_any_checkpoint_resumes_however_epochs_are_counted(stop, limit, counter):
    def run(loader, first):
        for epoch in range(first, 3):
            if counter != "nothing":
                loader.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch.tolist()

    unbroken = [rows for epoch in range(3) for rows in epoch_of(epoch)]
    first, second = shuffled().loader(), shuffled(limit).loader()
    *_, (epoch, _) = islice(run(first, 0), stop)
    second.load_state_dict(saved(first))
    rest = run(second, epoch if counter == "mine" else second.epoch)
    assert [row for _, rows in rest for row in rows] == sum(unbroken[stop:], [])  # noqa: RUF017


def test_going_back_from_a_loaded_state_warns():
    first, second = shuffled().loader(), shuffled().loader()
    first.set_epoch(2)
    second.load_state_dict(saved(first))
    with pytest.warns(UserWarning, match=r"set_epoch\(0\) discards.*epoch 2") as caught:
        second.set_epoch(0)
    assert caught[0].filename == __file__ and taken(second) == epoch_of(0)


@pytest.mark.parametrize(
    ("shard", "used"), [(None, (1, 2)), ("auto", (1, 2)), ((0, 1), (0, 1)), ((2, 3), (2, 3))]
)
def test_it_takes_its_shard_when_it_runs(shard, used, monkeypatch):
    feed = shuffled(shard=shard, last="drop")
    loader = pickle.loads(pickle.dumps(feed)).loader()
    taken(loader)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert taken(loader) == epoch_of(1, shard=used, last="drop")
    monkeypatch.setenv("RANK", "0")
    assert len(loader) == len(epoch_of(2, shard=used, last="drop"))
    assert taken(pickle.loads(pickle.dumps(loader))) == epoch_of(2, shard=used, last="drop")


def test_a_peek_before_the_ranks_start_leaves_them_in_step(monkeypatch):
    loader = shuffled().loader()
    taken(loader, 1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert taken(loader) == epoch_of(0, shard=(1, 2))


def test_a_peek_that_may_cost_rows_warns_once():
    sharded, resumed, told = shuffled(shard=(0, 2)).loader(), *(shuffled().loader() for _ in "ab")
    for loader in (resumed, told):
        loader.load_state_dict(json.loads(STORED))
    for loader in (sharded, resumed):
        taken(loader, 1)
        with pytest.warns(UserWarning, match=r"a single batch.*loader\.set_epoch"):
            taken(loader, 1)
        taken(loader, 1)
    taken(told, 1)
    told.set_epoch(3)
    assert taken(told) == epoch_of(3)[2:]


def test_the_epoch_is_the_running_one_and_then_the_next():
    loader = shuffled().loader()
    for epoch in range(2):
        assert [loader.epoch for _ in islice(loader, 2)] == [epoch] * 2
        assert loader.epoch == epoch + 1
    taken(loader, 1)
    with pytest.warns(UserWarning, match=r"a single batch.*loader\.set_epoch"):
        assert loader.epoch == 3
    assert taken(loader) == epoch_of(3)


@pytest.mark.parametrize("steps", [2, None])
def test_a_pass_goes_on_after_one_inside_it(steps):
    feed, resumed = shuffled(), shuffled().loader()
    outer = iter(loader := feed.loader())
    assert taken(outer, 2) + taken(loader, steps) == epoch_of(0)[:2] + epoch_of(1)[:steps]
    with pytest.warns(UserWarning, match=r"may be of the wrong one.*feed\.loader\(\)"):
        saved(loader)
    taken(outer, 1)
    resumed.load_state_dict(saved(loader))
    assert (loader.epoch, feed.epoch) == (0, 0)
    assert taken(resumed) == taken(outer) == epoch_of(0)[3:]
    assert taken(loader) == epoch_of(1)


def test_two_passes_cannot_share_persistent_workers():
    outer = iter(loader := shuffled().loader(1, persistent_workers=True))
    taken(outer, 2), taken(loader, 2)
    with pytest.raises(RuntimeError, match=r"took over.*feed\.loader\(\)"):
        next(outer)


def test_a_loader_inside_another_loaders_workers_warns():
    class Wrapper(IterableDataset):
        def __init__(self, **options):
            self.loader = shuffled(**options).loader()

        def __iter__(self):
            return iter(self.loader)

    forked = {"num_workers": 2, "multiprocessing_context": "fork"}  # a local class has no pickle
    with pytest.raises(UserWarning, match=r"every batch is repeated.*split_workers=False"):
        taken(DataLoader(Wrapper(), None, **forked))
    assert len(taken(DataLoader(Wrapper(split_workers=False), None, **forked))) == 12


def test_a_state_resumes_on_other_ranks():
    loader = shuffled().loader()
    rows = sum(taken(loader, 2), [])  # noqa: RUF017
    for rank in range(2):
        resumed = shuffled(3, shard=(rank, 2)).loader()
        resumed.load_state_dict(saved(loader))
        rows += [row for batch in taken(resumed) for row in batch]
    assert sorted(rows) == list(range(22))


def test_an_endless_feed_goes_on_from_pass_to_pass():
    def endless():
        return sf.Feed(sf.Random({"x": sf.Field(())}), 2, structure="x")

    loader = endless().loader()
    passes = taken(loader, 2)
    loader.set_epoch(1)
    assert passes + taken(loader, 2) == taken(endless(), 4)
    with pytest.raises(TypeError, match="give it `steps`"):
        len(loader)
    with pytest.warns(UserWarning, match="no epoch 3.*`steps`"):
        endless().loader().set_epoch(3)


def test_before_a_pass_the_state_is_where_it_will_start():
    feed, fresh = shuffled(), saved(shuffled().loader())
    taken(feed, 2)
    loader = feed.loader()
    assert saved(loader) == fresh
    taken(loader, 2)
    loader.set_epoch(0)
    assert saved(loader)["step"] == 0


def stop(batch):
    raise StopIteration


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transforms_stop_iteration_does_not_end_the_pass_quietly(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(shuffled(transform=stop).loader(workers))


def test_an_empty_feed():
    loader = sf.Feed(sf.Arrays(np.arange(0))).loader()
    assert (len(loader), list(loader), list(loader)) == (0, [], [])


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("workers", [0, 1])
def test_arrays_become_tensors_and_keep_their_structure(workers):
    fields = {"a": sf.Field(2, "bfloat16"), "b": sf.Field(2, "int8"), "c": sf.Field((), "string")}
    options = {"structure": ({"k": "a"}, Pair("b", "c"))}
    named, pair = batch = next(iter(sf.Feed(sf.Random(fields), 3, **options).loader(workers)))
    wanted = sf.Feed(sf.Random(fields), 3, to="torch")[0]
    assert (type(batch), type(pair), pair.right.tolist()) == (tuple, Pair, wanted["c"].tolist())
    torch.testing.assert_close([named["k"], pair.left], [wanted["a"], wanted["b"]], rtol=0, atol=0)


@pytest.mark.parametrize(
    "change", [np.flip, lambda x: np.broadcast_to(x, 4), lambda x: x.astype(">i4")]
)
def test_awkward_arrays_from_a_transform(change):
    batch = next(iter(shuffled(transform=change).loader()))
    assert isinstance(batch, torch.Tensor) and batch.tolist() == change(shuffled()[0]).tolist()


def test_collate_fn_gets_the_feeds_own_batch():
    assert list(shuffled().loader(collate_fn=np.ndarray.tolist)) == epoch_of(0)


def test_torchs_own_iterator_with_no_workers():
    warnings.filterwarnings("ignore", "'pin_memory' argument")
    assert taken(shuffled().loader(pin_memory=True)) == epoch_of(0)


def test_a_pickle_carries_on_and_names_nothing_private():
    loader = shuffled().loader(1, timeout=30)
    loader.set_epoch(2)
    taken(loader, 2)
    twin = pickle.loads(data := pickle.dumps(loader))
    assert b"samefeed._" not in data and (twin.num_workers, twin.timeout) == (1, 30)
    assert saved(twin) == saved(loader) and taken(twin) == epoch_of(3)


def test_spawned_workers():
    loader = shuffled(shard=(1, 2)).loader(1, multiprocessing_context="spawn")
    loader.set_epoch(4)
    assert taken(loader) == epoch_of(4, shard=(1, 2))


def test_a_pass_that_is_dropped_frees_its_batch_without_the_collector():
    gc.disable()
    try:
        for batches in (shuffled().loader(), shuffled(), DataLoader(shuffled(), None)):
            batch = weakref.ref(next(iter(batches)))
            assert batch() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 8}, TypeError, "give it batch_size"),
        ({"shuffle": True}, TypeError, "order='shuffle'"),
        ({"drop_last": True}, TypeError, "last='drop'"),
        ({"sampler": [0]}, TypeError, "in place of sampler="),
        ({"in_order": False}, ValueError, "state wrong"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"num_workers": 1.5}, TypeError, "num_workers must be a whole number"),
        ({"workers": 2}, TypeError, "'workers'"),
    ],
)
def test_options_that_cannot_work(options, error, message):
    with pytest.raises(error, match=message):
        shuffled().loader(**options)


def test_tensors_that_workers_cannot_send():
    with pytest.raises(ValueError, match="to='dlpack'"):
        shuffled(to="dlpack").loader(2)


def test_another_sampler_is_refused():
    dataset = shuffled().loader().dataset
    with pytest.raises(TypeError, match="that loader's own sampler"):
        next(iter(DataLoader(dataset, 2, sampler=SequentialSampler(dataset))))


# As version 1 stores it. It must keep loading.
STORED = """{"version": 1, "epoch": 3, "row": 8, "step": 2, "first_row": 0, "first_step": 0,
"epoch_rows": 22, "fingerprint": {"seed": 0, "order": "shuffle", "rows": 22,
"subset": [[0, 0, 0, 1]], "window": null}, "loader": {"version": 1, "set_epoch": 3}}"""


def test_the_stored_form():
    loader, state = shuffled().loader(), json.loads(STORED)
    loader.load_state_dict(state)
    assert saved(loader) == state and taken(loader) == epoch_of(3)[2:]
    for damage, message in [
        ({"loader": {"version": 2}}, "upgrade samefeed"),
        ({"loader": {"version": 1, "set_epoch": -1}}, "set_epoch must be at least 0"),
        ({"fingerprint": {}}, "another set-up"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state | damage)
    assert taken(loader) == epoch_of(4)
