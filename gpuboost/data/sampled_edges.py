"""Reading the sample feature by feature, to give each feature with many values the edges of `quantiles.py`."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from gpuboost.array_types import Array, HostArray
from gpuboost.data.plain_quantiles import plain_edges
from gpuboost.data.quantiles import ColumnEdges, edges_of_rows, edges_of_weighted_rows
from gpuboost.data.row_sample import Draw, RowSample, read_flushed
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import Matrix, group_columns, row_blocks, span_of
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, Kernels
from gpuboost.kernels.ragged import Ragged, cut_lists
from gpuboost.kernels.sparse import SparseMatrix

ENTRIES_PER_BLOCK = 1 << 20

# Each block of a dense sample costs calls that hold the GIL. So a kernel set's blocks are enlarged, up to this size,
# as long as the sample still fills so many of them.
LARGE_BLOCK_CELLS = 1 << 20
FEWEST_LARGE_BLOCKS = 16


class SampledEdges(NamedTuple):
    """As `ColumnEdges`, with a list for each feature that was asked for."""

    edges: Ragged
    quantiles: Ragged


def edges_from_sample(sample: RowSample, features: HostArray, kernels: Kernels, max_bins: int) -> SampledEdges:
    """The edges of these rising features. Every worker gets the same."""
    has_sparse_rows = any(isinstance(matrix, SparseMatrix) for matrix in sample.matrices)
    if len(features) == 0:
        found = []
    elif any(sample.communicator.allgather(has_sparse_rows)):
        found = edges_from_sparse_sample(sample, features, max_bins)
    else:
        found = edges_from_dense_sample(sample, features, kernels, max_bins)
    edges = Ragged.of_lists([column.edges for column in found])
    return SampledEdges(edges, Ragged.of_lists([column.quantiles for column in found]))


def edges_from_dense_sample(
    sample: RowSample, features: HostArray, kernels: Kernels, max_bins: int
) -> list[ColumnEdges]:
    """The sample is read and sorted a block of features at a time, to bound memory."""

    def edges_of_group(group: HostArray) -> list[ColumnEdges]:
        block = read_dense(sample, span_of(group))
        return edges_of_columns(block, group - group[0], sample.draw, kernels, max_bins)

    # Reading a block is an exchange between workers. So whatever their kernel sets, they must all take the same blocks,
    # in the same order.
    is_distributed = sample.communicator.size > 1
    limits = DISTRIBUTED_LIMITS if is_distributed else kernels.limits
    n_rows = sample.draw.total_rows
    block_cells = max(limits.block_cells, min(n_rows * len(features) // FEWEST_LARGE_BLOCKS, LARGE_BLOCK_CELLS))
    groups = group_columns(features, block_cells // n_rows)
    found_by_group = map(edges_of_group, groups) if is_distributed else kernels.map(edges_of_group, groups)
    return list(chain.from_iterable(found_by_group))


def read_dense(sample: RowSample, features: slice) -> Array:
    """All workers' sampled rows of these features, as [row, feature], in the order of the workers."""
    if len(sample.matrices) == 1 and sample.communicator.size == 1:
        (matrix,) = sample.matrices
        return matrix.read(slice(0, matrix.shape[0]), features)  # It stays on its device.
    blocks_by_worker = sample.communicator.allgather(read_flushed(sample.matrices, features))
    return np.concatenate(list(chain.from_iterable(blocks_by_worker)))


def edges_of_columns(
    block: Array, columns: HostArray, draw: Draw, kernels: Kernels, max_bins: int
) -> list[ColumnEdges]:
    """The edges of those columns of a block of the sample, which is [row, column]."""
    needs_guards = not draw.is_complete
    if draw.weights is not None:
        by_column = flush(to_host(block).T[columns])
        return [edges_of_weighted_rows(values, draw.weights, max_bins, needs_guards) for values in by_column]

    sorted_columns = kernels.sort_columns(block, columns)
    found = plain_edges(sorted_columns, kernels, max_bins, needs_guards)
    others = np.array([column for column in range(len(columns)) if column not in found], np.intp)
    if len(others):
        values_of_others = to_host(kernels.take_rows(sorted_columns.values, others))
        for column, values in zip(others.tolist(), values_of_others, strict=True):
            found[column] = edges_of_rows(values[: sorted_columns.n_present[column]], max_bins, needs_guards)
    return [found[column] for column in range(len(columns))]


def edges_from_sparse_sample(sample: RowSample, features: HostArray, max_bins: int) -> list[ColumnEdges]:
    """For a sample in which some rows are sparse. A feature's absent entries count as one row with all their weight."""
    draw = sample.draw
    communicator = sample.communicator
    weights = np.ones(draw.total_rows, np.int64) if draw.weights is None else draw.weights
    total_weight = weights.sum()

    def edges_of_entries(rows: HostArray, values: HostArray) -> ColumnEdges:
        own_weights = weights[rows]
        if len(rows) < draw.total_rows:
            values = np.append(values, 0.0)
            own_weights = np.append(own_weights, total_weight - own_weights.sum())
        return edges_of_weighted_rows(values, own_weights, max_bins, needs_guards=not draw.is_complete)

    own_entries = entries_by_feature(sample.matrices, features)
    n_entries = np.sum(communicator.allgather(np.diff(own_entries.indptr)), axis=0)
    found = []
    for block in cut_lists(n_entries, ENTRIES_PER_BLOCK):
        entries = vstack(communicator.allgather(own_entries[:, block]), format="csc")
        for start, stop in pairwise(entries.indptr.tolist()):
            found.append(edges_of_entries(entries.indices[start:stop], entries.data[start:stop]))
    return found


def entries_by_feature(matrices: Sequence[Matrix], features: HostArray) -> csc_array:
    """The flushed entries of these features in all matrices' rows. A dense matrix has one for each cell but a zero."""
    blocks = [csr_array((0, len(features)), dtype=np.float32)]  # A worker may have no rows.
    for matrix in matrices:
        if isinstance(matrix, SparseMatrix):
            for rows in matrix.blocks(ENTRIES_PER_BLOCK):
                block = matrix.read_sparse(rows)[:, features]
                block.data = flush(block.data)
                blocks.append(block)
        else:
            for _, rows, _ in row_blocks([matrix], ENTRIES_PER_BLOCK):
                blocks.append(csr_array(flush(to_host(matrix.read(rows))[:, features])))
    by_row = vstack(blocks, format="csr")
    blocks.clear()  # Otherwise there would be three copies at once.
    return by_row.tocsc()
