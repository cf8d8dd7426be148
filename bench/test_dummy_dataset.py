"""`DummyDataset` and `BaseDataLoader`, beside Neural Compressor's own classes.

Those need TensorFlow, so `make bench` runs this file in that integration test's environment.
"""

import pytest

import samefeed

IMAGE = (224, 224, 3)


def test_building_a_million_images(compare):
    """It has no peer: the original would need 1.2 TB."""
    compare("Building one of a million images", lambda: samefeed.DummyDataset((10**6, *IMAGE)), {})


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
        f"Building one of 512, and an epoch in batches of {batch_size}",
        lambda: epoch(samefeed),
        {"Neural Compressor": lambda: epoch(original)},
        {"Neural Compressor": 5.0},
    )
