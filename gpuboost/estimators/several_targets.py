"""What fits to a matrix of targets share, whether those are labels or numbers: how rows are held out, and `score`."""

import math

import numpy as np
from sklearn.metrics import r2_score

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets

FEWEST_SCORED_ROWS = 2  # R² is undefined for fewer.


def rank_patterns(flags: HostArray) -> HostArray:
    """[row]: its rank when the rows are sorted by their flags, as [row, column], and first by the most lopsided one.

    Evenly spaced rows of that order have a fair share of each rare flag, and the common flags even out by themselves.
    """
    n_set = np.count_nonzero(flags, axis=0)
    most_lopsided_first = np.argsort(np.minimum(n_set, len(flags) - n_set), kind="stable")
    packed = np.ascontiguousarray(np.packbits(flags[:, most_lopsided_first], axis=1))
    _, ranks = np.unique(packed.view(f"S{packed.shape[1]}")[:, 0], return_inverse=True)
    return ranks


def strata_with_gaps(target: HostArray) -> HostArray:
    """`Task.strata` for numbers of which some are missing: by which those are, and then by the first that is there."""
    is_present = ~np.isnan(target)
    first_values = target[np.arange(len(target)), is_present.argmax(axis=1)]
    _, value_ranks = np.unique(first_values, return_inverse=True)
    return rank_patterns(is_present) * len(target) + value_ranks


def r2_with_gaps(target: HostArray, predicted: HostArray, sample_weight: HostArray | None) -> float:
    """The mean of the columns' R², each on the rows that have its target. One with too few of those does not count."""
    rows = Targets(target, sample_weight)
    scores = []
    for column, own in enumerate(rows.by_column()):
        if own.n_rows >= FEWEST_SCORED_ROWS and (own.weight is None or own.weight.any()):
            scores.append(r2_score(own.target, predicted[rows.rows_with(column), column], sample_weight=own.weight))
    return float(np.mean(scores)) if scores else math.nan
