"""A traced program, such as a loss's gradient, as LLVM instructions within compiled code.

Each step of the program becomes the instruction of the same precision. Going through Python text would let Numba
promote the types, and so change the rounding. `exact/interpreter.py` defines what the steps mean.
"""

import json

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from gpuboost.exact.program import Program, Step
from gpuboost.kernels.cpu.intrinsics import Arguments, Definition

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


def program_text(program: Program) -> str:
    """The form in which `evaluate` takes a program. Numba can treat text as a constant, and key its cache with it."""
    return json.dumps([program.steps, program.results])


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


@intrinsic(prefer_literal=True)
def evaluate(_: Context, text: types.StringLiteral, inputs_type: types.BaseNamedTuple) -> Definition:
    """`evaluate(text, inputs)` is the tuple of a program's float32 results.

    `text` is a constant from `program_text`. `inputs` is a named tuple, with a field for each input that the program
    reads.
    """
    steps, results = json.loads(text.literal_value)
    result_type = types.UniTuple(types.float32, len(results))

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        inputs = arguments[1]
        values: list[ir.Value] = []
        for step in map(Step._make, steps):
            if step.operation == "input":
                field = inputs_type.fields.index(step.literal)
                given = builder.extract_value(inputs, field)
                value = context.cast(builder, given, inputs_type[field], getattr(types, step.dtype))
            else:
                value = emit_step(builder, step, [values[operand] for operand in step.operands])
            values.append(value)
        return context.make_tuple(builder, result_type, [values[result] for result in results])

    return result_type(text, inputs_type), emit
