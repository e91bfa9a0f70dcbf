"""The steps of a traced program as LLVM instructions, for these kernels and for Numba's.

Each step becomes the instruction of the same precision. `exact/interpreter.py` defines what the steps mean.
"""

import numpy as np
from llvmlite import ir

from gpuboost.exact.program import Step

FLOAT_TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType()}

# What an operation of a program is called in LLVM.
BUILDER_METHODS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negative": "fneg",
    "where": "select",
    "logical_and": "and_",
    "logical_or": "or_",
}
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
FUNCTIONS = {"abs": "llvm.fabs", "round": "llvm.rint", "sqrt": "llvm.sqrt"}


def emit_exponent(builder: ir.IRBuilder, dtype: str, number: ir.Value) -> ir.Value:
    """The floor of log2 of a positive, normal float, which is its exponent field less the bias."""
    float_format = np.finfo(dtype)
    integer = ir.IntType(float_format.bits)
    bias = integer(float_format.maxexp - 1)
    field = builder.lshr(builder.bitcast(number, integer), integer(float_format.nmant))
    return builder.sitofp(builder.sub(field, bias), FLOAT_TYPES[dtype])


def emit_power_of_two(builder: ir.IRBuilder, dtype: str, exponent: ir.Value) -> ir.Value:
    """2 to the power of a whole float, made by writing its exponent field."""
    float_format = np.finfo(dtype)
    float_type = FLOAT_TYPES[dtype]
    integer = ir.IntType(float_format.bits)
    bias = integer(float_format.maxexp - 1)
    # The last bit of this sum is worth 1, so its low bits hold the exponent as an integer. LLVM's own conversion to an
    # integer is undefined for NaN.
    shifted = builder.fadd(exponent, float_type(1.5 * 2.0**float_format.nmant))
    field = builder.add(builder.bitcast(shifted, integer), bias)
    return builder.bitcast(builder.shl(field, integer(float_format.nmant)), float_type)


def emit_step(builder: ir.IRBuilder, step: Step, operands: list[ir.Value]) -> ir.Value:
    operation = step.operation
    if operation in BUILDER_METHODS:
        return getattr(builder, BUILDER_METHODS[operation])(*operands)
    if operation in COMPARISONS:
        return builder.fcmp_ordered(COMPARISONS[operation], *operands)
    if operation == "not_equal":  # It is the one comparison that holds for NaN.
        return builder.fcmp_unordered("!=", *operands)
    float_type = FLOAT_TYPES[step.dtype]
    if operation == "constant":
        return float_type(float.fromhex(step.literal))
    if operation in FUNCTIONS:
        return builder.call(builder.module.declare_intrinsic(FUNCTIONS[operation], [float_type]), operands)
    if operation == "astype":
        convert = builder.fpext if step.dtype == "float64" else builder.fptrunc
        return convert(operands[0], float_type)
    if operation == "exponent":
        return emit_exponent(builder, step.dtype, operands[0])
    if operation == "power_of_two":
        return emit_power_of_two(builder, step.dtype, operands[0])
    raise NotImplementedError(f"The CPU kernels have no translation of the operation {operation!r}.")
