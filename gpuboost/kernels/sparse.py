"""The `Matrix` whose absent entries are zero. Code that reads all of one goes by its entries, not by its cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import cut_lists


def view_rows(by_row: csr_array, rows: slice) -> csr_array:
    """Consecutive rows that share the array's entries. SciPy's slicing and its constructor would copy them."""
    start, stop, _ = rows.indices(by_row.shape[0])
    entries = slice(by_row.indptr[start], by_row.indptr[stop])
    view = csr_array((stop - start, by_row.shape[1]))
    view.data = by_row.data[entries]
    view.indices = by_row.indices[entries]
    view.indptr = by_row.indptr[start : stop + 1] - entries.start
    return view


def row_of_entries(block: csr_array) -> HostArray:
    """[entry]: the number of its row."""
    return np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))


def keep_entries(block: csr_array, is_kept: HostArray) -> csr_array:
    """A copy with only the entries that are marked in `is_kept`, which is [entry]."""
    kept = np.flatnonzero(is_kept)
    starts = np.searchsorted(kept, block.indptr).astype(block.indptr.dtype)
    return csr_array((block.data[kept], block.indices[kept], starts), block.shape)


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Rows of a CSR array on the host. Within each row its columns rise, and none is there twice."""

    by_row: csr_array
    dtype: str  # "float32" or "float64", which its values are converted to when they are read
    rows: HostArray | None = None  # [row]: its number in `by_row`. None stands for all.

    @property
    def shape(self) -> tuple[int, int]:
        n_rows, n_features = self.by_row.shape
        return n_rows if self.rows is None else len(self.rows), n_features

    def take(self, rows: HostArray) -> "SparseMatrix":
        """Some of the rows, without a copy of their entries."""
        return SparseMatrix(self.by_row, self.dtype, rows if self.rows is None else self.rows[rows])

    def read_sparse(self, rows: slice | HostArray) -> csr_array:
        """These rows' entries, which must not be changed: they may be the user's. An entry may be zero or NaN."""
        own_rows = rows if self.rows is None else self.rows[rows]
        block = view_rows(self.by_row, own_rows) if isinstance(own_rows, slice) else self.by_row[own_rows]
        block.data = block.data.astype(self.dtype, copy=False)
        block.has_canonical_format = True
        return block

    def read(self, rows: slice | HostArray, columns: slice = slice(None)) -> HostArray:
        """A dense block, which should have only a few rows or a few columns."""
        return self.read_sparse(rows)[:, columns].toarray()

    def blocks(self, n_entries: int) -> Iterator[slice]:
        """Cut the rows into blocks of about so many entries. A row counts as one more than it has."""
        lengths = np.diff(self.by_row.indptr)
        yield from cut_lists(lengths if self.rows is None else lengths[self.rows], n_entries)
