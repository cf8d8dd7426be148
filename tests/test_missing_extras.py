"""A missing package names an extra that is safe to install."""

import re
import sys
from pathlib import Path

import pytest

import samefeed
from samefeed._extras import _EXTRA_OF, require


@pytest.mark.parametrize(("runtime", "extra"), [("", "onnx"), ("_gpu", "onnx-gpu")])
def test_the_advice_keeps_to_the_runtime_that_is_installed(runtime, extra, tmp_path, monkeypatch):
    info = tmp_path / f"onnxruntime{runtime}-1.21.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: onnxruntime{runtime}\nVersion: 1.21.0\n")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with monkeypatch.context() as patch, pytest.raises(ImportError) as raised:
        patch.setattr(sys, "path", [str(tmp_path), *(p for p in sys.path if "-packages" not in p)])
        require("onnx")
    assert str(raised.value).endswith(f"pip install '.[{extra}]'")


@pytest.mark.parametrize("package", _EXTRA_OF)
def test_a_missing_package_names_its_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}, .*samefeed\[{_EXTRA_OF[package]}"):
        require(package)


def test_every_package_that_is_required_has_an_extra():
    code = "".join(path.read_text() for path in Path(samefeed.__file__).parent.rglob("*.py"))
    # These two are asked for only by code that they call themselves.
    assert set(re.findall(r'\brequire\("(\w+)', code)) - _EXTRA_OF.keys() == {"accelerate", "keras"}


def test_the_advice_on_cupy_serves_both_versions_of_cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"'\.\[cupy\]', or with CUDA 13: .*\[cupy-cuda13\]'"):
        require("cupy")
