"""Order statistics of residuals, which no outlier can move far and no order of the rows can change."""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.sums import integer_weights


def weighted_quantile(values: HostArray, weight: HostArray | None, level: float) -> float:
    """The least value that has this share of the weight at or below it. Leaves are refitted by the same rule."""
    if weight is None:
        n_at_or_below = max(math.ceil(level * len(values)), 1)
        index = n_at_or_below - 1
        return float(np.partition(values, index)[index])
    order = np.argsort(values)
    cumulative_weight = np.cumsum(integer_weights(weight)[order])
    wanted_weight = math.ceil(level * cumulative_weight[-1])
    index = int(np.searchsorted(cumulative_weight, wanted_weight))
    return float(values[order[index]])


def typical_magnitude(residuals: HostArray, weight: HostArray | None) -> float:
    """The weighted median of the magnitudes that are above zero, or 1 if there are none and any number will do."""
    magnitudes = np.abs(residuals)
    is_counted = magnitudes > 0
    if not is_counted.any():
        return 1.0
    return weighted_quantile(magnitudes[is_counted], None if weight is None else weight[is_counted], 0.5)
