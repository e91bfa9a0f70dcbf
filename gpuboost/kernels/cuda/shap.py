"""Launching SHAP values and interaction values. A thread takes one row over all edges of the trees."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.cuda.launch import Kernel, Records, Shapes, load_kernels
from gpuboost.kernels.cuda.prediction import (
    ReadBlocks,
    describe_rows,
    launch_on_rows,
    plan_launches,
    steps_per_node,
    variant_for,
)
from gpuboost.kernels.cuda.transfer import SparseBlock
from gpuboost.kernels.protocol import PackedTrees, PairWalk, Walk

SHALLOWEST_STACK = 8  # Deeper ones double, so that few variants are compiled.
SHAP_TABLE_BYTES = 1 << 26  # room for the tables of one walk, and of the next


class LoadedWalk(NamedTuple):
    tables: dict[str, Any]  # on the device, by the names of the kernel's parameters
    tree_starts: HostArray  # each tree's first edge, and then the number of edges
    partners_before: HostArray | int  # the same for the partners, each of which counts as a step


def load_walk(walk: Walk) -> LoadedWalk:
    tables = {
        "edges": Records.upload(walk.edges),
        "factors": cupy.asarray(walk.factors),
        "credits": cupy.asarray(walk.credits),
    }
    return LoadedWalk(tables, walk.tree_starts, partners_before=0)


def load_pair_walk(pairs: PairWalk) -> LoadedWalk:
    tables, tree_starts, _ = load_walk(pairs.walk)
    tables |= {
        "ratios": cupy.asarray(pairs.ratios),
        "partner_starts": cupy.asarray(pairs.partner_starts),
        "partner_depths": cupy.asarray(pairs.partner_depths),
        "partner_slots": cupy.asarray(pairs.partner_slots),
    }
    return LoadedWalk(tables, tree_starts, pairs.partner_starts[tree_starts])


def load_variant(file: str, matrix: Matrix, trees: PackedTrees) -> dict[str, Kernel]:
    deepest = int(trees.depths.max(initial=SHALLOWEST_STACK))
    stack_depth = 1 << (deepest - 1).bit_length()
    return load_kernels(file, **variant_for(matrix, trees), MAX_DEPTH=stack_depth)


def passes_over(matrix: Matrix, read_blocks: ReadBlocks) -> Iterator[Iterable[tuple[slice, Array | SparseBlock]]]:
    """The matrix's blocks, again and again. If one block can hold all rows, it is read only once."""
    n_rows = matrix.shape[0]
    while True:
        blocks = read_blocks(matrix, n_rows, SHAP_TABLE_BYTES)
        rows, block = next(blocks)
        if rows.stop == n_rows:
            yield from repeat([(rows, block), *blocks])
        yield chain([(rows, block)], blocks)
        del block  # The next pass needs its room.


class Walker(NamedTuple):
    """Takes the rows of a matrix along the walks of some trees."""

    matrix: Matrix
    trees: PackedTrees
    read_blocks: ReadBlocks
    shapes: Shapes

    def add_shap_values(self, walks: Iterable[Walk], n_slots: int) -> Array:
        kernel = load_variant("shap", self.matrix, self.trees)["add_credits"]
        return self.sum_walks(kernel, map(load_walk, walks), n_slots)

    def add_interactions(self, walks: Iterable[PairWalk], n_slots: int) -> Array:
        kernel = load_variant("interactions", self.matrix, self.trees)["add_interactions"]
        return self.sum_walks(kernel, map(load_pair_walk, walks), n_slots)

    def sum_walks(self, kernel: Kernel, walks: Iterable[LoadedWalk], n_slots: int) -> Array:
        """The sum of the walks' credits as [slot, row]."""
        result = cupy.zeros((n_slots, self.matrix.shape[0]), np.float64)
        if result.size == 0:
            return result
        values = {
            "branches": Records.upload(self.trees.branches),
            "sets": cupy.asarray(self.trees.sets),
            "values": result,
            "all_rows": self.matrix.shape[0],
        }
        for walk, blocks in zip(walks, passes_over(self.matrix, self.read_blocks), strict=False):
            values |= walk.tables
            for block_rows, block in blocks:
                steps_before = walk.tree_starts * steps_per_node(block) + walk.partners_before
                for own_trees, rows in plan_launches(len(block), steps_before, self.shapes):
                    values |= describe_rows(block[rows]) | {"first_row": block_rows.start + rows.start}
                    values["first_edge"] = walk.tree_starts[own_trees.start]
                    values["stop_edge"] = walk.tree_starts[own_trees.stop]
                    launch_on_rows(kernel, rows.stop - rows.start, values, self.shapes)
        return result
