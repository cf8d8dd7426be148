"""The kernels on a real GPU, beside its memory's own speed and the usual ways to make a batch.

The targets are for an H100. Every contender waits for the device before it returns.
"""

import itertools
import math

import numpy as np
import pytest

import samefeed as sf
from samefeed import _core

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.real_gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and a torch to use it"),
]

GIB = 1 << 30
HOST_BYTES = 16 << 20  # Polygraphy takes seconds over a gibibyte, and is timed many times
LARGE_CALLS, SMALL_CALLS = 10, 200
FILLS = {
    "float32": sf.Uniform(0, 1),
    "float16": sf.Uniform(0, 1),
    "int8": sf.Integers(-128, 127),
}
PICTURE = (3, 299, 299)  # an odd number of elements
# A stored row's shape, the order, and the view. Shuffled, a Fortran row would take a whole sector
# of memory for each element, whatever the kernel does.
STRIDED = {
    "transposed": ((224, 224, 3), "shuffle", lambda x: x.permute(0, 3, 1, 2)),
    "transposed, odd sides": ((299, 299, 3), "shuffle", lambda x: x.permute(0, 3, 1, 2)),
    "a column slice": ((1024,), "shuffle", lambda x: x[:, 1:-2]),
    "a step slice": ((1024,), "shuffle", lambda x: x[:, ::2]),
    "Fortran order": ((64,), "sequential", lambda x: x.view(64, -1).T),
}
SAME_BYTES = "a copy that moves as many bytes"
TOKENS = (32, 128)
THREE_INPUTS = {"input_ids": 30_521, "token_type_ids": 1, "attention_mask": 1}  # highest values


def queued(call, times):
    """Several calls and one wait, as in a loop that keeps the device busy."""

    def run():
        for _ in range(times):
            call()
        torch.cuda.synchronize()

    return run


def next_batch(source, batch_size):
    feed = sf.Feed(source, batch_size, device="cuda", to="torch")
    steps = itertools.count()
    return lambda: feed[next(steps)]


def large_batch(dtype, size):
    """A function that makes `size` bytes, and the number of elements in them."""
    count = size // np.dtype(dtype).itemsize
    return next_batch(sf.Random({"x": sf.Field((count,), dtype, FILLS[dtype])}), 1), count


def memset(size):
    block = torch.empty(size, dtype=torch.uint8, device="cuda")
    gpu, stream = _core.open_gpu(block.device.index), torch.cuda.current_stream().cuda_stream
    return lambda: gpu.zero(block.data_ptr(), size, stream)


def copy_moving(size):
    """A copy that reads and writes `size` bytes in all."""
    return torch.empty(size // 2, dtype=torch.uint8, device="cuda").clone


def three_inputs():
    fields = {
        name: sf.Field(TOKENS[1:], "int64", sf.Integers(0, high))
        for name, high in THREE_INPUTS.items()
    }
    return next_batch(sf.Random(fields), TOKENS[0])


def polygraphy_and_copy(inputs):
    """`inputs` maps a name to its dtype, its shape and the range of its values."""
    from polygraphy.common import TensorMetadata
    from polygraphy.comparator import DataLoader

    metadata = TensorMetadata()
    for name, (dtype, shape, _) in inputs.items():
        metadata.add(name, np.dtype(dtype), shape)
    ranges = {name: limits for name, (_, _, limits) in inputs.items()}
    loader = DataLoader(iterations=2**62, input_metadata=metadata, val_range=ranges)
    steps = itertools.count()
    return lambda: [torch.from_numpy(array).cuda() for array in loader[next(steps)].values()]


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def polygraphy():
    pytest.importorskip("polygraphy")


@pytest.fixture(autouse=True)
def free_cached_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", FILLS)
def test_fill(compare, dtype):
    ours, count = large_batch(dtype, GIB)
    like = {"dtype": getattr(torch, dtype), "device": "cuda"}

    peers = {"cudaMemset": memset(GIB)}
    if dtype == "int8":
        peers["torch.randint"] = lambda: torch.randint(-128, 128, (count,), **like)
    else:
        peers["torch.rand"] = lambda: torch.rand(count, **like)
    compare(
        f"Fill 1 GiB of {dtype}",
        queued(ours, LARGE_CALLS),
        {name: queued(call, LARGE_CALLS) for name, call in peers.items()},
        {"cudaMemset": 0.9} | ({"torch.rand": 1.8} if dtype == "float16" else {}),
    )


@pytest.mark.parametrize("order", ["sequential", "shuffle"])
@pytest.mark.parametrize("dtype", FILLS)
def test_fill_out_of_phase(compare, dtype, order):
    row_bytes = math.prod(PICTURE) * np.dtype(dtype).itemsize
    rows = GIB // row_bytes | 1  # so that step 1 begins inside a block of the stream
    source = sf.Random({"x": sf.Field(PICTURE, dtype, FILLS[dtype])}, rows=2 * rows)
    feed = sf.Feed(source, rows, order=order, device="cuda", to="torch")
    compare(
        f"Fill 1 GiB of {dtype} out of phase, {order}",
        queued(lambda: feed[1], LARGE_CALLS),
        {"cudaMemset": queued(memset(rows * row_bytes), LARGE_CALLS)},
        {"cudaMemset": 0.8},
    )


@pytest.mark.parametrize("dtype", FILLS)
def test_fill_beside_cupy(compare, cupy, dtype):
    ours, count = large_batch(dtype, GIB)
    random = cupy.random.default_rng(0)

    def theirs():
        if dtype == "int8":
            return random.integers(-128, 128, count, dtype)
        # It has no float16 generator.
        return cupy.random.rand(count, dtype="float32").astype(dtype, copy=False)

    peers = {"CuPy": queued(theirs, LARGE_CALLS)}
    compare(f"Fill 1 GiB of {dtype}, beside CuPy", queued(ours, LARGE_CALLS), peers)
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("dtype", FILLS)
def test_fill_beside_polygraphy(compare, polygraphy, dtype):
    ours, count = large_batch(dtype, HOST_BYTES)
    theirs = polygraphy_and_copy({"x": (dtype, (count,), (FILLS[dtype].low, FILLS[dtype].high))})
    peers = {"Polygraphy and a copy": queued(theirs, 1)}
    compare(f"Fill 16 MiB of {dtype}, beside Polygraphy", queued(ours, 1), peers)


def test_three_inputs(compare):
    def theirs():
        return [torch.randint(high + 1, TOKENS, device="cuda") for high in THREE_INPUTS.values()]

    peers = {"three torch calls": queued(theirs, SMALL_CALLS)}
    ours = queued(three_inputs(), SMALL_CALLS)
    compare("Three inputs of 32 x 128", ours, peers, {"three torch calls": 1})


def test_three_inputs_beside_cupy(compare, cupy):
    random = cupy.random.default_rng(0)

    def theirs():
        return [random.integers(0, high + 1, TOKENS) for high in THREE_INPUTS.values()]

    peers = {"three CuPy calls": queued(theirs, SMALL_CALLS)}
    compare("Three inputs, beside CuPy", queued(three_inputs(), SMALL_CALLS), peers)


def test_three_inputs_beside_polygraphy(compare, polygraphy):
    inputs = {name: ("int64", TOKENS, (0, high)) for name, high in THREE_INPUTS.items()}
    peers = {"Polygraphy and a copy": queued(polygraphy_and_copy(inputs), SMALL_CALLS)}
    compare("Three inputs, beside Polygraphy", queued(three_inputs(), SMALL_CALLS), peers)


@pytest.mark.parametrize(
    ("row_bytes", "target"),
    [
        *((row_bytes, 0.85) for row_bytes in (256, 1024, 4096, 3 * 224 * 224 * 4)),
        *((row_bytes, 0.7) for row_bytes in (64, 1001, 4004, math.prod(PICTURE))),
        (101, 0.4),  # it lies in four or five sectors, and a third of it is margins
    ],
)
def test_gather(compare, row_bytes, target):
    rows = GIB // row_bytes
    table = torch.randint(256, (rows, row_bytes), dtype=torch.uint8, device="cuda")
    if row_bytes % 4 == 0:  # torch moves an element at a time
        table = table.view(torch.int32)
    feed = sf.Feed(sf.Arrays({"x": table}), rows, order="shuffle", device="cuda", to="torch")
    shuffled = torch.from_numpy(feed.rows(0)).cuda()
    assert torch.equal(feed[0]["x"], table[shuffled])

    peers = {
        "device-to-device copy": queued(table.clone, LARGE_CALLS),
        "torch.index_select": queued(lambda: table.index_select(0, shuffled), LARGE_CALLS),
    }
    ours = queued(lambda: feed[0], LARGE_CALLS)
    compare(
        f"Gather 1 GiB of {row_bytes}-byte rows", ours, peers, {"device-to-device copy": target}
    )


@pytest.mark.parametrize(
    ("layout", "stored", "dtype"),
    [
        ("transposed", "uint8", "float32"),
        ("transposed", "uint8", "float16"),
        ("transposed, odd sides", "uint8", "float32"),
        ("transposed", "float32", "float32"),
        ("a column slice", "float32", "float32"),
        ("a step slice", "float32", "float32"),
        ("Fortran order", "float32", "float32"),
    ],
)
def test_strided_gather(compare, layout, stored, dtype):
    shape, order, view_of = STRIDED[layout]
    rows = GIB // (4 * math.prod(shape))
    whole = torch.randint(256, (rows, *shape), dtype=getattr(torch, stored), device="cuda")
    view, like = view_of(whole), {"dtype": getattr(torch, dtype)}
    options = {"order": order, "dtypes": {"x": dtype}, "device": "cuda", "to": "torch"}
    feed = sf.Feed(sf.Arrays({"x": view}), rows, **options)
    taken = torch.from_numpy(feed.rows(0)).cuda()
    assert torch.equal(feed[0]["x"], view[taken].to(**like))

    moved = whole.nbytes + view.numel() * np.dtype(dtype).itemsize  # memory reads the gaps too
    peers = {
        SAME_BYTES: queued(copy_moving(moved), LARGE_CALLS),
        "torch.index_select": queued(lambda: view.index_select(0, taken).to(**like), LARGE_CALLS),
    }
    ours = queued(lambda: feed[0], LARGE_CALLS)
    compare(f"Gather {layout}, {stored} to {dtype}", ours, peers, {SAME_BYTES: 0.6})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("side", "size", "padding"), [(256, 224, 0), (32, 32, 4)])
def test_image(compare, side, size, padding, dtype):
    rows = GIB // (3 * size * size * 4)
    stored = torch.randint(256, (rows, side, side, 3), dtype=torch.uint8, device="cuda")
    op = sf.Image(size, crop="random", padding=padding, flip=0.5, mean=0.45, std=0.25)
    options = {"order": "shuffle", "ops": {"x": op}, "dtypes": {"x": dtype}}
    feed = sf.Feed(sf.Arrays({"x": stored}), rows, **options, device="cuda", to="torch")

    moved = rows * 3 * size * size * (1 + np.dtype(dtype).itemsize)  # read and written
    ours, theirs = queued(lambda: feed[0], LARGE_CALLS), queued(copy_moving(moved), LARGE_CALLS)
    compare(f"Crops of {size} pixels, to {dtype}", ours, {SAME_BYTES: theirs}, {SAME_BYTES: 0.8})
