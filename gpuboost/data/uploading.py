"""Copying host features to a GPU that has room for them, so that they cross the bus only once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import RowSubset
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels


def whole_of(matrix: Matrix) -> Matrix:
    """The matrix that this one is some rows of, or else itself."""
    return whole_of(matrix.matrix) if isinstance(matrix, RowSubset) else matrix


def same_rows_of(whole: Matrix, matrix: Matrix) -> Matrix:
    """`matrix`, with this in place of its `whole_of`."""
    return RowSubset(same_rows_of(whole, matrix.matrix), matrix.rows) if isinstance(matrix, RowSubset) else whole


def upload_for_binning(parts: Sequence[Dataset], kernels: Kernels) -> Sequence[Dataset]:
    """The same rows, on the kernels' GPU if they fit. Drop the result once it is binned, to make room for training.

    Training and validation rows may be subsets of one matrix, which is then copied once for both.
    """
    if kernels.device == "cpu" or any(part.is_streamed for part in parts):
        return parts
    matrices_by_part = [list(part.read_matrices()) for part in parts]
    wholes = {id(whole): whole for whole in map(whole_of, chain.from_iterable(matrices_by_part))}
    if not wholes:  # All of a worker's rows may have a weight of zero.
        return parts
    n_binned_cells = sum(part.n_rows * part.n_features for part in parts)
    copies = dict(zip(wholes, kernels.upload(list(wholes.values()), n_binned_cells), strict=True))

    def with_copies(part: Dataset, matrices: Sequence[Matrix]) -> Dataset:
        own_copies = [same_rows_of(copies[id(whole_of(matrix))], matrix) for matrix in matrices]
        return replace(part, read_matrices=lambda: own_copies)

    return list(map(with_copies, parts, matrices_by_part))
