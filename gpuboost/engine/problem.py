"""Data made ready for boosting: binned, with targets and weights in float32's range."""

import math
from dataclasses import dataclass

import numpy as np

from gpuboost.data.binning import find_edges
from gpuboost.data.matrix import RowSubset
from gpuboost.exact import HostArray
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.losses import Loss

TARGET_BITS = (
    20  # targets are scaled to about 2**20, which leaves float32 room for small and squared residuals
)
LIGHTEST_WEIGHT = 2.0**-100  # beside the heaviest; a GPU would flush a subnormal one
WIDEST_RANGE = 2.0**44  # of a total to an ordinary value, which then keeps 8 of an exact sum's 53 bits


@dataclass(frozen=True)
class Dataset:
    matrix: Matrix
    target: HostArray  # float64
    weight: HostArray | None  # float64, positive

    def take(self, rows: HostArray) -> "Dataset":
        return Dataset(
            RowSubset(self.matrix, rows),
            self.target[rows],
            None if self.weight is None else self.weight[rows],
        )


def lower_median(values: HostArray) -> float:
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def refuse_outliers(magnitudes: HostArray, what: str) -> None:
    """Raise if a few magnitudes are so large that the others would be rounded to noise beside them."""
    magnitudes = magnitudes[magnitudes > 0]
    n_extreme = max(len(magnitudes) // 100, 2)
    if len(magnitudes) <= n_extreme:
        return
    ordered = np.partition(magnitudes, -n_extreme - 1)
    ordinary, extreme = ordered[-n_extreme - 1], ordered[-n_extreme:]
    if math.fsum(extreme) > ordinary * WIDEST_RANGE:
        raise ValueError(
            f"{what} has outliers {extreme.max() / ordinary:.0e} times the size of its other values, which "
            "exact sums would lose beside them. Remove or clip the outliers, or transform the values."
        )


def scale_weights(dataset: Dataset) -> tuple[HostArray, int]:
    """Float32 weights of at most 1, and the power of two by which they were multiplied.

    Weights whose median is below 1 first have it made 1, so that penalties keep their meaning.
    """
    if dataset.weight is None:
        return np.ones(len(dataset.target), np.float32), 0
    fraction, exponent = math.frexp(min(lower_median(dataset.weight), 1.0))
    top = math.frexp(dataset.weight.max())[1] + 1
    weight = np.maximum(np.ldexp(dataset.weight, -top) / fraction, LIGHTEST_WEIGHT)
    return weight.astype(np.float32), exponent - top


class Problem:
    """Training rows come first, validation rows after them. Many fits can share one problem."""

    def __init__(
        self,
        kernels: Kernels,
        loss: Loss,
        training: Dataset,
        validation: Dataset | None,
        max_bins: int,
        seed: int,
    ) -> None:
        parts = [training] if validation is None else [training, validation]
        self.kernels, self.loss, self.parts = kernels, loss, parts
        self.n_train, self.n_features = training.matrix.shape
        self.target = np.concatenate([part.target for part in parts])

        self.weight: HostArray | None = None
        self.weight_shift = 0
        if any(part.weight is not None for part in parts):
            weights, shifts = zip(*map(scale_weights, parts), strict=True)
            self.weight, self.weight_shift = np.concatenate(weights), shifts[0]
            refuse_outliers(weights[0].astype(np.float64), "sample_weight")

        self.target_shift = 0
        if loss.scales_with_target:
            self.target_shift = (
                TARGET_BITS - math.frexp(max(training.target.max(), -training.target.min()))[1]
            )
            with np.errstate(over="ignore"):  # a validation target may; its loss is then infinite
                np.ldexp(self.target, self.target_shift, out=self.target)
            target, weight = self.rows_of(0)
            deviations = np.abs(target - lower_median(target[:: 1 + len(target) // 10_000]))
            refuse_outliers(deviations if weight is None else deviations * weight, "y")

        self.edges = find_edges(training.matrix, kernels, max_bins, seed)
        self.bins = kernels.bin([part.matrix for part in parts], self.edges)

    def span_of(self, part: int) -> slice:
        return slice(self.n_train, len(self.target)) if part else slice(0, self.n_train)

    def rows_of(self, part: int) -> tuple[HostArray, HostArray | None]:
        """The scaled targets and weights of the training (0) or validation (1) rows."""
        return self.target[self.span_of(part)], None if self.weight is None else self.weight[
            self.span_of(part)
        ]
