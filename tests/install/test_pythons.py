"""The oldest and the newest that samefeed supports, installed from source, pass the tests."""

import pytest

from .machine import Environment, from_conda_forge, interpreter, path_with, path_without_nvcc
from .suites import CORE, EXTRAS, MODELS, PROCESSES, TOOLS, check_tests

pytestmark = pytest.mark.install


def floor(requirement):
    (version,) = [each.version for each in requirement.specifier if each.operator == ">="]
    return f"{requirement.name}=={version}"


def test_the_oldest_python_packages_and_cuda_from_the_sdist(sdist, unpacked, extras, tmp_path):
    floors = [floor(each) for extra in ("", *EXTRAS.split(",")) for each in extras[extra]]
    environment = Environment.create(interpreter("3.10"), tmp_path / "env")
    path = path_with(from_conda_forge("cuda-nvcc-impl=12.8"))
    environment.install(f"{sdist}[onnx]", *floors, *TOOLS.split(), PATH=path, CUDAARCHS=90)
    code = "from samefeed import _core; print(_core.survey().runtime_version)"
    assert environment.run("python", "-c", code).strip() == "12080"
    environment.check_batches(unpacked, cuda=True)
    environment.check_commands()
    environment.check_jobs(unpacked)
    check_tests(environment, unpacked, f"{CORE} {MODELS}")


def test_the_newest_python_from_git_without_nvcc(clone, tmp_path):
    environment = Environment.create(interpreter("3.14"), tmp_path / "env")
    path = path_without_nvcc(tmp_path)
    address = clone.as_uri().replace("file://", "git+file://localhost")
    environment.install(f"samefeed[{EXTRAS}] @ {address}", *TOOLS.split(), PATH=path)
    environment.check_batches(clone, cuda=False, PATH=path)
    environment.check_commands(PATH=path)
    environment.check_jobs(clone, PATH=path)
    check_tests(environment, clone, f"{CORE} {PROCESSES}")
