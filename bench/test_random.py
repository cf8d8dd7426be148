"""Random batches on the CPU. Every call makes a new batch in a new output."""

from itertools import count

import numpy as np
import torch
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader
from polygraphy.logger import G_LOGGER

import samefeed as sf

IMAGES = (32, 3, 224, 224)


def ours(fields, batch_size):
    feed, steps = sf.Feed(sf.Random(fields), batch_size), count()
    return lambda: feed[next(steps)]


def polygraphy(dtype):
    G_LOGGER.module_severity = G_LOGGER.ERROR
    metadata = TensorMetadata().add("x", dtype, IMAGES)
    loader, steps = DataLoader(iterations=10**9, input_metadata=metadata), count()
    return lambda: loader[next(steps)]


def test_uniform_float32(compare, one_thread):
    generator = np.random.default_rng(0)
    peers = {
        "Polygraphy": polygraphy(np.float32),
        "NumPy Generator": lambda: generator.random(IMAGES, np.float32),
        "torch.rand": lambda: torch.rand(IMAGES),
    }
    feed = ours({"x": sf.Field(IMAGES[1:], "float32")}, IMAGES[0])
    targets = {"Polygraphy": 8, "NumPy Generator": 2, "torch.rand": 3}
    compare("uniform float32 [32,3,224,224], one thread", feed, peers, targets)


def test_uniform_float16(compare, one_thread):
    peers = {
        "Polygraphy": polygraphy(np.float16),
        "torch.rand": lambda: torch.rand(IMAGES, dtype=torch.float16),
    }
    feed = ours({"x": sf.Field(IMAGES[1:], "float16")}, IMAGES[0])
    targets = {"Polygraphy": 18, "torch.rand": 8}
    compare("uniform float16 [32,3,224,224], one thread", feed, peers, targets)


def test_token_inputs(compare):
    names = ("input_ids", "attention_mask", "token_type_ids")
    feed = ours(dict.fromkeys(names, sf.Field((128,), "int64", sf.Integers(0, 30521))), 1)

    def three_calls():
        return {name: torch.randint(0, 30522, (1, 128)) for name in names}

    peer = "3 torch.randint"
    compare("three int64 [1,128]", feed, {peer: three_calls}, {peer: 1.5})
