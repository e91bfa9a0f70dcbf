"""Operands as C expressions.

Every register is an unsigned integer of its width, and an instruction's type says how to read those bits.
"""

import re

from tests.standin.ptx.parser import TYPE_BYTES, split_operands

SPECIAL_REGISTERS = {"%laneid": "thread->lane", "WARP_SZ": "32"}
for _index, _axis in enumerate("xyz"):
    SPECIAL_REGISTERS[f"%tid.{_axis}"] = f"thread->index[{_index}]"
    SPECIAL_REGISTERS[f"%ntid.{_axis}"] = f"launch.block[{_index}]"
    SPECIAL_REGISTERS[f"%ctaid.{_axis}"] = f"block_index[{_index}]"
    SPECIAL_REGISTERS[f"%nctaid.{_axis}"] = f"launch.grid[{_index}]"

DISCARDED = "_"  # as a destination
FLOAT_LITERAL = re.compile(r"0[fFdD]([0-9a-fA-F]{8,})")
INTEGER_LITERAL = re.compile(r"(-?(?:0x[0-9a-fA-F]+|\d+))U?")


def c_name(name):
    """A PTX name as a C name that no keyword, and nothing in kernel.h, has."""
    return "ptx_" + name.replace("%", "reg_").replace("$", "_")


def c_type(ptx_type):
    return "u8" if ptx_type == "pred" else ptx_type.replace("b", "u")


def n_bits(ptx_type):
    return 8 * TYPE_BYTES[ptx_type]


def is_float(ptx_type):
    return ptx_type.startswith("f")


def bits_type(ptx_type):
    """The type in which a value is moved without being looked at."""
    return f"b{n_bits(ptx_type)}" if is_float(ptx_type) else ptx_type


def parts(operand):
    """The registers of a vector such as {%r1, %r2}, or the operand alone."""
    return split_operands(operand.strip("{}()"))


def raw(operand):
    """An operand's bits: those of a register or a literal, or the address of a variable."""
    if operand.startswith("!"):
        return f"!{raw(operand[1:])}"
    if operand in SPECIAL_REGISTERS:
        return SPECIAL_REGISTERS[operand]
    if match := FLOAT_LITERAL.fullmatch(operand):
        return f"0x{match[1]}ull"
    if match := INTEGER_LITERAL.fullmatch(operand):
        return f"({match[1]}ull)"
    if "+" in operand:
        base, offset = operand.split("+", 1)
        return f"({raw(base.strip())} + {raw(offset.strip())})"
    return c_name(operand)


def read(operand, ptx_type, flushes=False):
    """An operand's value. With `flushes`, a float32 subnormal counts as zero."""
    if not is_float(ptx_type):
        return f"(({c_type(ptx_type)}){raw(operand)})"
    value = f"as_{ptx_type}({raw(operand)})"
    return f"flush({value})" if flushes and ptx_type == "f32" else value


def write(operand, ptx_type, value, flushes=False):
    """A statement that puts a value in a register. A signed value is extended to fill a wider one."""
    if operand == DISCARDED:
        return ""
    if ptx_type == "pred":
        return f"{raw(operand)} = ({value}) & 1;"
    if not is_float(ptx_type):
        return f"{raw(operand)} = ({c_type(ptx_type)})({value});"
    if flushes and ptx_type == "f32":
        value = f"flush({value})"
    return f"{raw(operand)} = bits_of_{ptx_type}({value});"
