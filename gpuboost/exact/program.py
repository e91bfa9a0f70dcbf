"""Programs: traced formulas as a flat list of typed steps.

A program is plain, hashable data, and each kernel set runs it in its own way: `interpreter` on arrays,
`kernels/llvm/steps.py` as LLVM instructions, and `kernels/cuda/source.py` as a C++ function. `(x + 1) * (x + 1)` is

    0: input x
    1: constant 1
    2: add, of steps 0 and 1
    3: multiply, of steps 2 and 2

with step 3 as its result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuboost.exact.values import Value


class Step(NamedTuple):
    operation: str  # the array API's name for it, where it has one
    dtype: str  # of its result
    operands: tuple[int, ...]  # positions of earlier steps
    literal: str  # an input's name, or a constant in hexadecimal


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # positions of steps


def trace(results: Sequence[Value]) -> Program:
    """Flatten formulas into one program, in which equal parts are computed once.

    So a loss's value and derivatives may each spell out a term that they share, at no cost.
    """
    position_of_step: dict[Step, int] = {}
    # A value that is used many times is walked once. Its key is its identity, since `==` on values is traced.
    position_of_value: dict[int, int] = {}

    def add_steps(value: Value) -> int:
        """Append the steps that the value still lacks, operands first, and return the position of its own."""
        if id(value) not in position_of_value:
            operands = tuple(map(add_steps, value.operands))
            step = Step(value.operation, value.dtype, operands, value.literal)
            if step not in position_of_step:
                position_of_step[step] = len(position_of_step)
            position_of_value[id(value)] = position_of_step[step]
        return position_of_value[id(value)]

    result_positions = tuple(map(add_steps, results))
    return Program(steps=tuple(position_of_step), results=result_positions)
