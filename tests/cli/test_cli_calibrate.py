"""`samefeed calibrate`."""

import json
import re

import numpy as np
import pytest

import samefeed as sf
from samefeed._cli import main
from support.onnx_models import build, renamed, save
from support.quantized import Quantized, mlp, normal

X = normal(30, 64)


@pytest.fixture
def calibrate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(mlp(), tmp_path)
    np.savez("rows.npz", pixels=X, labels=np.arange(30))

    def calibrate(*flags):
        return main(["calibrate", "model.onnx", "-o", "int8.onnx", *flags]), *capsys.readouterr()

    return calibrate


DATA = ["--data=rows.npz", "--field=x=pixels"]


def test_progress_goes_to_stderr_and_then_the_errors_to_stdout(calibrate, tmp_path):
    status, out, err = calibrate(*DATA, "--method=entropy", "--batch-size=4")
    assert status == 0 and "timing" not in out + err
    assert err.splitlines()[:7] == [
        "Reading: 8 steps",
        "Finding ranges: 8 steps",
        "Counting values: 8 steps",
        "Sampling activations: 2 steps",
        "Smoothing: 2 steps",
        "Quantizing: 2 steps",
        "Measuring the error: 1 step",
    ]
    options = {"batch_size": 4, "fields": {"x": "pixels"}}
    done = sf.calibrate("model.onnx", "rows.npz", "same.onnx", "entropy", **options)
    assert (tmp_path / "int8.onnx").read_bytes() == (tmp_path / "same.onnx").read_bytes()
    assert "27 to calibrate, 3 held out" in out and "field 'pixels'" in out
    assert re.search(rf"\ny +{done.errors['y'].relative:.2%} ", out)


def test_json_and_the_other_flags(calibrate):
    flags = ["--method=percentile", "--percentile=90", "--exclude=y", "--steps=20", "--json"]
    status, out, _ = calibrate(*DATA, *flags)
    report = json.loads(out)
    assert (status, report["rows"], report["rows_aside"], report["layers"]) == (0, 18, 2, ["h"])
    assert report["errors"]["y"]["relative"] > 0.05 and not report["timing_only"]
    assert Quantized("int8.onnx").threshold("x") == pytest.approx(1.645, rel=0.05)


def test_random_data_is_asked_for_and_called_good_for_timing_only(calibrate, tmp_path):
    for flags, message in [([], "--data PATH; or --random"), ([*DATA, "--random"], "one of them")]:
        status, out, err = calibrate(*flags)
        assert (status, out) == (1, "") and message in err
    assert not (tmp_path / "int8.onnx").exists()
    status, out, err = calibrate("--random", "--values=x=uniform:-3,3")
    assert status == 0 and "good for timing only" in out and "good for timing only" in err
    assert Quantized("int8.onnx").threshold("x") == pytest.approx(3, rel=0.01)
    status, _, err = calibrate("--random")
    assert status == 1 and "--force" in err
    assert calibrate("--random", "--force", "--steps=2")[0] == 0


def test_a_large_error_is_pointed_out_and_names_stay_plain(calibrate, tmp_path):
    save(renamed(mlp(), "y", "[red]y\x1b"), tmp_path)
    status, out, err = calibrate(*DATA, "--method=percentile", "--percentile=50")
    assert status == 0 and "off by more than 10%" in err
    assert "[red]y\\x1b" in out and "\x1b" not in out + err


def test_outputs_whose_shapes_differ_have_an_infinite_error(calibrate, tmp_path):
    body = "h = MatMul(x, w) y = NonZero(h)"
    weight = np.eye(64, dtype=np.float32)
    save(build("float[batch, 64] x", body, "int64[2, n] y", w=weight), tmp_path)
    np.save("rows.npy", np.tile(np.geomspace(1e-6, 1, 64), (4, 1)))
    status, out, _ = calibrate("--data=rows.npy", "--json")
    assert (status, json.loads(out)["errors"]["y"]["relative"]) == (0, "inf")
    _, out, err = calibrate("--data=rows.npy", "--force")
    assert "another shape in 1 of 1 row" in out and "inf%" not in out and "another shape" in err


def test_the_report_has_intervals_and_ends_with_the_speed(calibrate):
    np.savez("others.npz", pixels=normal(50, 64, seed=1))
    status, out, _ = calibrate(*DATA, "--eval=others.npz", "--exclude=h")
    assert status == 0 and "30 to calibrate, 50 of others.npz" in out
    assert re.search(r"% \(\d+% to \d+%, 50 rows\)", out)
    assert "1, with 13.5% of the multiply-adds" in out and re.search("Float layers +1: excl", out)
    assert "TensorRT could not be timed here" in out.splitlines()[-1]
    out = calibrate(*DATA, "--target=cpu", "--force")[1]
    assert re.match(r"Speed +[\d.]+ times as (fast|slow) as float.*this CPU", out.splitlines()[-1])


def test_scores_with_an_offset_are_not_flattered(calibrate, tmp_path):
    body, offset = "h = MatMul(x, w) logits = Add(h, b)", np.float32(-500)
    save(build("float[n, 64] x", body, "float[n, 9] logits", w=normal(64, 9), b=offset), tmp_path)
    _, out, err = calibrate(*DATA, "--method=percentile", "--percentile=70")
    assert "Centred error" in out and "Relative error" not in out and "off by more" in err


def test_a_budget_shows_the_sensitive_layers_or_writes_nothing(calibrate, tmp_path):
    for flags, message in [([*DATA], "nothing was written"), (["--random"], "needs real --data")]:
        status, out, err = calibrate(*flags, "--max-error=1e-5")
        assert (status, out) == (1, "") and message in err
    assert not (tmp_path / "int8.onnx").exists()
    flags = [*DATA, "--max-error=0.2", "--float-dtype=float16", "--no-smoothing", "--force"]
    assert re.search(r"Most sensitive layers.*\n.*\n[hy] +[\d.]+% +INT8", calibrate(*flags)[1])
    report = json.loads(calibrate(*flags, "--json")[1])
    assert (report["float_layers"], report["int8_share"], report["smoothed"]) == ([], 1, {})


@pytest.mark.parametrize("flag", ["--data", "--eval"])
def test_an_empty_path_is_not_this_folder(calibrate, flag):
    status, _, err = calibrate(*DATA * (flag == "--eval"), flag, "")
    assert status and f"the path of {flag} is empty" in err


def test_nearly_all_is_not_shown_as_all(calibrate, tmp_path):
    body = "y = MatMul(x, w) first = Gather<axis=1>(x, zero) z = MatMul(first, one)"
    weights = {"w": normal(64, 64), "zero": np.array([0]), "one": normal(1, 1)}
    save(build("float[n, 64] x", body, "float[n, 64] y, float[n, 1] z", **weights), tmp_path)
    assert "with 99.9% of the multiply-adds" in calibrate(*DATA, "--exclude=z")[1]


def test_a_model_that_fails_on_the_data_names_the_row(calibrate, tmp_path):
    body = "h = Gather(table, ids) y = MatMul(h, w)"
    model = build("int64[batch] ids", body, "float[batch, 2] y", table=(5, 4), w=(4, 2))
    save(model, tmp_path)
    np.save("ids.npy", [0, 1, 2, 99, 3])
    status, out, err = calibrate("--data=ids.npy")
    assert (status, out) == (1, "") and "error: the model fails on row 3" in err
    assert not list(tmp_path.glob("int8*")) and not list(tmp_path.glob(".*"))
