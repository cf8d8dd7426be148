"""Epochs over arrays in host memory, on one thread."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import samefeed as sf
from workloads import BATCH, ROWS, drain, shuffled_epoch, table


def take_epoch(x, y, generator, take):
    order = generator.permutation(len(x))
    for start in range(0, len(x), BATCH):
        rows = order[start : start + BATCH]
        yield take(x, rows, axis=0), take(y, rows)


def take_method(data, rows, **options):
    return data.take(rows, **options)


def test_shuffled_epoch(compare, one_thread, isa):
    x, y = table()
    generator = np.random.default_rng(0)
    dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    loader = DataLoader(dataset, batch_size=BATCH, shuffle=True)
    peers = {
        "torch's DataLoader": lambda: drain(loader),
        "np.take": lambda: drain(take_epoch(x, y, generator, np.take)),
        "ndarray.take": lambda: drain(take_epoch(x, y, generator, np.ndarray.take)),
    }
    targets = {"torch's DataLoader": 90, "np.take": 1.5, "ndarray.take": 1.7}
    compare(
        f"Shuffled epoch of 200,000 x 64 float32, {isa}", shuffled_epoch((x, y)), peers, targets
    )


FRAME_SOURCES = {
    "as one field": lambda frame, y: (frame, y),
    "as one field that pandas holds in one block": lambda frame, y: (frame.copy(), y),
    "as a field for each column": lambda frame, y: frame.assign(label=y),
}


@pytest.mark.parametrize("way", FRAME_SOURCES)
def test_data_frame(compare, one_thread, way):
    """Where its columns are read in place, a row lies in 40 cache lines and not in three."""
    x, y = table()
    x = x[:, :40].copy()
    frame = pd.concat([pd.Series(column, name=f"x{i}") for i, column in enumerate(x.T)], axis=1)
    generator, block = np.random.default_rng(0), frame.copy()
    peers = {
        "one array": shuffled_epoch((x, y)),
        "DataFrame.take": lambda: drain(take_epoch(block, y, generator, take_method)),
    }
    ours = shuffled_epoch(FRAME_SOURCES[way](frame, y))
    targets = {"one array": 0.5} if way == "as one field" else {}
    compare(f"Shuffled epoch of a DataFrame of 40 columns, {way}", ours, peers, targets)


VIEWS = {
    "NHWC seen as NCHW": ((224, 224, 3), lambda x: x.transpose(0, 3, 1, 2)),
    "NCHW seen as NHWC": ((3, 224, 224), lambda x: x.transpose(0, 2, 3, 1)),
    "a crop": ((256, 256, 3), lambda x: x[:, 16:240, 16:240]),
}


@pytest.mark.parametrize("seen", VIEWS)
def test_strided_view(compare, one_thread, isa, seen):
    shape, view_of = VIEWS[seen]
    view, batch = view_of(np.ones((512, *shape), np.uint8)), 32
    feed = sf.Feed(sf.Arrays({"x": view}), batch, order="shuffle", dtypes={"x": "float32"})
    out, generator = np.empty(view[:batch].shape, np.float32), np.random.default_rng(0)

    def with_numpy():
        for rows in generator.permutation(len(view)).reshape(-1, batch):
            view[rows].astype(np.float32, order="C")

    peers = {"NumPy": with_numpy, "filling the output": lambda: [out.fill(1) for _ in range(16)]}
    title = f"Shuffled epoch of 512 images, uint8 to float32, {seen}, {isa}"
    compare(title, lambda: drain(feed), peers, {"filling the output": 0.5})


def test_long_rows(compare, one_thread):
    pixels, batch = np.ones((2048, 224, 224, 3), np.uint8), 32
    out = np.empty_like(pixels[:batch])

    def copy():
        for start in range(0, len(pixels), batch):
            np.copyto(out, pixels[start : start + batch])

    ours = shuffled_epoch({"x": pixels}, batch)
    compare("Shuffled epoch of 2,048 rows of 150 KB", ours, {"copy": copy}, {"copy": 0.85})


@pytest.mark.parametrize(
    ("stored", "wanted"), [("uint8", "float32"), ("uint8", "float16"), ("float32", "float16")]
)
def test_converted_rows(compare, one_thread, stored, wanted):
    pixels, batch = np.ones((512, 224, 224, 3), stored), 32
    feed = sf.Feed(sf.Arrays({"x": pixels}), batch, order="shuffle", dtypes={"x": wanted})
    tensor, dtype = torch.from_numpy(pixels), getattr(torch, wanted)

    def with_torch():
        for rows in torch.randperm(len(tensor)).split(batch):
            tensor.index_select(0, rows).to(dtype)

    title = f"Shuffled epoch of 512 images, {stored} to {wanted}"
    compare(title, lambda: drain(feed), {"torch": with_torch})


def narrow_fields(kind, rows, widths):
    """64 fields, which start at odd offsets unless their rows are whole vectors."""
    if kind == "Random":
        fields = {f"x{i}": sf.Field((width,), "float32") for i, width in enumerate(widths)}
        return sf.Random(fields, rows)
    skip = int(any(width % 4 for width in widths))
    return sf.Arrays(tuple(np.ones(rows * n + skip, "f4")[skip:].reshape(-1, n) for n in widths))


@pytest.mark.parametrize("kind", ["Arrays", "Random"])
def test_narrow_rows(compare, one_thread, kind):
    """Both sides have the same bytes in a row and, within 0.1%, in a batch."""
    batches, widths = 32, [*range(1, 8)] * 9 + [4]

    def epoch(batch_size, widths):
        feed = sf.Feed(narrow_fields(kind, batches * batch_size, widths), batch_size)
        return lambda: drain(feed)

    peer = "aligned rows"
    title = f"In sequence: 64 fields of 1 to 7 floats, {kind}"
    compare(title, epoch(1023, widths), {peer: epoch(1024, [4] * 64)}, {peer: 0.5})


def one_row_repeated(rows):
    return tuple(np.broadcast_to(array, (rows, *array.shape[1:])) for array in table(1))


@pytest.mark.parametrize("data", [table, one_row_repeated])
def test_ten_times_the_rows(compare, one_thread, data):
    """A repeated row stays in the cache, so there a ratio of 1 means that size costs nothing."""

    def next_batch(rows):
        feed = sf.Feed(sf.Arrays(data(rows)), BATCH, order="shuffle", last="drop")
        return itertools.chain.from_iterable(itertools.repeat(feed)).__next__

    peers = {"from 10^6 rows": next_batch(10**6)}
    title = "A shuffled batch from 10^7 rows" + ", all one in memory" * (data is not table)
    compare(title, next_batch(10**7), peers)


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
