"""A formula traced once into a typed program, which each kernel set runs in its own way.

Only correctly rounded operations exist here, so every translation of a program gives the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from gpuboost.exact import Array, Namespace


@dataclass(frozen=True, eq=False)
class Value:
    """One number of a formula. Python numbers take the type of the value that they meet."""

    operation: str
    dtype: str
    operands: tuple[Value, ...] = ()
    literal: str = ""  # an input's name, or a constant in hexadecimal

    def _apply(self, operation: str, *operands: Value | float, dtype: str | None = None) -> Value:
        return Value(operation, dtype or self.dtype, tuple(lift(each, self.dtype) for each in operands))

    def __add__(self, other: Value | float) -> Value:
        return self._apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self._apply("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return self._apply("subtract", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self._apply("multiply", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self._apply("divide", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self._apply("negative", self)

    def __abs__(self) -> Value:
        return self._apply("abs", self)

    def __lt__(self, other: Value | float) -> Value:
        return self._apply("less", self, other, dtype="bool")

    def __gt__(self, other: Value | float) -> Value:
        return self._apply("less", other, self, dtype="bool")

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth value: use where(condition, a, b).")

    def equals(self, other: Value | float) -> Value:
        return self._apply("equal", self, other, dtype="bool")

    def astype(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self._apply("astype", self, dtype=dtype)

    def round(self) -> Value:
        """The nearest whole number, ties to even."""
        return self._apply("round", self)

    def power_of_two(self) -> Value:
        """2 to the power of this whole number, which must give a normal float."""
        return self._apply("power_of_two", self)

    def exponent(self) -> Value:
        """The floor of log2 of this positive, normal float."""
        return self._apply("exponent", self)


def variable(name: str, dtype: str) -> Value:
    return Value("input", dtype, literal=name)


def lift(number: Value | float, dtype: str) -> Value:
    if not isinstance(number, Value):
        return Value("constant", dtype, literal=float(np.dtype(dtype).type(number)).hex())
    if number.dtype != dtype:
        raise TypeError(f"A formula mixes {number.dtype} and {dtype}: convert one with astype.")
    return number


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """Choose by row. Between two Python numbers the result is float32."""
    dtype = next((each.dtype for each in (yes, no) if isinstance(each, Value)), "float32")
    return Value("where", dtype, (lift(condition, "bool"), lift(yes, dtype), lift(no, dtype)))


class Step(NamedTuple):
    operation: str  # the array API's name for it, where it has one
    dtype: str
    operands: tuple[int, ...]  # positions of earlier steps
    literal: str


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]


def trace(results: Sequence[Value]) -> Program:
    """Flatten formulas into one program, in which equal parts are computed once."""
    positions: dict[Step, int] = {}
    visited: dict[Value, int] = {}

    def visit(value: Value) -> int:
        if value not in visited:
            step = Step(value.operation, value.dtype, tuple(map(visit, value.operands)), value.literal)
            visited[value] = positions.setdefault(step, len(positions))
        return visited[value]

    result_positions = tuple(map(visit, results))
    return Program(tuple(positions), result_positions)


def run(program: Program, inputs: Mapping[str, Array]) -> list[Array]:
    """Run a program on arrays that broadcast together. This defines what each operation means."""
    like = next(iter(inputs.values()))
    xp, place = array_namespace(like), device(like)
    last_use = {operand: index for index, step in enumerate(program.steps) for operand in step.operands}
    values: dict[int, Array] = {}
    with np.errstate(all="ignore"):  # a non-finite result is reported by whoever sums it
        for index, step in enumerate(program.steps):
            if step.operation == "input":
                values[index] = inputs[step.literal]
            else:
                values[index] = _run_step(xp, place, step, [values[each] for each in step.operands])
            for operand in set(step.operands):
                if last_use[operand] == index and operand not in program.results:
                    del values[operand]
    return [values[each] for each in program.results]


def _run_step(xp: Namespace, place: object, step: Step, operands: list[Array]) -> Array:
    dtype = getattr(xp, step.dtype)
    if step.operation == "constant":
        return xp.asarray(float.fromhex(step.literal), dtype=dtype, device=place)
    if step.operation == "astype":
        return xp.astype(operands[0], dtype)
    if step.operation not in ("power_of_two", "exponent"):
        return getattr(xp, step.operation)(*operands)
    # The standard cannot reach a float's bits, so both go through a table of the normal powers of two.
    lowest, limit = np.finfo(step.dtype).minexp, np.finfo(step.dtype).maxexp
    powers = xp.asarray(np.ldexp(1.0, np.arange(lowest, limit)), dtype=dtype, device=place)
    flat = xp.reshape(operands[0], (-1,))
    if step.operation == "exponent":
        result = xp.astype(xp.searchsorted(powers, flat, side="right") + (lowest - 1), dtype)
    else:
        result = xp.take(powers, xp.astype(xp.where(xp.isnan(flat), 0.0, flat), xp.int64) - lowest)
    return xp.reshape(result, operands[0].shape)
