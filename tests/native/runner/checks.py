"""Each check compares a `Runner` with the reference, on every instruction set that it has."""

from functools import partial
from itertools import product
from math import prod

import numpy as np

from native.runner.client import STREAM, Order
from reference import composites, dims, dtypes, images, orders
from reference.conversions import convert
from reference.distributions import Choice, Integers, Normal, Prefix, Uniform
from reference.philox import Stream, field_id
from samefeed import Pack, Pad
from samefeed._sources.subset import Subset
from support import finite_cases, image_cases, ragged_cases
from support.conversion_cases import hard_values
from support.stream_cases import (
    EDGES,
    RANDOM123,
    SEED,
    TABLES,
    TYPICAL,
    WIDTHS,
    WORDS,
    Case,
    assert_same_bytes,
    joined,
    stream_with,
)

TILE_BLOCKS = 192


def _check_fill(runner, case, first, expected, **options):
    for isa in runner.each_isa():
        got = runner.fill(case, first, expected.size, **options)
        assert_same_bytes(got, expected, f"{case} from {first} with {options} on {isa}")


def _check_gather(runner, columns, order, slot, rows, lead=0):
    native = [view[rows].astype(view.dtype.newbyteorder("=")) for view, _ in columns]
    expected = [convert(taken.ravel(), to) for taken, (_, to) in zip(native, columns, strict=True)]
    for isa in runner.each_isa():
        outputs = runner.gather(columns, order, slot, lead)
        for got, wanted, (view, to) in zip(outputs, expected, columns, strict=True):
            assert_same_bytes(got, wanted, f"{view.dtype}{view.shape} to {to} on {isa}")


def published_answers(runner):
    wide = Case(Integers(0, 2**64 - 2), "uint64")  # only its draws reach blocks from 2^63 up
    for isa in runner.each_isa():
        assert tuple(runner.fill(WORDS, 0, 256, stream=Stream(0, 0))[:4]) == RANDOM123[0][2], isa
        for counter, key, words in RANDOM123:
            stream = Stream(joined(key), joined(counter[2:]))
            (element,) = runner.fill(wide, joined(counter[:2]), 1, stream=stream).tolist()
            assert element == joined(words) * (2**64 - 1) >> 128, isa


def every_distribution(runner):
    for case in TYPICAL + EDGES + TABLES:
        _check_fill(runner, case, 0, case.expected(0, 700))


def unfused_arithmetic(runner):
    """On Arm, compilers fuse by default. Only the halving of subnormal bounds would show it."""
    for low, high in ((-2, 5), (-5, 2)):
        case = Case(Uniform(low * 5e-324, high * 5e-324), "float64")
        _check_fill(runner, case, 0, case.expected(0, 700))


def every_16_bit_draw(runner):
    assert np.unique(STREAM.draws(16, 0, 2**20)).size == 2**16
    for dtype in dtypes.NARROW_FLOATS:
        for case in (Case(Uniform(-0.3, 2.7), dtype), Case(Uniform(0, 1), dtype)):
            _check_fill(runner, case, 0, case.expected(0, 2**20))


def extreme_draws(runner):
    """Philox is run backwards, to put each block in the middle of a vector loop."""
    for halves in product((0, 1, 2**31 - 1, 2**31, 0xB504F300, 2**32 - 1), repeat=2):
        stream, block = stream_with([*halves, *reversed(halves)])
        for dtype, kind in product(dtypes.FLOATS, (Uniform, Normal)):
            width = 64 if dtype == "float64" else 32 if dtype == "float32" or kind is Normal else 16
            case, first = Case(kind(-1, 2), dtype), block * 128 // width - 128
            expected = case.reference.elements(stream, dtype, first, 256)
            _check_fill(runner, case, first, expected, stream=stream)


def starts_lengths_and_alignments(runner):
    random = np.random.default_rng(0)
    for case in WIDTHS:
        expected = case.expected(0, 3 * 16 * TILE_BLOCKS + 200)  # over three tiles, at any width
        for count in (*range(36), 63, 64, 65, 255, 257, *[expected.size - 40] * 3):
            first, lead = random.integers(40).item(), random.integers(64).item()
            for aligned in {lead, lead - lead % expected.itemsize}:
                _check_fill(runner, case, first, expected[first : first + count], lead=aligned)


def counter_carries(runner):
    for case in WIDTHS:
        line = case.reference.last_axis if isinstance(case.reference, Prefix) else 1
        for per_block in (1, 2, 4, 8, 16):
            carry = 2**32 * per_block * line
            expected = case.expected(carry - 700, 1400)
            for before in (700, 333, 17, 1, 0):
                _check_fill(runner, case, carry - before, expected[700 - before :])
        _check_fill(runner, case, 2**64 - 1001, case.expected(2**64 - 1001, 1001))


def converted_fills(runner):
    for case in WIDTHS:
        own = case.expected(7, 3333)
        for to in dtypes.ALL:
            _check_fill(runner, case, 7, convert(own, to), to=to)


def conversions(runner, sources=dtypes.ALL):
    for dtype in sources:
        values = hard_values(dtype)
        columns, slot = [(values, to) for to in dtypes.ALL], (0, values.size, 0, 0)
        _check_gather(runner, columns, Order(rows=values.size), slot, np.s_[:], lead=3)


def a_callers_float_mode(runner):
    runner.send("spoil_float_mode")
    for case in TYPICAL + EDGES + TABLES:
        if case.dtype in dtypes.FLOATS:
            _check_fill(runner, case, 0, case.expected(0, 300))
    conversions(runner, ("int64", "float32", "float64"))
    thread_counts(runner)  # new threads inherit the mode
    assert runner.ask("flushes_to_zero"), "the caller's mode was not restored"


def thread_counts(runner):
    tiny = Case(Normal(0, 1e-39), "float32")
    for case in (tiny, Case(Uniform(-1, 2), "bfloat16"), Case(Integers(0, 30521), "int64")):
        expected = case.expected(12_345, 2**20 // np.dtype(case.dtype).itemsize + 77)
        for threads in (2, 7):
            runner.send("threads", threads)
            _check_fill(runner, case, 12_345, expected)


def row_orders(runner):
    def check(order, slot, expected):
        for isa in runner.each_isa():
            assert_same_bytes(runner.rows(order, slot), expected, f"{order} on {isa}")

    # Near 2^32 rows, a side of the permutation outgrows 16 bits.
    sizes = (1, 2, 257, 1000, 2**32 - 2**16, 2**32, 2**32 + 5, 2**33 + 1, 2**62)
    for n, kind in product(sizes, ("shuffle", "windows")):
        size = min(n, 601)
        step = orders.steps(n, size) - 1
        expected = orders.rows(n, size, step, order=kind, last="wrap", seed=SEED, epoch=3)
        first = 0 if kind == "windows" else step * size
        check(Order(SEED, n, size, kind=kind), (first, size, step, 3), expected)
    for n, blocks in ((5, (8, 1)), (1000, (7, 5)), (4099, (300, 3))):
        order = Order(SEED, n, 0, blocks, "blocks")
        check(order, (0, n, 0, 2), orders.blocks_epoch(n, *blocks, SEED, 2))
    part = Subset(5000).shuffled(9).sliced(np.s_[:4000]).sliced(np.s_[::-3])
    twin = orders.Subset(5000).split(0.8, 9)[0][::-3]
    shuffle = orders.rows(twin.size, twin.size, 0, order="shuffle", seed=SEED)
    order = Order(SEED, part.rows, kind="shuffle", stages=part.stages)
    check(order, (0, part.rows, 0, 0), twin.to_source(shuffle))


def weighted_rows(runner):
    random = np.random.default_rng(0)
    for n in (1, 2, 700):
        weights, indices = 10 ** random.uniform(-9, 0, n) * (np.arange(n) != 1), np.arange(n)[::-1]
        positions = np.arange(n + 300) % n
        expected = indices[composites.weighted_rows(weights, positions, SEED, 3)]
        for isa in runner.each_isa():
            order = Order(SEED, n, kind="weighted")
            found = runner.rows(order, (0, n + 300, 0, 3), weights, indices)
            assert_same_bytes(found, expected, f"{n} weights on {isa}")


def composite_gathers(runner):
    """A mix, 3 to 1, of windows over a concatenation and of windows over one leaf."""
    tokens, plain = np.arange(900, dtype="uint16"), (0, 0, 0)
    leaf, passes, concat, branch, windows = 0, 2, 4, 5, 6
    nodes = [
        (branch, 1, 3 * 2**62, 1, 2, b"", *plain),
        (passes, 3, 0, 1, 0, b"", 101, SEED, 0),
        (passes, 4, 0, 1, 0, b"", 1, SEED, 1),
        (windows, 5, 1, 3, 300, b"", *plain),
        (windows, 8, 1, 1, 300, b"", *plain),
        (concat, 0, 0, 1, 2, np.array([0, 250, 600, 6, 7], "uint64").tobytes(), *plain),
        *((leaf, 0, number, 1, 0, b"", *plain) for number in range(3)),
    ]
    picks = (composites.mixed_row([101, 1], [3, 1], 2**40 + n, SEED) for n in range(700))
    expected = np.concatenate([(600 if part else 3 * row) + np.arange(300) for part, row in picks])
    for threads in (1, 3):
        runner.send("threads", threads)
        slot = (2**40, 700, 0, 0)
        found = runner.gather_composite(tokens, [0, 250, 600], nodes, 300, Order(SEED), slot)
        assert_same_bytes(found, expected, f"on {threads} threads")


def shuffled_fills(runner):
    rows = orders.rows(1000, 300, 1, order="shuffle", seed=SEED)
    for case in WIDTHS:
        size = 3 * prod(case.row_shape)
        expected = case.expected(0, 1000 * size).reshape(1000, size)[rows].ravel()
        for isa in runner.each_isa():
            got = runner.fill_rows(case, size, Order(SEED, 1000, kind="shuffle"), (300, 300, 1, 0))
            assert_same_bytes(got, expected, f"{case} on {isa}")


def _noise(random, dtype, *shape):
    data = random.bytes(prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def _layouts(random):
    """Groups of arrays of one length, each with the dtype that it leaves in."""
    noise = partial(_noise, random)
    for width in (*range(1, 70), 127, 128, 129, 255, 256, 257, 513, 1025):
        yield [(noise("uint8", 301, width), "uint8")]
    for dtype in ("int8", "float16", "int32", "float64"):
        cube = noise(dtype, 301, 5, 7)
        views = [cube, cube[::-1], cube[:, 1], cube[:, ::-2, 1:], cube[:, 2, 3]]
        views += [np.asfortranarray(cube), np.broadcast_to(cube[:1, :1], cube.shape)]
        views += [view.view(view.dtype.newbyteorder()) for view in views[:4]]
        yield [(view, to) for view in views for to in (dtype, "float32")]
    long = noise("int16", 9, 70_001)  # rows longer than a task
    yield [(long, "int16"), (long, "float32"), (long[:, ::-1], "int16"), (long[:, 5], "int64")]
    yield [(noise("int32", 3001, 67), "int32"), (noise("int8", 3001), "int64")]


def _transposed(random):
    """As `_layouts`: views whose neighbours in the output lie far apart."""

    def each_way(views):
        return [(view, to) for view in views for to in {view.dtype.name: 0, "float32": 0}]

    sides = [(1, 1), (3, 5), (2, 17), (7, 33), (4, 64), (3, 67)]
    for channels, dtype in product(range(1, 6), ("uint8", "float16", "float32")):
        stored = [_noise(random, dtype, 5, *each, channels) for each in sides]
        views = [each.transpose(0, 3, 1, 2) for each in stored]  # NHWC as NCHW
        views += [views[3][..., 1:-1], views[3][:, ::-1], views[3][..., ::-1]]
        views.append(_noise(random, dtype, 5, channels, 7, 33).transpose(0, 2, 3, 1))  # and back
        yield [*each_way(views), (views[3], "float16"), (views[5], "bfloat16")]
    yield each_way([_noise(random, "uint8", 9, 101, 103, 3).transpose(0, 3, 1, 2)])  # many tasks
    for dtype in ("uint8", "int16", "float32", "float64"):
        shapes = [(2, 9), (8, 8), (17, 33), (65, 31)]
        yield each_way([_noise(random, dtype, 7, *each).transpose(0, 2, 1) for each in shapes])
        tables = [_noise(random, dtype, width, 301).T for width in (2, 7, 16, 41)]  # Fortran's
        yield each_way([*tables, np.asfortranarray(_noise(random, dtype, 301, 3, 11))])
        yield each_way([_noise(random, dtype, 301) for _ in range(41)])  # a column each
        yield each_way(_noise(random, dtype, 301, 19).T)  # columns that lie side by side


def transposed_gathers(runner):
    gathers(runner, _transposed)


def gathers(runner, layouts=_layouts):
    random = np.random.default_rng(0)
    runner.send("threads", 3)
    for columns, kind in product(layouts(random), ("sequential", "shuffle")):
        n = len(columns[0][0])
        for size, step in ((n, 0), (n - 2, 1)):  # every row; then a batch that wraps
            rows = orders.rows(n, size, step, order=kind, last="wrap", seed=SEED)
            order, slot = Order(SEED, n, kind=kind), (step * size, size, step, 0)
            _check_gather(runner, columns, order, slot, rows, random.integers(64).item())


def ragged_gathers(runner):
    rows = ragged_cases.random_rows(40, 70, "int16", (3,))
    values, offsets = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    order, slot = Order(SEED, 40, kind="shuffle"), (0, 40, 0, 0)
    numbers = orders.rows(40, 40, 0, order="shuffle", seed=SEED)
    ops = Pad(7, multiple=8, mask="a", lengths="b"), Pad(length=9, side="left"), Pack("a", "b")
    for lead, (op, to) in enumerate(product(ops, ("int16", "int64", "float16"))):
        wanted = ragged_cases.expected(rows, numbers, op, dict.fromkeys("xab", to))
        for isa in runner.each_isa():
            for name, form in op._forms("x").items():
                got = runner.ragged(values, offsets, form, to, order, slot, lead)
                assert_same_bytes(got, wanted[name].ravel(), f"{form} to {to} on {isa}")


def pictures(runner):
    wide = image_cases.pictures(3, 6, 9, 3, dtype="uint16"), image_cases.augment(), "float16"
    for number, (stored, op, to) in enumerate([*image_cases.every_loop(), wide]):
        count = len(stored)
        expected = images.exact(stored, images.draws(SEED, 2, range(count)), op, to).ravel()
        for isa in runner.each_isa():
            got = runner.image(stored, op, to, Order(SEED, count), (0, count, 0, 2), number % 5)
            assert_same_bytes(got, expected, f"{op} of {stored.shape} to {to} on {isa}")


def large_ops(runner):
    """Enough to be spread over threads."""
    runner.send("threads", 3)
    rows = ragged_cases.random_rows(300, 900, "int16", (3,))
    values, offsets = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    order, slot = Order(SEED, 300, kind="shuffle"), (0, 300, 0, 0)
    numbers = orders.rows(300, 300, 0, order="shuffle", seed=SEED)
    for op in Pad(7, side="left", mask="a"), Pack("a", "b"):
        wanted = ragged_cases.expected(rows, numbers, op, dict.fromkeys("xab", "int64"))
        for name, form in op._forms("x").items():
            got = runner.ragged(values, offsets, form, "int64", order, slot)
            assert_same_bytes(got, wanted[name].ravel(), f"{form} on threads")
    stored, op = image_cases.pictures(40, 64, 67, 3), image_cases.augment()
    expected = images.exact(stored, images.draws(SEED, 2, range(40)), op, "float32").ravel()
    got = runner.image(stored, op, "float32", Order(SEED, 40), (0, 40, 0, 2))
    assert_same_bytes(got, expected, "pictures on threads")


def mapped_rows(runner):
    """The nodes that `composite_gathers` lacks: listed rows of a reversed slice."""
    leaf, stage, lookup, plain = 0, 1, 3, (0, 0, 0)
    tokens, listed = np.arange(1000, dtype="uint16"), np.arange(700, dtype="uint64") * 7 % 300
    nodes = [
        (lookup, 1, 0, 1, 0, listed.tobytes(), *plain),
        (stage, 2, 999, -3, 0, b"", *plain),
        (leaf, 0, 0, 1, 0, b"", *plain),
    ]
    found = runner.gather_composite(tokens, [0], nodes, 1, Order(SEED, 700), (0, 700, 0, 0))
    assert_same_bytes(found, 999 - 3 * listed.astype("int64"), "listed rows of a slice")


def drawn_sizes(runner):
    """As _sources/varying.py draws a `Dim`'s: an unbatched row of 64 steps at a time."""
    stream = Stream(SEED, field_id("samefeed.dim/length"))
    for sizes, block in product((Integers(8, 512), Choice((16, 64, 256), (5, 0, 1))), (0, 2**40)):
        expected = np.array([dims.size(SEED, "length", sizes, 64 * block + n) for n in range(64)])
        for isa in runner.each_isa():
            case, slot = Case(sizes, "int64"), (0, 0, block, 0)
            got = runner.fill_rows(case, 64, Order(SEED), slot, stream, batched=False)
            assert_same_bytes(got, expected, f"{sizes} on {isa}")


def finite_checks(runner):
    for dtype in finite_cases.FLOATS:
        finite, others = finite_cases.finite_and_not(dtype)
        assert runner.all_finite(finite, dtype), dtype
        for count, lead in product((1, 3, 7, 8, 9, 33, 67), (0, 1, 6)):
            values = finite[-count:].copy()
            assert runner.all_finite(values, dtype, lead), (dtype, count)
            for at in {0, count // 2, count - 1} if others.size else ():
                spoilt = values.copy()
                spoilt[at] = others[(at * 37 + lead) % others.size]
                assert not runner.all_finite(spoilt, dtype, lead), (dtype, count, at)


CHECKS = [
    published_answers,
    every_distribution,
    unfused_arithmetic,
    every_16_bit_draw,
    extreme_draws,
    starts_lengths_and_alignments,
    counter_carries,
    converted_fills,
    conversions,
    a_callers_float_mode,
    thread_counts,
    row_orders,
    weighted_rows,
    composite_gathers,
    shuffled_fills,
    gathers,
    transposed_gathers,
    ragged_gathers,
    pictures,
    large_ops,
    mapped_rows,
    drawn_sizes,
    finite_checks,
]
