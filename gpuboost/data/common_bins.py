"""Finding each feature's commonest bin, and the share of the rows in its other bins.

They decide only how the codes are stored, so a small sample is enough.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.row_sample import RowSample
from gpuboost.kernels.arrays import flush
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.kernels.sparse import SparseMatrix

COUNTED_ROWS = 1024  # A share of 25% then has a standard error of 1.4%, and one of 1% has 0.3%.
ENTRIES_PER_BLOCK = 1 << 16


def layout_with_common_bins(
    edges: Ragged, is_categorical: HostArray, sample: RowSample, are_mostly_absent: HostArray, kernels: Kernels
) -> BinLayout:
    """The layout of these edges. A feature that is mostly absent gets the bin of zero, whatever the sample says."""
    n_features = len(edges)
    layout = BinLayout(edges, is_categorical, np.zeros(n_features, np.uint8), np.ones(n_features))
    zero_bins = layout.range_starts[:-1] + layout.zero_codes

    sparse_matrices = [matrix for matrix in sample.matrices if isinstance(matrix, SparseMatrix)]
    dense_matrices = [matrix for matrix in sample.matrices if not isinstance(matrix, SparseMatrix)]
    counts = np.zeros(layout.range_starts[-1], np.int32)
    if sparse_matrices:
        count_sparse_rows(sparse_matrices, layout, zero_bins, counts)
    if dense_matrices:
        counts += kernels.count_by_bin(dense_matrices, layout)
    counts = reduce(np.add, sample.communicator.allgather(counts))

    common_bins = np.where(are_mostly_absent, zero_bins, find_fullest_bins(counts, layout))
    common_codes = (common_bins - layout.range_starts[:-1]).astype(np.uint8)
    common_codes[common_codes == layout.n_value_bins] = MISSING_BIN
    return replace(layout, common_codes=common_codes, rare_shares=1 - counts[common_bins] / sample.draw.total_rows)


def find_fullest_bins(counts: HostArray, layout: BinLayout) -> HostArray:
    """[feature]: the first of its bins with the highest count, as a number among all features' bins."""
    first_bins = layout.range_starts[:-1]
    highest_counts = np.maximum.reduceat(counts, first_bins)
    full_bins = np.flatnonzero(counts == np.repeat(highest_counts, np.diff(layout.range_starts)))
    return full_bins[np.searchsorted(full_bins, first_bins)]


def count_sparse_rows(
    matrices: Sequence[SparseMatrix], layout: BinLayout, zero_bins: HostArray, counts: HostArray
) -> None:
    """Add the rows to the counts of their bins. All begin in the bins of zero, and each entry moves one to its own."""
    counts[zero_bins] += sum(matrix.shape[0] for matrix in matrices)
    for matrix in matrices:
        for rows in matrix.blocks(ENTRIES_PER_BLOCK):
            block = matrix.read_sparse(rows)
            features = block.indices
            codes = layout.find_codes(features, flush(block.data))
            np.add.at(counts, layout.bins_of_codes(features, codes), np.int32(1))
            np.subtract.at(counts, zero_bins[features], np.int32(1))
