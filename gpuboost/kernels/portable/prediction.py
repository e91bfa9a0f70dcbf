"""Prediction with fitted trees. Every row of a block takes one step down several trees at a time."""

import numpy as np

from gpuboost.array_types import Array
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.portable.branches import Branches
from gpuboost.kernels.portable.feature_blocks import FeatureBlock
from gpuboost.kernels.portable.split_rules import value_goes_left
from gpuboost.kernels.protocol import PackedTrees

PAIRS_AT_ONCE = 1 << 16  # of a row and a tree


def add_trees(block: FeatureBlock, trees: PackedTrees, branches: Branches, start: Array) -> Array:
    """`start`, which is [row, output], plus the leaves that the rows of `block` reach."""
    xp = block.xp
    n_rows, n_outputs = start.shape
    node_values = convert_like(trees.values, start)

    scores = [start[:, output] for output in range(n_outputs)]
    for batch in spans(len(trees.roots), PAIRS_AT_ONCE // n_rows):
        leaves = find_leaves(block, trees, branches, batch)
        leaf_values = xp.reshape(xp.take(node_values, leaves), (-1, n_rows))
        # Floating-point sums depend on their order, so the trees are added one by one, as in training.
        for index, tree in enumerate(range(batch.start, batch.stop)):
            output = tree % n_outputs
            scores[output] = scores[output] + leaf_values[index, :]
    return xp.stack(scores, axis=1)


def find_leaves(block: FeatureBlock, trees: PackedTrees, branches: Branches, batch: slice) -> Array:
    """Each row's leaf in each tree of a batch, as a flattened [tree, row]."""
    xp = block.xp
    roots = convert_like(trees.roots[batch, None].astype(np.int64), block.row_starts)
    shape = (roots.shape[0], block.n_rows)
    node = xp.reshape(xp.broadcast_to(roots, shape), (-1,))
    row_start = xp.reshape(xp.broadcast_to(block.row_starts, shape), (-1,))
    has_category_sets = len(trees.sets) > 1
    # A leaf is its own left child and sends every row left, so a row that arrives early stays there.
    for _ in range(trees.depths[batch].max()):
        values = block.cells_at(row_start + xp.take(branches.feature, node))
        threshold = xp.take(branches.threshold, node)
        missing_left = xp.take(branches.missing_left, node)
        set_start = xp.take(branches.set_start, node) if has_category_sets else None
        goes_left = value_goes_left(values, threshold, missing_left, set_start, branches.code_goes_left)
        node = xp.take(branches.right_child, node) - xp.astype(goes_left, xp.int64)
    return node
