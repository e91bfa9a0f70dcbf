"""Summing up one tail of held-out residuals, as `model/calibration.py` describes it.

The rows are cut into groups by their keys. Each group's width is the mean of its largest residuals, and the widths
differ only as far as the rows bear that out. The ladder then has the conformal quantiles of all rows' excesses.

Weights are whole numbers, sums are exact or correctly rounded, and nothing depends on the order of equal values. So the
result is the same on every machine.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.model.calibration import SHARE_TOLERANCE, Tail, interpolate

ROWS_PER_GROUP = 150  # on average
FEWEST_GROUP_ROWS = 30
MOST_GROUPS = 20
TAIL_SHARE = 1 / 8  # of a group's rows. Their mean is near the 0.95 quantile, and is steadier.
# An outlier counts for no more than this many times the start of its group's tail, or than what this share of all rows
# reach if that is more.
OUTLIER_FACTOR = 4.0
OUTLIER_SHARE = 0.02
LEAST_WIDTH = 1e-3  # beside the mean one
DOUBT = 1.5  # Differences between widths count as far as their squares exceed this many times what chance would give.
# Smoothing by 1/4, 1/2 and 1/4 leaves this share of the variance of independent errors. What it takes off has as much.
SMOOTHED_VARIANCE = 3 / 8
# From one step of a ladder to the next, the share grows by at most this part of itself, and by at most this much.
LADDER_GROWTH = 1 / 32
LONGEST_STEP = 1 / 256


class Sample(NamedTuple):
    """Weighted values. Both arrays are [row], and the weights are int64."""

    values: HostArray
    weights: HostArray

    def take(self, rows: HostArray) -> "Sample":
        return Sample(self.values[rows], self.weights[rows])

    def falling(self) -> "Sample":
        return self.take(np.argsort(-self.values))

    def mean(self) -> float:
        shares = self.weights / int(self.weights.sum())
        return math.fsum((self.values * shares).tolist())

    def share(self, is_marked: HostArray) -> float:
        """The marked rows' share of the weight."""
        return int(self.weights.sum(where=is_marked)) / int(self.weights.sum())

    @property
    def typical_weight(self) -> float:
        """The weighted mean of the weights."""
        heaviest = int(self.weights.max())
        return heaviest if self.weights.min() == heaviest else self._replace(values=self.weights).mean()

    @property
    def effective_size(self) -> float:
        """The number of rows without weights whose mean would be as precise (Kish, 1965)."""
        return int(self.weights.sum()) / self.typical_weight

    def reached_by(self, share: float) -> float:
        """The largest value that at least this share of the weight is at or above."""
        values, weights = self.falling()
        running_weights = np.cumsum(weights)
        return float(values[np.searchsorted(running_weights, share * int(running_weights[-1]))])

    def conformal_ladder(self) -> HostArray:
        """As [2, step]: a bound on the share of new rows that are above a value, rising, and that value.

        A new row is as likely to fall at any rank, so of n values 1 / (n + 1) of new ones are above the largest. With
        weights, the new row is taken to weigh what the rows do on a weighted average.
        """
        values, weights = self.falling()
        new_weight = self.typical_weight
        weights_above = np.cumsum(weights) - weights
        is_first_of_its_value = np.append(True, values[1:] != values[:-1])
        shares = (weights_above + new_weight) / (int(weights.sum()) + new_weight)
        return np.array([shares[is_first_of_its_value], values[is_first_of_its_value]])

    def conformal_bound(self, share: float) -> float:
        """The least value that at most this share of new rows are above, or the largest if the rows are too few."""
        shares, values = self.conformal_ladder()
        n_steps = np.count_nonzero(shares * (1 - SHARE_TOLERANCE) <= share)
        return float(values[max(n_steps - 1, 0)])


def group_by_key(keys: HostArray) -> list[HostArray]:
    """Each group's rows, by rising keys. Equal keys stay together. The outer groups are smaller, as keys thin out."""
    order = np.argsort(keys)
    sorted_keys = keys[order]
    n_rows = len(keys)
    n_groups = min(n_rows // ROWS_PER_GROUP, MOST_GROUPS)
    starts = [0]
    for number in range(1, n_groups):
        even = number / n_groups
        crowded_at_the_ends = even * even * (3 - 2 * even)
        place = int(n_rows * (even + 2 * crowded_at_the_ends) / 3)
        start = int(np.searchsorted(sorted_keys, sorted_keys[place]))
        if start - starts[-1] >= FEWEST_GROUP_ROWS:
            starts.append(start)
    return [order[start:stop] for start, stop in pairwise([*starts, n_rows])]


def tail_terms(group: Sample, least_cap: float) -> Sample:
    """Terms whose mean is that of the group's tail, and whose variance tells how precise that is."""
    tail_start = group.reached_by(TAIL_SHARE)
    capped = np.minimum(group.values, max(OUTLIER_FACTOR * tail_start, least_cap))
    return group._replace(values=tail_start + np.maximum(capped - tail_start, 0) / TAIL_SHARE)


def trusted_change(widths: HostArray, simpler: HostArray, relative_variances: HostArray, freedom: float) -> HostArray:
    """The widths less the simpler ones, shrunk by James and Stein's factor. Chance gives a chi-square of `freedom`."""
    change = widths - simpler
    relative_change = 2 * change / (widths + simpler)
    chi_square = math.fsum((relative_change * relative_change / relative_variances).tolist())
    return change * (1 - DOUBT * freedom / max(chi_square, DOUBT * freedom))


def fit_widths(deviations: Sample, groups: list[HostArray]) -> HostArray:
    """[group]: the width of its tail, beside the mean one. The deviations are from the median."""
    n_groups = len(groups)
    least_cap = deviations.reached_by(OUTLIER_SHARE)
    if n_groups == 1 or least_cap == 0:
        return np.ones(n_groups)
    terms = [tail_terms(deviations.take(rows), least_cap) for rows in groups]
    group_weights = np.array([group.weights.sum() for group in terms])
    tail_means = np.maximum([group.mean() for group in terms], 0)
    mean_width = Sample(tail_means, group_weights).mean()
    if mean_width == 0:
        return np.ones(n_groups)
    widths = np.maximum(tail_means / mean_width, LEAST_WIDTH)

    # The groups are taken to differ in scale alone, so that they can share one estimate of their terms' variance.
    variances = []
    for group, tail_mean, width in zip(terms, tail_means, widths, strict=True):
        errors = (np.maximum(group.values, 0) - tail_mean) / mean_width / width
        variances.append(group._replace(values=errors * errors).mean())
    variance = max(Sample(np.array(variances), group_weights).mean(), LEAST_WIDTH)
    relative_variances = variance / np.array([group.effective_size for group in terms])

    flat = np.ones(n_groups)
    padded = np.pad(widths, 1, mode="edge")
    smooth = (padded[:-2] + 2 * widths + padded[2:]) / 4
    trend = trusted_change(smooth, flat, relative_variances, SMOOTHED_VARIANCE * (n_groups - 1))
    detail = trusted_change(widths, smooth, relative_variances, SMOOTHED_VARIANCE * n_groups)
    return np.maximum(flat + trend + detail, LEAST_WIDTH)


def thin_out(ladder: HostArray) -> HostArray:
    """The steps up to the median: all of the first ones, and then ever fewer. A share between two gets the safer."""
    shares, _ = ladder
    steps = []
    step = 0
    while step < len(shares) and shares[step] < 0.5:
        steps.append(step)
        next_share = shares[step] + min(shares[step] * LADDER_GROWTH, LONGEST_STEP)
        step = max(int(np.searchsorted(shares, next_share)) - 1, step + 1)
    return ladder[:, steps]


def fit_tail(residuals: Sample, keys: HostArray, target: HostArray, limit: float) -> Tail:
    """The upper tail. `keys` and `target` are by row too, and no target is expected above `limit`."""
    if len(target) == 0:
        return Tail(0.0, limit, is_whole=False, curves=np.array([[0.0], [1.0], [0.0]]), ladder=np.empty((2, 0)))
    median = residuals.reached_by(0.5)
    deviations = residuals._replace(values=residuals.values - median)
    groups = group_by_key(keys)
    knots = np.array([keys[rows[len(rows) // 2]] for rows in groups])
    widths = fit_widths(deviations, groups)
    shares_at_limit = np.array([residuals.take(rows).share(target[rows] == limit) for rows in groups])

    excesses = np.where(deviations.values > 0, deviations.values, 0.0) / interpolate(knots, widths, keys)
    ladder = thin_out(Sample(excesses, residuals.weights).conformal_ladder())
    is_whole = bool((target == np.rint(target)).all())
    return Tail(median, limit, is_whole, np.array([knots, widths, shares_at_limit]), np.ascontiguousarray(ladder))
