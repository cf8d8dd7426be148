"""What one call costs when it has next to nothing to write."""

from itertools import count

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import samefeed as sf
from workloads import drain, token_source

NEW_FLOATS = {"NumPy": lambda: np.empty(128, np.float32), "torch": lambda: torch.empty(128)}
STEPS = 1000


@pytest.mark.parametrize("framework", NEW_FLOATS)
def test_out(compare, one_thread, framework):
    feed, steps = sf.Feed(token_source(), to=framework.lower()), count()
    out = feed[0]
    compare(
        f"Three int64 [1,128] inputs with `out=`, {framework}",
        lambda: feed.batch(next(steps), out=out),
        {"a new batch": lambda: feed.batch(next(steps))},
        {"a new batch": 1},
    )


@pytest.mark.parametrize("framework", NEW_FLOATS)
def test_fill(compare, one_thread, framework):
    out, tensor = NEW_FLOATS[framework](), torch.empty(128)
    values, seeds = sf.Uniform(0, 1), count()
    compare(
        f"`fill` on 128 floats, {framework}",
        lambda: sf.fill(out, values, seed=next(seeds)),
        {"torch's `uniform_`": lambda: tensor.uniform_()},
        {"torch's `uniform_`": 1 / 3},
    )


def test_bind(compare, one_thread):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> '
        "relu (float[batch, 128] x) => (float[batch, 128] y) { y = Relu(x) }"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = sf.Feed.for_model(model, steps=STEPS)
    compare(
        f"{STEPS:,} steps of `feed.bind`, on a model of one node",
        lambda: drain(map(session.run_with_iobinding, feed.bind(session))),
        {"`session.run`": lambda: drain(session.run(None, batch) for batch in feed)},
        {"`session.run`": 1 / 1.4},
    )
