"""Reading a matrix of features a block of rows at a time, so that it is never copied or made dense whole."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import flush, to_host

FEWEST_BLOCK_ROWS = 64  # however wide the matrix is
HEAD_ROWS = 2048  # So many first rows show of most continuous features that they have more values than bins.
LARGE_BLOCK_CELLS = 1 << 20  # A block of the sample for quantiles may have so many, whatever a kernel set's limit.


class Matrix(Protocol):
    """Features as [row, feature], wherever and however they are kept."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> str:
        """Either "float32" or "float64"."""

    def read(self, rows: slice | HostArray, columns: slice = ...) -> Array:
        """A dense block with NaN for missing values, wherever the data lives. It may be a view."""


@runtime_checkable
class MatrixOfArrays(Protocol):
    """A dense matrix that can show the arrays which it reads."""

    def host_arrays(self) -> list[HostArray]:
        """NumPy arrays of real types, as [row, column], which side by side are the matrix. Or else no arrays."""


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def spans(length: int, size: int) -> Iterator[slice]:
    """Cut range(length) into slices of at most `size`. A size below 1 counts as 1."""
    size = max(size, 1)
    for start in range(0, length, size):
        yield slice(start, min(start + size, length))


def group_columns(columns: HostArray, width: int) -> list[HostArray]:
    """Cut rising columns into groups that each lie within `width` neighbours. A width below 1 counts as 1."""
    groups = []
    first = 0
    while first < len(columns):
        stop = int(np.searchsorted(columns, columns[first] + max(width, 1)))
        groups.append(columns[first:stop])
        first = stop
    return groups


def span_of(columns: HostArray) -> slice:
    """From the first of these rising columns to the last."""
    return slice(int(columns[0]), int(columns[-1]) + 1)


def row_blocks(matrices: Iterable[Matrix], cells: int) -> Iterator[tuple[Matrix, slice, int]]:
    """Blocks of about `cells` cells: the matrix, its rows, and the first one's number among all matrices' rows."""
    rows_before = 0
    for matrix in matrices:
        n_rows, n_features = matrix.shape
        for rows in spans(n_rows, max(cells // n_features, FEWEST_BLOCK_ROWS)):
            yield matrix, rows, rows_before + rows.start
        rows_before += n_rows


def read_flushed(matrices: Sequence[Matrix], features: slice) -> list[HostArray]:
    """These features of each dense matrix, on the host and ready to be joined.

    Joining blocks may widen float32 ones, whose subnormals would then no longer count as zero. The rows are taken
    by number, since to fetch a strided view from a GPU would make CuPy compile a kernel.
    """
    return [flush(to_host(matrix.read(np.arange(matrix.shape[0]), features))) for matrix in matrices]
