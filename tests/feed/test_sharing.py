"""Threads and processes that share a feed or a loader, for every kind of source."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import samefeed as sf
from support.feed_kinds import EXPECTED_WARNINGS, KINDS, SHORT, every_step, plain
from support.saved_files import WRITERS

pytestmark = pytest.mark.filterwarnings(EXPECTED_WARNINGS)


def polygraphy_loader(_):
    return sf.DataLoader(iterations=4, input_metadata={"x": ("float32", (40_000,))})


LOADERS = {
    "DataLoader": polygraphy_loader,
    "StreamingDataLoader": lambda path: sf.StreamingDataLoader(WRITERS["polygraphy"](path, SHORT)),
    "BaseDataLoader": lambda _: sf.BaseDataLoader(sf.DummyDataset((60, 4000)), 16),
    "OrtDataLoader": lambda _: sf.OrtDataLoader(SHORT["x"], SHORT["y"], random_iter=False),
    "CalibrationReader": lambda _: sf.CalibrationReader([SHORT] * 4),
}


def start_loop(shared):
    return shared.iter_numpy() if isinstance(shared, sf.OrtDataLoader) else iter(shared)


def everything(shared):
    if isinstance(shared, sf.Feed):
        return every_step(shared)
    return plain(list(start_loop(shared)))


@pytest.mark.parametrize("kind", KINDS | LOADERS)
def test_eight_threads(tmp_path, kind):
    make = (KINDS | LOADERS)[kind]
    shared, expected = (
        make(tmp_path / "data"),
        everything(pickle.loads(pickle.dumps(make(tmp_path / "twin")))),
    )
    loops, together = [start_loop(shared) for _ in range(8)], threading.Barrier(8)

    def use(loop):
        together.wait()
        return plain(list(loop)), everything(shared)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, loops)) == [(expected, expected)] * 8
    assert getattr(shared, "epoch", 1) == 1, "eight loops over one epoch end it once"


def check_all(shared, expected, loops=()):
    assert {kind: everything(each) for kind, each in shared.items()} == expected
    for kind, loop in loops:
        assert plain(list(loop)) == expected[kind][1:], kind


def run_child(method, *arguments):
    child = multiprocessing.get_context(method).Process(target=check_all, args=arguments)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.fixture
def in_use(tmp_path):
    shared = {kind: make(tmp_path / kind) for kind, make in (KINDS | LOADERS).items()}
    return shared, {kind: everything(each) for kind, each in shared.items()}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])  # the latter is Python 3.14's default
def test_a_new_interpreter(in_use, method):
    run_child(method, *in_use)


def test_forks_while_other_threads_are_reading(in_use):
    shared, expected = in_use
    loops = [(kind, start_loop(shared[kind])) for kind in shared if kind != "StreamingDataLoader"]
    for _, loop in loops:
        next(loop)
    done = threading.Event()

    def keep_reading(kinds):
        while not done.is_set():
            check_all({k: shared[k] for k in kinds}, {k: expected[k] for k in kinds})

    with ThreadPoolExecutor(3) as pool:
        busy = [pool.submit(keep_reading, list(islice(shared, i, None, 3))) for i in range(3)]
        try:
            for _ in range(3):
                run_child("fork", shared, expected, loops)
        finally:
            done.set()
    for future in busy:
        future.result()
    check_all(shared, expected, loops)


def test_a_fork_waits_for_a_read_that_holds_the_cache(tmp_path, monkeypatch):
    from samefeed._formats.zip_members import Inflater

    feed, expected = KINDS["compressed npz"](tmp_path / "data"), everything(KINDS["Arrays"](None))
    inside, go_on, read = threading.Event(), threading.Event(), Inflater.read

    def held_up(*arguments):
        inside.set()
        go_on.wait()
        return read(*arguments)

    monkeypatch.setattr(Inflater, "read", held_up)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(feed.batch, 0)
        inside.wait()
        threading.Timer(0.2, go_on.set).start()
        run_child("fork", {"feed": feed}, {"feed": expected})
    assert plain(first.result()) == expected[0]
