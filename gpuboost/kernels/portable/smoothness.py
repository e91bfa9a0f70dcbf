"""Whether a sorted column is smooth, so that plain quantiles serve as its bin edges."""

import numpy as np

from gpuboost.array_types import Array
from gpuboost.exact.reductions import any_true
from gpuboost.kernels.protocol import Smoothness


def is_smooth(values: Array, longest_run: int, rule: Smoothness) -> bool:
    """As `Kernels.are_smooth`, for one column's present values."""
    if any_true(values == 0):
        return False
    n_values = values.shape[0]
    if n_values > longest_run and any_true(values[longest_run:] == values[:-longest_run]):
        return False
    n_neighbours = rule.n_neighbours
    if n_values <= n_neighbours + 1:  # No gap has enough neighbours to be wide.
        return True

    with np.errstate(all="ignore"):  # An infinite width compares as it should.
        widths = values[1:] - values[:-1]
        limits = (values[n_neighbours:] - values[:-n_neighbours]) * rule.wide_factor
    is_wide_beside_left = widths[n_neighbours:] >= limits[:-1]
    is_wide_beside_right = widths[:-n_neighbours] >= limits[1:]
    return not any_true(is_wide_beside_left | is_wide_beside_right)
