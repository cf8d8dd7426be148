"""Checks with Polygraphy's Comparator that ONNX Runtime's optimisations keep a model's outputs.

python examples/polygraphy_compare_runners.py
"""

import sys

import numpy as np
import onnx
import onnxruntime
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator

from samefeed import DataLoader  # instead of polygraphy.comparator's

TOKENS, WIDTH = 1000, 32
MODEL = f"""
<ir_version: 8, opset_import: ["" : 17]>
encoder (int64[batch, length] ids, float[batch, length, {WIDTH}] noise)
    => (float[batch, length, {WIDTH}] hidden) {{
    embedded = Gather(table, ids)
    noisy = Add(embedded, noise)
    mixed = MatMul(noisy, weights)
    hidden = Tanh(mixed)
}}
"""


def build_model() -> bytes:
    model, random = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, rows in (("table", TOKENS), ("weights", WIDTH)):
        array = random.normal(0, 0.2, (rows, WIDTH)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


def runner(model: bytes, name: str, level: onnxruntime.GraphOptimizationLevel) -> OnnxrtRunner:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return OnnxrtRunner(session, name=name)


def main() -> bool:
    model, levels = build_model(), onnxruntime.GraphOptimizationLevel
    runners = [
        runner(model, "plain", levels.ORT_DISABLE_ALL),
        runner(model, "optimised", levels.ORT_ENABLE_ALL),
    ]
    # Names and dtypes come from the model. Only its dynamic shapes are chosen here.
    loader = DataLoader(
        seed=7,
        iterations=5,
        input_metadata=TensorMetadata()
        .add("ids", None, (4, 16))
        .add("noise", None, (4, 16, WIDTH)),
        val_range={"ids": (0, TOKENS - 1), "noise": (-0.1, 0.1)},
    )
    return bool(Comparator.compare_accuracy(Comparator.run(runners, data_loader=loader)))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
