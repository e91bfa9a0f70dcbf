"""Choosing each feature's bin edges from the training rows.

A value goes left of an edge if it is at most the edge, so its bin is the number of edges below it. There are three
sorts of feature:

- A categorical one gets a bin for each code.
- A numeric one with at most `max_bins` distinct values, over all rows, gets a bin for each value.
- Any other gets quantiles of a sample of the rows, which `quantiles.py` computes.

One pass over the data finds the distinct values and draws the sample. Neither depends on how the rows are divided into
matrices or among workers, so the edges do not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix, RowSubset
from gpuboost.data.quantiles import edges_between, quantile_edges
from gpuboost.exact.hashing import BIN_SAMPLE, combine, derive_key
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import Matrix, spans
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, Kernels
from gpuboost.kernels.records import N_BINS

SAMPLE_ROWS = 1 << 17
HEAD_ROWS = 2048  # A matrix's first rows are enough to show that most continuous features have too many values.
N_TYPICAL_VALUES = 48

# By feature: its sorted distinct values so far. A feature is dropped as soon as it is found to have too many.
DistinctValues = dict[int, HostArray]


class BinEdges(NamedTuple):
    """What the training rows show of each feature's values."""

    edges: HostArray  # [feature, N_BINS]: rising, and padded with infinity
    typical_values: HostArray  # [feature, N_TYPICAL_VALUES]: for default grids and plots; rising, and padded with NaN

    def set_edges(self, feature: int, edges: HostArray) -> None:
        self.edges[feature, : len(edges)] = edges

    def set_typical_values(self, feature: int, candidates: HostArray) -> None:
        """Keep the finite ones of these rising values, or an evenly spaced choice from the first to the last."""
        values = candidates[np.isfinite(candidates)]
        if len(values) > N_TYPICAL_VALUES:
            chosen = np.arange(N_TYPICAL_VALUES) * (len(values) - 1) // (N_TYPICAL_VALUES - 1)
            values = values[chosen]
        self.typical_values[feature, : len(values)] = values


class RowSample(NamedTuple):
    """The rows from which quantiles are taken."""

    matrices: list[Matrix]  # this worker's part of them
    total_rows: int  # over all workers
    communicator: Communicator

    def read(self, features: slice) -> Array:
        """All workers' sampled rows of these features, as [row, feature], in no particular order."""
        blocks = [matrix.read(slice(0, matrix.shape[0]), features) for matrix in self.matrices]
        if len(blocks) == 1 and self.communicator.size == 1:
            return blocks[0]  # It stays on its device.
        # Joining blocks may widen float32 ones, whose subnormals would then no longer count as zero.
        own_blocks = [flush(to_host(block)) for block in blocks]
        all_blocks = []
        for workers_blocks in self.communicator.allgather(own_blocks):
            all_blocks.extend(workers_blocks)
        return np.concatenate(all_blocks)


def find_edges(dataset: Dataset, label_counts: HostArray, kernels: Kernels, max_bins: int, seed: int) -> BinEdges:
    """Choose the edges of all features. Every worker gets the same ones.

    `label_counts`, as [feature], has the number of labels of each categorical feature, and 0 for the others.
    """
    is_numeric = label_counts == 0
    distinct_values, sample = scan_dataset(dataset, np.flatnonzero(is_numeric).tolist(), kernels, max_bins, seed)
    result = BinEdges(
        edges=np.full((dataset.n_features, N_BINS), np.inf),
        typical_values=np.full((dataset.n_features, N_TYPICAL_VALUES), np.nan),
    )

    for feature in np.flatnonzero(~is_numeric).tolist():
        between_codes = np.arange(label_counts[feature] - 1) + 0.5
        result.set_edges(feature, between_codes)

    needs_quantiles = is_numeric.copy()
    for feature, values in distinct_values.items():
        result.set_edges(feature, edges_between(values[:-1], values[1:]))
        result.set_typical_values(feature, values)
        needs_quantiles[feature] = False

    set_quantile_edges(result, needs_quantiles, sample, kernels, max_bins)
    return result


def scan_dataset(
    dataset: Dataset, numeric_features: list[int], kernels: Kernels, max_bins: int, seed: int
) -> tuple[DistinctValues, RowSample]:
    """In one pass, find the values of the features that have at most `max_bins` over all workers, and a sample."""
    communicator = dataset.communicator
    sampled_numbers = sample_rows(communicator.total_count(dataset.n_rows), seed)
    if dataset.row_numbers is None:
        sampled_rows = sampled_numbers
    else:
        sampled_rows = np.flatnonzero(np.isin(dataset.row_numbers, sampled_numbers))

    distinct_values: DistinctValues = {feature: np.empty(0) for feature in numeric_features}
    sampled_matrices = []
    for span, matrix in dataset.matrices_with_rows():
        distinct_values = add_distinct_values(distinct_values, matrix, kernels, max_bins)
        first, stop = np.searchsorted(sampled_rows, [span.start, span.stop])
        if first < stop:
            rows_of_matrix = sampled_rows[first:stop] - span.start
            sampled_matrices.append(keep_rows(matrix, rows_of_matrix, dataset.is_streamed))

    distinct_values = merge_distinct_values(communicator.allgather(distinct_values), max_bins)
    return distinct_values, RowSample(sampled_matrices, len(sampled_numbers), communicator)


def sample_rows(n_rows: int, seed: int) -> HostArray:
    """Rising row numbers: one, chosen by hash, from each of SAMPLE_ROWS equal stretches. Or all, if they are fewer."""
    if n_rows <= SAMPLE_ROWS:
        return np.arange(n_rows)
    stretch_bounds = np.arange(SAMPLE_ROWS + 1) * n_rows // SAMPLE_ROWS
    hashes = combine(derive_key(seed, BIN_SAMPLE, 0), np.arange(SAMPLE_ROWS))
    return stretch_bounds[:-1] + hashes % np.diff(stretch_bounds)


def keep_rows(matrix: Matrix, rows: HostArray, is_streamed: bool) -> Matrix:
    """Some rows of a matrix, in a form that can still be read after the pass."""
    if len(rows) < matrix.shape[0]:
        matrix = RowSubset(matrix, rows)
    if not is_streamed:
        return matrix
    # A source may overwrite one batch to make the next.
    block = to_host(matrix.read(slice(0, len(rows))))
    return ArrayMatrix(np.array(block, copy=True))


def add_distinct_values(so_far: DistinctValues, matrix: Matrix, kernels: Kernels, limit: int) -> DistinctValues:
    """Add a matrix's values, and drop the features that then have more than `limit`."""
    if not so_far:
        return so_far
    n_values_in_head = count_values_in_head(matrix, kernels, limit)
    candidates = [feature for feature in so_far if n_values_in_head[feature] <= limit]
    if not candidates:
        return {}
    values_of_candidates = kernels.distinct_values(matrix, np.array(candidates), limit)
    in_matrix = {}
    for feature, values in zip(candidates, values_of_candidates, strict=True):
        if values is not None:
            in_matrix[feature] = values
    return merge_distinct_values([so_far, in_matrix], limit)


def count_values_in_head(matrix: Matrix, kernels: Kernels, limit: int) -> HostArray:
    """[feature]: its number of distinct values in the first rows, or `limit` + 1 if there are more."""
    n_rows, n_features = matrix.shape
    head = slice(0, min(n_rows, HEAD_ROWS))

    def count(features: slice) -> HostArray:
        return kernels.count_distinct(matrix.read(head, features), limit)

    feature_blocks = list(spans(n_features, kernels.limits.block_cells // HEAD_ROWS))
    return np.concatenate(kernels.map(count, feature_blocks))


def merge_distinct_values(parts: Sequence[DistinctValues], limit: int) -> DistinctValues:
    """The values of all parts, for the features that no part has dropped and that have at most `limit` in all."""
    merged = {}
    for feature in parts[0]:
        if all(feature in part for part in parts):
            values = np.unique(np.concatenate([part[feature] for part in parts]))
            if len(values) <= limit:
                merged[feature] = values
    return merged


def set_quantile_edges(
    result: BinEdges, needs_quantiles: HostArray, sample: RowSample, kernels: Kernels, max_bins: int
) -> None:
    """Fill in the marked features. The sample is read and sorted a block of features at a time, to bound memory."""

    def set_block(block: slice) -> None:
        positions_in_block = np.flatnonzero(needs_quantiles[block])
        sorted_columns = kernels.sort_columns(sample.read(block), positions_in_block)
        features = block.start + positions_in_block
        for feature, edges in zip(features, quantile_edges(sorted_columns, kernels, max_bins), strict=True):
            result.set_edges(feature, edges)
            result.set_typical_values(feature, edges)

    # Reading a block is an exchange between workers. So whatever their kernel sets, they must all take the same blocks,
    # in the same order.
    is_distributed = sample.communicator.size > 1
    limits = DISTRIBUTED_LIMITS if is_distributed else kernels.limits
    all_blocks = spans(len(needs_quantiles), limits.block_cells // sample.total_rows)
    blocks = [block for block in all_blocks if needs_quantiles[block].any()]
    if is_distributed:
        for block in blocks:
            set_block(block)
    else:
        kernels.map(set_block, blocks)
