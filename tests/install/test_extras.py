"""What the extras bring, and the configuration of release wheels."""

import json
import re
import sys
import zipfile

import pytest

from samefeed._extras import _EXTRA_OF

from .machine import ROOT, run

pytestmark = pytest.mark.install

RUNTIMES = {"onnx": "onnxruntime", "onnx-gpu": "onnxruntime-gpu"}


def resolved(requirements, *options):
    """The names and versions of all that pip would install into an empty environment."""
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    pins = ["--constraint", ROOT / "requirements-dev.txt"]
    output = run(*pip, *pins, *options, "--report", "-", *requirements)
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
    found = (each["metadata"] for each in report["install"])
    return {each["name"].lower().replace("_", "-"): each["version"] for each in found}


@pytest.mark.parametrize(("onnx", "cupy"), [("onnx", "cupy"), ("onnx-gpu", "cupy-cuda13")])
def test_the_extras_resolve_together_and_bring_one_runtime(extras, onnx, cupy):
    apart = {*RUNTIMES, "cupy", "cupy-cuda13", "tensorrt"} - {onnx, cupy}
    names = resolved([each for extra in extras.keys() - apart for each in extras[extra]])
    assert {name for name in names if name.startswith("onnxruntime")} == {RUNTIMES[onnx]}
    assert len({name for name in names if name.startswith("cupy")}) == 1


def test_onnx_runtime_and_tensorrt_are_for_one_version_of_cuda(extras, tmp_path):
    """What the provider's own library was linked against, and what the extras bring."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", tmp_path]
    (runtime,) = [each for each in extras["onnx-gpu"] if each.name == "onnxruntime-gpu"]
    run(*download, runtime)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        library = wheel.extract("onnxruntime/capi/libonnxruntime_providers_tensorrt.so", tmp_path)
    needed = dict(re.findall(r"\[lib(\w+)\.so\.(\d+)\]", run("readelf", "--dynamic", library)))

    # Alone: to say what they need, its libraries download gigabytes from NVIDIA.
    ((name, version),) = resolved(extras["tensorrt"], "--no-deps").items()
    assert (name, version.partition(".")[0]) == (
        f"tensorrt-cu{needed['cudart']}",
        needed["nvinfer"],
    )
    assert runtime.extras == {"cuda", "cudnn"}


def test_each_package_that_is_asked_for_comes_with_the_extra_that_is_named(extras):
    """So a message never advises an extra that does not exist, or does not help."""
    spelt = {"PIL": "pillow", "pynvml": "nvidia-ml-py"}
    spelt |= {"cupy": "cupy-cuda12x", "google": "onnx", "sympy": "torch"}  # the last two bring them
    for package, extra in _EXTRA_OF.items():
        names = [each.name.replace("_", "-") for each in extras[extra]]
        assert any(
            name.startswith(spelt.get(package, package.replace("_", "-"))) for name in names
        ), package
    assert extras.keys() - set(_EXTRA_OF.values()) == {"", "onnx-gpu", "cupy-cuda13"}


def test_the_page_lists_every_extra(extras):
    page = (ROOT / "docs/install.md").read_text()
    assert [extra for extra in extras if extra and f"| `{extra}` |" not in page] == []


def test_cibuildwheel_accepts_its_configuration(clone):
    command = ["cibuildwheel", "--platform", "linux", "--print-build-identifiers"]
    assert set(run(sys.executable, "-m", *command, cwd=clone).split()) == {
        f"cp3{minor}-manylinux_{machine}"
        for minor in range(10, 15)
        for machine in ("x86_64", "aarch64")
    }
