"""Does a user's jobs with the installed samefeed, in the working folder, and checks the results.

Usage: check_jobs.py train [bench] [calibrate]. `train` needs the `arrow` extra, the others `onnx`
and the model that it leaves.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import samefeed as sf

FEATURES, HIDDEN, CLASSES, EPOCHS = 16, 64, 4, 4


def table():
    """Overlapping clusters, in two shards. The first 3,000 rows are to train on."""
    random = np.random.default_rng(0)
    y = random.integers(CLASSES, size=4000)
    x = np.float32(
        random.normal(size=(CLASSES, FEATURES))[y] + random.normal(size=(4000, FEATURES))
    )
    rows = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), "y": y})
    for number in range(2):
        pq.write_table(rows.slice(2000 * number, 2000), f"part-{number}.parquet", 500)
    return x[3000:], y[3000:]


def forward(weights, x):
    hidden = np.maximum(x @ weights["w1"], 0)
    return hidden, hidden @ weights["w2"]


def first_weights():
    random, shapes = np.random.default_rng(1), {"w1": (FEATURES, HIDDEN), "w2": (HIDDEN, CLASSES)}
    return {name: np.float32(random.normal(0, 0.1, shape)) for name, shape in shapes.items()}


def fit(name, most_steps="inf"):
    """Carries on from the checkpoint of this name, if there is one, and writes it at the end."""
    feed = sf.Feed(sf.open("part-*.parquet")[np.arange(4000) < 3000], 64, order="shuffle", seed=3)
    weights, steps, state = first_weights(), 0, Path(f"{name}.json")
    if state.exists():
        weights = dict(np.load(f"{name}.npz"))
        feed.load_state_dict(json.loads(state.read_text()))
    while feed.epoch < EPOCHS and steps < float(most_steps):
        for batch in feed:
            hidden, scores = forward(weights, batch["x"])
            slope = np.exp(scores - scores.max(1, keepdims=True))
            slope /= slope.sum(1, keepdims=True)
            slope[np.arange(len(slope)), batch["y"]] -= 1
            slope *= 0.1 / len(slope)
            weights["w1"] -= batch["x"].T @ (slope @ weights["w2"].T * (hidden > 0))
            weights["w2"] -= hidden.T @ slope
            if (steps := steps + 1) == float(most_steps):
                break
    np.savez(name, **weights)
    state.write_text(json.dumps(feed.state_dict()))
    print(steps)


def fit_in_a_new_process(*arguments):
    return int(subprocess.check_output([sys.executable, __file__, "--fit", *arguments]))


def train(x, y):
    assert fit_in_a_new_process("whole") == EPOCHS * 47
    assert fit_in_a_new_process("broken", "60") + fit_in_a_new_process("broken") == EPOCHS * 47
    whole, broken = np.load("whole.npz"), np.load("broken.npz")
    for name in whole:
        np.testing.assert_allclose(broken[name], whole[name], rtol=0, atol=1e-5)
    before, after = (np.mean(forward(w, x)[1].argmax(1) == y) for w in (first_weights(), whole))
    assert before < 0.6 and after > 0.95, (before, after)


def write_model():
    import onnx

    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> net (float[batch, {FEATURES}] x) => '
        f"(float[batch, {CLASSES}] scores) "
        "{ sums = MatMul(x, w1) hidden = Relu(sums) scores = MatMul(hidden, w2) }"
    )
    for name, array in np.load("whole.npz").items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, "model.onnx")


def command(line):
    program = Path(sys.executable).with_name("samefeed")
    return json.loads(subprocess.check_output([program, *line.split(), "--json"]))


def bench(*_):
    write_model()
    report = command("bench model.onnx --batch-size 32 --steps 20 --data part-*.parquet")
    assert (report["batch_size"], report["inputs"]["x"]["shape"]) == (32, [32, FEATURES]), report
    times, latency = report["timings_ms"], report["latency_ms"]
    assert len(times) == 20 and 0 < min(times) <= latency["p50"] <= max(times), report
    assert report["not_finite"] is None and report["samples_per_second"] > 0, report
    assert report["environment"]["versions"]["samefeed"] == sf.__version__
    slower = report | {"timings_ms": [1000 * each for each in times]}
    assert sf.compare(report, slower).to_dict()["verdict"] == "slower"


def calibrate(x, y):
    import onnx
    import onnxruntime

    write_model()
    report = command("calibrate model.onnx --data part-*.parquet --target cpu -o int8.onnx")
    assert report["int8_share"] == 1, report
    graph = onnx.load("int8.onnx").graph
    sizes = {np.prod(each.dims): each.data_type for each in graph.initializer}
    assert sizes[FEATURES * HIDDEN] in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    (scores,) = onnxruntime.InferenceSession("int8.onnx").run(None, {"x": x})
    exact = forward(np.load("whole.npz"), x)[1]
    assert 0 < np.linalg.norm(scores - exact) / np.linalg.norm(exact) < 0.05
    assert np.mean(scores.argmax(1) == y) > 0.95


if __name__ == "__main__":
    assert Path(sf.__file__).is_relative_to(sys.prefix), sf.__file__
    if sys.argv[1] == "--fit":
        fit(*sys.argv[2:])
    else:
        held_out = table()
        for job in sys.argv[1:]:
            {"train": train, "bench": bench, "calibrate": calibrate}[job](*held_out)
            print(job, "works")
