"""The kernels' machine code stays in registers, moves 16 bytes at a time, and is short."""

import pytest

from native import sass
from native.nvcc import KERNELS, NVCC, Sources, shipped_architectures
from samefeed import _core

if NVCC is None or sass.CUOBJDUMP is None:
    pytest.skip(
        "needs nvcc, nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm", allow_module_level=True
    )

INSTALLED = sass.architectures(_core.__file__)
OLDEST, *_, NEWEST = shipped_architectures()
each_architecture = pytest.mark.parametrize(
    "architecture", sorted({OLDEST, 90, NEWEST, *INSTALLED})
)

MOST_REGISTERS = 64  # for 1,024 threads on a multiprocessor
SAMPLER_LOOPS = 37  # one for each sampler and format that `visit_sampler` can choose
# Instructions for 16 bytes on sm_90: those of docs/kernels.md, and 5% for other compilers.
CEILINGS = {"float32": 78, "float16": 95, "int8": 70, "int64": 69, "normal float32": 175}
MULTIPLY = r"IMAD\.(WIDE|HI)"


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


def stores_one_vector(loop):
    return len(loop.matching("ST")) == len(loop.matching(r"STG.*\.128")) == 1


def copies_four_vectors_at_once(gather):
    accesses = gather.code.matching("LDG|STG")
    letters = "".join(each.opcode[0] if ".128" in each.opcode else "-" for each in accesses)
    return "LLLLSSSS" in letters


def instructions_per_vector(fill):
    """Machine code has no names, so each loop is known by the arithmetic that only it does."""
    loops = sampler_loops(fill)

    def having(among, counts):
        return [
            loop
            for loop in among
            if all(len(loop.matching(opcode)) == count for opcode, count in counts.items())
        ]

    (float32,) = having(loops, {"FFMA": 4, "MUFU": 0})
    (float16,) = having(loops, {r"F2FP\.F16": 4, "MUFU": 0})
    (normal,) = having(loops, {r"MUFU\.RSQ": 2, "DFMA": 0})
    # The float32 loop has no multiplications or logic but those of one Philox block.
    multiplies, logic = len(float32.matching(MULTIPLY)), len(float32.matching("LOP3"))
    integers = having(loops, {"[FD]FMA": 0})
    (int8,) = having(integers, {MULTIPLY: multiplies, "LOP3": logic + 8, "PRMT|SEL": 0})
    (int64,) = having(integers, {MULTIPLY: multiplies + 2})
    return dict(zip(CEILINGS, map(len, (float32, float16, int8, int64, normal)), strict=True))


def too_long(fill):
    return {name: n for name, n in instructions_per_vector(fill).items() if n > CEILINGS[name]}


@each_architecture
@pytest.mark.parametrize("name", KERNELS)
def test_everything_stays_in_registers(name, architecture):
    assert memory_beyond_registers(real(name, architecture)) == set()


@each_architecture
@pytest.mark.parametrize("name", ["fill", "gather"])  # advance is a single thread
def test_registers_leave_room_for_four_blocks(name, architecture):
    assert real(name, architecture).resources["REG"] <= MOST_REGISTERS


@each_architecture
@pytest.mark.parametrize("name", KERNELS)
def test_no_access_is_generic(name, architecture):
    assert real(name, architecture).code.matching(r"(LD|ST)\b") == ()


@each_architecture
def test_every_sampler_stores_whole_vectors(architecture):
    loops = sampler_loops(real("fill", architecture))
    assert len(loops) == SAMPLER_LOOPS
    assert all(map(stores_one_vector, loops))


@each_architecture
def test_gather_keeps_four_vectors_in_flight(architecture):
    assert copies_four_vectors_at_once(real("gather", architecture))


def test_instructions_per_vector():
    fill = real("fill", 90)
    print(instructions_per_vector(fill))  # for the table in the docs
    assert too_long(fill) == {}


def faulty(folder, kernel, file, old, new):
    return compiled(Sources().with_fault(folder, f"csrc/{file}", old, new), kernel)


@pytest.mark.faults
def test_narrow_stores_are_caught(tmp_path):
    change = ("core/philox.h", "alignas(kBlockBytes) Block", "alignas(8) Block")
    loops = sampler_loops(faulty(tmp_path / "fill", "fill", *change))
    assert len(loops) == SAMPLER_LOOPS
    assert not any(map(stores_one_vector, loops))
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
        ("cuda/vectors.cuh", "make(first + i);", "make(first + WASTE(i));", set(CEILINGS)),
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
    waste = "[](unsigned x) { for (int n = 0; n < 6; ++n) x = __brev(x) + 1; return x; }"
    fill = faulty(tmp_path, "fill", file, old, new.replace("WASTE", waste))
    assert set(too_long(fill)) == bloated
