"""Shuffled epochs over arrays in host memory."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import samefeed as sf

ROWS, WIDTH, BATCH = 200_000, 64, 256


def table(rows):
    generator = np.random.default_rng(0)
    return generator.random((rows, WIDTH), np.float32), generator.integers(0, 10, rows)


def drain(batches):
    for _ in batches:
        pass


def take_epoch(x, y, generator):
    order = generator.permutation(len(x))
    for start in range(0, len(x), BATCH):
        rows = order[start : start + BATCH]
        yield np.take(x, rows, axis=0), np.take(y, rows)


def test_shuffled_epoch(compare, one_thread):
    x, y = table(ROWS)
    feed = sf.Feed(sf.Arrays((x, y)), BATCH, order="shuffle")
    generator = np.random.default_rng(0)
    dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    loader = DataLoader(dataset, batch_size=BATCH, shuffle=True)
    peers = {
        "torch DataLoader": lambda: drain(loader),
        "np.take loop": lambda: drain(take_epoch(x, y, generator)),
    }
    targets = {"torch DataLoader": 70, "np.take loop": 1.2}
    compare("shuffled epoch, 200,000 x 64 float32 and labels", lambda: drain(feed), peers, targets)


def one_row_repeated(rows):
    return tuple(np.broadcast_to(array, (rows, *array.shape[1:])) for array in table(1))


@pytest.mark.parametrize("data", [table, one_row_repeated])
def test_ten_times_the_rows(compare, one_thread, data):
    """A repeated row stays in the cache, so there a ratio of 1 means that size costs nothing."""

    def next_batch(rows):
        feed = sf.Feed(sf.Arrays(data(rows)), BATCH, order="shuffle", last="drop")
        return itertools.chain.from_iterable(itertools.repeat(feed)).__next__

    peers = {"the same, 10^6 rows": next_batch(10**6)}
    compare(f"a shuffled batch of 10^7 rows, {data.__name__}", next_batch(10**7), peers)


_PEAK = """
import resource, sys, numpy as np, samefeed as sf
rows = int(sys.argv[1])
data = np.ones((rows, 64), np.float32), np.ones(rows, np.int64)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for _ in sf.Feed(sf.Arrays(data), 256, order="shuffle"):
    pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_memory_beyond_the_data(capsys):
    for rows in (ROWS, 10 * ROWS):
        extra = int(subprocess.check_output([sys.executable, "-c", _PEAK, str(rows)]))
        with capsys.disabled():
            print(f"\nan epoch over {rows:,} rows adds {extra} KiB to the peak")
        assert extra < 4096
