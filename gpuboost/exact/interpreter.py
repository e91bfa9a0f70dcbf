"""Running a program on arrays of any array-API library, one array operation for each step.

This defines what each operation means: the compiled CPU and CUDA translations must give the same bits.
"""

import operator
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from gpuboost.array_types import Array, HostArray, Namespace
from gpuboost.exact.program import Program, Step

BLOCK_CELLS = 1 << 14  # A few temporaries of this size fit in a core's cache.

# An operation is the array API's function of the same name, except for two groups. The first need the step's type.
TYPED_OPERATIONS = ("constant", "astype", "power_of_two", "exponent")
# The second are operators, because torch's functions refuse a Python number as their first argument.
OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
}


class ScheduledStep(NamedTuple):
    step: Step
    python_number: float | None  # the step's value, if it is a constant that need not be an array
    last_uses: list[int]  # the earlier steps whose arrays can be freed after this one


def run(program: Program, inputs: Mapping[str, Array]) -> list[Array]:
    """Run a program on arrays that broadcast together, and return an array for each of its results.

    A result has the shape of the inputs that it depends on, so a constant one has no dimensions.
    """
    first_input = next(iter(inputs.values()))
    xp = array_namespace(first_input)
    input_device = device(first_input)
    values: list[Array] = []
    with np.errstate(all="ignore"):  # A non-finite result is reported by whoever sums it.
        for step, python_number, last_uses in _schedule(program):
            if python_number is not None:
                values.append(python_number)
            elif step.operation == "input":
                values.append(inputs[step.literal])
            else:
                operands = [values[position] for position in step.operands]
                if step.operation in TYPED_OPERATIONS:
                    values.append(_run_typed_step(xp, input_device, step, operands))
                elif step.operation in OPERATORS:
                    values.append(OPERATORS[step.operation](*operands))
                else:
                    values.append(getattr(xp, step.operation)(*operands))
                operands.clear()  # The list would keep alive the arrays that are freed below.
            for position in last_uses:
                values[position] = None
    return [values[position] for position in program.results]


def run_in_blocks(program: Program, inputs: Mapping[str, Array]) -> list[Array]:
    """`run`, but faster on long NumPy arrays, since a block's temporaries stay in the cache.

    Blocks are cut along the first axis, which each input has either in full or with length 1.
    """
    longest = max(inputs.values(), key=lambda array: array.shape[0])
    if not isinstance(longest, np.ndarray) or longest.size <= BLOCK_CELLS:
        return run(program, inputs)

    n_rows = len(longest)
    rows_per_block = max(BLOCK_CELLS * n_rows // longest.size, 1)
    blocks_by_result: list[list[HostArray]] = [[] for _ in program.results]
    for start in range(0, n_rows, rows_per_block):
        rows = slice(start, start + rows_per_block)
        block_inputs = {name: array[rows] if len(array) > 1 else array for name, array in inputs.items()}
        block_shape = longest[rows].shape
        for blocks, result in zip(blocks_by_result, run(program, block_inputs), strict=True):
            blocks.append(np.broadcast_to(result, block_shape))
    return [np.concatenate(blocks) for blocks in blocks_by_result]


def floor_log2(values: Array, dtype: str) -> Array:
    """The exponent of each positive normal float, exactly, as a float of the same type.

    A library's log2 may be off in its last bit, so it only finds the nearest power of two. The floor is that power's
    exponent, or one less if the value lies below the power.
    """
    xp = array_namespace(values)
    limits = np.finfo(dtype)
    with np.errstate(all="ignore"):
        nearest = xp.round(xp.log2(values))
    # Unlike `clip`, these two also bring NaN into the table's range.
    nearest = xp.where(nearest > limits.minexp, nearest, float(limits.minexp))
    nearest = xp.where(nearest < limits.maxexp, nearest, float(limits.maxexp - 1))
    is_below_power = values < _powers_of_two(nearest, dtype)
    return nearest - xp.astype(is_below_power, values.dtype)


@cache
def _schedule(program: Program) -> list[ScheduledStep]:
    """What `run` needs to know about each step, worked out once for each program."""
    last_user: dict[int, int] = {}
    for position, step in enumerate(program.steps):
        for operand in step.operands:
            last_user[operand] = position
    for result in program.results:
        last_user.pop(result, None)

    python_numbers = _python_numbers(program)
    schedule = []
    for position, step in enumerate(program.steps):
        last_uses = [operand for operand in set(step.operands) if last_user.get(operand) == position]
        schedule.append(ScheduledStep(step, python_numbers.get(position), last_uses))
    return schedule


def _python_numbers(program: Program) -> dict[int, float]:
    """The constants that may stay Python numbers, by position. That saves putting each of them on the device."""
    constants = {position for position, step in enumerate(program.steps) if step.operation == "constant"}
    must_be_arrays = set(program.results)
    for step in program.steps:
        numeric_operands = step.operands[1:] if step.operation == "where" else step.operands
        # A Python number takes its type from an array beside it, so a step needs at least one.
        has_only_constants = constants.issuperset(numeric_operands)
        # Some libraries divide by a Python number through its reciprocal, which rounds twice.
        is_division = step.operation == "divide"
        if has_only_constants or is_division:
            must_be_arrays.update(step.operands)
    return {position: float.fromhex(program.steps[position].literal) for position in constants - must_be_arrays}


def _run_typed_step(xp: Namespace, input_device: object, step: Step, operands: list[Array]) -> Array:
    """The value of a step whose operation is one of TYPED_OPERATIONS."""
    dtype = getattr(xp, step.dtype)
    if step.operation == "constant":
        return xp.asarray(float.fromhex(step.literal), dtype=dtype, device=input_device)
    (operand,) = operands
    if step.operation == "astype":
        return xp.astype(operand, dtype)
    if step.operation == "exponent":
        return floor_log2(operand, step.dtype)
    # NaN cannot index a table. Any power will do for it, since exp and log multiply that power by NaN.
    exponents = xp.where(xp.isnan(operand), 0.0, operand)
    return _powers_of_two(exponents, step.dtype)


def _powers_of_two(exponents: Array, dtype: str) -> Array:
    """2 to the power of each whole number. The array API cannot reach a float's bits, so this reads a table."""
    xp = array_namespace(exponents)
    table = xp.asarray(_normal_powers_of_two(dtype), device=device(exponents))
    indices = xp.astype(xp.reshape(exponents, (-1,)), xp.int64) - np.finfo(dtype).minexp
    return xp.reshape(xp.take(table, indices), exponents.shape)


@cache
def _normal_powers_of_two(dtype: str) -> HostArray:
    limits = np.finfo(dtype)
    return np.ldexp(1.0, np.arange(limits.minexp, limits.maxexp)).astype(dtype)
