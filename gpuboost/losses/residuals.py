"""Statistics of residuals, which no order of the rows can change.

Each worker gives its own rows, and all get the answer for all rows.
"""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.targets import Targets
from gpuboost.exact.sums import integer_weights


def target_less_offset(rows: Targets) -> HostArray:
    if rows.offset is None:
        return rows.target
    return rows.target - rows.offset


def standard_deviation(rows: Targets) -> float:
    """The weighted one of the targets less their offsets."""
    values = target_less_offset(rows)
    deviations = values - rows.mean(values)
    return math.sqrt(rows.mean(deviations * deviations))


def weighted_quantile(values: HostArray, weight: HostArray | None, level: float, communicator: Communicator) -> float:
    """The least value that has this share of the weight at or below it. Leaves are refitted by the same rule."""
    n_rows = communicator.total_count(len(values))
    repeats = None if weight is None else integer_weights(weight, n_rows)
    total_weight = n_rows if repeats is None else communicator.total_count(repeats.sum())
    wanted_weight = max(math.ceil(level * total_weight), 1)
    return communicator.order_statistic(values, wanted_weight - 1, repeats)


def typical_magnitude(residuals: HostArray, weight: HostArray | None, communicator: Communicator) -> float:
    """The weighted median of the magnitudes that are above zero, or 1 if there are none and any number will do."""
    magnitudes = np.abs(residuals)
    is_counted = magnitudes > 0
    if communicator.total_count(np.count_nonzero(is_counted)) == 0:
        return 1.0
    return weighted_quantile(magnitudes[is_counted], None if weight is None else weight[is_counted], 0.5, communicator)
