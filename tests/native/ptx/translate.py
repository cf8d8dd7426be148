"""Turns a kernel's PTX into a C++ function that runs one thread.

A register is an unsigned integer, whatever it holds. Types are named as in PTX (instructions.h).
"""

import re

from native.ptx.parse import Instruction

_INT, _BITS, _REAL = r"[su](?:8|16|32|64)", r"b(?:16|32|64)", r"f(?:32|64)"
_ANY = rf"[bsu](?:8|16|32|64)|{_REAL}"
_SPECIAL = {"%ctaid.x": "block", "%tid.x": "thread", "%nctaid.x": "blocks", "%ntid.x": "threads"}
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip

# An opcode, and its result. {op} is its operator and {t} its type. {a}, {b} and {c} are the sources
# as values of that type, and {A} to {D} as bits, for the instructions that read them otherwise.
_RESULTS = [
    (rf"mov\.(?P<t>{_ANY}|pred)", "{A}"),
    (r"cvta\.(?:to\.global|global|param)\.(?P<t>u64)", "{A}"),
    (rf"selp\.(?P<t>{_ANY})", "{C} ? {A} : {B}"),
    (rf"(?P<op>and|or|xor)\.(?P<t>{_BITS}|pred)", "{a} {op} {b}"),
    (rf"not\.(?P<t>{_BITS})", "~{a}"),
    (r"not\.(?P<t>pred)", "!{a}"),
    (rf"shl\.(?P<t>{_BITS})", "shift_left({a}, {B})"),
    (rf"shr\.(?P<t>{_INT})", "shift_right({a}, {B})"),
    (r"bfi\.(?P<t>b32|b64)", "insert_bits({a}, {b}, {C}, {D})"),
    (r"bfe\.(?P<t>u32|u64)", "extract_bits({a}, {B}, {C})"),
    (r"shfl\.sync\.idx\.(?P<t>b32)", "shuffle(exchange({D}, {a}), {b}, {C})"),
    (r"vote\.sync\.ballot\.(?P<t>b32)", "ballot(exchange({B}, {A}))"),
    (r"clz\.(?P<t>b32)", "{a} == 0 ? 32 : __builtin_clz({a})"),
    (r"prmt\.(?P<t>b32)", "permute({a}, {b}, {c})"),
    (rf"(?P<op>add|sub|mul(?=\.lo))(?:\.lo)?\.(?P<t>{_INT})", "u64({a}) {op} u64({b})"),
    (rf"(?P<op>div|rem)\.(?P<t>{_INT})", "{a} {op} {b}"),
    (r"mul\.wide\.(?P<t>[su](?:16|32))", "u64({a}) * u64({b})"),
    (rf"mul\.hi\.(?P<t>{_INT})", "u128({a}) * u128({b}) >> 8 * sizeof({t})"),
    (rf"mad\.lo\.(?P<t>{_INT})", "u64({a}) * u64({b}) + u64({c})"),
    (rf"neg\.(?P<t>{_INT})", "-u64({a})"),
    (r"abs\.(?P<t>s32|s64)", "{a} < 0 ? -u64({a}) : u64({a})"),
    (rf"min\.(?P<t>{_INT})", "{a} < {b} ? {a} : {b}"),
    (rf"max\.(?P<t>{_INT})", "{a} > {b} ? {a} : {b}"),
    (rf"setp\.(?P<op>eq|ne|lt|le|gt|ge)\.(?P<t>{_INT}|{_BITS})", "{a} {op} {b}"),
    (rf"setp\.(?P<op>eq|lt|le|gt|ge)\.(?P<t>{_REAL})", "{a} {op} {b}"),
    (rf"setp\.(?P<op>lt|le|gt|ge)u\.(?P<t>{_REAL})", "{a} {op} {b} || std::isunordered({a}, {b})"),
    (rf"setp\.neu\.(?P<t>{_REAL})", "{a} != {b}"),
    (rf"setp\.nan\.(?P<t>{_REAL})", "__builtin_isunordered({a}, {b})"),
    # Without `.rn` the assembler may fuse these. That is for the lint to refuse.
    (rf"(?P<op>add|sub|mul)(?:\.rn)?\.(?P<t>{_REAL})", "bits({a} {op} {b})"),
    (rf"div\.rn\.(?P<t>{_REAL})", "bits({a} / {b})"),
    (rf"fma\.rn\.(?P<t>{_REAL})", "bits(std::fma({a}, {b}, {c}))"),
    (rf"sqrt\.rn\.(?P<t>{_REAL})", "bits(std::sqrt({a}))"),
    (r"rsqrt\.approx\.ftz\.(?P<t>f32)", "rough_inverse_root({a})"),
    (rf"abs\.(?P<t>{_REAL})", "bits(std::fabs({a}))"),
    (rf"neg\.(?P<t>{_REAL})", "bits(-{a})"),
    (rf"(?P<name>min|max)\.(?P<t>{_REAL})", "bits({name}imum({a}, {b}))"),
    (r"(?P<name>min|max)\.(?P<t>b?f16x2)", "each_{t}({name}imum<f32>, {A}, {B})"),
    (rf"cvt\.(?P<to>{_INT})\.(?P<t>{_INT})", "{to}({a})"),
    (rf"cvt\.rzi\.(?P<to>{_INT})\.(?P<t>{_REAL})", "truncated<{to}>({a})"),
    (rf"cvt\.rn\.(?P<to>{_REAL})\.(?P<t>{_INT}|f64)", "bits({to}({a}))"),
    (r"cvt\.f64\.(?P<t>f32)", "bits(f64({a}))"),
    (r"cvt\.rn\.(?P<to>b?f16x2)\.(?P<t>f32)", "to_{to}({a}, {b})"),
    (r"cvt\.rn\.satfinite\.(?P<to>e4m3x2|e5m2x2)\.(?P<t>f32)", "to_{to}({a}, {b})"),
]
_ACCESS = rf"(ld|st)(?:\.global(?:\.nc)?|\.param)?(?:\.v[24])?\.({_ANY})"


def translate(kernel):
    """The C++ source of a parsed kernel. Raises NotImplementedError for what it does not know."""
    rules = {opcode: _rule(opcode) for opcode in kernel.opcodes}
    lines = [
        '#include "instructions.h"',
        f'extern "C" void {kernel.name}(const void* parameters, unsigned block, unsigned thread,',
        "    unsigned blocks, unsigned threads, Exchange* exchange) {",
        f"const u64 {kernel.parameter} = u64(parameters);",
        *(f"{_raw(type_)} {name}[{count}];" for name, (type_, count) in kernel.registers.items()),
    ]
    uncounted = 0  # instructions since the last label or branch
    for each in kernel.body:
        is_label = not isinstance(each, Instruction)
        uncounted += not is_label
        if uncounted and (is_label or each.opcode.startswith(("bra", "ret"))):
            lines.append(f"tally.instructions += {uncounted};")
            uncounted = 0
        if is_label:
            lines.append(f"{each}:;")
            continue
        statement = rules[each.opcode](*each.operands)
        if each.guard:
            test = "!" * each.guard.startswith("!") + _bits(each.guard.lstrip("!"))
            statement = f"if ({test}) {{ {statement} }}"
        lines.append(statement)
    return "\n".join([*lines, "}\n"])


def _rule(opcode):
    """A function from the operands to a statement."""
    if opcode in ("bra", "bra.uni"):
        return lambda label: f"goto {label.lstrip('$')};"
    if opcode in ("ret", "trap"):
        return lambda: "return;" if opcode == "ret" else 'fault("trap");'
    if opcode == "bar.warp.sync":
        return lambda mask: f"exchange({_bits(mask)}, 0);"
    if found := re.fullmatch(_ACCESS, opcode):
        return lambda *operands: _access(found[1], _raw(found[2]), *operands)
    for pattern, template in _RESULTS:
        if found := re.fullmatch(pattern, opcode):
            return lambda *operands: _assign(template, found.groupdict(), *operands)
    raise NotImplementedError(f"unknown PTX instruction: {opcode}")


def _assign(template, parts, result, *sources):
    type_ = parts["t"]
    if "|" in result:  # a shuffle also says whether its lane exists, and each of ours does
        result, exists = result.split("|")
        return f"{_assign(template, parts, result, *sources)} {_bits(exists)} = true;"
    if sources[0].startswith("{"):  # a `mov` that joins registers, low part first
        joined = " | ".join(f"u64({r}) << {at}" for r, at in _parts(sources[0], type_))
        return f"{_bits(result)} = {joined};"
    if result.startswith("{"):  # or one that splits a register
        return " ".join(f"{r} = {_bits(sources[0])} >> {at};" for r, at in _parts(result, type_))
    names = {**parts, "op": _SIGNS.get(parts.get("op"))}
    for letter, source in zip("abcd", map(_bits, sources), strict=False):
        names[letter.upper()] = source
        names[letter] = f"as_{type_}({source})" if type_[0] == "f" else f"{type_}({source})"
    return f"{_bits(result)} = {template.format(**names)};"


def _access(direction, type_, first, second):
    registers, address = (first, second) if direction == "ld" else (second, first)
    base, _, offset = address.strip("[]").partition("+")
    registers = [_bits(name) for name in _list(registers)]
    moves = [
        f"{register} = at[{i}];" if direction == "ld" else f"at[{i}] = {register};"
        for i, register in enumerate(registers)
    ]
    check = "loaded" if direction == "ld" else "stored"
    pointer = f"{check}({_bits(base)} + {offset or 0}, {len(registers)} * sizeof({type_}))"
    return f"{{ auto* at = ({type_}*){pointer}; {' '.join(moves)} }}"


def _raw(type_):
    """Floats move as bits, so that no NaN is changed on the way."""
    return re.sub(r"^f", "b", type_)


def _list(operand):
    return re.findall(r"[^{},\s]+", operand)


def _parts(operand, type_):
    """Each register of a list, and the bit at which it lies in the whole. `_` is none."""
    names = _list(operand)
    width = int(type_[1:]) // len(names)
    return [(_bits(name), i * width) for i, name in enumerate(names) if name != "_"]


def _bits(operand):
    if found := re.fullmatch(r"%([a-z]+)(\d+)", operand):
        return f"{found[1]}[{found[2]}]"
    if found := re.fullmatch(r"0[fd]([0-9A-F]+)", operand):
        return f"0x{found[1]}ull"
    if re.fullmatch(r"-?(\d+|0x[0-9A-Fa-f]+)U?", operand):
        return operand.rstrip("U") + "ull"
    if operand.endswith("_param_0"):
        return operand
    if operand in _SPECIAL:
        return _SPECIAL[operand]
    raise NotImplementedError(f"unknown PTX operand: {operand}")
