"""Choosing each feature's bin edges from the training rows.

A value goes left of an edge if it is at most the edge, so its bin is the number of edges below it. There are three
sorts of feature:

- A categorical one gets a bin for each code.
- A numeric one with at most `max_bins` distinct values, over all rows, gets a bin for each value.
- Any other gets weighted quantiles of a sample of the rows, which `quantiles.py` computes.

The sample of a large table is drawn as if each row were there once for each unit of its weight, and then needs no
weights. A small table is taken whole, with its weights.

One pass over the data finds the distinct values and draws the sample. Neither depends on how the rows are divided into
matrices or among workers, so the edges do not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix, row_subset
from gpuboost.data.plain_quantiles import plain_edges
from gpuboost.data.quantiles import (
    ColumnEdges,
    edges_between,
    edges_of_rows,
    edges_of_weighted_rows,
    size_of_shared_bins,
)
from gpuboost.data.weights import common_weight, units_before_rows, whole_weights
from gpuboost.exact.hashing import BIN_SAMPLE, combine, derive_key
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import Matrix, spans
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, Kernels
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.records import N_BINS

SAMPLE_ROWS = 1 << 17
SAMPLE_ROWS_PER_WEIGHTED_ROW = 4  # Sorting a row with its weight costs as much as sorting so many without.
WEIGHT_BITS = 45  # Units of weight are numbered, and such a number times SAMPLE_ROWS must fit in an int64.
HEAVY_ROW_SHARES = 128  # A row counts for at most one in so many of the sample.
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


class Draw(NamedTuple):
    """The choice of the rows from which quantiles are taken."""

    rows: HostArray  # this worker's, rising. A heavy row may be drawn several times.
    total_rows: int  # over all workers
    weights: HostArray | None = None  # of all workers' rows, by rank, if they count
    is_complete: bool = True  # No row was left out.


class RowSample(NamedTuple):
    """The rows that were drawn."""

    draw: Draw
    matrices: list[Matrix]  # this worker's part of them
    communicator: Communicator

    def read(self, features: slice) -> Array:
        """All workers' sampled rows of these features, as [row, feature], in the order of the workers."""
        blocks = [matrix.read(slice(0, matrix.shape[0]), features) for matrix in self.matrices]
        if len(blocks) == 1 and self.communicator.size == 1:
            return blocks[0]  # It stays on its device.
        # Joining blocks may widen float32 ones, whose subnormals would then no longer count as zero.
        own_blocks = [flush(to_host(block)) for block in blocks]
        all_blocks = []
        for workers_blocks in self.communicator.allgather(own_blocks):
            all_blocks.extend(workers_blocks)
        return np.concatenate(all_blocks)


def find_edges(
    dataset: Dataset, label_counts: HostArray, kernels: Kernels, max_bins: int, seed: int
) -> tuple[BinLayout, HostArray]:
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
    is_edge = result.edges < np.inf
    edges = Ragged(result.edges[is_edge], starts_of(is_edge.sum(axis=1)))
    layout = BinLayout(edges, ~is_numeric, np.zeros(len(edges), np.uint8), np.ones(len(edges)))
    return layout, result.typical_values


def scan_dataset(
    dataset: Dataset, numeric_features: list[int], kernels: Kernels, max_bins: int, seed: int
) -> tuple[DistinctValues, RowSample]:
    """In one pass, find the values of the features that have at most `max_bins` over all workers, and a sample."""
    communicator = dataset.communicator
    draw = draw_rows(dataset, seed)
    distinct_values: DistinctValues = {feature: np.empty(0) for feature in numeric_features}
    sampled_matrices = []
    for span, matrix in dataset.matrices_with_rows():
        distinct_values = add_distinct_values(distinct_values, matrix, kernels, max_bins)
        first, stop = np.searchsorted(draw.rows, [span.start, span.stop])
        if first < stop:
            rows_of_matrix = draw.rows[first:stop] - span.start
            sampled_matrices.append(keep_rows(matrix, rows_of_matrix, dataset.is_streamed))

    distinct_values = merge_distinct_values(communicator.allgather(distinct_values), max_bins)
    return distinct_values, RowSample(draw, sampled_matrices, communicator)


def draw_rows(dataset: Dataset, seed: int) -> Draw:
    """The same rows, however they are divided among workers."""
    communicator = dataset.communicator
    n_rows = communicator.total_count(dataset.n_rows)
    weight = dataset.targets.weight
    if weight is None or common_weight(weight, communicator) is not None:
        numbers = sample_rows(n_rows, seed)
        rows = numbers if dataset.row_numbers is None else np.flatnonzero(np.isin(dataset.row_numbers, numbers))
        return Draw(rows, len(numbers), is_complete=len(numbers) == n_rows)

    units = whole_weights(weight, communicator, WEIGHT_BITS).units
    if n_rows * SAMPLE_ROWS_PER_WEIGHTED_ROW <= SAMPLE_ROWS:
        return Draw(np.arange(dataset.n_rows), n_rows, weights=np.concatenate(communicator.allgather(units)))

    units = limit_heavy_rows(units, communicator)
    n_units = communicator.total_count(units.sum())
    numbers = sample_rows(n_units, seed)
    first_units = units_before_rows(units, dataset.row_numbers, communicator)
    # A unit belongs to the last row that begins at or before it, unless that has ended: then it is another worker's.
    rows = np.searchsorted(first_units, numbers, side="right") - 1
    end_units = np.append(first_units + units, 0)  # The last entry serves a unit before all of this worker's rows.
    return Draw(rows[numbers < end_units[rows]], len(numbers), is_complete=len(numbers) == n_units)


def limit_heavy_rows(units: HostArray, communicator: Communicator) -> HostArray:
    """Lighten rows that would crowd the others out of the sample. No value gets more than a bin, however heavy."""
    n_units = communicator.total_count(units.sum())
    if communicator.max_magnitude(units) * HEAVY_ROW_SHARES <= n_units:
        return units
    own_heaviest = np.sort(units)[-HEAVY_ROW_SHARES:]
    heaviest = np.sort(np.concatenate(communicator.allgather(own_heaviest)))[::-1][:HEAVY_ROW_SHARES]
    shared_units, n_shares = size_of_shared_bins(heaviest, n_units, len(heaviest))
    return np.minimum(units, shared_units // n_shares)


def sample_rows(n_rows: int, seed: int) -> HostArray:
    """Rising row numbers: one, chosen by hash, from each of SAMPLE_ROWS equal stretches. Or all, if they are fewer."""
    if n_rows <= SAMPLE_ROWS:
        return np.arange(n_rows)
    stretch_bounds = np.arange(SAMPLE_ROWS + 1) * n_rows // SAMPLE_ROWS
    hashes = combine(derive_key(seed, BIN_SAMPLE, 0), np.arange(SAMPLE_ROWS))
    return stretch_bounds[:-1] + hashes % np.diff(stretch_bounds)


def keep_rows(matrix: Matrix, rows: HostArray, is_streamed: bool) -> Matrix:
    """Some rows of a matrix, in a form that can still be read after the pass."""
    is_each_row_once = len(rows) == matrix.shape[0] and (np.diff(rows) == 1).all()
    if not is_each_row_once:
        matrix = row_subset(matrix, rows)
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
        found = edges_of_columns(sample.read(block), positions_in_block, sample.draw, kernels, max_bins)
        for feature, column in zip(block.start + positions_in_block, found, strict=True):
            result.set_edges(feature, column.edges)
            result.set_typical_values(feature, column.quantiles)

    # Reading a block is an exchange between workers. So whatever their kernel sets, they must all take the same blocks,
    # in the same order.
    is_distributed = sample.communicator.size > 1
    limits = DISTRIBUTED_LIMITS if is_distributed else kernels.limits
    all_blocks = spans(len(needs_quantiles), limits.block_cells // sample.draw.total_rows)
    blocks = [block for block in all_blocks if needs_quantiles[block].any()]
    if is_distributed:
        for block in blocks:
            set_block(block)
    else:
        kernels.map(set_block, blocks)


def edges_of_columns(
    block: Array, columns: HostArray, draw: Draw, kernels: Kernels, max_bins: int
) -> list[ColumnEdges]:
    """The edges of those columns of a block of the sample, which is [row, column]."""
    if draw.weights is not None:
        by_column = flush(to_host(block).T[columns])
        return [edges_of_weighted_rows(values, draw.weights, max_bins) for values in by_column]

    sorted_columns = kernels.sort_columns(block, columns)
    needs_guards = not draw.is_complete
    found = plain_edges(sorted_columns, kernels, max_bins, needs_guards)
    for column, n_present in enumerate(sorted_columns.n_present.tolist()):
        if column not in found:
            found[column] = edges_of_rows(to_host(sorted_columns.values[column, :n_present]), max_bins, needs_guards)
    return [found[column] for column in range(len(columns))]
