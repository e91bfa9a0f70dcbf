"""The kernel set that predicts on a CPU."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import NUMPY, to_host
from gpuboost.kernels.blocks import Matrix, divide_rounding_up, spans
from gpuboost.kernels.formulas import Formula, trace_formula
from gpuboost.kernels.llvm import formulas, scanning, walking
from gpuboost.kernels.llvm.compiler import Kernel
from gpuboost.kernels.llvm.scan_layout import CHUNK_ROWS, lay_out
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.sparse import SparseMatrix

Layout = TypeVar("Layout")

# A scan costs as much for one row as for a chunk of them, and first the trees must be laid out for it.
FEWEST_ROWS_TO_SCAN = 32
FEWEST_STEPS_TO_LAY_OUT = 1 << 14  # A shorter walk is over before even one tree could be laid out.
STEPS_PER_NODE_LAID_OUT = 50  # Laying a node out takes about as long as so many steps of a walk.
NODES_LAID_OUT_FOR_LATER = 1 << 21  # A call lays out so many nodes of a model's own trees for the sake of later calls.
MOST_NODES_LAID_OUT = 1 << 25  # Laying more out would take many gigabytes, and gain little over walks that miss caches.

# A block of rows should be worth a thread, and yet end within a small fraction of a second. These count its walks,
# which are pairs of a row and a tree.
FEWEST_WALKS_PER_BLOCK = 1 << 19
MOST_WALKS_PER_BLOCK = 1 << 24
BLOCKS_PER_THREAD = 8
MOST_CELLS_PER_BLOCK = 1 << 21  # A block may have to be copied.
FORMULA_CELLS_PER_BLOCK = 1 << 15


def kept_layout(trees: PackedTrees, make_layout: Callable[[PackedTrees], Layout]) -> Layout:
    """It is made once, if the trees keep their layouts. Threads that make it at the same time get equal ones."""
    if trees.layouts is None:
        return make_layout(trees)
    if make_layout not in trees.layouts:
        trees.layouts[make_layout] = make_layout(trees)
    return trees.layouts[make_layout]


def scan_pays(trees: PackedTrees, n_rows: int) -> bool:
    if n_rows < FEWEST_ROWS_TO_SCAN or len(trees.branches) > MOST_NODES_LAID_OUT:
        return False
    if trees.layouts is not None and lay_out in trees.layouts:
        return True
    n_steps = n_rows * int(trees.depths.sum())
    if n_steps < FEWEST_STEPS_TO_LAY_OUT:
        return False
    affordable_nodes = n_steps // STEPS_PER_NODE_LAID_OUT
    if trees.layouts is not None:
        affordable_nodes += NODES_LAID_OUT_FOR_LATER
    return len(trees.branches) <= affordable_nodes


class LlvmKernels(PortableKernels):
    """The portable kernels on NumPy, but with compiled prediction."""

    name = "llvm"
    xp = NUMPY
    array_device = "cpu"
    device = "cpu"
    context = None

    def __init__(self, n_jobs: int | None) -> None:
        """Each prediction makes a set, so this asks nothing of an array."""
        self.n_jobs = n_jobs

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        scores = np.empty((matrix.shape[0], start.shape[1]))
        scores[:] = to_host(start)
        if len(trees.roots) == 0 or len(scores) == 0:
            return scores
        if isinstance(matrix, SparseMatrix):
            self.walk_sparse(matrix, trees, scores)
        elif scan_pays(trees, len(scores)):
            self.scan(matrix, trees, scores)
        else:
            self.walk(matrix, trees, scores)
        return scores

    def walk(self, matrix: Matrix, trees: PackedTrees, scores: HostArray) -> None:
        arrays = walking.arrays_of(trees)

        def walk_block(rows: slice) -> None:
            walking.walk_rows(to_host(matrix.read(rows)), scores[rows], *arrays)

        self.map(walk_block, self.cut_for_prediction(*matrix.shape, len(trees.roots)))

    def scan(self, matrix: Matrix, trees: PackedTrees, scores: HostArray) -> None:
        layout = kept_layout(trees, lay_out)

        def scan_block(rows: slice) -> None:
            scanning.scan_rows(to_host(matrix.read(rows)), scores[rows], *layout, *scanning.make_room(layout))

        self.map(scan_block, self.cut_for_prediction(*matrix.shape, len(trees.roots)))

    def walk_sparse(self, matrix: SparseMatrix, trees: PackedTrees, scores: HostArray) -> None:
        narrow_trees, place_of_column, n_places = kept_layout(trees, walking.narrow_to_tested_columns)
        arrays = walking.arrays_of(narrow_trees)

        def walk_block(rows: slice) -> None:
            empty_row = np.zeros(n_places, matrix.dtype)
            walking.walk_sparse_rows(*entries_of(matrix, rows), place_of_column, empty_row, scores[rows], *arrays)

        entries_per_row = 1 + len(matrix.by_row.data) // matrix.by_row.shape[0]
        self.map(walk_block, self.cut_for_prediction(len(scores), entries_per_row, len(trees.roots)))

    def cut_for_prediction(self, n_rows: int, cells_per_row: int, n_trees: int) -> list[slice]:
        most_rows = MOST_CELLS_PER_BLOCK // cells_per_row
        fewest_rows = FEWEST_WALKS_PER_BLOCK // (n_trees + cells_per_row)  # A cell costs about as much as a walk.
        if n_rows <= fewest_rows:
            return [slice(0, n_rows)]
        even_share = n_rows // (BLOCKS_PER_THREAD * self.n_threads)
        wanted_rows = min(max(even_share, fewest_rows), MOST_WALKS_PER_BLOCK // n_trees)
        whole_chunks = divide_rounding_up(max(wanted_rows, 1), CHUNK_ROWS) * CHUNK_ROWS
        return list(spans(n_rows, min(whole_chunks, most_rows)))

    def apply(self, formula: Formula, values: Array) -> Array:
        """The values are [row, column]."""
        n_results = len(trace_formula(formula).results)
        return self.compute_by_row(formulas.formula_kernel(formula), values, n_results * values.shape[1])

    def softmax(self, scores: Array) -> Array:
        return self.compute_by_row(formulas.softmax, scores, scores.shape[1])

    def compute_by_row(self, compute: Kernel, values: HostArray, n_columns: int) -> HostArray:
        results = np.empty((len(values), n_columns))
        if values.size <= FORMULA_CELLS_PER_BLOCK:
            compute(values, results)
        else:
            blocks = list(spans(len(values), FORMULA_CELLS_PER_BLOCK // values.shape[1]))
            self.map(lambda rows: compute(values[rows], results[rows]), blocks)
        return results


def entries_of(matrix: SparseMatrix, rows: slice) -> list[HostArray]:
    """The three arrays of those rows in CSR form. Only a part of the rows needs SciPy, which takes a while."""
    is_whole = matrix.rows is None and rows.stop - rows.start == matrix.shape[0]
    block = matrix.by_row if is_whole else matrix.read_sparse(rows)
    values = np.ascontiguousarray(block.data, matrix.dtype)
    return [np.ascontiguousarray(block.indptr), np.ascontiguousarray(block.indices), values]
