"""A wheel with CUDA, built from the sdist by the toolkit that pip installs."""

import re
import sys
import tarfile
import zipfile

import pytest

from .machine import TOOLKIT, Environment, interpreter, path_with, path_without_nvcc, run
from .suites import CORE, EXTRAS, TOOLS, check_tests

pytestmark = pytest.mark.install

PYTHON = "3.13"  # test_pythons.py has the oldest and the newest


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [interpreter(PYTHON), "-m", "pip", "wheel", "--no-cache-dir", "--no-deps"]
    run(*pip, "--wheel-dir", folder, sdist, PATH=path_with(TOOLKIT), CUDAARCHS=90)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment.create(interpreter(PYTHON), tmp_path_factory.mktemp("env"))
    environment.install(f"{wheel}[onnx,arrow]")
    return environment


def tracked(clone, *paths):
    return set(run("git", "ls-files", *paths, cwd=clone).splitlines())


def test_the_sdist_is_the_repository_and_nothing_else(sdist, clone):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == tracked(clone, ":!.ci") | {"PKG-INFO"}


def test_the_wheel_is_the_package_its_types_and_its_licence(wheel, clone):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (info,) = {name.partition("/")[0] for name in names} - {"samefeed"}
        assert "License-Expression: Apache-2.0" in archive.read(f"{info}/METADATA").decode()
        assert archive.read(f"{info}/licenses/LICENSE") == (clone / "LICENSE").read_bytes()
    package = {name for name in names if name.startswith("samefeed/") and name[-1] != "/"}
    (extension,) = [name for name in package if name.endswith(".so")]
    assert {f"python/{name}" for name in package - {extension}} == tracked(clone, "python")
    assert {"samefeed/py.typed", "samefeed/_core.pyi"} <= package


def test_twine_accepts_both(sdist, wheel):
    assert run(sys.executable, "-m", "twine", "check", "--strict", sdist, wheel).count("PASS") == 2


def test_auditwheel_finds_nothing_to_bundle(wheel):
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert 'is consistent with the following platform tag: "manylinux_' in report


def test_it_needs_no_toolkit_and_exports_one_symbol(installed):
    (extension,) = installed.home.glob("lib/*/site-packages/samefeed/_core.*.so")
    dynamic = run("readelf", "--dynamic", extension)
    needed = set(re.findall(r"\(NEEDED\).*\[(lib[^.]+|ld)", dynamic))
    system = {"ld", "libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    assert {"libc"} <= needed <= system
    assert not re.search("RPATH|RUNPATH", dynamic)
    exported = run("nm", "--dynamic", "--defined-only", extension).splitlines()
    assert [line.split()[-1] for line in exported] == ["PyInit__core"]


@pytest.mark.parametrize("nvcc", [True, False], ids=["with nvcc", "without nvcc"])
def test_it_works(installed, clone, nvcc, tmp_path):
    path = path_with(TOOLKIT) if nvcc else path_without_nvcc(tmp_path)
    installed.check_batches(clone, cuda=True, PATH=path)
    installed.check_commands(PATH=path)


def test_it_does_all_three_jobs(installed, clone, tmp_path):
    installed.check_jobs(clone, PATH=path_without_nvcc(tmp_path))


def test_without_extras_each_use_names_its_own(wheel, clone, tmp_path):
    environment = Environment.create(interpreter(PYTHON), tmp_path / "env")
    environment.install(wheel)
    environment.check_batches(clone, cuda=True)
    script = clone / "tests/install/check_missing.py"
    assert environment.run("python", script, cwd=tmp_path).split() == ["named"]


def test_it_passes_the_core_tests(wheel, clone, tmp_path):
    environment = Environment.create(interpreter(PYTHON), tmp_path / "env")
    environment.install(f"{wheel}[{EXTRAS}]", *TOOLS.split())
    check_tests(environment, clone, CORE)


def test_with_no_device_it_refuses_cuda(installed):
    code = (
        "import samefeed as sf\n"
        "try: sf.Feed(sf.Random({'x': sf.Field((3,))}), device='cuda', to='dlpack')\n"
        "except RuntimeError as error: print(error)"
    )
    message = installed.run("python", "-c", code, CUDA_VISIBLE_DEVICES="")
    assert re.search("driver|device", message) and "built without" not in message
