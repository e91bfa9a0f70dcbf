"""The functions that a user's loss may call.

Each takes traced values, which are a loss's `y` and `score` and whatever is computed from them, or Python numbers. It
returns a traced float64 value. None takes an array: a loss is written for one row.
"""

import math

from gpuboost.exact import functions, values
from gpuboost.exact.values import Value, as_value

# The range of arguments that `functions.log` can take in float64, in round numbers.
SMALLEST_LOG_ARGUMENT = 1e-307
LARGEST_LOG_ARGUMENT = 1e307


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """Choose between two values, row by row. In a loss, this takes the place of Python's `if`.

    Both values are computed for every row. An infinity or NaN in the one that is not chosen does no harm.

    Parameters
    ----------
    condition : traced condition
        A comparison that involves a traced value, such as ``score > y``. Join several with ``&`` and ``|``, each in
        parentheses.
    yes : traced value or float
        The result where the condition holds.
    no : traced value or float
        The result elsewhere.

    Returns
    -------
    traced value
        `yes` or `no`.

    Examples
    --------
    A squared error in which predicting too little costs three times as much:

    >>> from gpuboost import losses
    >>> class Asymmetric(losses.Loss):
    ...     def value(self, y, score):
    ...         return losses.where(score < y, 3, 1) * (score - y) ** 2 / 2
    ...
    ...     def derivatives(self, y, score):
    ...         cost = losses.where(score < y, 3, 1)
    ...         return cost * (score - y), cost
    """
    return values.where(condition, yes, no)


def exp(x: Value | float) -> Value:
    """The exponential function, for use in a loss. Unlike NumPy's, it gives the same bits on every device.

    Parameters
    ----------
    x : traced value or float
        The exponent. It is clipped to ±700, so the result is never zero or infinite.

    Returns
    -------
    traced value
        e to the power of `x`.

    Notes
    -----
    ``**`` takes only whole powers from 1 to 16. For any other power `p` of a positive `x`, write ``exp(p * log(x))``.
    """
    return functions.exp(as_value(x, "float64"))


def log(x: Value | float) -> Value:
    """The natural logarithm, for use in a loss. Unlike NumPy's, it gives the same bits on every device.

    Parameters
    ----------
    x : traced value or float
        The argument. If positive, it is clipped to the range from 1e-307 to 1e307.

    Returns
    -------
    traced value
        The logarithm of `x`. It is minus infinity at zero, and NaN below.

    Notes
    -----
    Where `y` may be zero, ``y * log(y)`` is NaN. Write ``where(y > 0, y * log(y), 0)``.
    """
    x = as_value(x, "float64")
    clipped = where(x > SMALLEST_LOG_ARGUMENT, minimum(x, LARGEST_LOG_ARGUMENT), SMALLEST_LOG_ARGUMENT)
    if_not_positive = where(x == 0, -math.inf, math.nan)
    return where(x > 0, functions.log(clipped), if_not_positive)


def sqrt(x: Value | float) -> Value:
    """The square root, for use in a loss. It takes the place of ``x ** 0.5``.

    Parameters
    ----------
    x : traced value or float
        The argument.

    Returns
    -------
    traced value
        The correctly rounded square root of `x`. It is NaN below zero.
    """
    return as_value(x, "float64").sqrt()


def minimum(a: Value | float, b: Value | float) -> Value:
    """The smaller of two values, row by row. In a loss, this takes the place of Python's `min`.

    Parameters
    ----------
    a, b : traced value or float
        The values to compare.

    Returns
    -------
    traced value
        `b` where it is less than `a`, and `a` elsewhere. So if either is NaN, the result is `a`.
    """
    return where(as_value(b, "float64") < a, b, a)


def maximum(a: Value | float, b: Value | float) -> Value:
    """The larger of two values, row by row. In a loss, this takes the place of Python's `max`.

    Parameters
    ----------
    a, b : traced value or float
        The values to compare.

    Returns
    -------
    traced value
        `b` where it is greater than `a`, and `a` elsewhere. So if either is NaN, the result is `a`.
    """
    return where(as_value(b, "float64") > a, b, a)
