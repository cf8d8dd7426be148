"""Finds float instructions whose result the PTX does not fix."""

import re

_ARITHMETIC = {"add", "sub", "mul", "mad", "fma", "div", "rcp", "sqrt"}
_INEXACT = {"approx", "full", "ftz"}
# `root` corrects this estimate exactly. The translator gives it an error, so other uses show.
_CORRECTED = {"rsqrt.approx.ftz.f32"}


def loose_floats(opcodes):
    """Those that are approximate, flush denormals, or name no rounding and so may be fused."""

    def loose(opcode):
        name, *modifiers = opcode.split(".")
        on_floats = any(re.fullmatch(r"b?f\d+(x2)?", each) for each in modifiers)
        unrounded = name in _ARITHMETIC and on_floats and "rn" not in modifiers
        return unrounded or not _INEXACT.isdisjoint(modifiers)

    return sorted(filter(loose, set(opcodes) - _CORRECTED))
