"""A traced program, such as a loss's gradient, as LLVM instructions within compiled code.

Going through Python text would let Numba promote the types, and so change the rounding.
"""

import json

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from gpuboost.exact.program import Program, Step
from gpuboost.kernels.cpu.intrinsics import Arguments, Definition
from gpuboost.kernels.llvm.steps import emit_step


def program_text(program: Program) -> str:
    """The form in which `evaluate` takes a program. Numba can treat text as a constant, and key its cache with it."""
    return json.dumps([program.steps, program.results])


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
