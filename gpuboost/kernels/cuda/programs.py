"""A loss's traced program as a C++ function. `exact/interpreter.py` defines what each operation means.

Each step becomes one constant, `v0`, `v1` and so on, so the compiler keeps the order and the precision of every step.
"""

from gpuboost.exact.program import Program, Step
from gpuboost.kernels.cuda.declarations import type_name

# {0}, {1} and {2} are a step's operands.
SPELLINGS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "equal": "{0} == {1}",
    "where": "{0} ? {1} : {2}",
    "astype": "{0}",  # The type of the step's constant converts it.
    "input": "inputs.{literal}",
    "constant": "{literal}",
}
SPELLINGS_BY_DTYPE = {
    "abs": {"float32": "fabsf({0})", "float64": "fabs({0})"},
    "sqrt": {"float32": "sqrtf({0})", "float64": "sqrt({0})"},
    "round": {"float32": "rintf({0})", "float64": "rint({0})"},
    # These two write and read a float's exponent field, which has a bias and lies above the fraction's bits.
    "power_of_two": {
        "float32": "__int_as_float((u32)(__float2int_rn({0}) + 127) << 23)",
        "float64": "__longlong_as_double((u64)(__double2int_rn({0}) + 1023) << 52)",
    },
    "exponent": {
        "float32": "(int)(__float_as_uint({0}) >> 23) - 127",
        "float64": "(int)((u64)__double_as_longlong({0}) >> 52) - 1023",
    },
}
# C++ reads Python's hexadecimal floats, but has no literals for these.
NON_FINITE_LITERALS = {
    "inf": "__int_as_float(0x7f800000)",
    "-inf": "__int_as_float(0xff800000)",
    "nan": "__int_as_float(0x7fc00000)",
}


def spell_step(step: Step) -> str:
    if step.operation in SPELLINGS_BY_DTYPE:
        spelling = SPELLINGS_BY_DTYPE[step.operation][step.dtype]
    else:
        spelling = SPELLINGS[step.operation]
    operands = [f"v{position}" for position in step.operands]
    literal = NON_FINITE_LITERALS.get(step.literal, step.literal)
    return spelling.format(*operands, literal=literal)


def define_function(name: str, program: Program) -> str:
    """A device function `name(inputs, results)`. `inputs` is any struct with the fields that the program reads."""
    lines = [
        "template <class Inputs, class Result>",
        f"__device__ inline void {name}(const Inputs& inputs, Result* results) {{",
    ]
    for position, step in enumerate(program.steps):
        lines.append(f"  const {type_name(step.dtype)} v{position} = {spell_step(step)};")
    for index, position in enumerate(program.results):
        lines.append(f"  results[{index}] = v{position};")
    lines.append("}")
    return "\n".join(lines)
