"""Builds translated PTX into a library that the host stand-in launches."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from native.nvcc import KERNELS, NVCC, cached, version
from native.ptx.parse import parse
from native.ptx.translate import translate
from native.tools import run

_HERE = Path(__file__).parent
# Not optimised: that would take minutes, for functions of this size.
_FLAGS = ("-O0", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w")


def build_library(ptx_texts):
    """A shared library with one function for each kernel."""
    sources = [translate(parse(ptx)) for ptx in ptx_texts]
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(_compile, [*sources, (_HERE / "pairs.cpp").read_text()]))
    return cached("ptx.so", objects, lambda path: run("g++", "-shared", *objects, "-o", path))


def kernel_library(sources, architecture):
    with ThreadPoolExecutor() as pool:
        return build_library(
            pool.map(lambda kernel: sources.ptx(kernel, architecture).read_text(), KERNELS)
        )


def _compile(source):
    def make(path):
        path.with_suffix(".cpp").write_text(source)
        # nvcc hands C++ to g++, with the toolkit's headers in reach.
        host_flags = f"-Xcompiler={','.join(_FLAGS)}"
        run(
            NVCC, "-std=c++17", host_flags, f"-I{_HERE}", "-c", path.with_suffix(".cpp"), "-o", path
        )

    header = (_HERE / "instructions.h").read_text()
    return cached("ptx.o", (version(NVCC), version("g++"), _FLAGS, header, source), make)
