"""The calls that several benchmarks time. Every call makes a new batch in a new output."""

from collections import deque
from itertools import count

import numpy as np
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader
from polygraphy.logger import G_LOGGER

import samefeed as sf

IMAGES = (32, 3, 224, 224)
VOCABULARY = 30522
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
ROWS, WIDTH, BATCH = 200_000, 64, 256


def next_batch(source, batch_size):
    feed, steps = sf.Feed(source, batch_size), count()
    return lambda: feed[next(steps)]


def images(dtype, values=None):
    return next_batch(sf.Random({"x": sf.Field(IMAGES[1:], dtype, values)}), IMAGES[0])


def token_source():
    ids = sf.Field((128,), "int64", sf.Integers(0, VOCABULARY - 1))
    return sf.Random(dict.fromkeys(TOKEN_INPUTS, ids))


def tokens():
    return next_batch(token_source(), 1)


def polygraphy_images(dtype, val_range=None):
    G_LOGGER.module_severity = G_LOGGER.ERROR
    metadata = TensorMetadata().add("x", np.dtype(dtype), IMAGES)
    loader = DataLoader(iterations=10**9, input_metadata=metadata, val_range=val_range)
    steps = count()
    return lambda: loader[next(steps)]


def table(rows=ROWS):
    generator = np.random.default_rng(0)
    return generator.random((rows, WIDTH), np.float32), generator.integers(0, 10, rows)


def drain(batches):
    deque(batches, maxlen=0)


def shuffled_epoch(arrays, batch_size=BATCH):
    feed = sf.Feed(sf.Arrays(arrays), batch_size, order="shuffle")
    return lambda: drain(feed)
