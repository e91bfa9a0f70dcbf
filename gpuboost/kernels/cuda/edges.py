"""Launching what the search for bin edges asks of the GPU. `Kernels` describes these under the same names.

Each function waits for the GPU at most once, however many columns it is given.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import narrow_thresholds
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.cuda.declarations import DISTINCT_SLOTS
from gpuboost.kernels.cuda.launch import Kernel, Shapes, launch_on_items, load_kernels
from gpuboost.kernels.cuda.prediction import describe
from gpuboost.kernels.cuda.transfer import gather_rows
from gpuboost.kernels.protocol import Smoothness, SortedColumns
from gpuboost.kernels.ragged import Ragged, starts_of

# An empty slot in a table of distinct values has all its bits set.
EMPTY_SLOT = -1
EMPTY_SLOT_BYTE = 0xFF


def binning_kernel(name: str, dtype: str | np.dtype[np.floating]) -> Kernel:
    return load_kernels("binning", Feature=np.dtype(dtype))[name]


def load_integers(values: HostArray) -> Array:
    return cupy.asarray(values.astype(np.int32))


class EdgeTables:
    """Edges on the GPU. Counting the sample's bins and binning all rows share one copy."""

    def __init__(self) -> None:
        self.copies: WeakKeyDictionary[Ragged, dict[str, dict[str, Array]]] = WeakKeyDictionary()

    def arguments(self, edges: Ragged, dtype: str) -> dict[str, Array]:
        """What kernels make the `Edges` of, for features of this precision."""
        by_dtype = self.copies.setdefault(edges, {})
        if dtype not in by_dtype:
            values = cupy.asarray(narrow_thresholds(edges.values, dtype))
            by_dtype[dtype] = {"edges": values, "edge_starts": load_integers(edges.starts)}
        return by_dtype[dtype]

    def forget(self, edges: Ragged) -> None:
        self.copies.pop(edges, None)


def collect_distinct(blocks: Iterable[Array], columns: HostArray, limit: int, counts: Array, shapes: Shapes) -> Array:
    """For those columns of the blocks: hash tables of their values, as [column, slot]. This does not wait.

    A slot holds the bits of a float64. A column's table stops growing once it has more than `limit` values. `counts`
    is zero for each column, and gets the number of its values.
    """
    tables = cupy.empty((len(columns), DISTINCT_SLOTS), np.int64)
    # Unlike `fill`, this needs no kernel that CuPy would have to compile.
    tables.data.memset_async(EMPTY_SLOT_BYTE, tables.nbytes, cupy.cuda.get_current_stream())
    arguments = {"listed": load_integers(columns), "n_listed": len(columns), "limit": limit}
    arguments |= {"tables": tables, "counts": counts}
    for block in blocks:
        kernel = binning_kernel("collect_distinct", block.dtype)
        launch_on_items(kernel, len(block) * len(columns), arguments | describe(block), shapes)
    return tables


def sort_columns(block: Array, columns: HostArray, cells_per_sort: int, shapes: Shapes) -> SortedColumns:
    n_rows = block.shape[0]
    values = gather_rows(block.T, columns)
    n_missing = cupy.zeros(len(columns), np.int32)
    arguments = {"columns": values, "n_columns": len(columns), "n_rows": n_rows, "n_missing": n_missing}
    launch_on_items(binning_kernel("prepare_sort", values.dtype), values.size, arguments, shapes)
    # CuPy's sort takes several times the room of its values. In place, it compiles nothing.
    for own_columns in spans(len(columns), cells_per_sort // n_rows):
        values[own_columns].sort(axis=1)
    return SortedColumns(values, n_rows - n_missing.get().astype(np.int64))


def are_smooth(columns: SortedColumns, rule: Smoothness, shapes: Shapes) -> HostArray:
    values = columns.values
    n_columns, n_rows = values.shape
    n_flaws = cupy.zeros(n_columns, np.int32)
    arguments = {
        "columns": values,
        "n_columns": n_columns,
        "n_rows": n_rows,
        "n_present": load_integers(columns.n_present),
        "longest_runs": load_integers(rule.longest_runs),
        "n_neighbours": rule.n_neighbours,
        "wide_factor": rule.wide_factor,
        "n_flaws": n_flaws,
    }
    launch_on_items(binning_kernel("find_flaws", values.dtype), values.size, arguments, shapes)
    return n_flaws.get() == 0


def values_beside_quantiles(columns: SortedColumns, chosen: HostArray, n_bins: HostArray, shapes: Shapes) -> HostArray:
    values = columns.values
    edge_starts = starts_of(n_bins - 1)
    most_edges = int(n_bins.max()) - 1
    beside = cupy.empty((2, int(edge_starts[-1])), values.dtype)
    arguments = {
        "columns": values,
        "n_rows": values.shape[1],
        "listed": load_integers(chosen),
        "n_listed": len(chosen),
        "n_present": load_integers(columns.n_present[chosen]),
        "edge_starts": load_integers(edge_starts),
        "most_edges": most_edges,
        "below": beside[0],
        "above": beside[1],
    }
    launch_on_items(binning_kernel("read_quantiles", values.dtype), len(chosen) * most_edges, arguments, shapes)
    return beside.get()


def count_by_bin(blocks: Iterable[Array], layout: BinLayout, edge_tables: EdgeTables, shapes: Shapes) -> HostArray:
    counts = cupy.zeros(int(layout.range_starts[-1]), np.int32)
    for block in blocks:
        arguments = describe(block) | edge_tables.arguments(layout.edges, block.dtype.name) | {"counts": counts}
        launch_on_items(binning_kernel("count_by_bin", block.dtype), block.size, arguments, shapes)
    return counts.get()
