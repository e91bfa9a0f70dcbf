"""Prediction: every row takes one step down several trees at a time."""

from array_api_compat import array_namespace

from gpuboost.exact import Array
from gpuboost.kernels.arrays import convert_like, flush
from gpuboost.kernels.protocol import PackedTrees, spans
from gpuboost.kernels.records import MISSING_LEFT, N_BINS, unpack_sets

WALKERS = 1 << 16  # pairs of a row and a tree under way at once


def add_trees(block: Array, trees: PackedTrees, start: Array) -> Array:
    xp = array_namespace(block)
    (n_rows, n_features), n_outputs = block.shape, start.shape[1]
    cells = xp.reshape(flush(block), (-1,))
    threshold, values = convert_like(trees.branches["threshold"], block), convert_like(trees.values, block)
    feature, left, rule = (
        convert_like(trees.branches[field].astype("int64"), block) for field in ("feature", "left", "rule")
    )
    missing_right, set_start = rule & MISSING_LEFT == 0, (rule >> 1) * N_BINS
    members = convert_like(unpack_sets(trees.sets).ravel(), block)
    row_starts = xp.arange(n_rows, dtype=xp.int64, device=block.device) * n_features
    scores = [start[:, output] for output in range(n_outputs)]
    for some in spans(len(trees.roots), WALKERS // n_rows):
        shape = (some.stop - some.start, n_rows)
        roots = convert_like(trees.roots[some, None].astype("int64"), block)
        node = xp.reshape(xp.broadcast_to(roots, shape), (-1,))
        row_start = xp.reshape(xp.broadcast_to(row_starts, shape), (-1,))
        for _ in range(trees.depths[some].max()):
            cell = xp.take(cells, row_start + xp.take(feature, node))
            missing, right = xp.isnan(cell), cell > xp.take(threshold, node)
            if len(trees.sets) > 1:
                own_set = xp.take(set_start, node)
                code = xp.astype(xp.where(missing | (own_set == 0), 0.0, cell), xp.int64)
                right = xp.where(own_set > 0, ~xp.take(members, own_set + code), right)
            right = xp.where(missing, xp.take(missing_right, node), right)
            node = xp.take(left, node) + xp.astype(right, xp.int64)
        leaves = xp.reshape(xp.take(values, node), shape)
        for tree in range(some.start, some.stop):
            scores[tree % n_outputs] = scores[tree % n_outputs] + leaves[tree - some.start, :]
    return xp.stack(scores, axis=1)
