"""Blocks of rows in which fitted trees look up their features. A cell's place is row × n_features + feature."""

from collections.abc import Iterator

import numpy as np
from array_api_compat import array_namespace
from scipy.sparse import csr_array

from gpuboost.array_types import Array
from gpuboost.kernels.arrays import convert_like, flush
from gpuboost.kernels.blocks import FEWEST_BLOCK_ROWS, Matrix, spans
from gpuboost.kernels.sparse import SparseMatrix, row_of_entries

FEWEST_CELLS_PER_ROW = 32  # The temporaries of a walk grow with a block's rows, however few its features.
CELLS_PER_ENTRY = 16  # A sparse block has this many times fewer entries, so that a search stays in the cache.


class DenseBlock:
    def __init__(self, values: Array, like: Array) -> None:
        self.values = flush(convert_like(values, like))
        self.xp = array_namespace(self.values)
        self.n_rows, n_features = values.shape
        self.cells = self.xp.reshape(self.values, (-1,))
        self.row_starts = self.xp.arange(self.n_rows, dtype=self.xp.int64, device=like.device) * n_features

    def cells_at(self, places: Array) -> Array:
        return self.xp.take(self.cells, places)

    def column(self, feature: int) -> Array:
        return self.values[:, feature]


class SparseBlock:
    """The entries with their places, which rise, so that a binary search finds any cell."""

    def __init__(self, block: csr_array, like: Array) -> None:
        self.xp = array_namespace(like)
        self.n_rows, n_features = block.shape
        places = row_of_entries(block) * n_features + block.indices
        # One more entry, beyond all cells, is what a search finds if it passes the others.
        self.places = convert_like(np.append(places, self.n_rows * n_features), like)
        self.values = flush(convert_like(np.append(block.data, np.zeros(1, block.dtype)), like))
        self.row_starts = convert_like(np.arange(self.n_rows) * n_features, like)

    def cells_at(self, places: Array) -> Array:
        xp = self.xp
        entries = xp.searchsorted(self.places, places)
        is_stored = xp.take(self.places, entries) == places
        return xp.where(is_stored, xp.take(self.values, entries), 0.0)

    def column(self, feature: int) -> Array:
        return self.cells_at(self.row_starts + feature)


FeatureBlock = DenseBlock | SparseBlock


def feature_blocks(matrix: Matrix, block_cells: int, like: Array) -> Iterator[tuple[slice, FeatureBlock]]:
    """Slices of rows with their blocks, in the library of `like` and on its device."""
    if isinstance(matrix, SparseMatrix):
        for rows in matrix.blocks(max(block_cells // CELLS_PER_ENTRY, 1)):
            yield rows, SparseBlock(matrix.read_sparse(rows), like)
        return
    n_rows, n_features = matrix.shape
    rows_per_block = block_cells // max(n_features, FEWEST_CELLS_PER_ROW)
    for rows in spans(n_rows, max(rows_per_block, FEWEST_BLOCK_ROWS)):
        yield rows, DenseBlock(matrix.read(rows), like)
