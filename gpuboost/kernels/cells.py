"""The cells of a histogram: one for each bin that a split could depend on.

    cell    0        1 … n_sparse_cells − 1               n_sparse_cells …
    sums    totals   the sparse features' rare bins       all bins of the round's dense features

Features and their codes rise within each part. A sparse feature's common bin has no cell, because sums are exact and it
is the node's totals less the feature's other bins. A rare bin without entries has none either, and a sparse feature
with too few entries for a leaf has none at all. So a one-hot column takes one cell, or nothing.

Kernel sets compare and exchange histograms in this layout, as [channel, cell]. Each may keep them in its own way.
"""

from dataclasses import dataclass

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.ragged import starts_of

TOTAL_CELL = 0
NO_CELL = -1


@dataclass(frozen=True, eq=False)
class CellLayout:
    """All workers of a fit have the same one. The sparse part is that of every round, whichever features it draws."""

    bins: BinLayout
    sparse_features: HostArray  # those that have cells, rising
    sparse_starts: HostArray  # for each of them its first cell, and then `n_sparse_cells`
    cell_of_bin: HostArray  # [bin]: as int32, the cell of an entry in that bin, or NO_CELL
    sparse_codes: HostArray  # [sparse cell]: its bin's code, as uint8. That of TOTAL_CELL means nothing.
    entry_counts: HostArray  # [sparse cell]: its entries in all rows of all workers

    @property
    def n_sparse_cells(self) -> int:
        """With TOTAL_CELL."""
        return len(self.sparse_codes)

    @property
    def n_entries(self) -> int:
        return int(self.entry_counts.sum())

    def dense_starts(self, dense_features: HostArray) -> HostArray:
        """For a round with these dense features: each one's first cell, and then the number of all cells."""
        return self.n_sparse_cells + starts_of(self.bins.n_value_bins[dense_features] + 1)

    def count_dense_cells(self, n_drawn: int) -> int:
        """The most cells that the dense features take in a round that draws so many features."""
        sizes = self.bins.n_value_bins[self.bins.dense_features] + 1
        return int(np.sort(sizes)[-n_drawn:].sum())


def lay_out_cells(bins: BinLayout, entry_counts: HostArray, fewest_entries: int) -> CellLayout:
    """`entry_counts` is [bin]. A sparse feature gets cells if it has `fewest_entries`, which must be at least 1."""
    can_split = np.add.reduceat(entry_counts, bins.range_starts[:-1]) >= fewest_entries
    used_bins = np.flatnonzero(entry_counts)
    used_bins = used_bins[can_split[bins.feature_of_bin[used_bins]]]
    first_cell = TOTAL_CELL + 1
    cell_of_bin = np.full(len(entry_counts), NO_CELL, np.int32)
    cell_of_bin[used_bins] = first_cell + np.arange(len(used_bins))

    sparse_features = np.flatnonzero(can_split)
    first_bins = np.append(bins.range_starts[sparse_features], len(entry_counts))
    return CellLayout(
        bins=bins,
        sparse_features=sparse_features,
        sparse_starts=first_cell + np.searchsorted(used_bins, first_bins),
        cell_of_bin=cell_of_bin,
        sparse_codes=np.insert(bins.code_of_bin[used_bins], TOTAL_CELL, 0),
        entry_counts=np.insert(entry_counts[used_bins], TOTAL_CELL, 0),
    )
