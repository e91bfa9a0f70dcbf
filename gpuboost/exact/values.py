"""Traced values: stand-ins for numbers, which record the arithmetic that is done on them.

A formula is an ordinary Python function. Called on a `Value`, it computes nothing, and returns another `Value` that
holds the last operation and its operands. `program.trace` flattens that graph for the kernel sets.

Only operations that IEEE 754 rounds correctly exist here, so every device gets the same bits from a formula. All else
raises a TypeError while the formula is traced. The types are "float32", "float64" and "bool", and none is ever
converted silently.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

HIGHEST_POWER = 16  # `x ** n` is written out as n − 1 multiplications.
EXACT_UFUNCS = ("add", "subtract", "multiply", "divide")


@dataclass(frozen=True, eq=False)
class Value:
    """One number of a formula. A Python number takes the type of the value that it meets."""

    operation: str  # "input", "constant", or what is done to the operands
    dtype: str
    operands: tuple[Value, ...] = ()
    literal: str = ""  # an input's name, or a constant in hexadecimal, which keeps all its bits

    def _apply(self, operation: str, *operands: Value | float, result_dtype: str | None = None) -> Value:
        """Record an operation on operands of this value's type. By default the result has that type too."""
        if self.dtype == "bool":
            raise TypeError("A comparison is no number: use where(condition, 1.0, 0.0).")
        if result_dtype is None:
            result_dtype = self.dtype
        traced_operands = tuple(as_value(operand, self.dtype) for operand in operands)
        return Value(operation, result_dtype, traced_operands)

    # Arithmetic.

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
        if not isinstance(power, int) or not 1 <= power <= HIGHEST_POWER:
            raise inexact_error(f"** {power!r}")
        product = self
        for _ in range(power - 1):
            product = product * self
        return product

    # Conditions. "Greater" is "less" with its operands swapped, which leaves the kernels two operations fewer.

    def __lt__(self, other: Value | float) -> Value:
        return self._apply("less", self, other, result_dtype="bool")

    def __gt__(self, other: Value | float) -> Value:
        return self._apply("less", other, self, result_dtype="bool")

    def __le__(self, other: Value | float) -> Value:
        return self._apply("less_equal", self, other, result_dtype="bool")

    def __ge__(self, other: Value | float) -> Value:
        return self._apply("less_equal", other, self, result_dtype="bool")

    def __eq__(self, other: Value | float) -> Value:  # type: ignore[override]
        return self._apply("equal", self, other, result_dtype="bool")

    def __ne__(self, other: Value | float) -> Value:  # type: ignore[override]
        return self._apply("not_equal", self, other, result_dtype="bool")

    def __and__(self, other: Value) -> Value:
        return Value("logical_and", "bool", (as_value(self, "bool"), as_value(other, "bool")))

    def __or__(self, other: Value) -> Value:
        return Value("logical_or", "bool", (as_value(self, "bool"), as_value(other, "bool")))

    # Python and NumPy call these when a formula leaves the traced operations.

    def __bool__(self) -> bool:
        raise inexact_error("Python's if, and, or, min or max")

    def __float__(self) -> float:
        raise inexact_error("float(), as the math module calls it,")

    def __array_ufunc__(self, ufunc: np.ufunc, _method: str, *operands: Value | float, **_options: object) -> Value:
        # NumPy turns `np.float64(2) * value` into a call of `np.multiply`, so plain arithmetic must pass.
        if ufunc.__name__ in EXACT_UFUNCS:
            return self._apply(ufunc.__name__, *operands)
        raise inexact_error(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Callable[..., object], *_arguments: object) -> NoReturn:
        raise inexact_error(f"numpy.{function.__name__}")

    # Operations that have no operator.

    def sqrt(self) -> Value:
        return self._apply("sqrt", self)

    def astype(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        return self._apply("astype", self, result_dtype=dtype)

    def round(self) -> Value:
        """The nearest whole number, ties to even."""
        return self._apply("round", self)

    def power_of_two(self) -> Value:
        """2 to the power of this whole number, which must give a normal float."""
        return self._apply("power_of_two", self)

    def exponent(self) -> Value:
        """The floor of log2 of this positive, normal float."""
        return self._apply("exponent", self)


def inexact_error(operation: str) -> TypeError:
    """The error for an operation that a formula may not use."""
    return TypeError(
        f"{operation} cannot be used in a loss, which must round alike on every device. Use +, -, *, /, abs, whole "
        "powers, comparisons, and exp, log, sqrt, where, minimum and maximum from gpuboost.losses."
    )


def variable(name: str, dtype: str) -> Value:
    """An input of a formula, which is supplied under this name when the program runs."""
    return Value("input", dtype, literal=name)


def as_value(number: Value | float, dtype: str) -> Value:
    """A Python number as a constant, rounded to `dtype`. A traced value must have that type already."""
    if isinstance(number, Value):
        if number.dtype != dtype:
            raise TypeError(f"A formula mixes {number.dtype} and {dtype}: convert one with astype.")
        return number
    if dtype == "bool":
        raise TypeError("A condition must compare a traced value.")
    rounded = float(np.dtype(dtype).type(number))
    return Value("constant", dtype, literal=rounded.hex())


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """`yes` where the condition holds, else `no`. Between two Python numbers the result is float64."""
    if isinstance(yes, Value):
        dtype = yes.dtype
    elif isinstance(no, Value):
        dtype = no.dtype
    else:
        dtype = "float64"
    return Value("where", dtype, (as_value(condition, "bool"), as_value(yes, dtype), as_value(no, dtype)))


def clip_magnitude(value: Value, bound: Value | float) -> Value:
    """The value clipped to the range from −bound to bound. NaN stays."""
    raised = where(value < -bound, -bound, value)
    return where(value > bound, bound, raised)
