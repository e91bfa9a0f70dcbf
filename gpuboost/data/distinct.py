"""Finding the values of the features that have only a few, in one pass over dense and sparse matrices."""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.kernels.arrays import flush
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.value_sets import ValueSets

ENTRIES_PER_BLOCK = 1 << 18
ONE = np.int32(1)  # `np.add.at` is fast only if this has the type of the counts.


class Findings(NamedTuple):
    """What all workers' rows show of each feature."""

    few_values: Ragged  # [feature]: its distinct values, rising, or none if it has too many or is not numeric
    have_many_values: HostArray  # [feature]: It is numeric, and has more values than the limit.
    are_mostly_absent: HostArray  # [feature]: Most rows are sparse ones without an entry for it.


class DistinctValues:
    """Collects the values of each numeric feature, until it has more than `limit`."""

    def __init__(self, is_numeric: HostArray, limit: int) -> None:
        self.is_numeric = is_numeric
        self.sets = ValueSets(is_numeric, limit)
        self.n_rows = 0
        self.n_sparse_rows = 0
        # By feature: its entries in blocks that have only ones, which need no more than counting, and in other blocks.
        self.n_ones = np.zeros(len(is_numeric), np.int32)
        self.n_other_entries = np.zeros(len(is_numeric), np.int32)
        # One value that each feature is known to have. That settles the entries of scaled flags without a sort.
        self.known_values = np.full(len(is_numeric), np.nan)

    def add(self, matrix: Matrix, kernels: Kernels) -> None:
        self.n_rows += matrix.shape[0]
        if isinstance(matrix, SparseMatrix):
            self.n_sparse_rows += matrix.shape[0]
            for rows in matrix.blocks(ENTRIES_PER_BLOCK):
                block = matrix.read_sparse(rows)
                self.add_entries(block.indices.astype(np.intp), block.data)
        elif self.sets.is_open.any():
            self.sets.update(kernels.distinct_values(matrix, self.sets.is_open, self.sets.limit))

    def add_entries(self, features: HostArray, values: HostArray) -> None:
        if (values == 1).all():
            np.add.at(self.n_ones, features, ONE)
            return
        np.add.at(self.n_other_entries, features, ONE)
        may_be_new = (values != self.known_values[features]) & self.sets.is_open[features] & ~np.isnan(values)
        places = np.flatnonzero(may_be_new)
        features = features[places]
        values = flush(values[places])
        self.known_values[features] = values
        self.sets.add(features, values)

    def finish(self, communicator: Communicator) -> Findings:
        n_absent = self.n_sparse_rows - self.n_ones - self.n_other_entries
        for value, counts in ((0, n_absent), (1, self.n_ones)):
            features = np.flatnonzero(counts)
            self.sets.add(features, np.full(len(features), value, np.float32))

        sets = self.sets
        if communicator.size > 1:
            self.sets.merge()
            sets = ValueSets(self.is_numeric, self.sets.limit)
            for workers_sets in communicator.allgather(self.sets):
                sets.update(workers_sets)
            n_absent = np.sum(communicator.allgather(n_absent), axis=0)

        few_values = sets.lists()
        are_mostly_absent = n_absent > communicator.total_count(self.n_rows) // 2
        return Findings(few_values, self.is_numeric & ~sets.is_open, are_mostly_absent)
