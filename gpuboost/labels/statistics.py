"""Ordered target statistics, shrunk by empirical Bayes.

A label's statistic is the Newton step of its rows, G / (H + λ), where G and H are their sums of a `Signal`. A training
row gets that of the rows in earlier stages, so that its own target cannot reach it. All other rows get that of all.

Suppose that the labels' true effects have the variance τ², and that the noise in G has the variance φH. With λ = φ / τ²
the statistic is the expected effect, given the rows that it has seen. So a value means the same whether it comes from
one row or from a thousand, in training or in prediction, and trees need not learn how far to trust it.

Two stages' sums of one label share its effect but no noise, so their product has the mean τ² H₁ H₂. That gives τ².
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.kernels.arrays import flush
from gpuboost.labels.signals import Signal

SUM_BITS = 52  # Whole numbers of this many bits add exactly in float64, in any order.
EXCHANGED_CELLS = 1 << 18  # Workers exchange the sums of as many stages at once as make this many.
LEAST_NOISE_SHARE = 0.01  # of the variance. It keeps λ above zero when the label decides the target.


class Statistic(NamedTuple):
    """Both arrays are float32, with NaN where no row has been seen."""

    by_code: HostArray  # from all training rows
    by_row: HostArray  # from the rows before it
    evidence: float  # the estimate of τ², in standard errors under the hypothesis that labels have no effect


class LabelSums:
    """Sums by label that do not depend on the rows' order, or on how workers share them.

    The values are scaled by a power of two and rounded to whole numbers, small enough that any sum of them is exact.
    """

    def __init__(self, values: HostArray, n_codes: int, communicator: Communicator) -> None:
        row_bits = communicator.total_count(len(values)).bit_length()
        _, value_bits = math.frexp(communicator.max_magnitude(values))
        self.shift = SUM_BITS - row_bits - value_bits
        self.whole_numbers = np.rint(np.ldexp(values, self.shift))
        self.n_codes = n_codes
        self.communicator = communicator

    def of_rows(self, rows: HostArray, codes: HostArray) -> HostArray:
        """[code]: the sum over these rows, which have these codes, and over the rows that the other workers pass."""
        return self.unscale(self.communicator.allreduce(self.own_sums(rows, codes)))

    def own_sums(self, rows: HostArray, codes: HostArray) -> HostArray:
        """[code]: this worker's part of `of_rows`, as whole numbers."""
        return np.bincount(codes, weights=self.whole_numbers[rows], minlength=self.n_codes).astype(np.int64)

    def unscale(self, sums: HostArray) -> HostArray:
        return np.ldexp(sums.astype(np.float64), -self.shift)


class Stage(NamedTuple):
    rows: HostArray  # this worker's
    codes: HostArray  # of those rows
    # These are [code], and sums over all workers' rows of the stage.
    residual: HostArray
    hessian: HostArray


def sum_stages(
    codes: HostArray, n_codes: int, signal: Signal, rows_by_stage: Sequence[HostArray], communicator: Communicator
) -> Iterator[Stage]:
    """An exchange takes milliseconds however small it is, and a fit may learn hundreds of statistics."""
    residual_sums = LabelSums(signal.residual, n_codes, communicator)
    hessian_sums = LabelSums(signal.hessian, n_codes, communicator)
    n_at_once = max(EXCHANGED_CELLS // (2 * n_codes), 1)
    for first in range(0, len(rows_by_stage), n_at_once):
        stages = [(rows, codes[rows]) for rows in rows_by_stage[first : first + n_at_once]]
        own_sums = np.array([(residual_sums.own_sums(*stage), hessian_sums.own_sums(*stage)) for stage in stages])
        for (rows, own_codes), (residual, hessian) in zip(stages, communicator.allreduce(own_sums), strict=True):
            yield Stage(rows, own_codes, residual_sums.unscale(residual), hessian_sums.unscale(hessian))


class Moments:
    """What the stages so far show of each label. All arrays are [code]."""

    def __init__(self, n_codes: int) -> None:
        self.residual = np.zeros(n_codes)
        self.hessian = np.zeros(n_codes)
        # These are sums over the stages, of the squares of each one's sums.
        self.residual_squares = np.zeros(n_codes)
        self.hessian_squares = np.zeros(n_codes)
        # These are sums over the pairs of stages.
        self.residual_products = np.zeros(n_codes)
        self.hessian_products = np.zeros(n_codes)
        self.squared_products = np.zeros(n_codes)

    def add_stage(self, residual: HostArray, hessian: HostArray) -> None:
        residual_square = residual * residual
        self.residual_products += residual * self.residual
        self.hessian_products += hessian * self.hessian
        self.squared_products += residual_square * self.residual_squares
        self.residual += residual
        self.hessian += hessian
        self.residual_squares += residual_square
        self.hessian_squares += hessian * hessian

    def smoothing_and_evidence(self) -> tuple[float, float]:
        """λ, and `Statistic.evidence`. Without any sign of an effect they are infinity and 0."""
        # A label's pairs grow as the square of its rows. These weights keep a few large labels from deciding alone.
        weight = np.divide(1.0, self.hessian, out=np.zeros(len(self.hessian)), where=self.hessian > 0)
        covariance = total(weight * self.residual_products)
        pair_hessians = total(weight * self.hessian_products)
        error_variance = total(weight * weight * self.squared_products)
        if min(covariance, pair_hessians, error_variance) <= 0:
            return math.inf, 0.0
        effect_variance = covariance / pair_hessians
        squares = total(self.residual_squares)
        noise_squares = max(squares - effect_variance * total(self.hessian_squares), LEAST_NOISE_SHARE * squares)
        noise_variance = noise_squares / total(self.hessian)
        return noise_variance / effect_variance, covariance / math.sqrt(error_variance)


def total(values: HostArray) -> float:
    return float(fixed_point_sum(values))


def newton_steps(residual: HostArray, hessian: HostArray, smoothing: float) -> HostArray:
    steps = np.where(hessian > 0, residual / (hessian + smoothing), np.nan)
    return flush(steps.astype(np.float32))


def learn_statistic(
    codes: HostArray, n_codes: int, signal: Signal, rows_by_stage: Sequence[HostArray], communicator: Communicator
) -> Statistic:
    """From the rows that the stages list, on all workers. `codes` is [row], and other rows get NaN."""
    moments = Moments(n_codes)
    earlier_residual = np.zeros(len(codes))
    earlier_hessian = np.zeros(len(codes))
    for stage in sum_stages(codes, n_codes, signal, rows_by_stage, communicator):
        earlier_residual[stage.rows] = moments.residual[stage.codes]
        earlier_hessian[stage.rows] = moments.hessian[stage.codes]
        moments.add_stage(stage.residual, stage.hessian)

    smoothing, evidence = moments.smoothing_and_evidence()
    by_code = newton_steps(moments.residual, moments.hessian, smoothing)
    return Statistic(by_code, newton_steps(earlier_residual, earlier_hessian, smoothing), evidence)
