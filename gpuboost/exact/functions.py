"""exp and log as traced formulas, since the libraries' own differ between processors in their last bits.

Each takes a whole power of two out of the problem, which is exact, and covers the short range that is left with a
series in +, −, × and ÷. Both are within four roundings of the true value, in float32 and in float64.
"""

from collections.abc import Sequence
from math import factorial, sqrt
from typing import NamedTuple

from gpuboost.exact.values import Value, as_value, clip_magnitude

LN_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634  # 1 / ln 2


class Precision(NamedTuple):
    """The constants of exp and log for one type of float."""

    largest_argument: float  # of exp. Its results stay normal, since GPUs flush float32 subnormals to zero.
    # ln 2 is the sum of these two. The first has so few bits that its product with any exponent is exact.
    ln2_high: float
    ln2_low: float
    # With this many terms, the rest of each series is smaller than a rounding error.
    n_exp_terms: int
    n_log_terms: int


PRECISIONS = {
    "float32": Precision(
        largest_argument=80.0, ln2_high=0.693359375, ln2_low=-2.1219444005469057e-4, n_exp_terms=8, n_log_terms=5
    ),
    "float64": Precision(
        largest_argument=700.0,
        ln2_high=0.6931471803691238,
        ln2_low=1.9082149292705877e-10,
        n_exp_terms=14,
        n_log_terms=11,
    ),
}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The sum of coefficients[k] × x**k, by Horner's rule."""
    total = as_value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Value) -> Value:
    """e to the x, with x clipped to ±80 in float32 and ±700 in float64.

    Write x = n ln 2 + r, where n is the whole number nearest to x / ln 2, so that |r| is at most 0.35. Then

        exp(x) = 2**n × exp(r) = 2**n × (1 + r + r**2 / 2! + r**3 / 3! + ...).
    """
    precision = PRECISIONS[x.dtype]
    x = clip_magnitude(x, precision.largest_argument)
    exponent = (x * LOG2_E).round()
    # The first subtraction cancels the leading bits without any error, and the second then corrects the rest.
    remainder = (x - exponent * precision.ln2_high) - exponent * precision.ln2_low
    coefficients = [1 / factorial(k) for k in range(precision.n_exp_terms)]
    return polynomial(remainder, coefficients) * exponent.power_of_two()


def log(x: Value) -> Value:
    """The natural logarithm of a positive, normal x that is below a quarter of the largest float.

    Write x = 2**n × m, with m between 1 / sqrt(2) and sqrt(2), and let s = (m − 1) / (m + 1), so that |s| is at most
    0.18. Then m = (1 + s) / (1 − s), and

        log(x) = n ln 2 + log(m) = n ln 2 + 2 (s + s**3 / 3 + s**5 / 5 + ...).

    The upper limit on x keeps 2**−n a normal float.
    """
    precision = PRECISIONS[x.dtype]
    exponent = (x * sqrt(2)).exponent()
    mantissa = x * (-exponent).power_of_two()
    ratio = (mantissa - 1) / (mantissa + 1)
    coefficients = [2 / (2 * k + 1) for k in range(precision.n_log_terms)]
    log_mantissa = ratio * polynomial(ratio * ratio, coefficients)
    # The two small parts are added first, so that only the last addition rounds at the size of the result.
    return exponent * precision.ln2_high + (log_mantissa + exponent * precision.ln2_low)


def log1p(x: Value) -> Value:
    """log(1 + x), accurate even where 1 + x rounds to 1.

    If 1 + x rounds to u and so loses d, then log(u + d) is log(u) + d / u to within a rounding error.
    """
    rounded = x + 1
    lost = x - (rounded - 1)
    return log(rounded) + lost / rounded
