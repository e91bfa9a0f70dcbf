"""Target statistics, which stand in for the labels of a column that has too many for a bin each.

A label's statistic is its rows' mean target, less the overall mean, and shrunk towards zero. If a training row's own
target went into its statistic, the trees would learn to read the target from it. So the training rows are hashed into
folds, and each gets the statistic of the other folds. All other rows get that of all folds.

The matrix of a table holds codes. `WithStatistics` wraps it, and looks them up as each block is read.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.columns import MISSING_CODE
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ALL
from gpuboost.exact.hashing import STATISTIC_FOLDS, combine, derive_key
from gpuboost.kernels.arrays import convert_like, device_of, flush, to_host
from gpuboost.kernels.blocks import Matrix

N_FOLDS = 5
SUM_BITS = 52  # Whole numbers of this many bits add exactly in float64, in any order.


def fold_of(row_numbers: HostArray, seed: int) -> HostArray:
    """The fold of each training row, from its number among all workers' rows."""
    hashes = combine(derive_key(seed, STATISTIC_FOLDS, 0), row_numbers.astype(np.int64))
    return hashes % N_FOLDS


def read_codes(dataset: Dataset, features: Sequence[int]) -> dict[int, HostArray]:
    """By feature: each row's code, or MISSING_CODE. It takes one pass over the data."""
    if not features:
        return {}
    codes = {feature: np.empty(dataset.n_rows, np.int32) for feature in features}
    for span, matrix in dataset.matrices_with_rows():
        all_rows = slice(0, matrix.shape[0])
        for feature in features:
            block = to_host(matrix.read(all_rows, slice(feature, feature + 1)))
            codes[feature][span] = np.nan_to_num(block[:, 0], nan=MISSING_CODE)
    return codes


def learn_statistics(
    codes: HostArray,
    folds: HostArray,
    n_labels: int,
    target: HostArray,
    weight: HostArray,
    smoothing: float,
    communicator: Communicator,
) -> HostArray:
    """One feature's statistics over all workers' rows, as float32 [N_FOLDS + 1, label]. The arguments are [row].

    Table f leaves out fold f, and the last table leaves out none. A label that has no rows there gets NaN. Shrinking
    acts as if each label had `smoothing` further rows, of the mean weight and the mean target.
    """
    # Rows without a label count towards the overall mean, so they get a last, extra code.
    n_codes = n_labels + 1
    cells = folds * n_codes + codes % n_codes

    def sum_outside_each_fold(values: HostArray) -> HostArray:
        in_fold = sum_by_cell(cells, values, N_FOLDS * n_codes, communicator).reshape(N_FOLDS, n_codes)
        left_out = np.vstack([in_fold, np.zeros(n_codes)])
        return in_fold.sum(axis=0) - left_out

    counts = sum_outside_each_fold(np.ones(len(target)))
    weights = sum_outside_each_fold(weight)
    target_sums = sum_outside_each_fold(target * weight)

    total_weight = weights.sum(axis=1, keepdims=True)
    with np.errstate(all="ignore"):  # A label, or a whole table, may have no rows.
        mean_target = target_sums.sum(axis=1, keepdims=True) / total_weight
        mean_weight = total_weight / counts.sum(axis=1, keepdims=True)
        shrunk_deviations = (target_sums - weights * mean_target) / (weights + smoothing * mean_weight)
        statistics = np.where(weights > 0, shrunk_deviations, np.nan).astype(np.float32)
        return flush(statistics)[:, :n_labels]


def sum_by_cell(cells: HostArray, values: HostArray, n_cells: int, communicator: Communicator) -> HostArray:
    """[cell]: the sum of its rows' values on all workers, which does not depend on their order.

    The values are scaled by a power of two and rounded to whole numbers, small enough that any sum of them is exact.
    """
    row_bits = communicator.total_count(len(values)).bit_length()
    _, value_bits = math.frexp(communicator.max_magnitude(values))
    shift = SUM_BITS - row_bits - value_bits
    whole_numbers = np.rint(np.ldexp(values, shift))
    own_sums = np.bincount(cells, weights=whole_numbers, minlength=n_cells)
    sums = communicator.allreduce(own_sums.astype(np.int64))
    return np.ldexp(sums.astype(np.float64), -shift)


@dataclass(frozen=True)
class WithStatistics:
    """A matrix in which the codes of some features are replaced with their statistics."""

    matrix: Matrix
    tables: Mapping[int, HostArray]  # by feature: [label], or [fold, label] if there are `folds`
    folds: HostArray | None = None  # [row], for training rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> str:
        return self.matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        block = self.matrix.read(rows, columns)
        features_in_block = range(self.shape[1])[columns]
        with device_of(block):
            folds = None
            if self.folds is not None:
                folds = convert_like(self.folds[rows].astype(np.int64), block)
            block = array_namespace(block).asarray(block, copy=True)  # It may have been a view of the user's data.
            for feature, table in self.tables.items():
                if feature in features_in_block:
                    position = features_in_block.index(feature)
                    block[:, position] = look_up(table, block[:, position], folds)
            return block


def look_up(table: HostArray, codes: Array, folds: Array | None) -> Array:
    """Each row's statistic, in the type and on the device of its code. A code of NaN stays NaN."""
    xp = array_namespace(codes)
    is_missing = xp.isnan(codes)
    cells = xp.astype(xp.where(is_missing, 0.0, codes), xp.int64)
    if folds is not None:
        n_labels = table.shape[1]
        cells = cells + folds * n_labels
    statistics = xp.take(convert_like(table.ravel(), codes), cells)
    return xp.where(is_missing, xp.nan, xp.astype(statistics, codes.dtype))


def with_statistics(matrix: Matrix, tables: Mapping[int, HostArray], folds: HostArray | None = None) -> Matrix:
    """Wrap a matrix in `WithStatistics`, unless there is nothing to look up."""
    if not tables:
        return matrix
    return WithStatistics(matrix, tables, folds)


def dataset_with_statistics(
    dataset: Dataset, tables: Mapping[int, HostArray], folds: HostArray | None = None
) -> Dataset:
    """The same for each matrix of a dataset. `folds` then covers all of the dataset's rows."""

    def read_matrices() -> Iterator[Matrix]:
        for span, matrix in dataset.matrices_with_rows():
            folds_of_matrix = None if folds is None else folds[span]
            yield with_statistics(matrix, tables, folds_of_matrix)

    return replace(dataset, read_matrices=read_matrices)
