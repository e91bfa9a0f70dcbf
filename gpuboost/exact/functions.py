"""exp and log from +, −, × and ÷ alone: the libraries' own differ between processors."""

from collections.abc import Sequence
from math import factorial, sqrt
from typing import NamedTuple

from gpuboost.exact.expression import Value, lift, where


class Precision(NamedTuple):
    largest_argument: float  # of exp; its results stay normal, since GPUs flush float32 subnormals
    ln2_high: float  # so few bits that its product with any exponent is exact
    ln2_low: float
    exp_terms: int
    log_terms: int


PRECISIONS = {
    "float32": Precision(80.0, 0.693359375, -2.1219444005469057e-4, 8, 5),
    "float64": Precision(700.0, 0.6931471803691238, 1.9082149292705877e-10, 14, 11),
}
LOG2_E = 1.4426950408889634


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = lift(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Value) -> Value:
    """e to the x, with x clipped to ±80 in float32 and ±700 in float64."""
    precision = PRECISIONS[x.dtype]
    bound = precision.largest_argument
    x = where(x > bound, bound, where(x < -bound, -bound, x))
    doublings = (x * LOG2_E).round()
    rest = (x - doublings * precision.ln2_high) - doublings * precision.ln2_low
    return polynomial(rest, [1 / factorial(k) for k in range(precision.exp_terms)]) * doublings.power_of_two()


def log(x: Value) -> Value:
    """The natural logarithm of a positive, normal x that is below a quarter of the largest float."""
    precision = PRECISIONS[x.dtype]
    doublings = (x * sqrt(2)).exponent()
    rest = x * (-doublings).power_of_two()
    ratio = (rest - 1) / (rest + 1)
    series = ratio * polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(precision.log_terms)])
    return doublings * precision.ln2_high + (series + doublings * precision.ln2_low)


def log1p(x: Value) -> Value:
    """log(1 + x), corrected for what rounding 1 + x loses."""
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded
