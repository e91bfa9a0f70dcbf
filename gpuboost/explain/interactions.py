"""SHAP interaction values: each row's matrix of them, and the pairs of columns with the largest.

The kernels give a number only for players that share a path (`pair_walks.py`), and those become the cells that are not
always zero (`interaction_cells.py`). Rows go through both in blocks, so only the result itself can grow large.
"""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.matrix import row_subset
from gpuboost.data.schema import Schema
from gpuboost.data.tables import require_rows
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.explain.dependence import read_weights
from gpuboost.explain.interaction_cells import INDEX_SHARE, Cells, list_cells
from gpuboost.explain.pair_walks import PairWalks
from gpuboost.kernels.arrays import convert_like, cuda_index, to_host
from gpuboost.kernels.blocks import FEWEST_BLOCK_ROWS, spans
from gpuboost.kernels.cuda import is_out_of_memory
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows

# A block of rows has about so many credits. The walks are made anew for each block, so blocks should be few.
BLOCK_CREDITS = 1 << 25
COPIES_OF_A_BLOCK = 3  # its credits, its cells, and the terms on the way between them
VALUE_BYTES = np.dtype(np.float64).itemsize
GIBIBYTE = 2**30


class Interaction(NamedTuple):
    """Two columns, by their names or else their positions, and how strongly they interact."""

    first: Hashable
    second: Hashable
    strength: float  # the mean magnitude of the sum of their two interaction values


def cells_by_block(walks: PairWalks, cells: Cells, rows: EncodedRows) -> Iterator[tuple[slice, Array]]:
    """Slices of the rows, each with its values as [cell, row] on the kernels' device."""
    if len(cells.output) == 0:
        return
    n_rows = rows.matrix.shape[0]
    trees = walks.forest.packed(rows.matrix.dtype)
    for block in spans(n_rows, max(BLOCK_CREDITS // walks.n_slots, FEWEST_BLOCK_ROWS)):
        matrix = rows.matrix
        if block.stop - block.start < n_rows:
            matrix = row_subset(matrix, np.arange(block.start, block.stop))
        yield block, cells.values(rows.kernels.add_interactions(matrix, trees, walks, walks.n_slots))


# The matrices


def interaction_values(model: Model, rows: EncodedRows, chosen: Any) -> Array:
    """The values as [row, column, column, output], for the chosen columns. It needs `rows.kernels.active()`."""
    columns = find_chosen(model.schema, chosen)
    n_rows = rows.matrix.shape[0]
    matrix_shape = (len(columns), len(columns), model.n_outputs)
    try:
        result = allocate_result(rows, math.prod(matrix_shape))
        fill_matrices(result, model, rows, columns)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
            raise
        raise MemoryError(explain_shortage(n_rows, matrix_shape)) from error

    result = array_namespace(result).reshape(result, (n_rows, *matrix_shape))
    if rows.offset is not None:
        for place in np.flatnonzero(columns == model.schema.offset_column).tolist():
            result[:, place, place, :] = convert_like(rows.offset[:, None], result)
    return result


def find_chosen(schema: Schema, chosen: Any) -> HostArray:
    """The positions of the columns that the user has chosen, or of all for None."""
    if chosen is None:
        return np.arange(len(schema.kinds))
    if isinstance(chosen, str) or not np.iterable(chosen):
        raise ValueError(f"columns must be a list of the columns' names or positions, not {chosen!r}.")
    columns = np.array([schema.find(key) for key in chosen], np.int64)
    distinct, counts = np.unique(columns, return_counts=True)
    if len(distinct) < len(columns):
        raise ValueError(f"columns has {schema.name_of(int(distinct[counts.argmax()]))!r} more than once.")
    return columns


def allocate_result(rows: EncodedRows, values_per_row: int) -> Array:
    """Zeros as [row, value]. They are on a GPU only if the user's rows are, whichever device computes them."""
    shape = (rows.matrix.shape[0], values_per_row)
    like = np.empty(0)
    if cuda_index(rows.result_like) is not None:
        like = rows.kernels.load(like)
    if isinstance(like, np.ndarray):
        require_host_memory(math.prod(shape))
    xp = array_namespace(like)
    return xp.zeros(shape, dtype=xp.float64, device=like.device)


def require_host_memory(n_values: int) -> None:
    """A system may grant more memory than it has, and then end the process that uses it. So this asks first."""
    import psutil

    n_passing_values = COPIES_OF_A_BLOCK * min(n_values, BLOCK_CREDITS)
    n_free_bytes = psutil.virtual_memory().available
    if (n_values + n_passing_values) * VALUE_BYTES > n_free_bytes:
        raise MemoryError(f"The host has {n_free_bytes / GIBIBYTE:,.1f} GiB of free memory.")


def explain_shortage(n_rows: int, matrix_shape: tuple[int, int, int]) -> str:
    n_columns, _, n_outputs = matrix_shape
    size = f"{n_rows:,} rows by {n_columns:,} by {n_columns:,} columns"
    if n_outputs > 1:
        size += f" by {n_outputs:,} outputs"
    n_bytes = n_rows * math.prod(matrix_shape) * VALUE_BYTES
    return (
        f"The interaction values of {size} need {n_bytes / GIBIBYTE:,.1f} GiB, for which there is no room. Pass fewer "
        "rows, or find the pairs that matter with strongest_interactions(X), and pass their names as `columns`."
    )


def fill_matrices(result: Array, model: Model, rows: EncodedRows, columns: HostArray) -> None:
    """Write the cells among these columns, and their mirror images, into `result`, which is [row, value]."""
    walks = PairWalks(model)
    cells = list_cells(model.schema, walks)
    cells = cells.where(np.isin(cells.first, columns) & np.isin(cells.second, columns))

    place_of_column = np.zeros(len(model.schema.kinds), np.int64)
    place_of_column[columns] = np.arange(len(columns))
    first, second = place_of_column[cells.first], place_of_column[cells.second]
    places = convert_like((first * len(columns) + second) * model.n_outputs + cells.output, result)
    mirrored_places = convert_like((second * len(columns) + first) * model.n_outputs + cells.output, result)
    for block, values in cells_by_block(walks, cells, rows):
        values = convert_like(values, result).T
        result[block, places] = values
        result[block, mirrored_places] = values
        del values  # The next block needs its room.


# The strongest pairs


def strongest_interactions(
    model: Model, rows: EncodedRows, top: int, sample_weight: Any, output: int | None
) -> list[Interaction]:
    """The estimators' method of this name, which describes the arguments. It needs `rows.kernels.active()`."""
    require_rows(rows.matrix.shape, "X")
    weight = read_weights(sample_weight, rows)
    walks = PairWalks(model)
    cells = list_cells(model.schema, walks)
    cells = cells.where(cells.first != cells.second)
    if output is not None:
        cells = cells.where(cells.output == output)

    pairs, pair_of_cell = np.unique(np.column_stack([cells.first, cells.second]), axis=0, return_inverse=True)
    strengths = np.bincount(pair_of_cell, mean_magnitudes(walks, cells, rows, weight) / INDEX_SHARE)
    strongest = np.argsort(-strengths, kind="stable")[:top]
    name_of = model.schema.name_of
    return [
        Interaction(name_of(first), name_of(second), strength)
        for (first, second), strength in zip(pairs[strongest].tolist(), strengths[strongest].tolist(), strict=True)
        if strength > 0
    ]


def mean_magnitudes(walks: PairWalks, cells: Cells, rows: EncodedRows, weight: HostArray | None) -> HostArray:
    """[cell]: the weighted mean over the rows of its value's magnitude."""
    totals = np.zeros(len(cells.output))
    for block, values in cells_by_block(walks, cells, rows):
        values = abs(values)
        if weight is not None:
            values *= convert_like(weight[block], values)
        totals += sum_by_halves(values)
        del values  # The next block needs its room.
    total_weight = rows.matrix.shape[0] if weight is None else float(fixed_point_sum(weight))
    return totals / total_weight


def sum_by_halves(values: Array) -> HostArray:
    """From [cell, row] to [cell], in one written order: the later half of the rows is added onto the earlier one."""
    n_rows = values.shape[1]
    while n_rows > 1:
        n_folded = n_rows // 2
        values[:, :n_folded] += values[:, n_rows - n_folded : n_rows]
        n_rows -= n_folded
    return to_host(values[:, 0])
