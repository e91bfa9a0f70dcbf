"""Prediction: every row takes one step down several trees at a time."""

from array_api_compat import array_namespace

from gpuboost.exact import Array
from gpuboost.kernels.arrays import convert_like, flush
from gpuboost.kernels.protocol import PackedTrees, spans

WALKERS = 1 << 16  # pairs of a row and a tree under way at once


def add_trees(block: Array, trees: PackedTrees, start: Array) -> Array:
    xp = array_namespace(block)
    (n_rows, n_features), n_outputs = block.shape, start.shape[1]
    cells = xp.reshape(flush(block), (-1,))
    threshold, values = convert_like(trees.branches["threshold"], block), convert_like(trees.values, block)
    feature, left, missing_left = (
        convert_like(trees.branches[field].astype("int64"), block)
        for field in ("feature", "left", "missing_left")
    )
    row_starts = xp.arange(n_rows, dtype=xp.int64, device=block.device) * n_features
    scores = [start[:, output] for output in range(n_outputs)]
    for some in spans(len(trees.roots), WALKERS // n_rows):
        shape = (some.stop - some.start, n_rows)
        roots = convert_like(trees.roots[some, None].astype("int64"), block)
        node = xp.reshape(xp.broadcast_to(roots, shape), (-1,))
        row_start = xp.reshape(xp.broadcast_to(row_starts, shape), (-1,))
        for _ in range(trees.depths[some].max()):
            cell = xp.take(cells, row_start + xp.take(feature, node))
            right = xp.where(
                xp.isnan(cell), xp.take(missing_left, node) == 0, cell > xp.take(threshold, node)
            )
            node = xp.take(left, node) + xp.astype(right, xp.int64)
        leaves = xp.reshape(xp.take(values, node), shape)
        for tree in range(some.start, some.stop):
            scores[tree % n_outputs] = scores[tree % n_outputs] + leaves[tree - some.start, :]
    return xp.stack(scores, axis=1)
