"""The core under AddressSanitizer, UBSan and ThreadSanitizer. Any report fails a test."""

import os
import subprocess
import sys

import pytest

from native.runner import checks
from native.runner.client import Stopped, started
from native.runner.programs import ADDRESS, THREAD
from native.tools import ROOT

pytestmark = pytest.mark.sanitizers

STRESS = [
    "shared_plans",
    "changing_settings",
    "short_jobs",
    "pooled_memory",
    "shared_devices",
]
THREADED = [
    checks.thread_counts,
    checks.gathers,
    checks.transposed_gathers,
    checks.composite_gathers,
    checks.large_ops,
]
# These reach the bindings, DLPack and, through the stand-in, the CUDA kernels.
PYTHON_TESTS = [
    "tests/device/test_hand_over.py",
    "tests/device/test_graphs.py",
    "tests/device/test_reuse.py",
    "tests/device/test_finalizers.py",
    "tests/device/test_given_streams.py",
    "tests/device/test_events_and_captures.py",
    "tests/device/test_finite_kernel.py",
    "tests/device/test_gather_kernel.py",
    "tests/device/test_composite_kernel.py",
    "tests/device/test_ragged_kernel.py",
    "tests/device/test_image_kernel.py",
    "tests/device/test_fill_kernel.py",
    "tests/device/test_tables_on_device.py",
    "tests/device/test_device_dims.py",
    "tests/orders/test_weighted.py",
    "tests/native/test_all_finite.py",
    "tests/sources/test_arrays.py",
    "tests/feed/test_feed.py",
]
# The build, the edit that `faulty_command` takes, a check or a stress case, and the report.
# A race must do no harm at once, or the program may die before it is reported.
FAULTS = {
    "a byte past an output": (
        ADDRESS,
        ("cpu/fill.cpp", "for (; done < bytes; ++done", "for (; done <= bytes; ++done"),
        checks.starts_lengths_and_alignments,
        "heap-buffer-overflow",
    ),
    "a misaligned store": (
        ADDRESS,
        ("cpu/fill.cpp", "direct = aligned &&", "direct = (aligned || true) &&"),
        checks.starts_lengths_and_alignments,
        "misaligned address",
    ),
    "a pool without its lock": (
        THREAD,
        ("memory/host_pool.cpp", "const std::lock_guard lock(pool.mutex);", ""),
        "pooled_memory",
        "data race",
    ),
    "seats closed before the lock": (
        THREAD,
        ("cpu/thread_pool.cpp", "lock.lock();\n    seats_ = 0;", "seats_ = 0;\n    lock.lock();"),
        "short_jobs",
        "data race",
    ),
}


@pytest.fixture(autouse=True)
def options(monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_stack_use_after_return=1")
    monkeypatch.setenv("UBSAN_OPTIONS", "print_stacktrace=1")
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1 atexit_sleep_ms=0")


def perform(command, work):
    """`work` is a check for the program `jobs`, or the name of a case of `stress`."""
    with started(command if callable(work) else [*command, work]) as runner:
        if callable(work):
            work(runner)


@pytest.mark.parametrize("check", checks.CHECKS)
def test_every_job_stays_in_bounds(check):
    perform(ADDRESS.command("jobs"), check)


@pytest.mark.parametrize("check", THREADED)
def test_the_tasks_of_a_batch_do_not_race(check):
    perform(THREAD.command("jobs"), check)


@pytest.mark.parametrize("case", STRESS)
@pytest.mark.parametrize("build", [ADDRESS, THREAD], ids=str)
def test_many_threads(build, case):
    perform(build.command("stress"), case)


def test_fork_after_use():
    """ThreadSanitizer cannot follow threads that a forked child starts."""
    perform(ADDRESS.command("stress"), "fork_after_use")


def test_the_extension(tmp_path):
    extension = ADDRESS.extension()
    # Python is not instrumented, so the run time goes first, with the C++ library that it wraps.
    libraries = [ADDRESS.library(name) for name in ("libasan.so", "libstdc++.so")]
    reports = f"log_path={tmp_path / 'report'}"  # also from a child whose failure a test expects
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(libraries),
        "PYTHONMALLOC": "malloc",
        "ASAN_OPTIONS": f"detect_leaks=0 allocator_may_return_null=1 {reports}",
        "UBSAN_OPTIONS": f"print_stacktrace=1 {reports}",
    }
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider"]
    command += ["--standin", f"--standin-build={extension}", "-m", "not huge"]
    done = subprocess.run(
        [*command, *PYTHON_TESTS], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    print(done.stdout[-6000:], done.stderr[-6000:])
    assert not "".join(path.read_text() for path in tmp_path.iterdir())
    assert done.returncode == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    build, edit, work, report = FAULTS[fault]
    command = build.faulty_command("jobs" if callable(work) else "stress", tmp_path, *edit)
    with pytest.raises(Stopped, match=report):
        perform(command, work)
