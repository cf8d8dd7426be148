"""Runs the tests and the benchmarks that need a GPU."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from gpu_steps.step import LOG_TAIL, ROOT, Failed, Json, Skipped, Step, missing_packages


def tests(step: Step) -> None:
    # Only files that can hold such tests, so that no other's imports are asked for.
    files = [
        path
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if path.parent.name == "device" or "mark.gpu" in path.read_text()
    ]
    run_pytest(step, ["hypothesis"], "-m", "gpu and not faults", *files)


def benchmarks(step: Step) -> None:
    output = step.folder / "benchmarks.json"
    output.write_text("")
    try:
        run_pytest(step, ["pytest_benchmark"], "bench/test_gpu.py", f"--benchmark-json={output}")
    finally:
        step.facts["results"] = {
            each["name"]: {"median_seconds": each["stats"]["median"], **each["extra_info"]}
            for each in json.loads(output.read_text() or "{}").get("benchmarks", [])
        }


def run_pytest(step: Step, needs: Sequence[str], *arguments: str | Path) -> None:
    if missing := missing_packages("pytest", *needs):
        raise Skipped(f"it needs {', '.join(missing)}")
    results = step.log.with_suffix(".xml")
    results.unlink(missing_ok=True)
    status = step.status_of(
        *(sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"),
        *("--continue-on-collection-errors", f"--junitxml={results}", *arguments),
    )
    if status not in (0, 1, 5) or not results.exists():  # passed, failed, and none to run
        raise Failed(f"pytest exited with status {status}")
    step.facts |= outcomes(results)
    if step.facts["failed"]:
        raise Failed(f"{len(step.facts['failed'])} failed")
    if not step.facts["passed"]:
        reasons = sorted(set(step.facts["skipped"].values()))
        if any(reason.startswith("needs a GPU") for reason in reasons) or not reasons:
            raise Failed("none of them ran")
        raise Skipped("; ".join(reasons))


def outcomes(results: Path) -> Json:
    """From pytest's JUnit file. A test that only lacks a package counts as skipped."""
    passed, skipped, failed = 0, {}, {}
    for case in ElementTree.parse(results).iter("testcase"):
        name = ".".join(filter(None, [case.get("classname"), case.get("name")]))
        fault = next((each for each in case if each.tag in ("failure", "error")), None)
        if fault is not None and (package := absent_package(fault.text or "")):
            skipped[name] = f"it needs {package}"
        elif fault is not None:
            failed[name] = (fault.text or fault.get("message", ""))[-LOG_TAIL:]
        elif (skip := case.find("skipped")) is not None:
            whole_file = skip.get("message") == "collection skipped"
            skipped[name] = (skip.text if whole_file else skip.get("message")) or ""
        else:
            passed += 1
    return {"passed": passed, "skipped": skipped, "failed": failed}


def absent_package(traceback: str) -> str | None:
    """The package whose absence a traceback ends in, unless it is one of this project's."""
    raised = re.findall(r"^E +(\w+(?:Error|Exception)\b.*)", traceback, re.MULTILINE)
    pattern = r"(?:ModuleNotFoundError: No module named '|ImportError: this needs )(\w+)[',]"
    match = re.match(pattern, raised[-1]) if raised else None
    if match is None or match[1] == "samefeed" or not missing_packages(match[1]):
        return None
    return None if any((ROOT / "tests").rglob(f"{match[1]}.py")) else match[1]
