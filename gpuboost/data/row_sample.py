"""Samples of the training rows, which are the same however the rows are divided into matrices or among workers.

For quantiles, the sample of a large table is drawn as if each row were there once for each unit of its weight, and then
needs no weights. A small table is taken whole, with its weights.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix, row_subset
from gpuboost.data.quantiles import size_of_shared_bins
from gpuboost.data.weights import common_weight, units_before_rows, whole_weights
from gpuboost.exact.hashing import BIN_SAMPLE, combine, derive_key
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.sparse import SparseMatrix

SAMPLE_ROWS = 1 << 17
SAMPLE_ROWS_PER_WEIGHTED_ROW = 4  # Sorting a row with its weight costs as much as sorting so many without.
WEIGHT_BITS = 45  # Units of weight are numbered, and such a number times SAMPLE_ROWS must fit in an int64.
HEAVY_ROW_SHARES = 128  # A row counts for at most one in so many of the sample.


class Draw(NamedTuple):
    """A choice of rows."""

    rows: HostArray  # this worker's, rising. A heavy row may be drawn several times.
    total_rows: int  # over all workers
    weights: HostArray | None = None  # of all workers' rows, by rank, if they count
    is_complete: bool = True  # No row was left out.


class RowSample:
    """The rows of a draw, which are picked up during a pass over the dataset."""

    def __init__(self, draw: Draw, dataset: Dataset) -> None:
        self.draw = draw
        self.communicator = dataset.communicator
        self.is_streamed = dataset.is_streamed
        self.matrices: list[Matrix] = []  # this worker's part of the rows

    def add(self, span: slice, matrix: Matrix) -> None:
        """Keep the drawn rows of a matrix that holds this span of the dataset's rows."""
        first, stop = np.searchsorted(self.draw.rows, [span.start, span.stop])
        if first == stop:
            return
        rows = self.draw.rows[first:stop] - span.start
        is_each_row_once = len(rows) == matrix.shape[0] and (np.diff(rows) == 1).all()
        if not is_each_row_once:
            matrix = row_subset(matrix, rows)
        # A source may overwrite one batch to make the next.
        self.matrices.append(copy_to_host(matrix) if self.is_streamed else matrix)


def copy_to_host(matrix: Matrix) -> Matrix:
    all_rows = slice(0, matrix.shape[0])
    if isinstance(matrix, SparseMatrix):
        return SparseMatrix(matrix.read_sparse(all_rows).copy(), matrix.dtype)
    return ArrayMatrix(np.array(to_host(matrix.read(all_rows)), copy=True))


def draw_evenly(dataset: Dataset, n_wanted: int, seed: int) -> Draw:
    """So many rows from all over the dataset, whatever their weights."""
    n_rows = dataset.communicator.total_count(dataset.n_rows)
    numbers = spread_numbers(n_rows, n_wanted, seed)
    rows = numbers if dataset.row_numbers is None else np.flatnonzero(np.isin(dataset.row_numbers, numbers))
    return Draw(rows, len(numbers), is_complete=len(numbers) == n_rows)


def draw_by_weight(dataset: Dataset, seed: int) -> Draw:
    """The rows that quantiles are taken from."""
    communicator = dataset.communicator
    n_rows = communicator.total_count(dataset.n_rows)
    weight = dataset.targets.weight
    if weight is None or common_weight(weight, communicator) is not None:
        return draw_evenly(dataset, SAMPLE_ROWS, seed)

    units = whole_weights(weight, communicator, WEIGHT_BITS).units
    if n_rows * SAMPLE_ROWS_PER_WEIGHTED_ROW <= SAMPLE_ROWS:
        return Draw(np.arange(dataset.n_rows), n_rows, weights=np.concatenate(communicator.allgather(units)))

    units = limit_heavy_rows(units, communicator)
    n_units = communicator.total_count(units.sum())
    numbers = spread_numbers(n_units, SAMPLE_ROWS, seed)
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


def spread_numbers(stop: int, n_wanted: int, seed: int) -> HostArray:
    """Rising numbers below `stop`: one, by hash, from each of `n_wanted` equal stretches. Or all, if they are fewer."""
    if stop <= n_wanted:
        return np.arange(stop)
    stretch_bounds = np.arange(n_wanted + 1) * stop // n_wanted
    hashes = combine(np.uint32(derive_key(seed, BIN_SAMPLE, 0)), np.arange(n_wanted, dtype=np.uint32))
    return stretch_bounds[:-1] + hashes % np.diff(stretch_bounds)
