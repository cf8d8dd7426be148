"""nvcc's own PTX, run on the host, gives the CPU's bytes, and leaves no float result open."""

import ctypes
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from native import builds
from native.nvcc import KERNELS, NVCC, Sources, shipped_architectures
from native.ptx.library import build_library, kernel_library
from native.ptx.lint import loose_floats
from native.ptx.parse import parse
from native.ptx.translate import translate
from native.tools import ROOT, run

if NVCC is None:
    pytest.skip("needs nvcc", allow_module_level=True)

pytestmark = pytest.mark.kernels

OLDEST, *_, NEWEST = shipped_architectures()
FILL = "tests/device/test_fill_kernel.py"
LOOPS = "tests/device/test_fill_loops.py"
GATHER = "tests/device/test_gather_kernel.py"
COMPOSITE = "tests/device/test_composite_kernel.py"
RAGGED = "tests/device/test_ragged_kernel.py"
IMAGE = "tests/device/test_image_kernel.py"
FINITE = "tests/device/test_finite_kernel.py"
TALLIES = "tests/device/ptx_tallies.py"
REPLAYS = "tests/device/test_graphs.py::test_replays_follow_the_loop_across_epochs"


def loose_in(sources, kernel, architecture=90):
    return loose_floats(parse(sources.ptx(kernel, architecture).read_text()).opcodes)


def device_tests(sources, *arguments, architecture=90, standin="plain"):
    """Runs device tests on the stand-in, with translated PTX in place of its kernels."""
    library = kernel_library(sources, architecture)
    command = [sys.executable, "-m", "pytest", "--standin", f"--standin-build={standin}"]
    options = ["-xq", "--capture=sys", "-p", "no:cacheprovider", "-m", "not huge and not faults"]
    return subprocess.run(
        [*command, *options, *arguments],
        cwd=ROOT,
        env={**os.environ, "SAMEFEED_STANDIN_KERNELS": str(library)},
        capture_output=True,
        text=True,
    )


def assert_passed(done):
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:2000]
    assert re.search(r"\d+ passed", done.stdout)


def assert_wrong_bytes(done):
    assert done.returncode == 1, done.stdout[-4000:] + done.stderr[:2000]
    assert "Mismatched elements" in done.stdout


@pytest.mark.parametrize("architecture", sorted({90, NEWEST}))  # nvcc has two front ends
def test_the_ptx_gives_the_bytes_of_the_cpu(architecture):
    tests = (FILL, LOOPS, GATHER, COMPOSITE, RAGGED, IMAGE, FINITE, REPLAYS, TALLIES)
    assert_passed(device_tests(Sources(), *tests, architecture=architecture))


@pytest.mark.parametrize("architecture", sorted({OLDEST, 90, NEWEST}))
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_float_result_is_fixed(kernel, architecture):
    assert loose_in(Sources(), kernel, architecture) == []


def wrong_box_muller_steps(sources, folder):
    """How many reductions and how many roots differ between the GPU's way and the CPU's."""
    flags = ["-std=c++17", "-O3", "-march=native", *sources.setting("SAMEFEED_CXX_FLAGS")]
    source, program = ROOT / "tests/native/box_muller_check.cpp", folder / "check"
    run("g++", *flags, f"-I{sources.root / 'csrc'}", source, "-o", program)
    return tuple(map(int, run(program).split()))


def test_the_gpu_steps_of_box_muller_are_exact_for_every_argument(tmp_path):
    assert wrong_box_muller_steps(Sources(), tmp_path) == (0, 0)


def test_the_lint_tells_loose_from_fixed():
    loose = ["add.f64", "div.full.f32", "max.ftz.f32", "mul.f32x2", "sqrt.approx.f32", "sub.bf16"]
    loose = sorted([*loose, "rsqrt.approx.f32", "sqrt.approx.ftz.f32"])
    fixed = ["add.s32", "fma.rn.f32", "max.f16x2", "mul.rn.f64", "mul.wide.u32"]
    assert loose_floats(loose + fixed) == loose


def small_kernel(*lines):
    head = [".visible .entry small(", ".param .u64 small_param_0", ")", "{"]
    return "\n".join([*head, ".reg .b32 %r<4>;", ".reg .b64 %rd<2>;", *lines, "ret;", "}"])


@pytest.mark.parametrize(
    "line",
    [
        "sin.approx.f32 %r1, %r2;",
        "add.rz.f32 %r1, %r2, %r3;",
        "add.cc.u32 %r1, %r2, %r3;",
        "ld.shared.u32 %r1, [%rd1];",
        "mov.u32 %r1, %laneid;",
        ".local .align 4 .b8 depot[16];",
        ".visible .entry second(",
    ],
)
def test_the_translator_refuses_what_it_does_not_know(line):
    with pytest.raises(NotImplementedError, match="unknown PTX"):
        translate(parse(small_kernel(line)))


def test_the_translation_follows_ptx_where_a_cpu_differs():
    known = {
        "shl.b32 %r1, 1, 32;": 0,
        "shr.s32 %r1, -8, 40;": 0xFFFFFFFF,
        "max.f32 %r1, 0f80000000, 0f00000000;": 0,
        "min.f32 %r1, 0f00000000, 0f80000000;": 0x80000000,
        "min.f32 %r1, 0f3F800000, 0f7FC00000;": 0x3F800000,
        "mul.rn.f32 %r1, 0f7F800000, 0f00000000;": 0x7FFFFFFF,
        "cvt.rzi.s32.f32 %r1, 0f7F800000;": 0x7FFFFFFF,
        "cvt.rn.f16x2.f32 %r1, 0f3F800000, 0fC0000000;": 0x3C00C000,
        "prmt.b32 %r1, 0x33221180, 0x77665544, 0x8071;": 0xFF807711,
    }
    lines = ["ld.param.u64 %rd1, [small_param_0];"]
    for i, line in enumerate(known):
        lines += [line, f"st.global.u32 [%rd1+{4 * i}], %r1;"]
    found = np.ones(len(known), np.uint32)
    library = ctypes.CDLL(build_library([small_kernel(*lines)]))
    library.small(ctypes.byref(ctypes.c_void_p(found.ctypes.data)), 0, 0, 1, 1, None)
    assert dict(zip(known, found.tolist(), strict=True)) == known


@pytest.mark.faults
def test_a_contracted_multiply_add_is_caught(tmp_path, monkeypatch):
    # The stream has nothing that a compiler could fuse, so CPU and GPU are both given something.
    change = ("core/samplers.h", "fused(x, scale, offset)", "x * scale + offset")
    standin = builds.plant(*change, ["cpu/scalar.cpp"], tmp_path / "cpu")
    monkeypatch.setenv("SAMEFEED_ISA", "scalar")
    test = f"{FILL}::test_every_distribution[float64]"  # which has no shortcut

    apart = Sources().with_fault(tmp_path / "apart", f"csrc/{change[0]}", *change[1:])
    assert loose_in(apart, "fill") == []
    assert_passed(device_tests(apart, test, standin=standin))

    fused = apart.with_fault(tmp_path / "fused", "cmake/Samefeed.cmake", "fmad=false", "fmad=true")
    assert "mul.f32" in loose_in(fused, "fill")
    assert_wrong_bytes(device_tests(fused, test, standin=standin))


@pytest.mark.faults
def test_fast_math_is_caught(tmp_path):
    fast = Sources().with_fault(tmp_path, "cmake/Samefeed.cmake", "fmad=false", "use_fast_math")
    assert "fma.rn.ftz.f32" in loose_in(fast, "fill")


@pytest.mark.faults
@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param('"min.f16x2 %0, %0, %1;"', '""', id="no upper clamp"),
        pytest.param(
            'e4m3x2.f32 %0, %1, %2;" : "=h"(low)',
            'e4m3x2.f32 %0, %2, %1;" : "=h"(low)',
            id="swapped pair",
        ),
    ],
)
def test_a_fault_in_code_that_only_nvcc_compiles_is_caught(tmp_path, old, new):
    faulty = Sources().with_fault(tmp_path, "csrc/cuda/words.cuh", old, new)
    assert_wrong_bytes(device_tests(faulty, FILL))


@pytest.mark.faults
def test_an_uncorrected_root_is_caught(tmp_path):
    change = ("csrc/core/platform.h", "return refined_root(x, estimate);", "return x * estimate;")
    assert_wrong_bytes(device_tests(Sources().with_fault(tmp_path, *change), FILL))


@pytest.mark.faults
@pytest.mark.parametrize(
    ("file", "old", "new", "wrong"),
    [
        ("box_muller.h", "0x4fb504f2u", "0x4fb504f3u", [True, False]),
        ("platform.h", "fused(half_inverse, error, half_inverse)", "half_inverse", [False, True]),
    ],
    ids=["reduction", "root"],
)
def test_a_rare_fault_in_box_muller_is_caught(tmp_path, file, old, new, wrong):
    faulty = Sources().with_fault(tmp_path, f"csrc/core/{file}", old, new)
    assert [count > 0 for count in wrong_box_muller_steps(faulty, tmp_path)] == wrong


@pytest.mark.faults
def test_a_misaligned_access_is_caught(tmp_path):
    old, new = "unsigned(read_at) | written_at", "unsigned(read_at)"
    done = device_tests(Sources().with_fault(tmp_path, "csrc/cuda/tiles.cuh", old, new), GATHER)
    assert done.returncode == -signal.SIGABRT
    assert "misaligned address" in done.stderr


@pytest.mark.faults
def test_a_slow_path_and_a_read_past_the_end_are_caught(tmp_path):
    """Both give the right bytes. They share a build, which takes longer than the tests."""
    slow = ("csrc/cuda/tiles.cuh", "kMaxStridedRank) return false;", "1) return false;")
    greedy = ("csrc/cuda/moves.cuh", "if (cell.shift != 0) cell", "cell")
    faulty = Sources().with_fault(tmp_path / "slow", *slow).with_fault(tmp_path / "both", *greedy)
    done = device_tests(faulty, TALLIES, "--maxfail=99")
    failed = set(re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE))
    assert failed == {"test_strided_rows", "test_no_byte_outside_the_array_is_read"}
