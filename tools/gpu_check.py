"""Builds samefeed for the GPU in this machine, tests it there, and writes one JSON report.

It works offline, with the packages of the Python that runs it, and installs nothing. The report
goes to $OUT/gpu-check.json, or to build/gpu-check.json. A step that needs a missing package is
skipped by name. The exit status is 1 if there is no GPU, or if any step fails or runs out of time.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 470
SECONDS_KEPT_PER_STEP = 30  # so that one slow step cannot starve those after it
LOG_TAIL = 4000

# On the path of every Python that a step starts. An editable install has an import hook that
# comes before PYTHONPATH, and would have the steps test some other build.
PREFER_THIS_BUILD = """
import os, sys
from importlib.machinery import PathFinder

class ThisBuild:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] == "samefeed":
            return PathFinder.find_spec(name, path or [os.path.dirname(__file__)])

sys.meta_path.insert(0, ThisBuild)
"""

# torch ships pybind11's headers, but not its CMake package.
PYBIND11_FROM_HEADERS = """
function(pybind11_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 given NO_EXTRAS "" "")
  Python_add_library(${name} MODULE WITH_SOABI ${given_UNPARSED_ARGUMENTS})
  target_include_directories(${name} SYSTEM PRIVATE "@HEADERS@")
endfunction()
"""

# No framework: the sanitizer would spend its time loading theirs.
RUN_KERNELS = """
from samefeed._cli.doctor_kernels import checks, wrong_fields
from samefeed._device import Device

wrong = [line for check in checks() for line in wrong_fields(check, Device("cuda"))]
raise SystemExit("\\n".join(wrong) or 0)
"""


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Step:
    """Runs one step's commands, on the fresh build, within the step's share of the time."""

    def __init__(self, name: str, folder: Path, seconds: float) -> None:
        self.folder, self.package = folder, folder / "package"
        self.log = folder / f"{name}.log"
        self.log.write_text("")
        self.facts: Json = {}
        self._deadline = time.monotonic() + seconds

    def status_of(self, *command: str | Path, stdout: Path | None = None, **variables: str) -> int:
        search = filter(None, [str(self.package), os.environ.get("PYTHONPATH")])
        variables |= {"PYTHONPATH": os.pathsep.join(search), "PYTHONUNBUFFERED": "1"}
        with self.log.open("a") as log, (stdout or self.log).open("w" if stdout else "a") as out:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"PATH": search_path()} | variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                start_new_session=True,
            )
        try:
            return process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise Failed("it ran out of time") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # compilers and workers too
            process.wait()

    def run(self, *command: str | Path, **variables: str) -> None:
        if status := self.status_of(*command, stdout=None, **variables):
            raise Failed(f"{Path(command[0]).name} exited with status {status}")


def search_path() -> str:
    """With this Python's own programs first, and the toolkit's usual place last."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"], str(toolkit)])


def program(name: str) -> str | None:
    return shutil.which(name, path=search_path())


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def missing_packages(*names: str) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name) is None]


def architectures() -> list[str]:
    """Of the visible cards, such as "90". The driver is asked, since nothing is built yet."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Failed("there is no GPU: no NVIDIA driver was found") from None
    count, number = ctypes.c_int(), ctypes.c_int()
    error = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if error or not count.value:
        raise Failed(f"there is no GPU: the driver sees none (error {error}); run nvidia-smi")

    def attribute(device: int, which: int) -> int:
        driver.cuDeviceGetAttribute(ctypes.byref(number), which, device)
        return number.value

    major, minor = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
    return sorted({f"{attribute(i, major)}{attribute(i, minor)}" for i in range(count.value)})


def pybind11_config(folder: Path) -> Path | None:
    """A folder that holds pybind11Config.cmake."""
    if own := package_folder("pybind11"):
        return own / "share/cmake/pybind11"
    torch = package_folder("torch")
    if torch is None or not (torch / "include/pybind11").is_dir():
        return None
    config = PYBIND11_FROM_HEADERS.replace("@HEADERS@", str(torch / "include"))
    (folder / "pybind11Config.cmake").write_text(config)
    return folder


def build(step: Step) -> None:
    step.facts["architectures"] = found = architectures()
    cmake, nvcc = program("cmake"), os.environ.get("CUDACXX") or program("nvcc")
    pybind11, ninja = pybind11_config(step.folder), program("ninja")
    needs = {
        "cmake": cmake,
        "ninja or make": ninja or program("make"),
        "nvcc": nvcc,
        "pybind11 (or torch, which has its headers)": pybind11,
    }
    missing = [name for name, place in needs.items() if not place]
    if missing := missing + missing_packages("numpy", "ml_dtypes", "rich"):
        raise Failed(f"samefeed cannot be built and run without {', '.join(missing)}")

    shutil.rmtree(step.package, ignore_errors=True)
    stale = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "python/samefeed", step.package / "samefeed", ignore=stale)
    (step.package / "sitecustomize.py").write_text(PREFER_THIS_BUILD)
    objects = step.folder / "objects"
    step.run(
        *(str(cmake), "--fresh", "-S", ROOT, "-B", objects),
        *("-G", "Ninja" if ninja else "Unix Makefiles"),
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CUDA_FLAGS=-lineinfo",  # for the sanitizer's reports; the code is the same
        "-DSAMEFEED_CUDA=ON",
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11}",
        CUDAARCHS=";".join(f"{each}-real" for each in found),
    )
    step.run(str(cmake), "--build", objects, "--parallel", str(len(os.sched_getaffinity(0))))
    step.run(str(cmake), "--install", objects, "--prefix", step.package)


def doctor(step: Step) -> None:
    output = step.folder / "doctor.json"
    status = step.status_of(sys.executable, "-m", "samefeed", "doctor", "--json", stdout=output)
    try:
        step.facts["report"] = report = json.loads(output.read_text())
    except ValueError:
        raise Failed(f"it gave no report, and exited with status {status}") from None
    if status:
        raise Failed("a kernel's bytes differ from the CPU's")
    if not report["devices"]:
        raise Failed("the build finds no GPU: " + "; ".join(g["problem"] for g in report["gaps"]))
    if errors := [device["error"] for device in report["devices"] if device["error"]]:
        raise Failed(errors[0])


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


def sanitize(tool: str, step: Step) -> None:
    if (sanitizer := program("compute-sanitizer")) is None:
        raise Skipped("it needs compute-sanitizer")
    options = ("--tool", tool, "--error-exitcode", "9")
    status = step.status_of(sanitizer, *options, sys.executable, "-c", RUN_KERNELS)
    if "Device not supported" in step.log.read_text(errors="replace"):
        raise Skipped("compute-sanitizer does not support this device, or its sandbox")
    if status:
        raise Failed(f"compute-sanitizer exited with status {status}")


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
