"""Reading the user's sparse data: the matrices of SciPy and CuPy, and the sparse columns of pandas.

All of it becomes a CSR array on the host, in which each row's columns rise and none is there twice. Every index is
checked before SciPy's conversions or our kernels follow it, since neither of them looks.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import NUMBER, REAL_DTYPE_KINDS, Column, is_missing
from gpuboost.kernels.arrays import is_cupy_sparse, to_host

COMPRESSED_FORMATS = {"csr": sparse.csr_array, "csc": sparse.csc_array, "bsr": sparse.bsr_array}


def is_sparse(values: object) -> bool:
    return sparse.issparse(values) or is_cupy_sparse(values)


def read_entries(matrix: Any, argument: str) -> sparse.csr_array:
    """From any format. The user's own arrays serve if they can, and are never changed."""
    try:
        by_row = rebuild(matrix).tocsr()
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{argument} is a malformed sparse matrix: {error}.") from error
    if not by_row.has_canonical_format:
        by_row = by_row.copy()
        by_row.sum_duplicates()
    return by_row


def rebuild(matrix: Any) -> Any:
    """A checked SciPy array of the same entries, without the flags that the user's has cached, which may be stale."""
    if matrix.format in ("lil", "dok"):  # These hold Python objects, and no arrays of indices.
        matrix = matrix.tocsr()
    values = host_values(matrix.data)
    if matrix.format == "coo":
        return sparse.coo_array((values, (host_indices(matrix.row), host_indices(matrix.col))), matrix.shape)
    if matrix.format == "dia":
        return sparse.dia_array((values, host_indices(matrix.offsets)), matrix.shape)

    starts = host_indices(matrix.indptr)
    if (starts[1:] < starts[:-1]).any():  # SciPy's own check passes over this if the last of them is zero.
        raise ValueError("its indptr must not fall")
    rebuilt = COMPRESSED_FORMATS[matrix.format]((values, host_indices(matrix.indices), starts), matrix.shape)
    rebuilt.check_format(full_check=True)
    return rebuilt


def host_values(values: Array) -> HostArray:
    """Contiguous, and in a type that SciPy computes with. It has neither float16 nor the other byte order."""
    on_host = to_host(values)
    dtype = on_host.dtype.newbyteorder("=")
    return np.require(on_host, np.float32 if dtype == np.float16 else dtype, ["C", "A"])


def host_indices(indices: Array) -> HostArray:
    if indices.dtype.kind not in "iu":
        raise ValueError(f"its indices must be integers, not {indices.dtype}")
    return np.require(to_host(indices), requirements=["C", "A"])


class SparseColumn(NamedTuple):
    """A column of numbers that is zero outside `rows`."""

    n_rows: int
    rows: HostArray  # [entry]
    values: HostArray  # [entry]

    @classmethod
    def of_dense(cls, values: HostArray) -> "SparseColumn":
        rows = np.flatnonzero(values)
        return cls(len(values), rows, values[rows])

    def has_values(self) -> bool:
        """Whether any row is not missing."""
        return len(self.rows) < self.n_rows or not np.isnan(self.values).all()

    def to_dense(self) -> Column:
        values = np.zeros(self.n_rows, self.values.dtype)
        values[self.rows] = self.values
        return Column(NUMBER, values)


def as_sparse_column(series: nw.Series[Any]) -> SparseColumn | None:
    """The entries of a sparse pandas series of numbers whose fill value is zero. None for any other series."""
    if not series.implementation.is_pandas():
        return None
    array = series.to_native().array
    if not isinstance(array, nw.dependencies.get_pandas().arrays.SparseArray):
        return None
    is_filled_with_zero = not is_missing(array.fill_value) and array.fill_value == 0
    if array.sp_values.dtype.kind not in REAL_DTYPE_KINDS or not is_filled_with_zero:
        return None
    return SparseColumn(len(array), array.sp_index.indices, array.sp_values)


def join_columns(columns: Iterable[tuple[int, SparseColumn]], shape: tuple[int, int], dtype: str) -> sparse.csr_array:
    """An array that has these columns, each given after its position, and is zero in all others."""
    positions, entries = zip(*columns, strict=True)
    rows = np.concatenate([column.rows for column in entries], dtype=np.int32)
    column_of_entry = np.repeat(np.array(positions, np.int32), [len(column.rows) for column in entries])
    values = np.concatenate([column.values for column in entries], dtype=dtype)
    return sparse.coo_array((values, (rows, column_of_entry)), shape).tocsr()
