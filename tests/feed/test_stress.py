"""Long runs leave memory and open files flat, and huge tensors are right at both ends."""

import ctypes
import gc
import os
import resource
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import samefeed as sf
from support.feed_kinds import EXPECTED_WARNINGS, FILES, KINDS, feed_of
from support.onnx_models import lookup
from support.saved_files import WRITERS

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings(EXPECTED_WARNINGS)]

MILLION = 1_000_000
SMALL = sf.Random({"ids": sf.Field((8,), "int64", sf.Integers(0, 8))})
POOLED = sf.Random({"x": sf.Field((2**17,), "uint8", sf.Constant(1))})
TARGETS = ["numpy", "torch", "ort", "dlpack"]
_SLACK_BYTES = 1 << 20  # about a byte for each of a million batches


def resources():
    gc.collect()
    # A leak would otherwise grow unseen into memory that earlier tests have freed.
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident, len(os.listdir("/proc/self/fd")), threading.active_count()


def check_flat(batches, count):
    batches = iter(batches)
    deque(islice(batches, count // 20), 0)  # pools and caches fill
    memory, *handles = resources()
    assert sum(1 for _ in islice(batches, count)) == count
    later_memory, *later_handles = resources()
    assert later_handles == handles
    assert later_memory - memory < _SLACK_BYTES


def epochs(feed):
    return chain.from_iterable(repeat(feed))


def test_a_leak_of_one_pointer_a_batch_is_caught():
    leaked = []
    with pytest.raises(AssertionError):
        check_flat((leaked.append(None) for _ in sf.Feed(SMALL)), MILLION)


@pytest.mark.parametrize("to", TARGETS)
def test_a_million_batches(to):
    check_flat(sf.Feed(SMALL, to=to), MILLION)


@pytest.mark.parametrize("to", TARGETS)
def test_batches_from_the_pool(to):
    check_flat(sf.Feed(POOLED, to=to), 50_000)


def test_capsules_that_are_taken_or_dropped():
    buffers = (batch["ids"] for batch in sf.Feed(SMALL, to="dlpack"))
    check_flat(((np.from_dlpack(each), each.__dlpack__()) for each in buffers), 200_000)


def test_a_million_bindings():
    session = onnxruntime.InferenceSession(lookup(9, "ids").SerializeToString())
    check_flat(sf.Feed(SMALL).bind(session), MILLION)


def test_a_million_shuffled_batches_over_many_epochs():
    check_flat(epochs(sf.Feed(sf.Arrays(np.ones((99, 4))), 8, order="shuffle")), MILLION)


@pytest.mark.parametrize("form", WRITERS)
def test_epochs_over_a_file_that_is_opened_again_and_again(tmp_path, form):
    path = WRITERS[form](tmp_path / "data", {"x": np.ones((16, 64))})
    check_flat((list(sf.Feed(sf.open(path, memory=8192), 4)) and 0 for _ in repeat(0)), 300)


def check_flat_for_a_while(passes):
    """For passes of any speed. An allocator's arena is taken once, but a leak shows every time."""
    deque(islice(passes, 5), 0)
    began = time.process_time()
    deque(islice(passes, 10), 0)
    count = max(int(10 / (time.process_time() - began)), 50)  # for about a second
    for _ in range(2):
        with suppress(AssertionError):
            return check_flat(passes, count)
    check_flat(passes, count)


def test_a_leak_of_one_small_batch_a_pass_is_caught():
    feed, leaked = KINDS["Arrays"](None), []
    with pytest.raises(AssertionError):
        check_flat_for_a_while(leaked.append(feed[0]) for _ in repeat(0))


@pytest.mark.parametrize("kind", KINDS)
def test_epochs_over_every_kind_of_source(tmp_path, kind):
    feed = KINDS[kind](tmp_path / "data")
    check_flat_for_a_while(len(list(feed)) for _ in repeat(0))  # whole ones, which leave no thread


@pytest.mark.parametrize("form", [form for form in FILES if form not in WRITERS])
def test_a_table_or_folder_that_is_opened_again_and_again(tmp_path, form):
    opened = FILES[form](tmp_path / "data")
    check_flat_for_a_while(len(list(feed_of(opened()))) for _ in repeat(0))


@pytest.mark.gpu
@pytest.mark.parametrize("to", ["dlpack", "ort"])
@pytest.mark.parametrize("source", [SMALL, sf.Arrays(np.ones((99, 4)))], ids=["fill", "gather"])
def test_batches_on_a_device(source, to):
    feed = sf.Feed(source, 3, device="cuda", to=to)
    gpu = sf._core.open_gpu(0)

    def finished(batches):
        for batch in batches:
            gpu.wait_all()
            yield batch

    deque(islice(finished(epochs(feed)), 100), 0)
    free = gpu.free_memory()
    check_flat(finished(epochs(feed)), 15_000)
    assert gpu.free_memory() >= free


HUGE = 2**32 + 4099
BYTES = sf.Integers(0, 255)


def ends_of(size):
    return [0, 2**31 - 4096, 2**32 - 4096, size - 8192]


def stream_at(start):
    return sf.fill(np.empty(8192, np.uint8), BYTES, name="x", start=start)


@pytest.mark.parametrize("shape", [(HUGE, ()), (1, (HUGE,)), (2**20 + 1, (4099,))], ids=str)
def test_a_fill_of_more_than_2_to_the_32_elements(shape):
    rows, row_shape = shape
    flat = sf.Feed(sf.Random({"x": sf.Field(row_shape, "uint8", BYTES)}), rows)[1]["x"].ravel()
    assert flat.size > 2**32
    for start in ends_of(flat.size):
        np.testing.assert_array_equal(flat[start : start + 8192], stream_at(flat.size + start))


@pytest.mark.parametrize("rows", [1, 2**20 + 1])
def test_a_gather_of_more_than_2_to_the_32_elements(rows):
    table = np.zeros((rows, -(-HUGE // rows)), np.uint8)  # takes no memory where it stays zero
    for start in ends_of(table.size):
        table.ravel()[start : start + 8192] = stream_at(start)
    batch = sf.Feed(sf.Arrays(table)[::-1], rows)[0][::-1]
    width = table.shape[1]
    for start in ends_of(table.size):
        places = np.divmod(np.arange(start, start + 8192), width)
        np.testing.assert_array_equal(batch[places], stream_at(start))
