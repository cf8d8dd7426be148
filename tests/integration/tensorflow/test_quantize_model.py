"""Neural Compressor's `quantize_model`, calibrating on samefeed's loaders."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from neural_compressor.tensorflow import StaticQuantConfig, quantize_model
from neural_compressor.tensorflow.utils import data as original

from samefeed import BaseDataLoader, DummyDataset, DummyDatasetV2

IMAGE = (8, 8, 3)


def convolution(batch_size):
    weights = np.random.default_rng(0).normal(size=(3, 3, 3, 4)).astype("f4")
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (batch_size, *IMAGE), "input")
        y = tf.nn.bias_add(tf.nn.conv2d(x, weights, 1, "VALID"), np.ones(4, "f4"))
        tf.identity(tf.nn.relu(y), "output")
    return graph.as_graph_def()


@pytest.fixture
def calibrated_range(monkeypatch, tmp_path):
    """Quantizes the model, and gives the range that it found for the input."""
    monkeypatch.chdir(tmp_path)  # it writes a workspace there

    def quantize(loader, model_batch_size=None):
        model = quantize_model(convolution(model_batch_size), StaticQuantConfig(), loader, 2)
        nodes = {node.name: node for node in model.graph_def.node}
        assert any("QuantizedConv2D" in node.op for node in nodes.values())
        (entry,) = (node for node in nodes.values() if node.op == "QuantizeV2")
        return [
            float(tf.make_ndarray(nodes[name].attr["value"].tensor)) for name in entry.input[1:]
        ]

    return quantize


def images(rows=10):
    return DummyDataset((rows, *IMAGE), low=-3.0, high=5.0)


LOADERS = {
    "DummyDataset": lambda: BaseDataLoader(images(), 4),
    "DummyDatasetV2, one at a time": lambda: BaseDataLoader(DummyDatasetV2(IMAGE, (1,), -3, 5)),
    "a generator": lambda: BaseDataLoader((item for item in images()), 4),
    "their dataset": lambda: BaseDataLoader(original.DummyDataset((10, *IMAGE), -3.0, 5.0), 4),
    "their loader": lambda: original.BaseDataLoader(images(), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_calibration_sees_the_data(calibrated_range, name):
    assert calibrated_range(LOADERS[name]()) == pytest.approx([-3, 5], abs=0.2)


def test_a_model_fixed_at_one_row_gets_batches_of_one(calibrated_range):
    loader = BaseDataLoader(images(), 4)
    assert calibrated_range(loader, 1) == pytest.approx([-3, 5], abs=0.2)
    assert loader.batch_size == 1


def test_a_model_fixed_at_four_rows_gets_no_short_batch(calibrated_range):
    loader = BaseDataLoader(images(6), 4, "discard")
    assert calibrated_range(loader, 4) == pytest.approx([-3, 5], abs=0.2)


def test_a_loader_that_passes_for_theirs_still_pickles_and_copies():
    loader = BaseDataLoader(images(), 4)
    for twin in (pickle.loads(pickle.dumps(loader)), copy.copy(loader), copy.deepcopy(loader)):
        assert type(twin) is BaseDataLoader and isinstance(twin, original.BaseDataLoader)
        np.testing.assert_array_equal(next(iter(twin))[0], next(iter(loader))[0])
