"""Epochs over a gzip HDF5 file with chunks of 256 rows."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import samefeed as sf
from figures import Figure, median_seconds

CHUNK, WIDTH, BATCH = 256, 256, 256  # a row is 1 KiB
ROW_BYTES = 4 * WIDTH + 8


def written(path, rows):
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (rows, WIDTH), "f4", chunks=(CHUNK, WIDTH), compression="gzip")
        for start in range(0, rows, CHUNK):
            x[start : start + CHUNK] = generator.random((CHUNK, WIDTH), np.float32)
        file.create_dataset("y", data=np.arange(rows), chunks=(CHUNK,), compression="gzip")
    return path


def epoch(path, order, memory=None):
    """Opens the file anew, so that no epoch finds its chunks decoded."""
    with sf.open(path, memory=memory) as source:
        for _ in sf.Feed(source, BATCH, order=order):
            pass


def row_by_row(path, rows):
    with h5py.File(path) as file:
        x, y = file["x"], file["y"]
        for row in rows:
            yield x[row], y[row]


def sequential(path):
    with h5py.File(path) as file:
        x, y = file["x"], file["y"]
        for start in range(0, len(x), BATCH):
            x[start : start + BATCH], y[start : start + BATCH]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return written(tmp_path_factory.mktemp("files") / "table.h5", 1 << 15)


def test_shuffled_epoch(benchmark, record, path):
    """The generator takes half a minute an epoch, so it is timed on a share of one."""
    share, peer = 32, "h5py row by row"
    rows = np.random.default_rng(0).permutation(1 << 15)[::share].tolist()
    calls = {"ours": lambda: epoch(path, "shuffle"), peer: lambda: list(row_by_row(path, rows))}
    seconds = median_seconds(calls)
    record(Figure('`"shuffle"`', seconds["ours"], {peer: seconds[peer] * share}, {peer: 30}))
    benchmark(calls["ours"])


def test_blocks_epoch(compare, path):
    compare(
        '`"blocks"`, with `memory` a tenth of the file',
        lambda: epoch(path, "blocks", (1 << 15) * ROW_BYTES // 10),
        {"h5py in sequence": lambda: sequential(path)},
        {"h5py in sequence": 0.67},
    )


_PEAK = """
import sys
import samefeed as sf

def resident(key):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) * 1024

path, memory, batch = sys.argv[1], *map(int, sys.argv[2:])
with sf.open(path, memory=1 << 20) as source:  # loads the libraries' code
    list(sf.Feed(source[:batch], batch))
before, code = resident("VmRSS"), resident("RssFile")
with sf.open(path, memory=memory) as source:
    for _ in sf.Feed(source, batch, order="blocks"):
        pass
code = resident("RssFile") - code  # more of the libraries' pages, since the file is not mapped
print(resident("VmHWM") - before - code)
"""


def test_peak_memory(benchmark, record, tmp_path):
    rows = 160 << 10
    memory, batch = rows * ROW_BYTES // 10, BATCH * ROW_BYTES
    command = [sys.executable, "-c", _PEAK, written(tmp_path / "large.h5", rows), memory, BATCH]
    peak = int(benchmark.pedantic(subprocess.check_output, (list(map(str, command)),)))
    title = "Peak memory on a 160 MiB file, ten times `memory`"
    record(Figure(title, peak, {"`memory` itself": memory}, unit="bytes"))
    assert peak <= memory + 10 * batch
