"""The functions that a user's loss may call. Each takes traced values and Python numbers."""

import math

from gpuboost.exact import functions
from gpuboost.exact.expression import Value, lift, where


def exp(x: Value | float) -> Value:
    """With x clipped to ±700."""
    return functions.exp(lift(x, "float64"))


def log(x: Value | float) -> Value:
    """With a positive x clipped to the range from 1e-307 to 1e307."""
    x = lift(x, "float64")
    inside = where(x > 1e-307, minimum(x, 1e307), 1e-307)
    return where(x > 0, functions.log(inside), where(x == 0, -math.inf, math.nan))


def sqrt(x: Value | float) -> Value:
    return lift(x, "float64").sqrt()


def minimum(a: Value | float, b: Value | float) -> Value:
    return where(lift(b, "float64") < a, b, a)


def maximum(a: Value | float, b: Value | float) -> Value:
    return where(lift(b, "float64") > a, b, a)
