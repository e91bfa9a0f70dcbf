"""Data made ready for boosting: binned, with targets and weights in float32's range."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.binning import find_edges
from gpuboost.data.pieces import Pieces
from gpuboost.data.schema import Schema
from gpuboost.data.statistics import fold_of, learn_statistics, pieces_with_statistics, read_codes
from gpuboost.data.targets import Targets
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses import Loss

TARGET_BITS = 20  # targets are scaled to about 2**20, which leaves float32 room for small and squared residuals
LIGHTEST_WEIGHT = 2.0**-100  # beside the heaviest; a GPU would flush a subnormal one
WIDEST_RANGE = 2.0**44  # of a total to an ordinary value, which then keeps 8 of an exact sum's 53 bits


@dataclass(frozen=True)
class Dataset:
    pieces: Pieces
    target: HostArray
    weight: HostArray | None  # float64, positive
    offset: HostArray | None = None

    @property
    def columns(self) -> tuple[HostArray | None, ...]:
        return self.target, self.weight, self.offset

    def take(self, rows: HostArray) -> "Dataset":
        weight, offset = (None if each is None else each[rows] for each in (self.weight, self.offset))
        return Dataset(self.pieces.take(rows), self.target[rows], weight, offset)


def rough_median(values: HostArray, pieces: Pieces) -> float:
    """The lower median of about ten thousand evenly spaced rows."""
    stride = 1 + pieces.communicator.total_count(len(values)) // 10_000
    sample = np.concatenate(
        pieces.communicator.allgather(
            values[::stride] if pieces.numbers is None else values[pieces.numbers % stride == 0]
        )
    )
    return float(np.sort(sample)[(len(sample) - 1) // 2])


def refuse_outliers(magnitudes: HostArray, what: str, communicator: Communicator) -> None:
    """Raise if a few magnitudes are so large that the others would be rounded to noise beside them."""
    n_present, largest = communicator.total_count(np.count_nonzero(magnitudes)), communicator.max_magnitude(magnitudes)
    n_extreme = max(n_present // 100, 2)
    # Usually so many are near the largest that no order is needed.
    if (
        n_present <= n_extreme
        or communicator.total_count((magnitudes > largest * n_extreme / WIDEST_RANGE).sum()) > n_extreme
    ):
        return
    ordinary = communicator.order_statistic(magnitudes, communicator.total_count(len(magnitudes)) - n_extreme - 1)
    if communicator.exact_sum(magnitudes[magnitudes > ordinary]) > ordinary * WIDEST_RANGE:
        raise ValueError(
            f"{what} has outliers {largest / ordinary:.0e} times the size of its other values, which "
            "exact sums would lose beside them. Remove or clip the outliers, or transform the values."
        )


def scale_weights(dataset: Dataset) -> tuple[HostArray, int]:
    """Float32 weights of at most 1, and the power of two by which they were multiplied.

    Weights whose median is below 1 first have it made 1, so that penalties keep their meaning.
    """
    if dataset.weight is None:
        return np.ones(len(dataset.target), np.float32), 0
    communicator = dataset.pieces.communicator
    median = communicator.order_statistic(dataset.weight, (communicator.total_count(len(dataset.weight)) - 1) // 2)
    (fraction, exponent), top = (
        math.frexp(min(median, 1.0)),
        math.frexp(communicator.max_magnitude(dataset.weight))[1] + 1,
    )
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
        self,
        kernels: Kernels,
        loss: Loss,
        schema: Schema,
        parts: Sequence[Dataset],
        binning: Binning,
        statistics: Mapping[int, HostArray] | None = None,
    ) -> None:
        """`parts` is the training data, and then any validation data. `statistics` are a warm start's."""
        self.kernels, self.loss, self.schema, self.parts = kernels, loss, schema, parts
        (self.n_train, self.n_features), self.communicator = parts[0].pieces.shape, parts[0].pieces.communicator
        self.target = np.concatenate([part.target for part in parts], dtype=np.float64)

        offsets = [part.offset for part in parts if part.offset is not None]
        if 0 < len(offsets) < len(parts):
            raise ValueError("With validation data, give both offset and offset_val, or neither.")
        self.offset = np.concatenate(offsets, dtype=np.float64) if offsets else None
        self.weight: HostArray | None = None
        self.weight_shift = self.target_shift = 0
        if any(part.weight is not None for part in parts):
            weights, shifts = zip(*map(scale_weights, parts), strict=True)
            self.weight, self.weight_shift = np.concatenate(weights), shifts[0]
            refuse_outliers(weights[0].astype(np.float64), "sample_weight", self.communicator)
        if loss.degree:
            self.scale_target()

        self.categorical = schema.categorical
        self.statistics: dict[int, HostArray] = {}
        self.pieces = [part.pieces for part in parts]
        if schema.statistic_features:
            self.learn_statistics(schema.statistic_features, binning)
        if statistics and any(statistics[key].tobytes() != new.tobytes() for key, new in self.statistics.items()):
            self.statistics = dict(statistics)  # the rows are others, and the old trees' thresholds need these
            self.pieces = [pieces_with_statistics(part.pieces, statistics) for part in parts]
        level_counts = np.where(self.categorical, schema.level_counts, 0)
        self.edges, self.landmarks = find_edges(self.pieces[0], level_counts, kernels, binning.max_bins, binning.seed)
        layout = BinLayout(self.edges, self.categorical)
        self.binned = kernels.bin(chain(*self.pieces), layout, len(self.target), self.pieces[0].is_streamed)

    def scale_target(self) -> None:
        rows = self.rows_of(0)
        largest = max(self.communicator.max_magnitude(each) for each in (rows.target, rows.offset) if each is not None)
        self.target_shift = min(TARGET_BITS - math.frexp(largest)[1], 1000)  # at most, so that the factor is a float
        with np.errstate(over="ignore"):  # a validation target may; its loss is then infinite
            self.target *= math.ldexp(1.0, self.target_shift)
            self.offset = None if self.offset is None else self.offset * math.ldexp(1.0, self.target_shift)
        for column in np.atleast_2d(rows.target.T) if not self.loss.refits else ():  # robust losses can bear them
            deviations = column - rough_median(column, self.parts[0].pieces)
            np.abs(deviations, out=deviations)
            refuse_outliers(deviations if rows.weight is None else deviations * rows.weight, "y", self.communicator)

    def learn_statistics(self, features: list[int], binning: Binning) -> None:
        """Put statistics in place of those features' codes."""
        rows, training, sources = self.rows_of(0), self.pieces[0], self.schema.sources
        weight = np.ones(self.n_train) if rows.weight is None else rows.weight.astype(np.float64)
        folds, by_fold = fold_of(training.numbers_of(slice(0, self.n_train)), binning.seed), {}
        codes = read_codes(training, sorted(set(sources[features].tolist())))
        for feature in features:
            target = self.loss.statistic_target(rows, int(np.count_nonzero(sources[:feature] == sources[feature])))
            target = target - rough_median(target, training)
            target = np.ldexp(target, coarse_shift(self.communicator.max_magnitude(target), self.target_shift))
            own, n_levels = codes[sources[feature]], self.schema.level_counts[feature]
            by_fold[feature] = learn_statistics(
                own, folds, n_levels, target, weight, binning.category_smoothing, self.communicator
            )
            self.statistics[feature] = by_fold[feature][-1].copy()
        others = [pieces_with_statistics(each, self.statistics) for each in self.pieces[1:]]
        self.pieces = [pieces_with_statistics(training, by_fold, folds.astype(np.uint8)), *others]

    def span_of(self, part: int) -> slice:
        return slice(self.n_train, len(self.target)) if part else slice(0, self.n_train)

    def rows_of(self, part: int) -> Targets:
        """The scaled training (0) or validation (1) rows."""
        rows = self.span_of(part)
        weight, offset = (None if each is None else each[rows] for each in (self.weight, self.offset))
        return Targets(self.target[rows], weight, offset, self.communicator)

    @property
    def gradient_shift(self) -> int:
        """The power of two by which weighted gradients are larger than in the user's units."""
        return self.weight_shift + (self.loss.degree - 1) * self.target_shift

    @property
    def gain_shift(self) -> int:
        return 2 * self.gradient_shift - self.weight_shift
