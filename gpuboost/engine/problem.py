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
from gpuboost.losses.base import Targets

TARGET_BITS = 20  # targets are scaled to about 2**20, which leaves float32 room for small and squared residuals
LIGHTEST_WEIGHT = 2.0**-100  # beside the heaviest; a GPU would flush a subnormal one
WIDEST_RANGE = 2.0**44  # of a total to an ordinary value, which then keeps 8 of an exact sum's 53 bits


@dataclass(frozen=True)
class Dataset:
    matrix: Matrix
    target: HostArray
    weight: HostArray | None  # float64, positive
    offset: HostArray | None = None

    def take(self, rows: HostArray) -> "Dataset":
        weight, offset = (None if each is None else each[rows] for each in (self.weight, self.offset))
        return Dataset(RowSubset(self.matrix, rows), self.target[rows], weight, offset)


def lower_median(values: HostArray) -> float:
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def refuse_outliers(magnitudes: HostArray, what: str) -> None:
    """Raise if a few magnitudes are so large that the others would be rounded to noise beside them."""
    n_present = int(np.count_nonzero(magnitudes))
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


def coarse_shift(largest: float, target_shift: int) -> int:
    """Back to the user's units, unless float32 cannot hold them. Other rows then get the same unit in a warm start."""
    return -target_shift - 64 * round((math.frexp(largest)[1] - target_shift) / 64) if largest else 0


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
        self.kernels, self.loss, self.schema, self.parts = kernels, loss, schema, parts
        self.n_train, self.n_features = parts[0].matrix.shape
        self.target = np.concatenate([part.target for part in parts], dtype=np.float64)
        kernels.reserve(len(self.target), self.n_features, loss.n_outputs)

        offsets = [part.offset for part in parts if part.offset is not None]
        self.offset = np.concatenate(offsets, dtype=np.float64) if offsets else None
        self.weight: HostArray | None = None
        self.weight_shift = self.target_shift = 0
        if any(part.weight is not None for part in parts):
            weights, shifts = zip(*map(scale_weights, parts), strict=True)
            self.weight, self.weight_shift = np.concatenate(weights), shifts[0]
            refuse_outliers(weights[0].astype(np.float64), "sample_weight")
        if loss.degree:
            self.scale_target()

        is_native = schema.level_counts <= MOST_NATIVE_LEVELS
        self.categorical = is_native & (schema.level_counts > 0)
        by_fold = {feature: self.learn_statistics(feature, binning) for feature in np.flatnonzero(~is_native).tolist()}
        self.statistics = {feature: table[-1].copy() for feature, table in by_fold.items()}
        self.matrices = [with_statistics(parts[0].matrix, by_fold, binning.seed)]
        self.matrices += [with_statistics(part.matrix, self.statistics) for part in parts[1:]]
        level_counts = np.where(is_native, schema.level_counts, 0)
        self.edges, self.landmarks = find_edges(self.matrices[0], level_counts, kernels, binning.max_bins, binning.seed)
        self.bins = kernels.bin(self.matrices, self.edges)

    def scale_target(self) -> None:
        rows = self.rows_of(0)
        largest = max(max(each.max(), -each.min()) for each in (rows.target, rows.offset) if each is not None)
        self.target_shift = min(TARGET_BITS - math.frexp(largest)[1], 1000)  # at most, so that the factor is a float
        with np.errstate(over="ignore"):  # a validation target may; its loss is then infinite
            self.target *= math.ldexp(1.0, self.target_shift)
            self.offset = None if self.offset is None else self.offset * math.ldexp(1.0, self.target_shift)
        for column in np.atleast_2d(rows.target.T) if not self.loss.refits else ():  # robust losses can bear them
            deviations = column - lower_median(column[:: 1 + len(column) // 10_000])
            np.abs(deviations, out=deviations)
            refuse_outliers(deviations if rows.weight is None else deviations * rows.weight, "y")

    def learn_statistics(self, feature: int, binning: Binning) -> HostArray:
        rows, sources = self.rows_of(0), self.schema.sources
        target = self.loss.statistic_target(rows, int(np.count_nonzero(sources[:feature] == sources[feature])))
        target = target - lower_median(target)
        return learn_statistics(
            self.parts[0].matrix,
            feature,
            self.schema.level_counts[feature],
            np.ldexp(target, coarse_shift(np.abs(target).max(), self.target_shift)),
            np.ones(len(target)) if rows.weight is None else rows.weight.astype(np.float64),
            binning.category_smoothing,
            binning.seed,
        )

    def span_of(self, part: int) -> slice:
        return slice(self.n_train, len(self.target)) if part else slice(0, self.n_train)

    def rows_of(self, part: int) -> Targets:
        """The scaled training (0) or validation (1) rows."""
        rows = self.span_of(part)
        return Targets(
            self.target[rows], *(None if each is None else each[rows] for each in (self.weight, self.offset))
        )

    @property
    def gradient_shift(self) -> int:
        """The power of two by which weighted gradients are larger than in the user's units."""
        return self.weight_shift + (self.loss.degree - 1) * self.target_shift

    @property
    def gain_shift(self) -> int:
        return 2 * self.gradient_shift - self.weight_shift
