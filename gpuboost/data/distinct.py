"""Finding the values of the features that have only a few, in one pass over dense and sparse matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.kernels.arrays import flush
from gpuboost.kernels.blocks import Matrix, spans
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.sparse import SparseMatrix

HEAD_ROWS = 2048  # A matrix's first rows are enough to show that most continuous features have too many values.
ENTRIES_PER_BLOCK = 1 << 16
FEWEST_PAIRS_TO_MERGE = 1 << 16


class Pairs(NamedTuple):
    """Values that features are known to have. They are flushed, and none is NaN."""

    features: HostArray
    values: HostArray


class Findings(NamedTuple):
    """What all workers' rows show of each feature."""

    few_values: Ragged  # [feature]: its distinct values, rising, or none if it has too many or is not numeric
    have_many_values: HostArray  # [feature]: It is numeric, and has more values than the limit.
    are_mostly_absent: HostArray  # [feature]: Most rows are sparse ones without an entry for it.


class DistinctValues:
    """Collects the values of the numeric features, and drops a feature once it has more than `limit`."""

    def __init__(self, is_numeric: HostArray, limit: int) -> None:
        n_features = len(is_numeric)
        self.is_numeric = is_numeric
        self.limit = limit
        self.have_few_values = is_numeric.copy()
        self.merged = Pairs(np.empty(0, np.int32), np.empty(0, np.float32))
        self.unmerged: list[Pairs] = []
        self.n_unmerged = 0
        self.n_rows = 0
        self.n_sparse_rows = 0
        self.n_entries = np.zeros(n_features, np.int64)
        # One value that each feature is known to have. That settles nearly all entries of flags without a sort.
        self.known_value = np.full(n_features, np.nan)

    def add(self, matrix: Matrix, kernels: Kernels) -> None:
        self.n_rows += matrix.shape[0]
        if isinstance(matrix, SparseMatrix):
            self.add_sparse(matrix)
        elif self.have_few_values.any():
            self.add_dense(matrix, kernels)

    def add_dense(self, matrix: Matrix, kernels: Kernels) -> None:
        self.have_few_values &= count_values_in_head(matrix, kernels, self.limit) <= self.limit
        features = np.flatnonzero(self.have_few_values)
        if len(features) == 0:
            return
        found = kernels.distinct_values(matrix, features, self.limit)
        self.have_few_values[features] = [values is not None for values in found]
        lists = Ragged.of_lists([values for values in found if values is not None])
        self.add_pairs(np.flatnonzero(self.have_few_values)[lists.owners], lists.values)

    def add_sparse(self, matrix: SparseMatrix) -> None:
        self.n_sparse_rows += matrix.shape[0]
        for rows in matrix.blocks(ENTRIES_PER_BLOCK):
            block = matrix.read_sparse(rows)
            features = block.indices.astype(np.intp)
            np.add.at(self.n_entries, features, 1)
            unsettled = np.flatnonzero(block.data != self.known_value[features])
            self.add_entries(features[unsettled], block.data[unsettled])

    def add_entries(self, features: HostArray, values: HostArray) -> None:
        matters = self.have_few_values[features] & ~np.isnan(values)
        features = features[matters]
        values = flush(values[matters])
        self.known_value[features] = values
        self.add_pairs(features, values)

    def add_pairs(self, features: HostArray, values: HostArray) -> None:
        """A merge waits until the new pairs are as many as the old, so that all merges cost little more than one."""
        self.unmerged.append(Pairs(features.astype(np.int32), values))
        self.n_unmerged += len(values)
        if self.n_unmerged >= max(len(self.merged.values), FEWEST_PAIRS_TO_MERGE):
            self.merge([self.merged, *self.unmerged])

    def merge(self, parts: Sequence[Pairs]) -> None:
        """Keep these in place of all pairs so far, without the features that have too many."""
        features, values = unique_pairs(parts)
        is_beyond_limit = features[self.limit :] == features[: -self.limit]
        self.have_few_values[features[self.limit :][is_beyond_limit]] = False
        is_kept = self.have_few_values[features]
        self.merged = Pairs(features[is_kept], values[is_kept])
        self.unmerged = []
        self.n_unmerged = 0

    def finish(self, communicator: Communicator) -> Findings:
        n_absent = self.n_sparse_rows - self.n_entries
        features_with_zero = np.flatnonzero(n_absent).astype(np.int32)
        zeros = Pairs(features_with_zero, np.zeros(len(features_with_zero), np.float32))
        self.merge([self.merged, *self.unmerged, zeros])
        if communicator.size > 1:
            self.have_few_values = np.all(communicator.allgather(self.have_few_values), axis=0)
            self.merge(communicator.allgather(self.merged))
            n_absent = np.sum(communicator.allgather(n_absent), axis=0)

        n_values = np.bincount(self.merged.features, minlength=len(self.is_numeric))
        return Findings(
            few_values=Ragged(self.merged.values.astype(np.float64), starts_of(n_values)),
            have_many_values=self.is_numeric & ~self.have_few_values,
            are_mostly_absent=2 * n_absent > communicator.total_count(self.n_rows),
        )


def unique_pairs(parts: Sequence[Pairs]) -> Pairs:
    """Each pair once, ordered by feature and then by value.

    A sort of whole numbers that hold a pair's feature and its value's rank is several times faster than `np.lexsort`.
    """
    features = np.concatenate([part.features for part in parts])
    values = np.concatenate([part.values for part in parts])
    by_value = np.argsort(values)
    rank_bits = len(values).bit_length()
    keys = features[by_value].astype(np.int64) << rank_bits
    keys |= np.arange(len(values))
    keys.sort()
    features = (keys >> rank_bits).astype(np.int32)
    keys &= (1 << rank_bits) - 1
    values = values[by_value][keys]

    is_first = np.ones(len(values), bool)
    is_first[1:] = (features[1:] != features[:-1]) | (values[1:] != values[:-1])
    return Pairs(features[is_first], values[is_first])


def count_values_in_head(matrix: Matrix, kernels: Kernels, limit: int) -> HostArray:
    """[feature]: its number of distinct values in the first rows, or `limit` + 1 if there are more."""
    n_rows, n_features = matrix.shape
    head = slice(0, min(n_rows, HEAD_ROWS))

    def count(features: slice) -> HostArray:
        return kernels.count_distinct(matrix.read(head, features), limit)

    feature_blocks = list(spans(n_features, kernels.limits.block_cells // HEAD_ROWS))
    return np.concatenate(kernels.map(count, feature_blocks))
