"""What the extras bring, and the configuration of release wheels."""

import json
import sys

import pytest

from .machine import ROOT, run

pytestmark = pytest.mark.install

RUNTIMES = {"onnx": "onnxruntime", "onnx-gpu": "onnxruntime-gpu"}


def resolved(requirements, *options):
    """The names of all that pip would install into an empty environment."""
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    pins = ["--constraint", ROOT / "requirements-dev.txt"]
    output = run(*pip, *pins, *options, "--report", "-", *requirements)
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
    return {each["metadata"]["name"].lower().replace("_", "-") for each in report["install"]}


@pytest.mark.parametrize(("onnx", "cupy"), [("onnx", "cupy"), ("onnx-gpu", "cupy-cuda13")])
def test_the_extras_resolve_together_and_bring_one_runtime(extras, onnx, cupy):
    apart = {*RUNTIMES, "cupy", "cupy-cuda13", "tensorrt"} - {onnx, cupy}
    names = resolved([each for extra in extras.keys() - apart for each in extras[extra]])
    assert {name for name in names if name.startswith("onnxruntime")} == {RUNTIMES[onnx]}
    assert len({name for name in names if name.startswith("cupy")}) == 1


def test_tensorrt_resolves(extras):
    # Alone: to say what they need, its libraries download gigabytes from NVIDIA.
    assert resolved(extras["tensorrt"], "--no-deps") == {"tensorrt-cu12"}


def test_the_page_lists_every_extra(extras):
    page = (ROOT / "docs/install.md").read_text()
    assert [extra for extra in extras if extra and f"| `{extra}` |" not in page] == []


def test_cibuildwheel_accepts_its_configuration(clone):
    command = ["cibuildwheel", "--platform", "linux", "--print-build-identifiers"]
    assert set(run(sys.executable, "-m", *command, cwd=clone).split()) == {
        f"cp3{minor}-manylinux_{machine}"
        for minor in range(10, 14)
        for machine in ("x86_64", "aarch64")
    }
