"""Data made ready for boosting: binned, with targets and weights in float32's range."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuboost.data.binning import find_edges
from gpuboost.data.matrix import RowSubset
from gpuboost.data.schema import MOST_NATIVE_LEVELS, Schema
from gpuboost.data.statistics import learn_statistics, with_statistics
from gpuboost.exact import HostArray
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.losses import Loss
from gpuboost.losses.classification import class_weights

TARGET_BITS = 20  # targets are scaled to about 2**20, which leaves float32 room for small and squared residuals
LIGHTEST_WEIGHT = 2.0**-100  # beside the heaviest; a GPU would flush a subnormal one
WIDEST_RANGE = 2.0**44  # of a total to an ordinary value, which then keeps 8 of an exact sum's 53 bits


@dataclass(frozen=True)
class Dataset:
    matrix: Matrix
    target: HostArray
    weight: HostArray | None  # float64, positive

    def take(self, rows: HostArray) -> "Dataset":
        return Dataset(
            RowSubset(self.matrix, rows), self.target[rows], None if self.weight is None else self.weight[rows]
        )


def lower_median(values: HostArray) -> float:
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def refuse_outliers(magnitudes: HostArray, what: str) -> None:
    """Raise if a few magnitudes are so large that the others would be rounded to noise beside them."""
    n_present = np.count_nonzero(magnitudes)
    n_extreme, largest = max(n_present // 100, 2), magnitudes.max()
    # Usually so many are near the largest that no order is needed.
    if n_present <= n_extreme or np.count_nonzero(magnitudes > largest * n_extreme / WIDEST_RANGE) > n_extreme:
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


class Binning(NamedTuple):
    """The parameters that a problem depends on."""

    max_bins: int
    category_smoothing: float
    seed: int


class Problem:
    """Training rows come first, validation rows after them. Many fits can share one problem."""

    def __init__(
        self, kernels: Kernels, loss: Loss, schema: Schema, parts: Sequence[Dataset], binning: Binning
    ) -> None:
        """`parts` is the training data, and then any validation data."""
        self.kernels, self.loss, self.parts = kernels, loss, parts
        self.n_train, self.n_features = parts[0].matrix.shape
        self.target = np.concatenate([part.target for part in parts], dtype=np.float64)
        kernels.reserve(len(self.target), self.n_features, loss.n_outputs)

        self.weight: HostArray | None = None
        self.weight_shift = self.target_shift = 0
        if any(part.weight is not None for part in parts):
            weights, shifts = zip(*map(scale_weights, parts), strict=True)
            self.weight, self.weight_shift = np.concatenate(weights), shifts[0]
            refuse_outliers(weights[0].astype(np.float64), "sample_weight")
        if loss.scales_with_target:
            self.scale_target()

        is_native = schema.level_counts <= MOST_NATIVE_LEVELS
        self.categorical = is_native & (schema.level_counts > 0)
        by_fold = {
            feature: self.learn_statistics(schema, feature, binning) for feature in np.flatnonzero(~is_native).tolist()
        }
        self.statistics = {feature: table[-1].copy() for feature, table in by_fold.items()}
        self.matrices = [with_statistics(parts[0].matrix, by_fold, binning.seed)]
        self.matrices += [with_statistics(part.matrix, self.statistics) for part in parts[1:]]
        level_counts = np.where(is_native, schema.level_counts, 0)
        self.edges, self.landmarks = find_edges(self.matrices[0], level_counts, kernels, binning.max_bins, binning.seed)
        self.bins = kernels.bin(self.matrices, self.edges)

    def scale_target(self) -> None:
        target, weight = self.rows_of(0)
        self.target_shift = TARGET_BITS - math.frexp(max(target.max(), -target.min()))[1]
        self.target_shift = min(self.target_shift, 1000)  # so that the factor is a float
        with np.errstate(over="ignore"):  # a validation target may; its loss is then infinite
            self.target *= math.ldexp(1.0, self.target_shift)
        deviations = target - lower_median(target[:: 1 + len(target) // 10_000])
        np.abs(deviations, out=deviations)
        refuse_outliers(deviations if weight is None else deviations * weight, "y")

    def learn_statistics(self, schema: Schema, feature: int, binning: Binning) -> HostArray:
        """A column's copies stand for the classes, from the heaviest down."""
        target, weight = self.rows_of(0)
        if self.loss.n_outputs > 1:
            copy = np.count_nonzero(schema.sources[:feature] == schema.sources[feature])
            heaviest = np.argsort(-class_weights(target, weight, self.loss.n_outputs), kind="stable")
            target = (target == heaviest[copy]).astype(np.float64)
        return learn_statistics(
            self.parts[0].matrix,
            feature,
            schema.level_counts[feature],
            target - lower_median(target),
            np.ones(len(target)) if weight is None else weight.astype(np.float64),
            binning.category_smoothing,
            binning.seed,
        )

    def span_of(self, part: int) -> slice:
        return slice(self.n_train, len(self.target)) if part else slice(0, self.n_train)

    def rows_of(self, part: int) -> tuple[HostArray, HostArray | None]:
        """The scaled targets and weights of the training (0) or validation (1) rows."""
        rows = self.span_of(part)
        return self.target[rows], None if self.weight is None else self.weight[rows]
