"""A user's machine: its Pythons, its PATH and its environments."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLKIT = ROOT / "build/toolkit/nvidia/cu13/bin"
# What CI and make set for their own builds, and a user does not.
_NOT_INHERITED = {
    *("SAMEFEED_CUDA", "SAMEFEED_WERROR", "CUDACXX", "CUDAARCHS", "MAKEFLAGS", "MAKELEVEL"),
    *("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"),
}


def attempt(*command, cwd=None, **variables):
    """The exit status, and all the output."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def run(*command, **options):
    status, output = attempt(*command, **options)
    if status:
        pytest.fail(f"{' '.join(map(str, command))} failed:\n{output[-12000:]}", pytrace=False)
    return output


def from_conda_forge(package):
    """The bin folder of an environment that holds `package`, kept in build/."""
    home = ROOT / "build/conda" / package.replace("=", "-")
    if not (home / "complete").exists():
        if not shutil.which("micromamba"):
            pytest.fail(f"this needs micromamba, to install {package}", pytrace=False)
        shutil.rmtree(home, ignore_errors=True)
        run("micromamba", "create", "-q", "-y", "-p", home, "-c", "conda-forge", package)
        (home / "complete").touch()
    return home / "bin"


def interpreter(version):
    """From the PATH, pyenv or conda-forge."""
    if shutil.which(name := f"python{version}"):
        code = "import ensurepip, sys; print(sys.executable)"
        status, path = attempt(name, "-c", code, PYENV_VERSION=version)
        if status == 0:
            return Path(path.strip())
    return from_conda_forge(f"python={version}") / name


def path_without_nvcc(scratch):
    """The PATH. Each folder with an nvcc is replaced by links to its other programs."""
    folders = []
    for number, folder in enumerate(map(Path, os.get_exec_path())):
        if (folder / "nvcc").exists():
            mirror = scratch / f"bin{number}"
            mirror.mkdir()
            for program in folder.iterdir():
                if program.name != "nvcc":
                    (mirror / program.name).symlink_to(program)
            folder = mirror
        folders.append(str(folder))
    return os.pathsep.join(folders)


def path_with(folder):
    return os.pathsep.join([str(folder), *os.get_exec_path()])


def python_without(part, home):
    """A copy of this Python that lacks `part`, and its headers, as distributions split them off."""
    library = Path(sysconfig.get_path("stdlib"))
    copy = home / library.relative_to(sys.base_prefix)
    copy.mkdir(parents=True)
    for entry in library.iterdir():
        if entry.name != part:
            (copy / entry.name).symlink_to(entry)
    for shared in library.parent.glob("libpython*"):
        (copy.parent / shared.name).symlink_to(shared)
    (home / "bin").mkdir()
    return shutil.copy(Path(sys.executable).resolve(), home / "bin/python3")


@dataclass(frozen=True)
class Environment:
    """A fresh virtual environment. Commands run in its folder, away from any checkout."""

    home: Path

    @classmethod
    def create(cls, python, home):
        run(python, "-m", "venv", "--without-pip", home)
        return cls(home)

    def run(self, program, *arguments, cwd=None, **variables):
        return run(self.home / "bin" / program, *arguments, cwd=cwd or self.home, **variables)

    def install(self, *arguments, **variables):
        # One pip serves them all, which saves seconds of installing pip each time.
        pip = [sys.executable, "-m", "pip", "--python", self.home / "bin/python"]
        return run(*pip, "install", "--no-compile", *arguments, cwd=self.home, **variables)

    def check_batches(self, source, cuda, **variables):
        script = source / "tests/install/check_batches.py"
        output = self.run("python", script, "--cuda" if cuda else "--no-cuda", **variables)
        assert "have the pinned bytes" in output

    def check_jobs(self, source, jobs=("train", "bench", "calibrate"), **variables):
        with tempfile.TemporaryDirectory(dir=self.home) as folder:
            script = source / "tests/install/check_jobs.py"
            output = self.run("python", script, *jobs, cwd=folder, **variables)
        assert re.findall(r"(?m)^(\w+) works$", output) == list(jobs), output

    def check_commands(self, **variables):
        code = "import importlib.metadata as m; print(m.version('samefeed'))"
        version = self.run("python", "-c", code).strip()
        assert self.run("samefeed", "--version", **variables).split() == ["samefeed", version]
        assert "CPUExecutionProvider" in self.run("samefeed", "bench", "--json", **variables)
