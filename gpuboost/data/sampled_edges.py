"""Reading the sample feature by feature, to give each feature with many values the edges of `quantiles.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from gpuboost.array_types import Array, HostArray
from gpuboost.data.plain_quantiles import plain_edges
from gpuboost.data.quantiles import ColumnEdges, edges_of_rows, edges_of_weighted_rows
from gpuboost.data.row_sample import Draw, RowSample
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import LARGE_BLOCK_CELLS, Matrix, group_columns, read_flushed, row_blocks, span_of, spans
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, Kernels
from gpuboost.kernels.ragged import Ragged, cut_lists
from gpuboost.kernels.sparse import SparseMatrix

ENTRIES_PER_BLOCK = 1 << 20

# Each block of a dense sample costs calls that hold the GIL. So a kernel set's blocks are enlarged, up to
# LARGE_BLOCK_CELLS, as long as the sample still fills so many of them.
FEWEST_LARGE_BLOCKS = 16
MOST_FETCHED_CELLS = 1 << 27  # of sorted columns that are brought to the host at once


class SampledEdges(NamedTuple):
    """As `ColumnEdges`, with a list for each feature that was asked for."""

    edges: Ragged
    quantiles: Ragged

    @classmethod
    def of_columns(cls, found: Sequence[ColumnEdges]) -> "SampledEdges":
        edges = Ragged.of_lists([column.edges for column in found])
        return cls(edges, Ragged.of_lists([column.quantiles for column in found]))

    @classmethod
    def join(cls, parts: Sequence["SampledEdges"]) -> "SampledEdges":
        if len(parts) == 1:
            return parts[0]
        return cls(Ragged.join([part.edges for part in parts]), Ragged.join([part.quantiles for part in parts]))


def edges_from_sample(sample: RowSample, features: HostArray, kernels: Kernels, max_bins: int) -> SampledEdges:
    """The edges of these rising features. Every worker gets the same."""
    has_sparse_rows = any(isinstance(matrix, SparseMatrix) for matrix in sample.matrices)
    if len(features) == 0:
        return SampledEdges.of_columns([])
    if any(sample.communicator.allgather(has_sparse_rows)):
        return SampledEdges.of_columns(edges_from_sparse_sample(sample, features, max_bins))
    return edges_from_dense_sample(sample, features, kernels, max_bins)


def edges_from_dense_sample(sample: RowSample, features: HostArray, kernels: Kernels, max_bins: int) -> SampledEdges:
    """The sample is read and sorted a block of features at a time, to bound memory."""

    def edges_of_group(group: HostArray) -> SampledEdges:
        block = read_dense(sample, span_of(group))
        return edges_of_columns(block, group - group[0], sample.draw, kernels, max_bins)

    n_rows = sample.draw.total_rows
    large_block_cells = min(n_rows * len(features) // FEWEST_LARGE_BLOCKS, LARGE_BLOCK_CELLS)
    groups = group_columns(features, max(cells_to_sort(sample, kernels), large_block_cells) // n_rows)
    if kernels.device == "cpu" and sample.communicator.size == 1:
        return SampledEdges.join(kernels.map(edges_of_group, groups))
    return SampledEdges.join([edges_of_group(group) for group in groups])


def cells_to_sort(sample: RowSample, kernels: Kernels) -> int:
    # Reading a block is an exchange between workers. So whatever their kernel sets, they must all take the same blocks,
    # in the same order.
    if sample.communicator.size > 1:
        return DISTRIBUTED_LIMITS.block_cells
    if len(sample.matrices) > 1:  # They are joined on the host.
        return kernels.limits.block_cells
    return kernels.cells_to_sort(sample.matrices[0])


def read_dense(sample: RowSample, features: slice) -> Array:
    """All workers' sampled rows of these features, as [row, feature], in the order of the workers."""
    if len(sample.matrices) == 1 and sample.communicator.size == 1:
        (matrix,) = sample.matrices
        return matrix.read(slice(0, matrix.shape[0]), features)  # It stays on its device.
    blocks_by_worker = sample.communicator.allgather(read_flushed(sample.matrices, features))
    return np.concatenate(list(chain.from_iterable(blocks_by_worker)))


def edges_of_columns(block: Array, columns: HostArray, draw: Draw, kernels: Kernels, max_bins: int) -> SampledEdges:
    """The edges of those columns of a block of the sample, which is [row, column]."""
    needs_guards = not draw.is_complete
    if draw.weights is not None:
        by_column = list(flush(to_host(kernels.take_rows(block.T, columns))))
        find = partial(edges_of_weighted_rows, weights=draw.weights, max_bins=max_bins, needs_guards=needs_guards)
        return edges_on_host(find, by_column, kernels)

    sorted_columns = kernels.sort_columns(block, columns)
    plain = plain_edges(sorted_columns, kernels, max_bins, needs_guards)
    parts = [SampledEdges(plain.edges, plain.quantiles)]
    others = np.delete(np.arange(len(columns)), plain.columns)
    if len(others) == 0:
        return parts[0]
    for lot in spans(len(others), MOST_FETCHED_CELLS // draw.total_rows):
        values = to_host(kernels.take_rows(sorted_columns.values, others[lot]))
        present = [own[:length] for own, length in zip(values, sorted_columns.n_present[others[lot]], strict=True)]
        find = partial(edges_of_rows, max_bins=max_bins, needs_guards=needs_guards)
        parts.append(edges_on_host(find, present, kernels))
    found = SampledEdges.join(parts)
    places = np.argsort(np.concatenate([plain.columns, others]))
    return SampledEdges(found.edges.take(places), found.quantiles.take(places))


def edges_on_host(
    find: Callable[[HostArray], ColumnEdges], by_column: Sequence[HostArray], kernels: Kernels
) -> SampledEdges:
    """A CPU's threads each have a block of their own. Those of a GPU's host share out the columns of one."""
    if kernels.device == "cpu":
        return SampledEdges.of_columns([find(values) for values in by_column])
    return SampledEdges.of_columns(kernels.map(find, by_column))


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
