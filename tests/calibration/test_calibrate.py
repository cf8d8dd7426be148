"""`calibrate`: the data that it takes, the ranges that it finds and the error that it reports."""

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from scipy.special import rel_entr

import samefeed as sf
from samefeed.calibration import _ranges
from support.onnx_models import build
from support.quantized import METHODS, Quantized, mlp, normal, relative_error, run

X = normal(50, 64)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "int8.onnx"


@pytest.fixture
def fed(monkeypatch):
    """The rows of input x that ONNX Runtime got, by whether the model's output was asked for."""
    seen, real_run = {}, onnxruntime.InferenceSession.run

    def spy(session, outputs, inputs):
        if outputs is not None:  # not a test's own run
            role = "checked" if "y" in outputs else "calibrated"
            seen.setdefault(role, set()).update(row.tobytes() for row in inputs["x"])
        return real_run(session, outputs, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spy)
    return seen


def chunked_file(folder):
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(7, 64), compression="gzip")
        file["notes"] = "not rows"
    return folder / "rows.h5"


DATA = {
    "path": chunked_file,
    "file": lambda folder: sf.open(chunked_file(folder), ["x"]),
    "feed of a file": lambda folder: sf.Feed(sf.open(chunked_file(folder), ["x"]), 8),
    "source": lambda _: sf.Arrays({"other name": X}),
    "mapping": lambda _: {"x": X.astype(np.float64), "notes": None},
    "array": lambda _: X,
    "tensor": lambda _: torch.from_numpy(X),
    "tuple": lambda _: (X, np.arange(50)),
    "feed": lambda _: sf.Feed(sf.Arrays({"x": X}), 8, to="ort"),
    "feed of tuples": lambda _: sf.Feed(sf.Arrays((X, np.arange(50))), 8, to="torch"),
    "generator": lambda _: ({"x": X[n : n + 8], "names": [None]} for n in range(0, 50, 8)),
    "single rows": lambda _: [{"x": row} for row in X],
    "torch loader": lambda _: torch.utils.data.DataLoader([(row, 0) for row in X], 8),
}


@pytest.mark.parametrize("kind", DATA)
def test_every_form_of_the_same_rows_gives_the_same_model(tmp_path, output, kind):
    expected = sf.calibrate(mlp(), {"x": X}, tmp_path / "expected.onnx", "percentile")
    assert sf.calibrate(mlp(), DATA[kind](tmp_path), output, "percentile") == expected
    assert output.read_bytes() == (tmp_path / "expected.onnx").read_bytes()
    assert (expected.rows, expected.rows_aside, expected.layers) == (45, 5, ["h", "y"])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("batch", "last"), [("n", None), (4, None), ("n", "wrap"), (4, "short")])
def test_fourteen_rows_in_fours_are_all_used_and_none_twice(output, fed, method, batch, last):
    data = sf.Arrays({"x": X[:14]})
    data = sf.Feed(data, 4, order="shuffle", last=last) if last else data
    done = sf.calibrate(mlp(batch), data, output, method, batch_size=4)
    assert (done.rows, done.rows_aside) == (len(fed["calibrated"]), len(fed["checked"])) == (13, 1)
    assert fed["calibrated"] | fed["checked"] == {row.tobytes() for row in X[:14]}
    assert 0 < done.errors["y"].relative < 0.1


def test_the_error_is_that_of_the_saved_model_on_the_rows_aside(output, fed):
    done = sf.calibrate(mlp(), X, output, batch_size=4)
    aside = {"x": np.stack([np.frombuffer(row, np.float32) for row in fed["checked"]])}
    (found,), (expected,) = run(output, aside), run(mlp(), aside)
    error = done.errors["y"]
    assert error.relative == pytest.approx(relative_error(found, expected), rel=1e-3)
    assert error.largest == pytest.approx(abs(found - expected).max(), rel=1e-3)
    (fused,) = run(output, aside, optimized=True, fused=True)
    assert error.on_this_cpu == pytest.approx(relative_error(fused, expected), rel=1e-3)
    assert error.same_top == np.mean(found.argmax(1) == expected.argmax(1))


@pytest.mark.parametrize("row", range(14))
def test_minmax_sees_an_outlier_in_any_row(output, row):
    rows = X[:14].copy()
    rows[row, 3] = -500
    sf.calibrate(mlp(4), rows, output)
    assert Quantized(output).threshold("x") == pytest.approx(500)


@pytest.mark.parametrize("method", ["entropy", "percentile"])
@pytest.mark.parametrize(("count", "outlier"), [(14, 20), (14, 1e3), (300, 20), (300, 1e30)])
@pytest.mark.parametrize("row", [0, -1])
def test_entropy_and_percentile_clip_it(output, method, count, outlier, row):
    rows = normal(count, 64)
    rows[row, 3] = outlier
    sf.calibrate(mlp(), rows, output, method, batch_size=4)
    result = Quantized(output)
    assert 2 < result.threshold("x") < 6 and 2 < result.threshold("r") < 8


@pytest.mark.parametrize("method", METHODS)
def test_a_quiet_start_and_sparse_values_clip_nothing(output, method):
    rows = np.eye(64, dtype=np.float32)
    rows[:8] *= 1e-6
    sf.calibrate(mlp(), rows, output, method)
    assert Quantized(output).threshold("x") == pytest.approx(1)


@pytest.mark.parametrize("percent", [50, 99, 99.99, 100])
def test_percentiles_are_numpys(percent):
    values, counted = abs(normal(20, 1000)) ** 3, _ranges.LogHistogram()
    for part in values:
        counted.add(part)
    exact = np.percentile(values, percent, method="lower")
    assert exact <= counted.percentile(percent) <= exact * 1.004


def test_divergences_are_those_of_the_definition():
    values = np.random.default_rng(0).exponential(size=30_000)
    counts = np.bincount(np.minimum(values * 300, 2048).astype(int), minlength=2049)
    found = _ranges.divergences(counts)
    for kept in (128, 129, 500, 1024, 1500, 2048):
        reference, quantized = counts[:kept].astype(float), np.zeros(kept)
        reference[-1] += counts[kept:].sum()
        for level in range(128):
            bins = slice(level * kept // 128, (level + 1) * kept // 128)
            if (occupied := reference[bins] > 0).any():
                quantized[bins] = occupied * max(counts[bins].sum(), 1e-4) / occupied.sum()
        assert found[kept - 128] == pytest.approx(rel_entr(reference, quantized).sum() / 30_000)


def test_steps_are_spread_over_a_table_and_cut_a_feed_short(output, fed):
    assert sf.calibrate(mlp(), X, output, steps=5, batch_size=2).rows == 9
    assert fed["calibrated"] | fed["checked"] == {row.tobytes() for row in X[::5]}
    done = sf.calibrate(mlp(), sf.Feed(sf.Arrays(X), 10), output, steps=2, force=True)
    assert (done.rows, done.rows_aside) == (18, 2)


def test_one_row_has_to_serve_twice(output):
    with pytest.warns(UserWarning, match="too little data"):
        done = sf.calibrate(mlp(4), X[:1], output)
    assert (done.rows, done.rows_aside) == (1, 0) and done.errors["y"].relative > 0


def test_random_data_is_for_timing_only(output):
    feed = sf.Feed.for_model(mlp(), 4)
    with pytest.raises(ValueError, match=r"endless.*`steps`"):
        sf.calibrate(mlp(), feed, output)
    with pytest.warns(UserWarning, match="timing only") as caught:
        assert sf.calibrate(mlp(), feed, output, steps=5).rows == 18
    assert caught[0].filename == __file__


def test_inputs_that_the_data_lacks_are_generated_and_outputs_of_any_type_compared(output):
    model = build(
        "float[batch, 64] x, float[batch, 1] gain",
        "h = MatMul(x, w) y = Mul(h, gain) top = ArgMax<axis=1>(h) all = SequenceConstruct(h, h)"
        " none = Sub(h, h) endless = Div(gain, none)",
        "float[batch, 8] y, int64[batch, 1] top, seq(float[batch, 8]) all, float[batch, 8] endless",
        w=normal(64, 8),
    )
    with pytest.warns(UserWarning, match="no field for 'gain'"):
        errors = sf.calibrate(model, {"pixels": X}, output, fields={"x": "pixels"}).errors
    assert 0 < errors["y"].relative < 0.03 and 0 < errors["all"].relative < 0.03
    assert (errors["top"].relative, errors["top"].largest) == (0, None)
    assert errors["endless"].relative == 0


def test_string_inputs(output):
    body = "h = MatMul(x, w) n = Cast<to=1>(text) y = Add(h, n)"
    model = build("float[batch, 64] x, string[batch, 1] text", body, "float y", w=normal(64, 8))
    text = (np.arange(50) ** 2).astype(str)[:, None]
    batches = [{"x": X[n : n + 8], "text": text[n : n + 8]} for n in range(0, 50, 8)]
    done = sf.calibrate(model, {"x": X, "text": text}, output)
    assert done == sf.calibrate(model, batches, output, force=True)
    assert 0 < done.errors["y"].relative < 1e-3


def test_a_batch_axis_that_is_not_the_first(output):
    model = build("float[5, batch, 64] x", "y = MatMul(x, w)", "float[5, batch, 8] y", w=(64, 8))
    batches = [{"x": normal(5, rows, 64, seed=n)} for n, rows in enumerate([4, 4, 4, 2])]
    batches[3]["x"][0, 1, 0] = 99
    assert sf.calibrate(model, batches, output).rows == 13
    assert Quantized(output).threshold("x") == pytest.approx(99)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_data_that_is_not_finite_is_refused_by_row(tmp_path, output, method, value):
    for row in (0, 7, 13):
        rows = X[:14].copy()
        rows[row, 2] = value
        with pytest.raises(ValueError, match=f"input 'x' holds NaN or infinity in row {row},"):
            sf.calibrate(mlp(), rows, output, method)
    assert not list(tmp_path.iterdir())


def test_a_float_model_that_overflows_is_told_from_bad_data(output):
    with pytest.raises(ValueError, match="model itself makes NaN or infinity in 'r'"):
        sf.calibrate(mlp(kind="float16"), np.full((4, 64), 6e4), output)


@pytest.mark.parametrize("method", METHODS)
def test_a_layer_whose_input_is_always_zero_stays_float(output, method):
    model = build(
        "float[batch, 64] x",
        "h = MatMul(x, w) dead = Sub(h, h) y = MatMul(dead, w)",
        "float[batch, 64] y",
        w=normal(64, 64),
    )
    with pytest.raises(ValueError, match="zero in all rows"):
        sf.calibrate(model, X * 0, output, method)
    with pytest.warns(UserWarning, match="1 of 2 layers stay float.*'dead'"):
        done = sf.calibrate(model, X, output, method)
    assert done.layers == ["h"] and done.errors["y"].relative == 0


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (X, {"method": "entropie"}, ValueError, "did you mean 'entropy'"),
        (X, {"percentile": 99}, ValueError, "needs the method 'percentile'"),
        (X, {"method": "percentile", "percentile": 0.99}, ValueError, "from 50 to 100"),
        (X, {"steps": 0}, ValueError, "steps must be at least 1"),
        (X, {"exclude": "hh"}, ValueError, "no layer to exclude 'hh'"),
        (X, {"exclude": "*"}, ValueError, "nothing to quantize.*is left"),
        (X[:0], {}, ValueError, "no samples"),
        (X[:, :5], {}, ValueError, "does not fit input 'x'"),
        ({"a": X, "b": X}, {}, ValueError, "no input takes anything"),
        (sf.Random({"x": sf.Field((64,))}), {}, ValueError, "endless; slice it"),
        (None, {}, TypeError, "Feed.for_model"),
        ("missing.h5", {}, FileNotFoundError, "missing.h5"),
    ],
)
def test_bad_arguments(tmp_path, output, data, options, error, message):
    with pytest.raises(error, match=message):
        sf.calibrate(mlp(), data, output, **options)
    assert not list(tmp_path.iterdir())


def test_a_torch_module_is_told_to_be_exported(output):
    with pytest.raises(TypeError, match=r"Linear is a torch module.*torch\.onnx\.export"):
        sf.calibrate(torch.nn.Linear(64, 2), X, output)


def test_an_open_hdf5_file_is_asked_for_by_its_path(tmp_path, output):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = X
        with pytest.raises(TypeError, match=r"give its path, '.*rows\.h5'"):
            sf.calibrate(mlp(), file, output)
