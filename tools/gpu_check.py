"""Builds samefeed for the GPU in this machine, tests it there, and writes one JSON report.

It works offline, with the packages of the Python that runs it, and installs nothing. The report
goes to $OUT/gpu-check.json, or to build/gpu-check.json. A step that needs a missing package is
skipped by name. The exit status is 1 if there is no GPU, or if any step fails or runs out of time.
"""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu_steps.building import build
from gpu_steps.kernels import doctor, sanitize
from gpu_steps.step import LOG_TAIL, ROOT, Failed, Json, Skipped, Step
from gpu_steps.suites import benchmarks, tests

TOTAL_SECONDS = 470
SECONDS_KEPT_PER_STEP = 30  # so that one slow step cannot starve those after it


STEPS: dict[str, Callable[[Step], None]] = {
    "build": build,
    "doctor": doctor,
    "tests": tests,
    "benchmarks": benchmarks,
    "memcheck": partial(sanitize, "memcheck"),
    "racecheck": partial(sanitize, "racecheck"),
}


def perform(name: str, folder: Path, seconds: float) -> Json:
    began, step = time.monotonic(), Step(name, folder, seconds)
    try:
        STEPS[name](step)
        result: Json = {"status": "passed"}
    except Skipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    except (Failed, OSError) as reason:
        log = step.log.read_text(errors="replace")[-LOG_TAIL:]
        result = {"status": "failed", "reason": str(reason), "log": log}
    return {**result, "seconds": round(time.monotonic() - began, 1), **step.facts}


def main(build_folder: Path = ROOT / "build") -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    folder = build_folder / "gpu-check"
    destination = Path(os.environ.get("OUT") or build_folder, "gpu-check.json")
    for each in (folder, destination.parent):
        each.mkdir(parents=True, exist_ok=True)

    steps: Json = {}
    for index, name in enumerate(STEPS):
        kept = SECONDS_KEPT_PER_STEP * (len(STEPS) - index - 1)
        steps[name] = result = perform(name, folder, deadline - time.monotonic() - kept)
        reason = f": {result['reason']}" if "reason" in result else ""
        print(f"{name} {result['status']} in {result['seconds']} s{reason}", flush=True)
        for why, count in Counter(result.get("skipped", {}).values()).items():
            print(f"  {count} skipped: {why}")
        print(result.get("log", ""), end="")
        if steps["build"]["status"] == "failed":
            break

    passed = all(result["status"] != "failed" for result in steps.values())
    report = {"passed": passed, "python": sys.version.split()[0], "steps": steps}
    destination.write_text(json.dumps(report, indent=2) + "\n")
    print(f"The check {'passed' if passed else 'FAILED'}. Its report is {destination}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
