"""Target statistics, which stand in for the labels of a column that has too many for a bin each.

A label becomes its rows' mean target, less the overall mean and shrunk towards zero. A training row gets
the value from the folds that it is not in, so its own target cannot leak into its features.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ALL
from gpuboost.exact.hashing import STATISTIC_FOLDS, combine, derive_key
from gpuboost.kernels.arrays import convert_like, device_of, flush, to_host
from gpuboost.kernels.protocol import Matrix

N_FOLDS = 5


def fold_of(rows: HostArray, seed: int) -> HostArray:
    return combine(derive_key(seed, STATISTIC_FOLDS, 0), rows.astype(np.int64)) % N_FOLDS


def sum_by_cell(cells: HostArray, values: HostArray, n_levels: int, communicator: Communicator) -> HostArray:
    """Sums as [fold, level] of values rounded to a power of two, which keeps every sum of them exact."""
    shift = 52 - communicator.total_count(len(values)).bit_length() - math.frexp(communicator.max_magnitude(values))[1]
    sums = communicator.allreduce(
        np.bincount(cells, np.rint(np.ldexp(values, shift)), N_FOLDS * (n_levels + 1)).astype(np.int64)
    )
    return np.ldexp(sums.astype(np.float64), -shift).reshape(N_FOLDS, n_levels + 1)


def read_codes(dataset: Dataset, features: Sequence[int]) -> dict[int, HostArray]:
    """Those features' codes, with −1 for missing, in one pass."""
    codes = {feature: np.empty(dataset.n_rows, np.int32) for feature in features}
    for span, matrix in dataset.matrices_with_rows() if features else ():
        for feature, own in codes.items():
            own[span] = np.nan_to_num(
                to_host(matrix.read(slice(0, matrix.shape[0]), slice(feature, feature + 1)))[:, 0], nan=-1
            )
    return codes


def learn_statistics(
    codes: HostArray,
    folds: HostArray,
    n_levels: int,
    target: HostArray,
    weight: HostArray,
    smoothing: float,
    communicator: Communicator,
) -> HostArray:
    """Float32 as [fold, level]. Row f leaves out fold f, and the last row none. NaN marks an unseen level."""
    cells = folds * (n_levels + 1) + codes % (n_levels + 1)
    by_fold = [
        sum_by_cell(cells, values, n_levels, communicator) for values in (np.ones(len(target)), weight, target * weight)
    ]
    counts, weights, sums = (each.sum(axis=0) - np.vstack([each, np.zeros(n_levels + 1)]) for each in by_fold)
    all_counts, all_weights, all_sums = (each.sum(axis=1, keepdims=True) for each in (counts, weights, sums))
    with np.errstate(all="ignore"):
        values = (sums - weights * (all_sums / all_weights)) / (weights + smoothing * (all_weights / all_counts))
        return flush(np.where(weights > 0, values, np.nan).astype(np.float32))[:, :-1]


@dataclass(frozen=True)
class WithStatistics:
    """A matrix in which the codes of some features are looked up in tables."""

    matrix: Matrix
    tables: Mapping[int, HostArray]  # by feature: [level], or with `folds` [fold, level]
    folds: HostArray | None = None  # [row]

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> str:
        return self.matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        block = self.matrix.read(rows, columns)
        with device_of(block):
            return self.look_up(block, rows, range(self.shape[1])[columns])

    def look_up(self, block: Array, rows: slice | HostArray, features: range) -> Array:
        """A copy of a block of those rows and features, with statistics in place of codes."""
        xp = array_namespace(block)
        folds = None if self.folds is None else convert_like(self.folds[rows].astype(np.int64), block)
        block = xp.asarray(block, copy=True)
        for feature, table in self.tables.items():
            if feature in features:
                codes = block[:, features.index(feature)]
                places = xp.astype(xp.where(xp.isnan(codes), 0.0, codes), xp.int64)
                places = places if folds is None else places + folds * table.shape[1]
                values = xp.astype(xp.take(convert_like(table.ravel(), block), places), block.dtype)
                block[:, features.index(feature)] = xp.where(xp.isnan(codes), xp.nan, values)
        return block


def with_statistics(matrix: Matrix, tables: Mapping[int, HostArray], folds: HostArray | None = None) -> Matrix:
    return WithStatistics(matrix, tables, folds) if tables else matrix


def dataset_with_statistics(
    dataset: Dataset, tables: Mapping[int, HostArray], folds: HostArray | None = None
) -> Dataset:
    def matrices() -> Iterator[Matrix]:
        return (
            with_statistics(each, tables, None if folds is None else folds[span])
            for span, each in dataset.matrices_with_rows()
        )

    return replace(dataset, read_matrices=matrices)
