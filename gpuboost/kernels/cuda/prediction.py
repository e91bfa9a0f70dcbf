"""Launching prediction and sums by leaf. In each, a thread takes one row through the trees."""

from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.blocks import Matrix, divide_rounding_up, spans
from gpuboost.kernels.cuda.bins import CudaBins, locate_features
from gpuboost.kernels.cuda.declarations import WARP_SIZE
from gpuboost.kernels.cuda.launch import DEFAULT_SHARED_BYTES, Kernel, Records, Shapes, load_kernels
from gpuboost.kernels.cuda.transfer import SparseBlock, load_broadcast
from gpuboost.kernels.protocol import BinnedTrees, PackedTrees
from gpuboost.kernels.sparse import SparseMatrix

THREADS = 128
RESIDENT_THREADS = 2048  # the most that a processor holds at once
BUSY_THREADS = 1024  # enough to keep it busy

Blocks = Iterator[tuple[slice, Array | SparseBlock]]  # slices of rows, with their features
ReadBlocks = Callable[[Matrix, int, int], Blocks]  # as `Reader.blocks_for_trees`


def plan_launches(n_rows: int, steps_before: HostArray, shapes: Shapes) -> Iterator[tuple[slice, slice]]:
    """Cut the work into launches that a watchdog lets finish. Yield each launch's units of trees, and its rows.

    A unit is a tree or a round. `steps_before[u]` is the number of steps that a row takes in the units before u, and
    its last entry is the total. Every row meets the units in their order, so the cuts change no result.
    """
    steps_per_launch = shapes.processors * shapes.steps_per_processor
    # Units are cut before rows are, so that a launch keeps enough rows to fill the card.
    filling_rows = min(n_rows, shapes.processors * RESIDENT_THREADS)
    most_steps = min(steps_per_launch // filling_rows, shapes.steps_per_thread)
    first = 0
    while first < len(steps_before) - 1:
        stop = int(np.searchsorted(steps_before, steps_before[first] + most_steps, side="right")) - 1
        stop = max(stop, first + 1)
        n_steps = int(steps_before[stop] - steps_before[first])
        for rows in spans(n_rows, max(steps_per_launch // max(n_steps, 1), THREADS)):
            yield slice(first, stop), rows
        first = stop


def describe(block: Array) -> dict[str, Array]:
    return {"block": block, "n_rows": block.shape[0], "n_features": block.shape[1]}


def describe_rows(block: Array | SparseBlock) -> dict[str, Array]:
    """The arguments that feature_rows.cu describes."""
    if not isinstance(block, SparseBlock):
        return describe(block) | {"entry_features": None, "row_starts": None}
    entries = {"block": block.values, "entry_features": block.features, "row_starts": block.row_starts}
    return entries | {"n_rows": len(block), "n_features": block.n_features}


def steps_per_node(block: Array | SparseBlock) -> int:
    """A node of a tree counts as one step, and so does each halving in the search of a sparse row."""
    return 1 + block.longest_row.bit_length() if isinstance(block, SparseBlock) else 1


def variant_for(matrix: Matrix, trees: PackedTrees) -> dict[str, Any]:
    is_sparse = isinstance(matrix, SparseMatrix)
    return {"Feature": np.dtype(matrix.dtype), "Branch": trees.branches.dtype, "IS_SPARSE": is_sparse}


def threads_for(n_rows: int, shapes: Shapes) -> int:
    """Those of a block. Few rows get small blocks, so that they are spread over all processors."""
    n_warps = divide_rounding_up(n_rows, shapes.processors * WARP_SIZE)
    return min(n_warps * WARP_SIZE, THREADS)


def launch_on_rows(kernel: Kernel, n_rows: int, values: dict[str, Any], shapes: Shapes, shared_bytes: int = 0) -> None:
    """Launch a thread for each row."""
    threads = threads_for(n_rows, shapes)
    kernel.launch((divide_rounding_up(n_rows, threads),), threads, values, shared_bytes)


def predict(matrix: Matrix, trees: PackedTrees, start: Array, read_blocks: ReadBlocks, shapes: Shapes) -> Array:
    n_outputs = start.shape[1]
    kernel = load_kernels("prediction", **variant_for(matrix, trees))["add_trees"]
    scores = load_broadcast(start, (matrix.shape[0], n_outputs))
    if not len(trees.roots):
        return scores
    roots = cupy.asarray(trees.roots)
    stage_bytes = matrix.shape[1] * (THREADS + 1) * np.dtype(matrix.dtype).itemsize
    is_staged = stage_bytes <= DEFAULT_SHARED_BYTES and not isinstance(matrix, SparseMatrix)
    values = {
        "branches": Records.upload(trees.branches),
        "values": cupy.asarray(trees.values),
        "sets": cupy.asarray(trees.sets),
        "n_outputs": n_outputs,
        "staged": is_staged,
    }
    steps_by_round = (trees.depths + 1).reshape(-1, n_outputs).sum(axis=1)
    steps_before = np.cumulative_sum(steps_by_round, include_initial=True)
    for block_rows, block in read_blocks(matrix, shapes.processors * BUSY_THREADS, 0):
        for rounds, rows in plan_launches(len(block), steps_before * steps_per_node(block), shapes):
            own_roots = roots[rounds.start * n_outputs : rounds.stop * n_outputs]
            values |= describe_rows(block[rows])
            values |= {"roots": own_roots, "n_trees": len(own_roots), "scores": scores[block_rows][rows]}
            launch_on_rows(kernel, rows.stop - rows.start, values, shapes, stage_bytes if is_staged else 0)
    return scores


def sum_by_leaf(binned: BinnedMatrix[CudaBins], trees: BinnedTrees, amounts: HostArray, shapes: Shapes) -> HostArray:
    """As `Kernels.sum_by_leaf`."""
    if not len(amounts):  # A worker of a distributed fit may have no training rows.
        return np.zeros(len(trees.left), np.int64)
    kernel = load_kernels("covers")["add_to_leaves"]
    sums = cupy.zeros(len(trees.left), np.uint64)
    roots = cupy.asarray(trees.roots)
    values = binned.storage.arguments | {
        "column_length": binned.n_rows,
        "amounts": cupy.asarray(amounts),
        "locators": Records.upload(locate_features(binned.layout, binned.storage.packing)[trees.features]),
        "left": cupy.asarray(trees.left),
        "right_codes": cupy.asarray(trees.right_codes),
        "sums": sums,
    }
    entries = binned.storage.entries
    longest_row = 0 if entries is None else int(entries.row_lengths.max())
    steps_before = np.cumulative_sum(trees.depths + 1, include_initial=True) * (1 + longest_row.bit_length())
    for own_trees, rows in plan_launches(len(amounts), steps_before, shapes):
        values |= {"first_row": rows.start, "stop_row": rows.stop}
        values |= {"roots": roots[own_trees], "n_trees": own_trees.stop - own_trees.start}
        launch_on_rows(kernel, rows.stop - rows.start, values, shapes)
    return sums.get().view(np.int64)
