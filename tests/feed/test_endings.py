"""Ctrl-C, the interpreter's exit and a full disk end a program cleanly."""

import contextlib
import errno
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from itertools import count
from queue import SimpleQueue

import numpy as np
import pytest

import samefeed as sf
from native.tools import ROOT
from samefeed._cli import main
from support.feed_kinds import EXPECTED_WARNINGS, FILES, KINDS, every_step, feed_of, like, plain
from support.onnx_models import save
from support.quantized import mlp, normal
from support.saved_files import WRITERS

pytestmark = pytest.mark.filterwarnings(EXPECTED_WARNINGS)

GIB = 2**30


@pytest.fixture
def ctrl_c_once_written():
    """Sends SIGINT as soon as a flat array's first element is no longer zero."""
    before, over = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Event()

    def watch(flat):
        while not over.wait(0.001):
            if flat[0]:
                return os.kill(os.getpid(), signal.SIGINT)

    yield lambda flat: threading.Thread(target=watch, args=(flat,)).start()
    over.set()
    signal.signal(signal.SIGINT, before)


def random_feed(shape, rows, **options):
    return sf.Feed(sf.Random({"x": sf.Field(shape, "f8", sf.Normal(99, 1), **options)}), rows)


def fill(out):
    sf.fill(out, sf.Normal(99, 1))


def fill_one_row(out):
    random_feed(out.shape, 1, batched=False).batch(0, out={"x": out})


def gather(out):
    source = sf.Arrays(np.broadcast_to(1.0, out.shape))
    sf.Feed(source, out.size, order="shuffle").batch(0, out={0: out})


def fill_from_a_table(out):
    sf.fill(out, sf.Choice([1, 2, 3]))


def gather_windows(out):
    half = sf.Arrays(np.broadcast_to(1.0, out.size // 2))
    source = sf.concat([half, half]).windows(8)[::-1]
    sf.Feed(source, out.size // 8).batch(0, out={0: out.reshape(-1, 8)})


def crop(out):
    planes = out.view("float32").reshape(-1, 1, 64, 64)
    source = sf.Arrays(np.broadcast_to(np.ones((64, 64), "uint8"), (len(planes), 64, 64)))
    sf.Feed(source, len(planes), ops={0: sf.Image(flip=0.5)}).batch(0, out={0: planes})


def pad(out):
    rows = out.reshape(-1, 2**16)
    source = sf.Arrays({"x": sf.Ragged(np.ones(len(rows)), np.arange(len(rows) + 1))})
    sf.Feed(source, len(rows), ops={"x": sf.Pad(1, length=2**16)}).batch(0, out={"x": rows})


@pytest.mark.parametrize(
    "write", [fill, fill_one_row, fill_from_a_table, gather, gather_windows, crop, pad]
)
def test_ctrl_c_stops_a_large_batch_early(ctrl_c_once_written, threads, write):
    threads(1)
    out = np.zeros(4 * GIB // 8)  # only the pages that are written take memory
    ctrl_c_once_written(out)
    with pytest.raises(KeyboardInterrupt):
        write(out)
    assert out[0] and not out[out.size // 2]


@pytest.mark.parametrize(
    ("kind", "shape", "rows", "order"),
    [
        ("fill", (1001,), 140_000, "shuffle"),
        ("fill", (2**27 + 1001,), 2, "shuffle"),
        ("gather", (1001,), 140_000, "shuffle"),
        ("gather", (1001,), 140_000, "windows"),
    ],
)
def test_a_batch_that_is_made_in_slices_has_the_same_bytes(kind, shape, rows, order):
    """Over 128 MiB, so that Ctrl-C is noticed."""
    fields = {"x": sf.Field(shape, "uint8", sf.Integers(0, 255)), "y": sf.Field((), "int16")}
    source = sf.Random(fields, rows + 1)
    if kind == "gather":
        source = sf.Arrays(sf.Feed(source, rows + 1)[0])
    feed = sf.Feed(source, rows, order=order, last="wrap")
    batch = feed[1]
    for place in sorted({0, 2**27 // 1003 % rows, 2**27 // 1001 % rows, rows - 1}):
        row = int(feed.rows(1)[place])
        assert batch["y"][place] == sf.Feed(source)[row]["y"][0]
        for start in {0, max(shape[0] - 2000, 0)}:
            found = batch["x"][place, start : start + 2000]
            wanted = np.empty_like(found)
            sf.fill(wanted, fields["x"].values, name="x", start=row * shape[0] + start)
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("order", ["shuffle", "windows", "chunks"])
@pytest.mark.parametrize("generated", [False, True], ids=["stored", "generated"])
def test_pictures_that_are_made_in_slices_have_the_same_bytes(monkeypatch, order, generated):
    fields = {"image": sf.Field((8, 8, 3), "uint8", sf.Integers(0, 255)), "y": sf.Field((2,))}
    source = sf.Random(fields, 41) if generated else sf.Arrays(sf.Feed(sf.Random(fields), 41)[0])
    whole = every_step(feed_of(source, order, last="wrap"))
    monkeypatch.setattr("samefeed._ops.image_reader._SLICE_BYTES", 3000)
    assert every_step(feed_of(source, order, last="wrap")) == whole


@pytest.mark.parametrize("op", [sf.Pad(side="left"), sf.Pack()], ids=["Pad", "Pack"])
def test_ragged_rows_that_are_made_in_slices_have_the_same_bytes(op):
    """Over 128 MiB. The first row is shorter, so Pad's batch is Pack's after one zero."""
    values = np.resize(np.arange(1, 252, dtype="uint8"), 140_000 * 1001 - 1)
    offsets = np.maximum(np.arange(140_001) * 1001 - 1, 0)
    source = sf.Arrays({"x": sf.Ragged(values, offsets)})
    batch = sf.Feed(source, 140_000, ops={"x": op})[0]["x"]
    assert np.array_equal(batch.ravel()[-len(values) :], values)


def interrupted(work, point, module=".py"):
    """Raises KeyboardInterrupt at the `point`-th place in samefeed where Python looks for signals.

    Gives the exception, or else how many such places there were.
    """
    passed, ours = count(), (os.path.dirname(sf.__file__), contextlib.__file__)

    def look(frame, event, called):
        if event == "c_return" and called.__name__ == "__enter__":
            return  # Python 3.14 shows this gap in its own `with`, which no program can close
        file = frame.f_code.co_filename
        is_ours = file.startswith(ours) and file.endswith(module)
        if is_ours and event in ("call", "c_return") and next(passed) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(look)
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return next(passed)


def in_another_thread(work):
    """A daemon, so that one which hangs fails the test and not the interpreter's exit."""
    results = SimpleQueue()
    threading.Thread(target=lambda: results.put(work()), daemon=True).start()
    return results.get(timeout=30)


# Where Python closes a generator that was dropped, it can only report the interrupt.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("tries", [3, pytest.param(40, marks=pytest.mark.stress)])
@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_at_any_point_leaves_a_source_as_good_as_new(tmp_path, kind, tries):
    """As in a notebook, which keeps the traceback, and so all that its frames hold."""
    original = KINDS[kind](tmp_path / "data")
    stored, expected = pickle.dumps(original.source), every_step(original)

    def attempt(point):
        source, feeds = pickle.loads(stored), []

        def work():
            feeds.append(like(original, source))
            return feeds[0][0], feeds[0][1]

        outcome = interrupted(work, point)
        assert in_another_thread(lambda: every_step(like(original, source))) == expected, point
        assert [plain(list(feed)) for feed in feeds] == [expected] * len(feeds), point
        return outcome

    places = attempt(None)
    points = np.unique(np.linspace(0, places, tries + 2, dtype=int)[1:-1])
    assert KeyboardInterrupt in {type(attempt(point)) for point in points}


@pytest.mark.stress
@pytest.mark.parametrize("form", ["ragged Parquet", "chunked"])
def test_ctrl_c_at_every_point_of_an_eviction(tmp_path, form):
    opened = FILES[form](tmp_path / "data")
    expected = every_step(feed_of(opened()))
    for point in count():
        feed = feed_of(opened())
        outcome = interrupted(lambda feed=feed: (feed[0], feed[1]), point, "/chunks.py")
        assert every_step(feed) == expected, point
        if not isinstance(outcome, KeyboardInterrupt):
            break
    assert point > 50


def test_a_kept_error_of_a_ragged_column_holds_up_no_other_thread(tmp_path):
    feed = KINDS["ragged Parquet"](tmp_path / "data")
    with pytest.raises(ValueError, match="Pad") as kept:
        sf.Feed(sf.open(tmp_path / "data"))
    assert len(in_another_thread(lambda: every_step(feed))) == 4, kept


@pytest.mark.parametrize("tries", [3, pytest.param(15, marks=pytest.mark.stress)])
@pytest.mark.parametrize(
    ("name", "line"), [("t.csv", "1,2.5,abc\n"), ("t.jsonl", '{"a": [2.5]}\n')], ids=["CSV", "JSON"]
)
def test_ctrl_c_while_text_is_decoded(tmp_path, name, line, tries):
    """DuckDB catches the interrupt, and raises an error of its own."""
    (tmp_path / name).write_text(line * 300_000)
    script = f"""
        import os, signal, warnings
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("ignore")
        sf.open(sys.argv[1])  # which imports all that it needs
        began = time.monotonic()
        rows = len(sf.open(sys.argv[1]))
        for seconds in np.linspace(0, time.monotonic() - began, {tries} + 2)[1:-1]:
            try:
                threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
                for _ in range(100):
                    assert len(sf.open(sys.argv[1])) == rows
                print("missed")
            except KeyboardInterrupt:
                pass
        print(rows)
    """
    assert run(script, tmp_path / name) == ["300000"]


def run(script, *arguments):
    preamble = "import atexit, sys, threading, time, numpy as np, samefeed as sf\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.fixture
def files(tmp_path):
    forms = ("polygraphy", "chunked", "compressed npz", "safetensors")
    return [WRITERS[form](tmp_path / form) for form in forms]


def test_exit_with_live_batches_and_readers(files):
    script = """
        source = sf.Random({"x": sf.Field((100_000,))})
        kept = [sf.Feed(source, to=to)[0] for to in ("numpy", "ort", "dlpack")]
        kept.append(kept[-1]["x"].__dlpack__())
        loops = [iter(sf.Feed(sf.open(path, memory=5000), 8)) for path in sys.argv[1:]]
        loops.append(iter(sf.StreamingDataLoader(sys.argv[1])))
        print(len([next(loop) for loop in loops]))
    """
    assert run(script, *files) == ["5"]


def test_exit_with_daemon_threads_inside_native_calls(files):
    script = """
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # so that every thread asks for the GIL during the shutdown

        def forever(call, begun):
            while True:
                call()
                begun.set()

        random = sf.Feed(sf.Random({"x": sf.Field((100_000,))}, 99), order="shuffle")
        arrays = sf.Feed(sf.Arrays(np.ones((9, 100_000))), 3, order="shuffle", to="dlpack")
        calls = [lambda: random[0], lambda: random.rows(0), lambda: np.from_dlpack(arrays[0])]
        calls.append(lambda: sf.Field(9, "f2", sf.Constant(1)))
        feeds = [sf.Feed(sf.open(path, memory=5000), 64) for path in sys.argv[1:]]
        for call in calls + [lambda feed=feed: list(feed) for feed in feeds]:
            begun = threading.Event()
            threading.Thread(target=forever, args=(call, begun), daemon=True).start()
            begun.wait()
        sys.modules["slow exit"] = SlowExit()
        print("done")
    """
    assert run(script, *files) == ["done"]


def end_while_reading(path, kinds):
    feeds = [KINDS[kind](path / str(number)) for number, kind in enumerate(kinds)]
    (path / "feeds").write_bytes(pickle.dumps(feeds))
    script = """
        import pickle, warnings
        sys.path.append(sys.argv[2])  # for a transform
        warnings.simplefilter("ignore")

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def forever(feed, begun):
            while True:
                for step in range(len(feed)):
                    feed[step]
                begun.set()

        with open(sys.argv[1], "rb") as file:
            feeds = pickle.load(file)
        live = [(loop, next(loop)) for loop in map(iter, feeds)]
        events = [threading.Event() for _ in feeds]
        for pair in zip(feeds, events):
            threading.Thread(target=forever, args=pair, daemon=True).start()
        sys.modules["slow exit"] = SlowExit()
        print(sum(begun.wait(100) for begun in events))
    """
    assert run(script, path / "feeds", ROOT / "tests") == [str(len(kinds))]


def test_exit_while_every_kind_of_source_is_read(tmp_path):
    end_while_reading(tmp_path, KINDS)


@pytest.mark.stress
@pytest.mark.parametrize("kind", KINDS)
def test_exit_while_several_of_one_kind_are_read(tmp_path, kind):
    end_while_reading(tmp_path, [kind] * 4)


@pytest.mark.parametrize("begun", [True, False])
def test_a_loop_may_outlast_the_main_thread(files, begun):
    script = f"""
        path = sys.argv[1]
        loaders = [sf.Feed(sf.open(path, memory=5000), 8), sf.StreamingDataLoader(path)]
        loops = [iter(loader) for loader in loaders]
        seen = [[next(loop)] if {begun} else [] for loop in loops]

        def train():
            threading.main_thread().join()
            for batches, loop in zip(seen, loops):
                rows = np.hstack([batch["y"] for batch in (*batches, *loop)])
                print(rows.tolist() == list(range(203)))

        threading.Thread(target=train).start()
    """
    assert run(script, files[0]) == ["True", "True"]


@contextmanager
def files_end_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """In a working directory that is also the place for temporary files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return os.path.basename(save(mlp(), tmp_path))


def test_calibrate_on_a_disk_that_fills_at_any_point(model, tmp_path):
    batches, output = [{"x": normal(8, 64)}] * 3, tmp_path / "int8.onnx"
    sf.calibrate(model, iter(batches), output)
    whole = output.read_bytes()
    for size in (0, 3000, len(whole) - 1):
        with files_end_at(size), pytest.raises(OSError) as caught:
            sf.calibrate(model, iter(batches), output, force=True)
        assert caught.value.errno == errno.EFBIG and str(tmp_path) in str(caught.value)
        assert sorted(os.listdir()) == ["int8.onnx", model] and output.read_bytes() == whole


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 5000])
def test_a_readers_spool_on_a_full_disk(model, rows):
    with files_end_at(3000), pytest.raises(OSError, match=r"too large.*TMPDIR"):
        sf.CalibrationReader([{"x": normal(rows, 64)}] * 20)
    assert os.listdir() == [model]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_report_to_a_full_disk(model, flags):
    command = [sys.executable, "-m", "samefeed", "bench", model, "--steps=1", *flags]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1 and "No space left" in done.stderr


def test_a_chart_on_a_full_disk(model, capsys):
    flags = ["bench", model, "--batch-size=1,2", "--steps=1", "--plot=chart.svg"]
    pytest.importorskip("matplotlib.font_manager")  # which writes its cache
    with files_end_at(3000):
        status = main(flags)
    assert status == 1 and "'chart.svg': File too large" in capsys.readouterr().err
    assert os.listdir() == [model]
