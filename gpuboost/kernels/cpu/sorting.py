"""Sorted columns, which quantiles are taken from. The sort itself is NumPy's, which uses vector instructions."""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel, unsigned
from gpuboost.kernels.cpu.strided import CHUNK_ROWS, flatten, flush, smallest_magnitude
from gpuboost.kernels.protocol import Smoothness, SortedColumns


def sort_columns(block: HostArray, columns: HostArray) -> SortedColumns:
    """As `Kernels.sort_columns`."""
    n_rows = len(block)
    values = np.empty((len(columns), n_rows), block.dtype)
    n_present = np.full(len(columns), n_rows)
    prepare_sort(*flatten(block), columns.astype(np.int64), smallest_magnitude(block.dtype), values, n_present)
    values.sort(axis=1)
    return SortedColumns(values, n_present)


@kernel
def prepare_sort(
    cells: HostArray,
    row_stride: int,
    column_stride: int,
    columns: HostArray,
    smallest: float,
    values: HostArray,
    n_present: HostArray,
) -> None:
    """Copy those columns to `values`, flushed. A missing value is taken off `n_present`, and becomes infinity."""
    for start in range(0, values.shape[1], CHUNK_ROWS):
        for index in range(len(columns)):
            source = cells[start * row_stride + columns[index] * column_stride :]
            target = values[index, start : start + CHUNK_ROWS]
            for row in range(len(target)):
                target[row] = source[unsigned(row * row_stride)]
            n_missing = 0
            for row in range(len(target)):
                value = target[row]
                is_missing = value != value
                n_missing += is_missing
                target[row] = np.float32(np.inf) if is_missing else flush(value, smallest)
            n_present[index] -= n_missing


def are_smooth(columns: SortedColumns, rule: Smoothness) -> HostArray:
    """As `Kernels.are_smooth`."""
    values, n_present = columns
    verdicts = np.empty(len(values), bool)
    judge_smoothness(values, n_present, rule.longest_runs, rule.n_neighbours, rule.wide_factor, verdicts)
    return verdicts


@helper
def is_smooth(values: HostArray, longest_run: int, n_neighbours: int, wide_factor: float) -> bool:
    """The twin of `is_smooth` in kernels/portable/columns.py."""
    n_flaws = 0
    for row in range(len(values)):
        n_flaws += values[row] == 0
    beyond_run = values[longest_run:]
    for row in range(len(beyond_run)):
        n_flaws += beyond_run[row] == values[row]
    if n_flaws > 0:
        return False

    # Of each n_neighbours + 1 gaps in a row, the first and the last are each compared with all the others.
    inner_lows = values[1:]
    inner_highs = values[n_neighbours:]
    highests = values[n_neighbours + 1 :]
    for row in range(len(highests)):
        is_first_wide = inner_lows[row] - values[row] >= wide_factor * (highests[row] - inner_lows[row])
        is_last_wide = highests[row] - inner_highs[row] >= wide_factor * (inner_highs[row] - values[row])
        n_flaws += is_first_wide | is_last_wide
    return n_flaws == 0


@kernel
def judge_smoothness(
    values: HostArray,
    n_present: HostArray,
    longest_runs: HostArray,
    n_neighbours: int,
    wide_factor: float,
    verdicts: HostArray,
) -> None:
    for column in range(len(values)):
        present = values[column, : n_present[column]]
        verdicts[column] = is_smooth(present, longest_runs[column], n_neighbours, wide_factor)
