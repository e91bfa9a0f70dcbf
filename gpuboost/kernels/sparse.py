"""The `Matrix` whose absent entries are zero. Code that reads all of one goes by its entries, not by its cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import cut_lists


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
        """A copy of these rows' entries. An entry may be zero or NaN."""
        own_rows = rows if self.rows is None else self.rows[rows]
        return self.by_row[own_rows].astype(self.dtype, copy=False)

    def read(self, rows: slice | HostArray, columns: slice = slice(None)) -> HostArray:
        """A dense block, which should have only a few rows or a few columns."""
        return self.read_sparse(rows)[:, columns].toarray()

    def blocks(self, n_entries: int) -> Iterator[slice]:
        """Cut the rows into blocks of about so many entries. A row counts as one more than it has."""
        lengths = np.diff(self.by_row.indptr)
        yield from cut_lists(lengths if self.rows is None else lengths[self.rows], n_entries)
