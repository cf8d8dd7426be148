"""A process's share of its machine: threads beside other ranks, and memory in a sweep."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from samefeed._cli.ranks import Job
from samefeed._machine import host_memory, set_num_threads, usable_cores

_MOST_THREADS = 1024


def share_cores(job: Job, chosen: int | None) -> int | None:
    """Return ONNX Runtime's number of threads, or None to leave that to it."""
    if chosen is not None and chosen > _MOST_THREADS:
        raise ValueError(f"--threads may be at most {_MOST_THREADS}, not {chosen}")
    if job.local_ranks == 1:
        return chosen
    share = max(usable_cores() // job.local_ranks, 1)
    set_num_threads(share)
    # OMP_NUM_THREADS says nothing: torchrun sets it itself, and ONNX Runtime does not read it.
    if chosen is None and not os.environ.get("ORT_INTRA_OP_NUM_THREADS"):
        return share
    return chosen


@contextlib.contextmanager
def memory_capped(job: Job) -> Iterator[None]:
    """Make an allocation past the free memory fail. Linux would grant it, and later kill us."""
    if sys.platform != "linux" or (room := _free_memory()) is None:
        yield
        return
    import resource

    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = (_proc_bytes("self/status", "VmData") or 0) + room // job.local_ranks
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _free_memory() -> int | None:
    available, used = _proc_bytes("meminfo", "MemAvailable"), _proc_bytes("self/status", "VmRSS")
    if available is None or used is None:
        return None
    return min(available, max(host_memory() - used, 0))  # A container's limit may be lower.


def _proc_bytes(file: str, key: str) -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{key}:\s+(\d+) kB", Path("/proc", file).read_text(), re.M):
            return int(found[1]) * 1024
    return None
