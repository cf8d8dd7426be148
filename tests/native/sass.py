"""Reads a kernel's machine code with cuobjdump."""

import functools
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from native.tools import run

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


def _find_cuobjdump():
    from_pip = Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin/cuobjdump")
    return next(from_pip, None) or shutil.which("cuobjdump")


CUOBJDUMP = _find_cuobjdump()


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str

    @property
    def target(self):
        """Where a branch goes."""
        if self.opcode.startswith("BRA"):
            return int(re.findall(r"0x[0-9a-f]+", self.operands)[-1], 16)
        return None


class Code(tuple):
    """Consecutive instructions."""

    def matching(self, opcode):
        """Those whose opcode begins with this regular expression."""
        return Code(each for each in self if re.match(opcode, each.opcode))

    def loops(self):
        """The innermost loops: each runs from a backward branch's target to that branch."""
        place = {each.address: i for i, each in enumerate(self)}
        loops, last_end = [], -1
        for end, each in enumerate(self):
            if each.target is not None and each.target < each.address:
                if place[each.target] > last_end:
                    loops.append(Code(self[place[each.target] : end + 1]))
                last_end = end
        return loops

    def around(self, loop):
        """The next loop out."""
        last = next(
            each
            for each in self[self.index(loop[-1]) + 1 :]
            if each.target is not None and each.target <= loop[0].address
        )
        return Code(each for each in self if last.target <= each.address <= last.address)


@dataclass(frozen=True)
class Kernel:
    code: Code
    resources: dict  # by cuobjdump's names: REG, STACK, LOCAL, SHARED


def architectures(binary):
    """Those for which a library holds machine code."""
    if b".nv_fatbin" not in Path(binary).read_bytes():
        return set()
    return {int(n) for n in re.findall(r"\.sm_(\d+)\.cubin", run(CUOBJDUMP, "-lelf", binary))}


@functools.cache
def _dump(binary, architecture):
    return run(CUOBJDUMP, f"-arch=sm_{architecture}", "-res-usage", "-sass", binary)


def read(binary, name, architecture):
    """The kernel `name`, from a library or a cubin."""
    text = _dump(binary, architecture)
    usage = re.search(rf"Function {name}:\n(.*)", text)[1]
    listing = text.split(f"Function : {name}\n")[1].split("Function : ")[0]
    return Kernel(
        Code(Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(listing)),
        {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)},
    )
