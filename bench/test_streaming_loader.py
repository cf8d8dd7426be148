"""`StreamingDataLoader` beside Polygraphy's, on a 1 GB list file. Each pass has its own process."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from figures import Figure

FILE_BYTES, ROUNDS = 10**9, 3
MODULES = ("samefeed", "polygraphy.comparator")
TARGETS = {"seconds": 2, "bytes": 10}

# VmHWM, because a child's ru_maxrss starts from its parent's.
ONE_PASS = """
import importlib, json, re, sys, time
import numpy
loader = importlib.import_module(sys.argv[1]).StreamingDataLoader(sys.argv[2])
started = time.perf_counter()
labels = sum(int(item["label"].sum()) for item in loader)
seconds = time.perf_counter() - started
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps({"seconds": seconds, "bytes": peak, "labels": labels}))
"""


@pytest.fixture(params=[1, 8], ids="{} images a feed".format)
def list_file(request):
    """Its path, and the images in it. Polygraphy writes the feed that it repeats."""
    from polygraphy.json import to_json

    images = np.random.default_rng(0).random((request.param, 3, 224, 224), np.float32)
    feed = to_json([{"image": images, "label": np.ones(len(images), np.int64)}])[1:-2].encode()
    feeds = -(-FILE_BYTES // len(feed))
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its own for three runs
        path = Path(folder, "inputs.json")
        with path.open("wb") as file:
            for index in range(feeds):
                file.writelines([b"," if index else b"[", feed])
            file.write(b"\n]")
        yield path, feeds * len(images)


def one_pass(module, path):
    printed = subprocess.check_output([sys.executable, "-c", ONE_PASS, module, path], text=True)
    return json.loads(printed.splitlines()[-1])


def test_a_list_file_of_a_gigabyte(list_file, benchmark, record, request):
    path, images = list_file
    passes = {module: [] for module in MODULES}

    def our_pass():
        passes[MODULES[0]].append(one_pass(MODULES[0], path))

    def their_pass():
        passes[MODULES[1]].append(one_pass(MODULES[1], path))

    benchmark.pedantic(our_pass, setup=their_pass, rounds=ROUNDS)
    assert {each["labels"] for runs in passes.values() for each in runs} == {images}

    per_item = request.node.callspec.params["list_file"]
    for unit, target in TARGETS.items():
        ours, peer = (statistics.median(each[unit] for each in passes[m]) for m in MODULES)
        what = "A pass" if unit == "seconds" else "Peak memory"
        title = f"{what}, items of [{per_item},3,224,224]"
        record(Figure(title, ours, {"Polygraphy": peer}, {"Polygraphy": target}, unit))
