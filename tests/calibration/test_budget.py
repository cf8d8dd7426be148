"""`max_error`: which layers stay float, and on which rows that is decided."""

from itertools import combinations

import numpy as np
import pytest

import samefeed as sf
from support.onnx_models import build
from support.quantized import loud, normal, quiet_rows, relative_error, resnet, run

X, UNSEEN = normal(120, 4, 32), normal(60, 4, 32, seed=1)
WIDTHS = {"small": 16, "large": 256, "middle": 64}


def branches():
    """`fragile` reads outliers that matter little. The others add about the same error each."""
    weights = {f"{name}_w": normal(32, width) / width**0.5 for name, width in WIDTHS.items()}
    return build(
        "float[n, 4, 32] x",
        " ".join(f"{name} = MatMul(x, {name}_w)" for name in WIDTHS)
        + " h = Mul(x, gains) fragile = MatMul(h, w)"
        + " y = Concat<axis=2>(small, large, middle, fragile)",
        "float[n, 4, 368] y",
        gains=loud(1, 32)[0] / normal(1, 32)[0],
        w=quiet_rows(normal(32, 32)) / 6,
        **weights,
    )


def error_of(path):
    return relative_error(run(path, {"x": UNSEEN})[0], run(branches(), {"x": UNSEEN})[0])


@pytest.mark.parametrize(
    ("budget", "kept"),
    [(0.5, []), (0.05, ["fragile"]), (0.0092, ["small", "fragile"]), (0.007, None)],
)
def test_the_least_arithmetic_stays_float(tmp_path, budget, kept):
    done = sf.calibrate(branches(), X, tmp_path / "int8.onnx", max_error=budget, smoothing=False)
    assert done.float_layers == (["small", "middle", "fragile"] if kept is None else kept)
    assert done.errors["y"].error <= budget and error_of(tmp_path / "int8.onnx") <= budget
    assert done.int8_share == sum((WIDTHS | {"fragile": 32})[n] for n in done.layers) / 368
    assert next(iter(done.sensitivity)) == "fragile" and len(done.sensitivity) == 4
    assert all("--max-error" in reason for reason in done.float_reasons.values())


def test_a_layers_sensitivity_is_its_error_alone(tmp_path):
    options = {"smoothing": False, "force": True}
    found = sf.calibrate(branches(), X, tmp_path / "a", max_error=0.5, **options).sensitivity
    for others in combinations(found, 3):
        (layer,) = sf.calibrate(
            branches(), X, tmp_path / "a", exclude=others, max_error=0.5, **options
        ).layers
        assert found[layer] == pytest.approx(error_of(tmp_path / "a"), rel=0.3)


def test_the_reports_rows_have_no_say_and_can_only_refuse(tmp_path):
    for name, rows in {"one": UNSEEN, "other": UNSEEN[::-1] * 0.9}.items():
        sf.calibrate(branches(), X, tmp_path / name, max_error=0.05, eval=rows)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "other").read_bytes()
    with pytest.raises(ValueError, match=r"not met, so nothing was written.*on 60 others"):
        sf.calibrate(branches(), X, tmp_path / "never", max_error=0.05, eval=UNSEEN * 5)
    assert not (tmp_path / "never").exists()


def test_a_budget_is_never_checked_on_the_row_that_it_was_chosen_on(tmp_path):
    with pytest.raises(ValueError, match="too little data to hold any out"):
        sf.calibrate(branches(), X[:1], tmp_path / "int8.onnx", max_error=0.5)


def test_the_cpus_form_keeps_the_budget_in_a_default_session(tmp_path):
    """Its optimizer moves the rounding to before the Transpose, and so into `y`."""
    body = "y = Abs(x) t = Transpose<perm=[0, 2, 1]>(y) h = MatMul(t, w) depth = Add(h, far)"
    outputs, weights = "float[n, 4, 32] y, float[n, 32, 4] depth", {"far": np.float32(999)}
    model = build("float[n, 4, 32] x", body, outputs, w=normal(4, 4), **weights)
    assert sf.calibrate(model, X, tmp_path / "tensorrt", max_error=1e-3).errors["y"].error == 0
    with pytest.raises(ValueError, match=r"nothing was written.*output 'y'"):
        sf.calibrate(model, X, tmp_path / "cpu", max_error=1e-3, target="cpu")


def test_a_budget_that_no_layer_meets_writes_nothing(tmp_path):
    (output := tmp_path / "int8.onnx").write_text("an earlier result")
    with pytest.raises(ValueError, match=r"no layer can be INT8 within an error of 1e-05.*needs"):
        sf.calibrate(branches(), X, output, max_error=1e-5, force=True)
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "an earlier result"


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_part_of_a_convolutional_network(tmp_path, target):
    rows, unseen = normal(100, 3, 8, 8), {"x": normal(100, 3, 8, 8, seed=1)}
    whole = sf.calibrate(resnet(), rows, tmp_path / "whole", target=target).errors["logits"].error
    done = sf.calibrate(resnet(), rows, tmp_path / "part", target=target, max_error=whole * 0.8)
    outputs = (run(each, unseen, True, True)[0] for each in (tmp_path / "part", resnet()))
    assert 0 < done.int8_share < 1
    if target == "cpu":  # the other's kernels may saturate here
        assert relative_error(*(y - y.mean(1, keepdims=True) for y in outputs)) < whole * 0.8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_error": 5}, ValueError, "such as 0.05 for 5%"),
        ({"max_error": np.nan}, ValueError, "above 0 and below 1"),
        ({"max_error": "0.1"}, ValueError, "above 0 and below 1"),
        ({"target": "tensorRT"}, ValueError, "did you mean 'tensorrt'"),
        ({"float_dtype": "bfloat16"}, ValueError, "float16"),
        ({"smoothing": 0.5}, TypeError, "True or False"),
        ({"device": "gpu"}, ValueError, "'cpu', 'cuda' or"),
        ({"eval": X[:, :, :5]}, ValueError, "does not fit"),
    ],
)
def test_bad_arguments(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        sf.calibrate(branches(), X, tmp_path / "int8.onnx", **options)
    assert not list(tmp_path.iterdir())
