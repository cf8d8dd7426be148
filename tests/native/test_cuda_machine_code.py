"""The kernels' machine code stays in registers, moves 16 bytes at a time, and is short."""

import os
import re
from collections import Counter
from functools import partial

import pytest

from native import sass
from native.nvcc import KERNELS, NVCC, Sources, shipped_architectures
from samefeed import _core

if NVCC is None or sass.CUOBJDUMP is None:
    pytest.skip(
        "needs nvcc, nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm", allow_module_level=True
    )

pytestmark = pytest.mark.kernels

# With this set, the checkout's kernels are compiled and read, so no rebuild is needed.
FROM_SOURCE = os.environ.get("SAMEFEED_SASS_FROM_SOURCE") == "1"
INSTALLED = set() if FROM_SOURCE else sass.architectures(_core.__file__)
OLDEST, *_, NEWEST = shipped_architectures()
each_architecture = pytest.mark.parametrize(
    "architecture", sorted({OLDEST, 90, NEWEST, *INSTALLED})
)

MAX_REGISTERS = 64  # for 1,024 threads on a multiprocessor
# One for each sampler and format that `visit_sampler` can choose, and a second for 10 of them.
SAMPLER_LOOPS = 37 + 10
NARROWING_LOOPS = 8  # from float32 to 16 bits, so 8 bytes a turn
# Instructions for 16 bytes on sm_90: those of docs/kernels.md, and up to 4% for other compilers.
CEILINGS = {
    "float32": 53,
    "float32, any range": 65,
    "float16": 70,
    "float16, any range": 83,
    "int8": 60,
    "int64": 54,
    "bool": 78,
    "normal float32": 139,
    "normal float16": 275,
}
# The same out of phase, where a warp's turn stores 31 times 16 bytes.
SHIFTED_CEILINGS = {
    "float32": 78,
    "float32, any range": 90,
    "float16": 102,
    "float16, any range": 115,
    "int8": 93,
    "int64": 71,
    "bool": 110,
    "normal float32": 164,
    "normal float16": 307,
}
# Five widths and 18 conversions of dense rows, two loops for odd ones, and 19 for strided ones.
GATHER_LOOPS = 5 + 18 + 2 + 19
# For a turn, in which a thread stores four units, or two that it packs from strided elements.
GATHER_CEILINGS = {
    "aligned": 75,
    "odd": 151,
    "odd, margins": 143,
    "odd, uint8 to float32": 84,
    "strided float32": 96,
    "strided uint8 to float32": 119,
    "strided uint8 to float16": 124,
    "strided uint8 to float32, odd lines": 157,
}
# For four pixels of three channels, as HWC and as CHW.
IMAGE_CEILINGS = {"float32": [116, 127], "float16": [126, 140]}
MULTIPLY = r"IMAD\.(WIDE|HI)"
WASTE = "[](unsigned x) { for (int n = 0; n < 6; ++n) x = __brev(x) + 1; return x; }"


def compiled(sources, kernel, architecture=90):
    return sass.read(sources.cubin(kernel, architecture), f"samefeed_{kernel}", architecture)


def real(kernel, architecture):
    if architecture in INSTALLED:
        return sass.read(_core.__file__, f"samefeed_{kernel}", architecture)
    return compiled(Sources(), kernel, architecture)


def memory_beyond_registers(kernel):
    used = {name for name in ("STACK", "LOCAL", "SHARED") if kernel.resources[name]}
    return used | {each.opcode[:3] for each in kernel.code.matching("(LD|ST)[LS]")}


def sampler_loops(fill):
    """The innermost loops that run Philox and store."""
    loops = fill.code.loops()
    return [loop for loop in loops if len(loop.matching(MULTIPLY)) > 16 and loop.matching("ST")]


def stores(loops):
    """How many loops have each list of store widths. 32 stands for anything up to it."""

    def width(store):
        return next((bits for bits in (128, 64) if f".{bits}" in store.opcode), 32)

    return Counter(tuple(map(width, loop.matching("ST"))) for loop in loops)


def gather_loops(gather):
    """The innermost loops that take rows from other lanes."""
    return [loop for loop in gather.code.loops() if loop.matching("SHFL")]


def copies_four_vectors_at_once(gather):
    accesses = gather.code.matching("LDG|STG")
    letters = "".join(each.opcode[0] if ".128" in each.opcode else "-" for each in accesses)
    return "LLLLSSSS" in letters


def loads_come_first(loop):
    letters = "".join(each.opcode[0] for each in loop.matching("LDG|STG"))
    return re.fullmatch("L{4,}SSSS|L{8}SS", letters) is not None


def only_among(loops, counts):
    """Machine code has no names, so each loop is known by the instructions that only it has."""
    (loop,) = [
        loop
        for loop in loops
        if all(len(loop.matching(opcode)) == count for opcode, count in counts.items())
    ]
    return loop


def named_fill_loops(fill):
    loops = [loop for loop in sampler_loops(fill) if loop.matching(r"STG.*\.128")]
    only = partial(only_among, loops)
    float32 = only({"FFMA": 4, "FMNMX": 0})
    # That loop has no multiplications or logic but those of one Philox block.
    multiplies, logic = len(float32.matching(MULTIPLY)), len(float32.matching("LOP3"))
    bytewise = {"[FD]FMA": 0, MULTIPLY: multiplies, "PRMT|SEL": 0}
    return {
        "float32": float32,
        "float32, any range": only({"FFMA": 4, "FMNMX": 8}),
        "float16": only({"HMNMX2$": 4, "MUFU": 0}),
        "float16, any range": only({"HMNMX2$": 8, "MUFU": 0}),
        "int8": only({**bytewise, "LOP3": logic + 8}),
        "int64": only({"[FD]FMA": 0, MULTIPLY: multiplies + 2}),
        "bool": only({**bytewise, "LOP3": logic + 20}),
        "normal float32": only({r"MUFU\.RSQ": 2, "DFMA|FMNMX": 0}),
        "normal float16": only({r"MUFU\.RSQ": 4, r"F2FP\.F16": 4, "HMNMX2": 0}),
    }


def instructions_per_vector(fill):
    return {name: len(loop) for name, loop in named_fill_loops(fill).items()}


def instructions_per_shifted_vector(fill):
    return {name: len(fill.code.around(loop)) for name, loop in named_fill_loops(fill).items()}


def instructions_per_turn(gather):
    only = partial(only_among, gather_loops(gather))
    byte, word, vector = r"LDG\.E\.U8", r"LDG\.E$", r"STG.*\.128"
    byte_to_float = {byte: 4, "I2F": 4, r"STG\.E$": 4}
    divide = r"IMAD\.HI"
    found = {
        "aligned": only({r"LDG.*\.128": 4, vector: 4}),
        "odd": only({word: 20, vector: 4}),
        "odd, margins": only({byte: 4, r"STG\.E\.U8": 4, divide: 4}),
        "odd, uint8 to float32": only({**byte_to_float, divide: 0}),
        "strided float32": only({word: 8, vector: 2}),
        "strided uint8 to float32": only({byte: 8, vector: 2}),
        "strided uint8 to float16": only({byte: 8, r"F2FP\.F16": 4}),
        "strided uint8 to float32, odd lines": only({**byte_to_float, divide: 8}),
    }
    return {name: len(loop) for name, loop in found.items()}


def too_long(counts, ceilings):
    print(counts)  # for the tables in the docs
    return {name for name, count in counts.items() if count > ceilings[name]}


@each_architecture
@pytest.mark.parametrize("name", KERNELS)
def test_everything_stays_in_registers(name, architecture):
    assert memory_beyond_registers(real(name, architecture)) == set()


@each_architecture
@pytest.mark.parametrize("name", sorted({*KERNELS} - {"advance"}))  # that is a single thread
def test_registers_leave_room_for_four_blocks(name, architecture):
    assert real(name, architecture).resources["REG"] <= MAX_REGISTERS


@each_architecture
@pytest.mark.parametrize("name", KERNELS)
def test_no_access_is_generic(name, architecture):
    assert real(name, architecture).code.matching(r"(LD|ST)\b") == ()


@each_architecture
def test_every_sampler_stores_whole_vectors(architecture):
    loops = sampler_loops(real("fill", architecture))
    assert stores(loops) == {(128,): SAMPLER_LOOPS, (64,): NARROWING_LOOPS}


@each_architecture
def test_every_sampler_stores_whole_vectors_out_of_phase(architecture):
    fill = real("fill", architecture)
    loops = [fill.code.around(loop) for loop in sampler_loops(fill)]
    # The first store of each is the inner loop's, which is off.
    assert stores(loops) == {(128, 128): SAMPLER_LOOPS, (64, 64): NARROWING_LOOPS}
    assert all(2 <= len(loop.matching("SHFL")) <= 4 for loop in loops)


@each_architecture
def test_every_gather_loop_loads_all_its_units_before_it_stores(architecture):
    loops = gather_loops(real("gather", architecture))
    assert Counter(map(loads_come_first, loops)) == {True: GATHER_LOOPS}


@each_architecture
def test_gather_keeps_four_vectors_in_flight(architecture):
    assert copies_four_vectors_at_once(real("gather", architecture))


@each_architecture
def test_the_finite_check_keeps_four_vectors_in_flight(architecture):
    loops = real("finite", architecture).code.loops()
    assert [len(loop.matching(r"LDG.*\.128")) for loop in loops].count(4) == 1


def test_instructions_per_vector():
    assert too_long(instructions_per_vector(real("fill", 90)), CEILINGS) == set()


def test_instructions_per_vector_out_of_phase():
    assert too_long(instructions_per_shifted_vector(real("fill", 90)), SHIFTED_CEILINGS) == set()


def test_instructions_for_a_turn_of_the_gather():
    assert too_long(instructions_per_turn(real("gather", 90)), GATHER_CEILINGS) == set()


def test_instructions_for_four_pixels():
    loops = [loop for loop in real("image", 90).code.loops() if len(loop.matching("FFMA")) == 12]
    signs = {"float32": r"STG.*\.128", "float16": r"F2FP\.F16"}
    for dtype, ceilings in IMAGE_CEILINGS.items():
        found = [loop for loop in loops if loop.matching(signs[dtype])]
        assert stores(found) == {(128 if dtype == "float32" else 64,) * 3: 2}
        lengths = sorted(map(len, found))
        print(dtype, lengths)  # for the table in the docs
        assert all(n <= ceiling for n, ceiling in zip(lengths, ceilings, strict=True)), lengths


def faulty(folder, kernel, file, old, new):
    return compiled(Sources().with_fault(folder, f"csrc/{file}", old, new), kernel)


@pytest.mark.faults
def test_narrow_stores_are_caught(tmp_path):
    change = ("core/philox.h", "alignas(kBlockBytes) Block", "alignas(8) Block")
    loops = sampler_loops(faulty(tmp_path / "fill", "fill", *change))
    assert stores(loops) == {(64, 64): SAMPLER_LOOPS, (64,): NARROWING_LOOPS}
    assert not copies_four_vectors_at_once(faulty(tmp_path / "gather", "gather", *change))


@pytest.mark.faults
def test_an_array_in_local_memory_is_caught(tmp_path):
    old = "(offset & 8 ? block.high() : block.low())"
    new = "reinterpret_cast<const uint64_t*>(block.word)[offset / 8]"
    fill = faulty(tmp_path, "fill", "cuda/vectors.cuh", old, new)
    assert memory_beyond_registers(fill) == {"STACK", "LDL", "STL"}


@pytest.mark.faults
def test_spills_are_caught(tmp_path):
    gather = faulty(
        tmp_path, "gather", "cuda/grid.cuh", "kResidentBlocks = 4", "kResidentBlocks = 8"
    )
    assert memory_beyond_registers(gather) == {"STACK", "LDL", "STL"}


@pytest.mark.faults
@pytest.mark.parametrize(
    ("file", "old", "new", "bloated"),
    [
        ("cuda/runs.cuh", "= make(at, first);", "= make(WASTE(WASTE(at)), first);", set(CEILINGS)),
        # These two also show that the integer loops are not mistaken for others.
        ("cuda/vectors.cuh", "(drawn + (low", "(WASTE(drawn) + (low", {"int8"}),
        (
            "core/samplers.h",
            "mul_high(draw, uint32_t(",
            "mul_high(WASTE(draw), uint32_t(",
            {"int64"},
        ),
    ],
    ids=["all", "int8", "int64"],
)
def test_a_bloated_loop_is_caught(tmp_path, file, old, new, bloated):
    fill = faulty(tmp_path, "fill", file, old, new.replace("WASTE", WASTE))
    assert too_long(instructions_per_vector(fill), CEILINGS) == bloated
    assert too_long(instructions_per_shifted_vector(fill), SHIFTED_CEILINGS) == bloated


@pytest.mark.faults
def test_a_bloated_gather_is_caught(tmp_path):
    old = "smaller(unit, count - 1)"
    gather = faulty(tmp_path, "gather", "cuda/moves.cuh", old, f"{WASTE}({old})")
    assert too_long(instructions_per_turn(gather), GATHER_CEILINGS) == set(GATHER_CEILINGS)


@pytest.mark.faults
def test_a_store_between_loads_is_caught(tmp_path):
    old = "to[u] = route.to;"
    new = f"{old} if (unit < count) *reinterpret_cast<Out*>(out + to[u]) = change(units[u]);"
    loops = gather_loops(faulty(tmp_path, "gather", "cuda/moves.cuh", old, new))
    assert Counter(map(loads_come_first, loops)) == {False: GATHER_LOOPS}
