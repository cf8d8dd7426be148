"""Splits the PTX of one kernel into labels and instructions."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# They say nothing about what a thread computes.
_IGNORED = r"\.(version|target|address_size 64|maxntid|minnctapersm|pragma)\b.*|[){}]|"


class Instruction(NamedTuple):
    guard: str  # "%p1", "!%p1", or empty
    opcode: str
    operands: list


@dataclass
class Kernel:
    name: str = ""
    parameter: str = ""
    registers: dict = field(default_factory=dict)  # prefix: (type, count)
    body: list = field(default_factory=list)  # instructions, and labels as strings

    @property
    def opcodes(self):
        return {each.opcode for each in self.body if isinstance(each, Instruction)}


def parse(ptx):
    kernel = Kernel()
    for line in ptx.splitlines():
        line = line.split("//")[0].strip()
        if found := re.fullmatch(r"\{ \.reg \.b\d+ tmp; (mov\S+) \{tmp, (.*;) \}", line):
            line = f"{found[1]} {{_, {found[2]}"  # a scratch register is as good as PTX's sink
        if found := re.fullmatch(r"(?:@(!?%\w+)\s+)?([a-z][\w.]*)\s*([^;]*);", line):
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", found[3])
            kernel.body.append(Instruction(found[1] or "", found[2], operands))
        elif found := re.fullmatch(r"\$(\w+):", line):
            kernel.body.append(found[1])
        elif found := re.fullmatch(r"\.reg \.(\w+)\s+%([a-z]+)<(\d+)>;", line):
            kernel.registers[found[2]] = (found[1], int(found[3]))
        elif not kernel.name and (found := re.fullmatch(r"\.visible \.entry (\w+)\(", line)):
            kernel.name = found[1]
        elif found := re.fullmatch(r"\.param .* (\w+_param_0)(\[\d+\])?", line):
            kernel.parameter = found[1]
        elif not re.fullmatch(_IGNORED, line):
            raise NotImplementedError(f"unknown PTX: {line}")
    return kernel
