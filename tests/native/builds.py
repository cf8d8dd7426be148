"""Builds the extension against the host stand-in for CUDA, as it is or with a planted fault."""

import fcntl
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from native.tools import ROOT, run, with_replaced

FOLDER = ROOT / "build" / f"standin-{sys.implementation.cache_tag}"
SIMDE = ROOT / "build" / "simde" / "include"
_MODULE = "_core" + sysconfig.get_config_var("EXT_SUFFIX")


def needs_emulated_avx512():
    return platform.machine() == "x86_64" and "avx512bw" not in Path("/proc/cpuinfo").read_text()


def build_standin():
    import pybind11

    simde = SIMDE if needs_emulated_avx512() and SIMDE.exists() else ""
    configure = [
        *("cmake", "-S", Path(__file__).parent, "-B", FOLDER, "-G", "Ninja"),
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DSIMDE_INCLUDE={simde}",
        f"-DSAMEFEED_WERROR={os.environ.get('SAMEFEED_WERROR', 'OFF')}",
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "configured-with", "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)  # several test processes may want it at once
        record.seek(0)
        if record.read() != repr(configure):
            run(*configure)
            record.truncate(0)
            record.write(repr(configure))
        run("ninja", "-j", os.cpu_count(), cwd=FOLDER)
    return FOLDER / _MODULE


def plant(source, old, new, units, folder):
    """A build with `old` replaced in csrc/`source`. `units` are the files to compile again."""
    build_standin()
    copy = Path(shutil.copytree(ROOT / "csrc", folder / "csrc"))
    (copy / source).write_text(with_replaced(copy / source, old, new))

    *compiles, link = run("ninja", "-t", "commands", "_core", cwd=FOLDER).splitlines()
    for unit in units:
        (command,) = [line for line in compiles if shlex.split(line)[-1].endswith(f"csrc/{unit}")]
        words = shlex.split(command)
        built, faulty = words[words.index("-o") + 1], str(folder / f"{Path(unit).name}.o")
        command = command.replace(built, faulty).replace(str(ROOT / "csrc"), str(copy))
        run("sh", "-c", command, cwd=FOLDER)
        link = link.replace(built, faulty)
    link = link.replace(f"-o {_MODULE}", f"-o {folder / _MODULE}")
    run("sh", "-c", re.sub(r"-Wl,--dependency-file=\S+", "", link), cwd=FOLDER)
    return folder / _MODULE


def load_standin(choice="plain"):
    """Call before samefeed is imported. `choice` is "plain", or the path of a build."""
    assert "samefeed" not in sys.modules, "samefeed was imported before the stand-in was loaded"
    path = build_standin() if choice == "plain" else choice
    spec = importlib.util.spec_from_file_location("samefeed._core", path)
    core = sys.modules["samefeed._core"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
    importlib.import_module("samefeed")._core = core
