"""The host stand-in and the device tests catch faults planted in the real CUDA sources."""

import subprocess
import sys

import pytest

from native.builds import plant
from native.tools import ROOT

pytestmark = pytest.mark.faults

# The file, the text to replace and its replacement, the file to compile, the test that must fail.
FAULTS = {
    "fill, one byte past the tail": (
        "cuda/spans.cuh",
        "uint64_t end() const { return lead + bytes; }",
        "uint64_t end() const { return lead + bytes + 1; }",
        "cuda/fill.cu",
        "test_fill_kernel.py::test_any_alignment_start_and_length",
    ),
    "fill, a 32-bit size": (
        "cuda/spans.cuh",
        "bytes = count * item_bytes;",
        "bytes = unsigned(count) * item_bytes;",
        "cuda/fill.cu",
        "test_fill_kernel.py::test_more_than_2_to_the_32_elements",
    ),
    "fill, no cell between two runs": (
        "cuda/spans.cuh",
        "return phase != 0 && cell",
        "return phase == 0 && cell",
        "cuda/fill.cu",
        "test_fill_loops.py::test_several_turns_out_of_phase_across_a_carry_in_the_counter",
    ),
    "gather, a lane leaves before a shuffle": (
        "cuda/moves.cuh",
        "done < count;",
        "done + lane_in_warp() < count;",
        "cuda/gather.cu",
        "test_gather_kernel.py::test_rows_of_every_size",
    ),
    "gather, a 32-bit offset": (
        "core/column.h",
        "data + int64_t(number) * row_stride",
        "data + uint32_t(number * row_stride)",
        "cuda/gather.cu",
        "test_gather_kernel.py::test_rows_beyond_4_gib",
    ),
    "gather, a misaligned access": (
        "cuda/tiles.cuh",
        "unsigned(read_at) | written_at",
        "unsigned(read_at)",
        "cuda/gather.cu",
        "test_gather_kernel.py::test_device_arrays_of_any_layout_into_any_alignment",
    ),
    "no wait before a hand-over": (
        "cuda/device.cpp",
        'check(cudaStreamSynchronize(native(stream)), "finish a batch");',
        "(void)stream;",
        "cuda/device.cpp",
        "test_hand_over.py::test_every_ort_value_is_finished",
    ),
    "no wait on the consumer's stream": (
        "cuda/device.cpp",
        "if (earlier == later) return;",
        "if (earlier != later) return;",
        "cuda/device.cpp",
        "test_hand_over.py::test_two_streams_share_a_batch",
    ),
    "no fence before reuse": (
        "cuda/fenced_pool.cpp",
        "if ((blocks[i] = pool_.take(sizes[i], fenced_releases_))) continue;",
        "if ((blocks[i] = pool_.take(sizes[i]))) continue;",
        "cuda/fenced_pool.cpp",
        "test_reuse.py::test_reuse_waits_for_a_consumer_that_is_still_reading",
    ),
    "only one stream waits for a fence": (
        "cuda/fenced_pool.cpp",
        "if (followers_.count(id) != 0) return;",
        "if (!followers_.empty()) return;",
        "cuda/fenced_pool.cpp",
        "test_reuse.py::test_reuse_waits_for_a_consumer_that_is_still_reading",
    ),
    "no wait before memory is freed": (
        "cuda/pool.cpp",
        "    wait_();\n",
        "",
        "cuda/pool.cpp",
        "test_finalizers.py::test_a_block_too_large_to_keep_is_freed_after_its_reader",
    ),
    "an upload freed under a gather": (
        "cuda/handles.cpp",
        "return latest_.empty();",
        "return true;",
        "cuda/handles.cpp",
        "test_finalizers.py::test_an_upload_outlasts_a_gather_that_is_queued",
    ),
    "no wait for a constant's copy": (
        "plan/plan.cpp",
        "if (staged) device_->order(device_->stream(), stream);",
        "",
        "plan/plan.cpp",
        "test_given_streams.py::test_array_constants_on_several_streams_keep_their_own_values",
    ),
    "the finite check skips the tail": (
        "cuda/finite.cu",
        "i < head + arguments.tail;",
        "i < head;",
        "cuda/finite.cu",
        "test_finite_kernel.py::test_both_ends_at_any_offset",
    ),
    "the wrong device": (
        "cuda/context.cpp",
        "switched_ = saved_ != context.handle_;",
        "switched_ = saved_ == nullptr;",
        "cuda/context.cpp",
        "test_hand_over.py::test_two_devices",
    ),
    "the caller's device left changed": (
        "cuda/context.cpp",
        "if (switched_) driver().set_current(saved_);",
        "",
        "cuda/context.cpp",
        "test_hand_over.py::test_two_devices",
    ),
}
FAILED_OR_KILLED = (1, -4, -6, -11)  # a test's failure, a trap, an abort, a protected page


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    source, old, new, unit, test = FAULTS[fault]
    build = plant(source, old, new, [unit], tmp_path)
    command = [sys.executable, "-m", "pytest", "-xq", "--standin", f"--standin-build={build}"]
    done = subprocess.run(
        [*command, f"tests/device/{test}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode in FAILED_OR_KILLED, done.stdout
    assert test.partition("::")[2] in done.stdout + done.stderr  # it failed there, not in loading


def test_the_host_cannot_read_device_memory():
    script = """
import ctypes, native.builds
native.builds.load_standin()
import samefeed as sf
buffer = sf.Feed(sf.Random({"x": sf.Field(4)}), device="cuda", to="dlpack")[0]["x"]
print(buffer.numpy().size, flush=True)
ctypes.string_at(buffer.data_ptr(), 4)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", capture_output=True)
    assert (done.stdout, done.returncode) == (b"4\n", -11)
