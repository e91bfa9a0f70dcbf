"""Sums over the binned rows that reach each leaf. Every row of a block takes one step down several trees at a time."""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.portable.scatter import sum_by_key
from gpuboost.kernels.protocol import BinnedTrees
from gpuboost.kernels.records import N_BINS, unpack_sets

PAIRS_AT_ONCE = 1 << 16  # of a row and a tree


def sum_by_leaf(codes: Array, trees: BinnedTrees, amounts: HostArray) -> HostArray:
    """As `Kernels.sum_by_leaf`. `codes` is [feature, row]."""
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
            terms = convert_like(np.tile(amounts[rows].astype(np.float64), len(own_trees.roots)), codes)
            (own_sums,) = sum_by_key(leaves, [terms], len(own_trees.left))
            sums[nodes] += to_host(own_sums)
    return sums


def find_leaves(codes: Array, trees: BinnedTrees, rows: slice) -> Array:
    """The leaf of each of these rows in each tree, as a flattened [tree, row]."""
    xp = array_namespace(codes)
    cells = xp.reshape(codes, (-1,))
    feature_start = convert_like(trees.features.astype(np.int64) * codes.shape[1], codes)
    left = convert_like(trees.left.astype(np.int64), codes)
    goes_right = convert_like(unpack_sets(trees.right_codes).ravel(), codes)

    row = convert_like(np.tile(np.arange(rows.start, rows.stop), len(trees.roots)), codes)
    node = convert_like(np.repeat(trees.roots.astype(np.int64), rows.stop - rows.start), codes)
    for _ in range(trees.depths.max()):
        code = xp.astype(xp.take(cells, xp.take(feature_start, node) + row), xp.int64)
        node = xp.take(left, node) + xp.astype(xp.take(goes_right, node * N_BINS + code), xp.int64)
    return node
