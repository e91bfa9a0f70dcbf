"""Keeping all 64 bits of integers that may be labels.

NumPy makes floats of integers that meet a float, a missing value, or integers of the other signedness. That rounds
those above 2⁵³, so these functions fall back to arrays of Python objects for them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray

FLOAT_INTEGER_LIMIT = 2**53  # Below this, every whole number is a float64.


def may_be_rounded(values: HostArray) -> bool:
    """Whether these are floats, of which some are large enough to have been other integers."""
    if values.dtype != np.float64:
        return False
    magnitudes = np.abs(values)
    return bool(((magnitudes >= FLOAT_INTEGER_LIMIT) & (magnitudes < np.inf)).any())


def exact_array(values: Sequence[Any]) -> HostArray:
    """An array of a list of values, or of a list of rows."""
    array = np.asarray(values)
    if not may_be_rounded(array):
        return array
    objects = np.asarray(values, object)
    has_integers = any(isinstance(value, int | np.integer) for value in objects.flat)
    return objects if has_integers else array


def concatenate_exactly(parts: Sequence[HostArray]) -> HostArray:
    joined = np.concatenate(parts)
    has_integers = any(part.dtype.kind in "iu" for part in parts)
    if has_integers and may_be_rounded(joined):
        return np.concatenate(parts, dtype=object)
    return joined
