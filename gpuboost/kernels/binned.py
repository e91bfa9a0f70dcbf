"""Features as bins: which bins each feature has, and the binned rows.

A feature is kept in one of two ways, and no result depends on which. A dense one has a code for every row. A sparse one
has nearly all rows in one common bin, and an entry for each row in its other, rare bins. The form of the input plays no
part: a dense table's flags may be sparse features, and a sparse table's full columns are dense ones.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from scipy.sparse import coo_array, csr_array

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.kernels.sparse import SparseMatrix

Storage = TypeVar("Storage")

# What sparse features cost, in time and in memory, as multiples of a byte of dense codes for one row.
ENTRY_COST = 4.0
ROW_COST = 3.0  # for finding a row's entries, however few it has

NOT_DENSE = -1  # in `BinLayout.dense_positions`
NO_ENTRIES = Ragged(np.empty(0, np.int32), np.zeros(1, np.int32))  # those of no rows, which a worker may have


@dataclass(frozen=True, eq=False)
class BinLayout:
    """The bins of all features, numbered through, so that each feature has a range of its own.

    A feature's range has a bin for each interval between its edges, and then one for missing values. Within the
    feature a bin is known by its code, a byte: the number of edges below the value, or MISSING_BIN.
    """

    edges: Ragged  # [feature]: each code's largest value, rising. The last code has none.
    categorical: HostArray  # [feature]: Its bins are labels, and have no order.
    # These two may come from a sample, and decide only how the codes are stored. All workers have the same.
    common_codes: HostArray  # [feature]: the code of the bin with the most training rows, as uint8
    rare_shares: HostArray  # [feature]: the share of the training rows that are in its other bins

    @property
    def n_features(self) -> int:
        return len(self.edges)

    @cached_property
    def n_value_bins(self) -> HostArray:
        """For each feature, its bins besides the one for missing values."""
        return self.edges.lengths + 1

    @cached_property
    def range_starts(self) -> HostArray:
        """Feature f has the bins from `range_starts[f]` up to `range_starts[f + 1]`."""
        return starts_of(self.n_value_bins + 1)

    @cached_property
    def feature_of_bin(self) -> HostArray:
        """For each bin of all features, the feature that has it."""
        return np.repeat(np.arange(self.n_features, dtype=np.int32), np.diff(self.range_starts))

    @cached_property
    def code_of_bin(self) -> HostArray:
        """For each bin of all features, its code within its feature."""
        codes = np.arange(self.range_starts[-1]) - self.range_starts[self.feature_of_bin]
        last_of_each_feature = self.range_starts[1:] - 1
        codes[last_of_each_feature] = MISSING_BIN
        return codes.astype(np.uint8)

    @cached_property
    def is_sparse(self) -> HostArray:
        """[feature]: whether it is kept as entries, because that costs less than its share of a byte for each row."""
        n_bins = self.n_value_bins + 1
        features_per_byte = np.ones(self.n_features)
        for n_sharing, most_bins in ((2, 16), (3, 6), (4, 4), (5, 3), (8, 2)):
            features_per_byte[n_bins <= most_bins] = n_sharing
        savings = 1 / features_per_byte - ENTRY_COST * self.rare_shares
        saves = savings > 0
        return saves & (math.fsum(savings[saves]) > ROW_COST)

    @cached_property
    def dense_features(self) -> HostArray:
        return np.flatnonzero(~self.is_sparse)

    @cached_property
    def dense_positions(self) -> HostArray:
        """[feature]: where it stands in `dense_features`, or NOT_DENSE."""
        return np.where(self.is_sparse, NOT_DENSE, np.cumsum(~self.is_sparse) - 1)

    @cached_property
    def zero_codes(self) -> HostArray:
        """[feature]: the code of zero, which is the value of a sparse matrix's absent entries."""
        n_negative_before = starts_of(self.edges.values < 0)[self.edges.starts]
        return np.diff(n_negative_before).astype(np.uint8)

    @cached_property
    def features_with_rare_zeros(self) -> HostArray:
        """The sparse features whose common bin is not that of zero."""
        return np.flatnonzero(self.is_sparse & (self.common_codes != self.zero_codes))

    def bins_of_codes(self, features: HostArray, codes: HostArray) -> HostArray:
        return self.range_starts[features] + np.minimum(codes, self.n_value_bins[features])

    def read_sparse(self, matrix: SparseMatrix, rows: slice) -> csr_array:
        """Those rows, with a stored value wherever a sparse feature needs an entry. That may be a zero."""
        block = matrix.read_sparse(rows)
        features = self.features_with_rare_zeros
        if len(features) == 0:
            return block
        stored = block.tocoo()
        n_rows = block.shape[0]
        all_rows = np.concatenate([stored.row, np.repeat(np.arange(n_rows), len(features))])
        all_features = np.concatenate([stored.col, np.tile(features, n_rows)])
        values = np.concatenate([stored.data, np.zeros(n_rows * len(features), block.dtype)])
        return coo_array((values, (all_rows, all_features)), block.shape).tocsr()  # This adds up repeated entries.

    def upper_edges(self, features: HostArray, codes: HostArray) -> HostArray:
        """The largest value of each of these bins. From a feature's last value bin on, that is infinity."""
        has_edge = codes < self.n_value_bins[features] - 1
        edges = np.full(len(codes), np.inf)
        edges[has_edge] = self.edges.values[self.edges.starts[features[has_edge]] + codes[has_edge]]
        return edges

    def find_codes(self, features: HostArray, values: HostArray) -> HostArray:
        """The code of each flushed value within its feature. All take the steps of a binary search together."""
        n_below = np.zeros(len(values), np.int64)
        n_steps = int(self.n_value_bins[features].max(initial=1) - 1).bit_length()
        for bit in reversed(range(n_steps)):
            step = 1 << bit
            n_below += step * (self.upper_edges(features, n_below + step - 1) < values)
        return np.where(np.isnan(values), MISSING_BIN, n_below)


@dataclass(frozen=True, eq=False)
class BinnedMatrix(Generic[Storage]):
    """The code of each row's bin for each feature.

    An entry is a rare bin's number among the bins of all features, as int32. Within a row, the entries rise.
    """

    layout: BinLayout
    n_rows: int
    storage: Storage  # the codes, as the kernel set that made them keeps them
