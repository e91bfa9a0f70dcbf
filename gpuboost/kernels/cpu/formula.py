"""A traced program as LLVM instructions. Going through Python text would let Numba promote the types."""

import json
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuboost.exact.expression import Step
from gpuboost.kernels.protocol import PAIR_INPUTS, ROW_INPUTS

FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
INSTRUCTIONS = {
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


def emit_step(builder: Any, step: Step, operands: list[Any]) -> Any:
    if step.operation in INSTRUCTIONS:
        return getattr(builder, INSTRUCTIONS[step.operation])(*operands)
    if step.operation in COMPARISONS:
        return builder.fcmp_ordered(COMPARISONS[step.operation], *operands)
    if step.operation == "not_equal":
        return builder.fcmp_unordered("!=", *operands)
    number, layout = FLOATS[step.dtype], np.finfo(step.dtype)
    if step.operation == "constant":
        return number(float.fromhex(step.literal))
    if step.operation in FUNCTIONS:
        return builder.call(builder.module.declare_intrinsic(FUNCTIONS[step.operation], [number]), operands)
    if step.operation == "astype":
        return (builder.fpext if step.dtype == "float64" else builder.fptrunc)(operands[0], number)
    word = ir.IntType(layout.bits)
    bias, fraction_bits = word(layout.maxexp - 1), word(layout.nmant)
    if step.operation == "exponent":
        return builder.sitofp(
            builder.sub(builder.lshr(builder.bitcast(operands[0], word), fraction_bits), bias), number
        )
    # power_of_two. Adding 1.5 * 2**fraction_bits leaves a whole number in the low bits, and is safe for NaN.
    whole = builder.bitcast(builder.fadd(operands[0], number(1.5 * 2.0**layout.nmant)), word)
    return builder.bitcast(builder.shl(builder.add(whole, bias), fraction_bits), number)


@intrinsic(prefer_literal=True)
def evaluate(_: Any, text: Any, inputs: Any) -> Any:
    """The float32 results of a program, given as JSON so that it can key the cache, on ROW_INPUTS or PAIR_INPUTS."""
    input_types = PAIR_INPUTS if len(inputs) == len(PAIR_INPUTS) else ROW_INPUTS
    steps, results = json.loads(text.literal_value)
    result_type = types.UniTuple(types.float32, len(results))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values: list[Any] = []
        for step in map(Step._make, steps):
            if step.operation == "input":
                values.append(builder.extract_value(arguments[1], list(input_types).index(step.literal)))
            else:
                values.append(emit_step(builder, step, [values[each] for each in step.operands]))
        return context.make_tuple(builder, result_type, [values[each] for each in results])

    return result_type(text, types.Tuple([getattr(types, dtype) for dtype in input_types.values()])), emit
