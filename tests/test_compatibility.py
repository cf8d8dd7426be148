"""What a program wrote against, or stored with, an earlier version keeps working.

If a test here fails, the code is wrong: nothing in pinned/ may be changed or removed.
"""

import copy
import io
import json
import pickle
import shutil

import pytest

import public_surface
import samefeed as sf
from stored_cases import (
    EXPORTS,
    FEEDS,
    FOLDER,
    PICKLES,
    continued,
    exported_feed,
    loader,
    model,
    results,
)

INDEX = json.loads((FOLDER / "index.json").read_text())
NEEDS = {"hdf5": "h5py", "OrtDataLoader": "onnxruntime", "onnx-test": "onnx", "photos": "PIL"}
NEEDS |= {"parquet": "pyarrow", "arrow": "pyarrow", "csv": "duckdb", "json-lines": "duckdb"}
NEEDS |= {"centred": "PIL", "loader": "torch"}
FOREIGN = {
    *("numpy.ndarray", "numpy.dtype", "ml_dtypes.bfloat16"),
    *("builtins.getattr", "builtins.object", "builtins.range", "functools.partial"),
    *(f"_operator.{name}" for name in ("add", "sub", "mul", "floordiv")),  # arithmetic on a Dim
    "samefeed.Dim._values",  # no part of the interface, but feed-dims.pickle keeps it in place
    "stored_cases.with_context",  # a user's own function
}


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch, request):
    monkeypatch.chdir(FOLDER)
    for case, module in NEEDS.items():
        if case in request.node.name:
            pytest.importorskip(module)


def test_nothing_public_is_removed_or_changed():
    assert public_surface.breaks(public_surface.listed(), public_surface.current()) == []


def test_all_that_is_public_is_listed():
    assert public_surface.current() == public_surface.listed(), "run tests/public_surface.py"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, False),
        (lambda a=0, b=1: 0, False),
        (lambda a, b=2: 0, True),
        (lambda a, b: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda z, b=1: 0, True),
    ],
)
def test_which_changes_count_as_breaks(changed, breaks):
    old, new = ({"f": public_surface.of_function(f)} for f in (lambda a, b=1: 0, changed))
    assert bool(public_surface.breaks(old, new)) == breaks
    assert public_surface.breaks(old, {}) == ["f is gone"]


@pytest.mark.parametrize(
    ("before", "after", "breaks"),
    [("ab", "abc", False), ("ab", "", False), ("ab", "a", True), ("", "ab", True)],
)
def test_wider_choices_are_no_break_and_narrower_ones_are(before, after, breaks):
    old, new = ({"--flag": [f"may be {each}" for each in choices]} for choices in (before, after))
    assert bool(public_surface.breaks(old, new)) == breaks


@pytest.mark.parametrize("name", INDEX["states"])
def test_a_stored_state_resumes(name):
    feed, stored = FEEDS[name](), INDEX["states"][name]
    feed.load_state_dict(stored["state"])
    assert continued(feed) == stored["then"]


def test_a_stored_state_of_a_loader_resumes():
    resuming, stored = loader(), INDEX["loader"]
    resuming.load_state_dict(stored["state"])
    assert continued(resuming) == stored["then"]


def loaded(data):
    """The object, and the classes and functions that the pickle names."""
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Noting(io.BytesIO(data)).load(), named


@pytest.mark.parametrize("name", INDEX["pickles"])
def test_a_stored_pickle_carries_on(name):
    stored = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert continued(stored) == INDEX["pickles"][name]


@pytest.mark.parametrize("name", PICKLES)
def test_a_new_pickle_names_only_what_is_public(name):
    public = {name.removesuffix("()") for name in public_surface.listed()}
    for protocol in (pickle.DEFAULT_PROTOCOL, pickle.HIGHEST_PROTOCOL):
        twin, named = loaded(pickle.dumps(PICKLES[name](), protocol))
        assert named - public - FOREIGN == set()
        assert continued(copy.deepcopy(twin)) == INDEX["pickles"][name], "run tests/stored_cases.py"


def test_every_public_class_is_in_a_stored_pickle():
    stored = b"".join(path.read_bytes() for path in FOLDER.glob("*.pickle"))
    classes = {
        value.__name__
        for module in public_surface.modules()
        for value in (getattr(module, name) for name in module.__all__)
        if isinstance(value, type)
    }
    missing = {name for name in classes if f"\n{name}\n".encode() not in stored}
    assert missing == {"IterableFetcher"}  # which holds a live iterator


def contents(path):
    return {
        file.relative_to(path): file.read_bytes() for file in path.rglob("*.*") if file.is_file()
    }


@pytest.mark.parametrize("form", ["onnx-test", "trtexec"])
def test_a_stored_export_is_replaced_by_the_same_bytes(tmp_path, form):
    """The other formats are read back by the feeds above."""
    path = shutil.copytree(FOLDER / EXPORTS[form], tmp_path / form)
    sf.export(exported_feed(), path, form, force=True)
    assert contents(path) == contents(FOLDER / EXPORTS[form]) != {}


def keys_of(report, path=""):
    """Each key, with those that lead to it."""
    pairs = report.items() if isinstance(report, dict) else ()
    return {path}.union(*(keys_of(value, f"{path}/{key}") for key, value in pairs))


@pytest.mark.filterwarnings("ignore::UserWarning")  # about timings of eight steps
def test_stored_results_open_and_new_ones_keep_their_keys(tmp_path):
    for name, new in results(tmp_path).items():
        old = pickle.loads((FOLDER / f"results/{name}.pickle").read_bytes())
        assert type(old) is type(new) and repr(old)
        if name == "calibration":
            assert (old.layers, old.int8_share, old.target) == (new.layers, 1, "cpu")
            assert old.errors["y"].error < 0.05 and old.speed.provider == "cpu"
        else:
            assert old.to_dict() == json.loads((FOLDER / f"results/{name}.json").read_text())
            assert keys_of(old.to_dict()) - keys_of(new.to_dict()) == set()


@pytest.mark.filterwarnings("ignore::UserWarning")  # that the machine differs
@pytest.mark.parametrize("name", ["bench", "bench-under-load"])
def test_a_stored_benchmark_is_compared_with_a_new_run_at_its_size_and_load(name):
    report = sf.compare(f"results/{name}.json", model().SerializeToString(), steps=4).to_dict()
    saved = json.loads((FOLDER / f"results/{name}.json").read_text())
    assert report["a"]["timings_ms"] == saved["timings_ms"] and report["speedup"] > 0
    assert (report["b"]["batch_size"], report["b"].get("concurrency")) == (
        3,
        saved.get("concurrency"),
    )


def test_a_pickled_calibration_of_the_release_opens():
    stored = (
        b"csamefeed.calibration._calibrate\nCalibration\n)\x81(Vrows\nI9\nVrows_aside\nI1\n"
        b"Vlayers\n(Vy\nlVerrors\n(Vy\ncsamefeed.calibration._accuracy\nOutputError\n)\x81("
        b"Vrelative\nF0.5\nVlargest\nF2\nVsame_top\nNVon_this_cpu\nF0.25\ndbddb."
    )
    done = pickle.loads(stored)
    assert (done.rows, done.layers, done.errors["y"].on_this_cpu) == (9, ["y"], 0.25)
    assert done == pickle.loads(pickle.dumps(done)) and "centred=None" in repr(done)
