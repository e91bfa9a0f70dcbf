"""Sums over the binned rows that reach each leaf. Every row of a block takes one step down several trees at a time."""

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.portable.binning import CodeReader
from gpuboost.kernels.portable.scatter import sum_by_key
from gpuboost.kernels.protocol import BinnedTrees
from gpuboost.kernels.records import N_BINS, unpack_sets

PAIRS_AT_ONCE = 1 << 16  # of a row and a tree


def sum_by_leaf(codes: CodeReader, trees: BinnedTrees, amounts: HostArray) -> HostArray:
    """As `Kernels.sum_by_leaf`."""
    starts = np.append(trees.roots, len(trees.left)).tolist()
    sums = np.zeros(len(trees.left), np.int64)
    for batch in spans(len(trees.roots), PAIRS_AT_ONCE // max(len(amounts), 1)):
        nodes = slice(starts[batch.start], starts[batch.stop])
        own_trees = BinnedTrees(
            features=trees.features[nodes],
            left=trees.left[nodes] - nodes.start,
            right_codes=trees.right_codes[nodes],
            roots=trees.roots[batch] - nodes.start,
            depths=trees.depths[batch],
        )
        for rows in spans(len(amounts), PAIRS_AT_ONCE):
            leaves = find_leaves(codes, own_trees, rows)
            terms = codes.load(np.tile(amounts[rows].astype(np.float64), len(own_trees.roots)))
            (own_sums,) = sum_by_key(leaves, [terms], len(own_trees.left))
            sums[nodes] += to_host(own_sums)
    return sums


def find_leaves(codes: CodeReader, trees: BinnedTrees, rows: slice) -> Array:
    """The leaf of each of these rows in each tree, as a flattened [tree, row]."""
    xp = codes.xp
    left = codes.load(trees.left.astype(np.int64))
    goes_right = codes.load(unpack_sets(trees.right_codes).ravel())

    row = codes.load(np.tile(np.arange(rows.start, rows.stop), len(trees.roots)))
    node = codes.load(np.repeat(trees.roots.astype(np.int64), rows.stop - rows.start))
    for _ in range(trees.depths.max()):
        code = codes.read(trees.features, node, row)
        node = xp.take(left, node) + xp.astype(xp.take(goes_right, node * N_BINS + code), xp.int64)
    return node
