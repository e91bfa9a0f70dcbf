"""A formula traced once into a typed program, which each kernel set runs in its own way.

Only correctly rounded operations exist here, so every translation of a program gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np
from array_api_compat import array_namespace, device

from gpuboost.array_types import Array, HostArray, Namespace

BLOCK_CELLS = 1 << 14


@dataclass(frozen=True, eq=False)
class Value:
    """One number of a formula. Python numbers take the type of the value that they meet."""

    operation: str
    dtype: str
    operands: tuple[Value, ...] = ()
    literal: str = ""  # an input's name, or a constant in hexadecimal

    def _apply(self, operation: str, *operands: Value | float, dtype: str | None = None) -> Value:
        if self.dtype == "bool":
            raise TypeError("A comparison is no number: use where(condition, 1.0, 0.0).")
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

    def __pow__(self, power: int) -> Value:
        if not isinstance(power, int) or not 1 <= power <= 16:
            raise inexact(f"** {power!r}")
        return self if power == 1 else self ** (power - 1) * self

    def __lt__(self, other: Value | float) -> Value:
        return self._apply("less", self, other, dtype="bool")

    def __gt__(self, other: Value | float) -> Value:
        return self._apply("less", other, self, dtype="bool")

    def __le__(self, other: Value | float) -> Value:
        return self._apply("less_equal", self, other, dtype="bool")

    def __ge__(self, other: Value | float) -> Value:
        return self._apply("less_equal", other, self, dtype="bool")

    def __eq__(self, other: Value | float) -> Value:  # type: ignore[override]
        return self._apply("equal", self, other, dtype="bool")

    def __ne__(self, other: Value | float) -> Value:  # type: ignore[override]
        return self._apply("not_equal", self, other, dtype="bool")

    def __and__(self, other: Value) -> Value:
        return Value("logical_and", "bool", (lift(self, "bool"), lift(other, "bool")))

    def __or__(self, other: Value) -> Value:
        return Value("logical_or", "bool", (lift(self, "bool"), lift(other, "bool")))

    def __bool__(self) -> bool:
        raise inexact("Python's if, and, or, min or max")

    def __float__(self) -> float:
        raise inexact("float(), as the math module calls it,")

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, *operands: Value | float, **__: object) -> Value:
        """NumPy's scalars come here with their operators."""
        if ufunc.__name__ in ("add", "subtract", "multiply", "divide"):
            return self._apply(ufunc.__name__, *operands)
        raise inexact(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Callable[..., object], *_: object) -> NoReturn:
        raise inexact(f"numpy.{function.__name__}")

    def sqrt(self) -> Value:
        return self._apply("sqrt", self)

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


def inexact(what: str) -> TypeError:
    return TypeError(
        f"{what} cannot be used in a loss, which must round alike on every device. Use +, -, *, /, abs, whole "
        "powers, comparisons, and exp, log, sqrt, where, minimum and maximum from gpuboost.losses."
    )


def variable(name: str, dtype: str) -> Value:
    return Value("input", dtype, literal=name)


def lift(number: Value | float, dtype: str) -> Value:
    if not isinstance(number, Value):
        if dtype == "bool":
            raise TypeError("A condition must compare a traced value.")
        return Value("constant", dtype, literal=float(np.dtype(dtype).type(number)).hex())
    if number.dtype != dtype:
        raise TypeError(f"A formula mixes {number.dtype} and {dtype}: convert one with astype.")
    return number


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """Choose by row. Between two Python numbers the result is float64."""
    dtype = next((each.dtype for each in (yes, no) if isinstance(each, Value)), "float64")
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
    visited: dict[int, int] = {}

    def visit(value: Value) -> int:
        if id(value) not in visited:
            step = Step(value.operation, value.dtype, tuple(map(visit, value.operands)), value.literal)
            visited[id(value)] = positions.setdefault(step, len(positions))
        return visited[id(value)]

    result_positions = tuple(map(visit, results))
    return Program(tuple(positions), result_positions)


@cache
def _powers_of_two(dtype: str) -> HostArray:
    """The standard cannot reach a float's bits, so exponents go through this table of the normal powers."""
    return np.ldexp(1.0, np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)).astype(dtype)


def _look_up_powers(exponents: Array, dtype: str) -> Array:
    xp = array_namespace(exponents)
    places = xp.astype(xp.reshape(exponents, (-1,)), xp.int64) - np.finfo(dtype).minexp
    return xp.reshape(xp.take(xp.asarray(_powers_of_two(dtype), device=device(exponents)), places), exponents.shape)


def floor_log2(values: Array, dtype: str) -> Array:
    """Exact for positive normal floats: the library's logarithm only says which power to compare with."""
    xp, limits = array_namespace(values), np.finfo(dtype)
    with np.errstate(all="ignore"):
        nearest = xp.round(xp.log2(values))
    nearest = xp.where(nearest > limits.minexp, nearest, float(limits.minexp))
    nearest = xp.where(nearest < limits.maxexp, nearest, float(limits.maxexp - 1))
    return nearest - xp.astype(values < _look_up_powers(nearest, dtype), values.dtype)


@cache
def _schedule(program: Program) -> list[tuple[Step, float | None, list[int]]]:
    """For each step: its value if a Python number can stand for it, and the values that it is the last to use."""
    last_use = {operand: index for index, step in enumerate(program.steps) for operand in step.operands}
    constants = {index for index, step in enumerate(program.steps) if step.operation == "constant"}
    # Some libraries divide by a Python number through its reciprocal, and two of them would have no type.
    arrays = set(program.results)
    for step in program.steps:
        if step.operation == "divide" or set(step.operands[step.operation == "where" :]) <= constants:
            arrays.update(step.operands)
    return [
        (
            step,
            float.fromhex(step.literal) if index in constants and index not in arrays else None,
            [each for each in set(step.operands) if last_use[each] == index and each not in program.results],
        )
        for index, step in enumerate(program.steps)
    ]


def run(program: Program, inputs: Mapping[str, Array]) -> list[Array]:
    """Run a program on arrays that broadcast together. This defines what each operation means."""
    like = next(iter(inputs.values()))
    xp, place = array_namespace(like), device(like)
    values: list[Array] = []
    with np.errstate(all="ignore"):  # a non-finite result is reported by whoever sums it
        for step, number, spent in _schedule(program):
            if number is not None or step.operation == "input":
                values.append(inputs[step.literal] if number is None else number)
            elif step.operation in ("constant", "astype", "power_of_two", "exponent"):
                values.append(_run_typed(xp, place, step, [values[each] for each in step.operands]))
            else:
                values.append(getattr(xp, step.operation)(*[values[each] for each in step.operands]))
            for each in spent:
                values[each] = None
    return [values[each] for each in program.results]


def run_in_blocks(program: Program, inputs: Mapping[str, Array]) -> list[Array]:
    """The same, but faster on long NumPy arrays, since a block's temporaries stay in the cache."""
    longest = max(inputs.values(), key=lambda each: each.shape[0])
    if not isinstance(longest, np.ndarray) or longest.size <= BLOCK_CELLS:
        return run(program, inputs)
    rows, blocks = max(BLOCK_CELLS * len(longest) // longest.size, 1), []
    for start in range(0, len(longest), rows):
        block = {name: each[start : start + rows] if len(each) > 1 else each for name, each in inputs.items()}
        blocks.append([np.broadcast_to(each, longest[start : start + rows].shape) for each in run(program, block)])
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


def _run_typed(xp: Namespace, place: object, step: Step, operands: list[Array]) -> Array:
    dtype = getattr(xp, step.dtype)
    if step.operation == "constant":
        return xp.asarray(float.fromhex(step.literal), dtype=dtype, device=place)
    if step.operation == "astype":
        return xp.astype(operands[0], dtype)
    if step.operation == "exponent":
        return floor_log2(operands[0], step.dtype)
    return _look_up_powers(xp.where(xp.isnan(operands[0]), 0.0, operands[0]), step.dtype)
