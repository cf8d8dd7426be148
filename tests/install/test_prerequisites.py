"""What is missing gets a plain message, from make and from pip; what is half made is mended."""

import os
import shutil
import sys
import sysconfig

import pybind11
import pytest

from .machine import (
    TOOLKIT,
    attempt,
    interpreter,
    path_with,
    path_without_nvcc,
    python_without,
    run,
)

pytestmark = pytest.mark.install


def refusal(*command, **options):
    status, output = attempt(*command, **options)
    assert status != 0
    return " ".join(output.split())


def pip_refusal(source, python=sys.executable, **variables):
    pip = [python, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
    target = ["--target", source.parent / "unused"]
    return refusal(*pip, *target, source, PYTHONPATH=sysconfig.get_path("purelib"), **variables)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (lambda _: "CXX=no-such-compiler", "a C++17 compiler: install g++"),
        (lambda _: "PYTHON=no-such-python", "Python 3.10 or later: install it"),
        (lambda _: f"PYTHON={interpreter('3.9')}", "Python 3.10 or later, but"),
        (lambda home: f"PYTHON={python_without('ensurepip', home)}", "Python's venv and ensurepip"),
        (lambda home: f"PYTHON={python_without('', home)}", "Python's C headers"),
    ],
    ids=["compiler", "python", "old python", "venv", "headers"],
)
def test_make_says_what_is_missing(clone, tmp_path, setting, message):
    assert f"samefeed needs {message}" in refusal("make", "run", setting(tmp_path), cwd=clone)
    assert not (clone / ".venv").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "no-such-compiler"}, "samefeed needs a C++17 compiler: install g++"),
        ({"SAMEFEED_CUDA": "yes"}, "SAMEFEED_CUDA is 'yes'; it must be AUTO, ON or OFF"),
        ({"SAMEFEED_CUDA": "ON"}, "SAMEFEED_CUDA=ON needs nvcc 12 or later"),
        ({"CUDACXX": "no-such-nvcc"}, "CUDACXX is 'no-such-nvcc', and there is no such program"),
    ],
    ids=["compiler", "setting", "nvcc", "CUDACXX"],
)
def test_pip_says_what_is_missing(clone, tmp_path, variables, message):
    assert message in pip_refusal(clone, PATH=path_without_nvcc(tmp_path), **variables)


def test_pip_asks_for_the_headers(clone, tmp_path):
    assert "samefeed needs Python's C headers" in pip_refusal(clone, python_without("", tmp_path))


def test_pip_asks_for_a_newer_python(clone):
    pip = [interpreter("3.9"), "-m", "pip", "install", "--dry-run", "--no-deps"]
    assert "requires a different Python: 3.9" in refusal(*pip, clone)


def test_an_nvcc_that_refuses_the_host_compiler_says_how_to_go_on(clone, tmp_path):
    future = tmp_path / "g++-99"
    future.write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 "$@"\n')
    future.chmod(0o755)
    message = pip_refusal(clone, PATH=path_with(TOOLKIT), CUDAHOSTCXX=future)
    assert "unsupported GNU version" in message
    assert "To build without CUDA, set SAMEFEED_CUDA=OFF" in message


def test_a_build_folder_keeps_its_architectures_until_they_are_set_again(clone, tmp_path):
    def architectures(**variables):
        cmake = shutil.which("cmake", path=path_with(sysconfig.get_path("scripts")))
        places = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        run(cmake, "-S", clone, "-B", tmp_path, *places, PATH=path_with(TOOLKIT), **variables)
        return (tmp_path / "CMakeFiles/_core.dir/flags.make").read_text().count("--generate-code")

    assert [architectures(CUDAARCHS=80), architectures(), architectures(CUDAARCHS="")] == [1, 1, 5]


def test_make_mends_its_environment(clone, tmp_path):
    folder = shutil.copytree(clone, tmp_path / "a clone", ignore=shutil.ignore_patterns(".git"))
    venv = folder / ".venv"

    def made():
        run("make", ".venv/.tools", f"PYTHON={sys.executable}", cwd=folder)
        return run(venv / "bin/ninja", "--version")

    # Interrupted before pip was in it. What its owner put there stays.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (venv / "mine").touch()
    assert made() and (venv / "mine").exists()

    # Its Python was uninstalled.
    (venv / "bin/python").unlink()
    os.symlink(tmp_path / "gone", venv / "bin/python")
    assert made() and (venv / "bin/python").exists()
