"""Builds the programs of this folder, as they are or with a planted fault."""

import fcntl
import os
import re
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pybind11

from native.tools import ROOT, run, with_replaced


@dataclass(frozen=True)
class Build:
    name: str
    options: tuple
    launcher: tuple = ()

    def __str__(self):
        return self.name

    @property
    def folder(self):
        return ROOT / "build" / f"runner-{self}"

    def make(self, target):
        with self._alone():
            return self._ninja(target)

    def command(self, program):
        return [*self.launcher, self.make(program)]

    def faulty_command(self, program, scratch, source, old, new, unit=None):
        """With `old` replaced in csrc/`source`. If that is a header, `unit` sees the change."""
        text = with_replaced(ROOT / "csrc" / source, old, new)
        planted = self.folder / "planted"
        with self._alone():
            shutil.rmtree(planted)
            (planted / source).parent.mkdir(parents=True)
            (planted / source).write_text(text)
            (planted / "unit.cpp").write_text(f'#include "{unit or source}"\n')
            return [*self.launcher, shutil.copy(self._ninja(f"faulty_{program}"), scratch)]

    def extension(self):
        return self.make("_core" + sysconfig.get_config_var("EXT_SUFFIX"))

    def library(self, name):
        """Where the compiler of this build, once made, keeps one."""
        settings = (self.folder / "CMakeCache.txt").read_text()
        (compiler,) = re.findall(r"^CMAKE_CXX_COMPILER:\w+=(.*)", settings, re.MULTILINE)
        return run(compiler, f"-print-file-name={name}").strip()

    @contextmanager
    def _alone(self):
        """Configures the folder, and keeps other test processes out of it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _configure(self)
            yield

    def _ninja(self, target):
        run("ninja", "-j", os.cpu_count(), target, cwd=self.folder)
        return self.folder / target


@cache
def _configure(build):
    run(
        *("cmake", "-S", Path(__file__).parent, "-B", build.folder, "-G", "Ninja"),
        *("-DSAMEFEED_WERROR=ON", *build.options),
    )


def _for_arm(name, compiler, *options):
    return Build(
        name,
        (
            *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
            *(f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"),
            "-DCMAKE_BUILD_TYPE=Release",  # as for a wheel: what is vectorised is under test
            f"-DPYTHON_HEADERS={sysconfig.get_path('include')};{pybind11.get_include()}",
            *options,
        ),
        launcher=("qemu-aarch64", "-cpu", "cortex-a53"),  # ARMv8.0, with no extensions
    )


ARM = _for_arm("aarch64", "aarch64-linux-gnu-g++")
ARM_CLANG = _for_arm("aarch64-clang", "clang++", "-DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu")
ADDRESS = Build(
    "address",
    (
        "-DSANITIZE=address,undefined,float-cast-overflow",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ),
)
THREAD = Build("thread", ("-DSANITIZE=thread",))
