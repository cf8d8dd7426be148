"""`DummyDataset` and `BaseDataLoader`, beside Neural Compressor's own classes.

Those need TensorFlow, so run this in the environment that `make test-integration` leaves behind:

    build/envs/tensorflow/bin/python -m pytest bench/test_dummy_dataset.py
"""

import pytest

import samefeed

IMAGE = (224, 224, 3)


def test_building_a_million_images(benchmark):
    """It has no peer: the original would need 1.2 TB."""
    benchmark.group = "DummyDataset of a million images, built (target: under 1 ms)"
    assert len(benchmark(samefeed.DummyDataset, (1_000_000, *IMAGE))) == 1_000_000


@pytest.mark.parametrize("batch_size", [1, 32])
def test_an_epoch_with_construction(compare, batch_size):
    original = pytest.importorskip(
        "neural_compressor.tensorflow.utils.data",
        reason="the peer needs TensorFlow; run this file with build/envs/tensorflow/bin/python",
    )

    def epoch(module):
        loader = module.BaseDataLoader(module.DummyDataset((512, *IMAGE)), batch_size)
        assert sum(len(images) for images, _ in loader) == 512

    compare(
        f"DummyDataset, 512 images in batches of {batch_size}",
        lambda: epoch(samefeed),
        {"Neural Compressor": lambda: epoch(original)},
        {"Neural Compressor": 5.0},
    )
