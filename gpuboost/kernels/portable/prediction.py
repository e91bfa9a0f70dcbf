"""Walking fitted trees: for prediction, every row takes one step down several trees at a time."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like, flush
from gpuboost.kernels.protocol import PackedTrees, Walk, spans
from gpuboost.kernels.records import MISSING_LEFT, N_BINS, N_POINTS, unpack_sets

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


def goes_right(cells: Array, branch: Any, sets: HostArray) -> Array:
    """At one split, for one feature's cells."""
    xp = array_namespace(cells)
    missing, right = xp.isnan(cells), cells > convert_like(np.array(branch["threshold"]), cells)
    if branch["rule"] > MISSING_LEFT:
        members = convert_like(unpack_sets(sets[branch["rule"] >> 1]), cells)
        right = ~xp.take(members, xp.astype(xp.where(missing, 0.0, cells), xp.int64))
    return right & ~missing if branch["rule"] & MISSING_LEFT else right | missing


def add_credits(block: Array, trees: PackedTrees, walk: Walk, values: Array, rows: slice) -> None:
    """SHAP: add a walk's credits to `values`, which is [column and output, row]."""
    xp, block = array_namespace(block), flush(block)
    factors, credits = convert_like(walk.factors, block), convert_like(walk.credits, block)
    ones = xp.ones((block.shape[0], N_POINTS), dtype=xp.float64, device=block.device)
    # For each open edge: its number, whether rows follow it, their cases, its product and its leaves' sum.
    stack: list[list[Any]] = [[0, ones[:, 0] > 0, None, ones, ones]]
    for number, edge in enumerate(walk.edges):
        branch, followed = trees.branches[edge["parent"]], stack[edge["earlier"]][1]
        follows = followed & (goes_right(block[:, int(branch["feature"])], branch, trees.sets) == bool(edge["right"]))
        case = xp.astype(followed, xp.int64) + xp.astype(follows, xp.int64)
        product = stack[-1][3] * xp.take(factors[number, ...], case, axis=0)
        stack.append([number, follows, case, product, product * float(edge["value"])])
        for _ in range(edge["n_closed"]):
            closed, _, case, _, total = stack.pop()
            terms, credited = xp.take(credits[closed, ...], case, axis=0) * total, int(walk.edges[closed]["credited"])
            values[credited, rows] = values[credited, rows] + (
                (terms[:, 0] + terms[:, 1]) + (terms[:, 2] + terms[:, 3])
            )
            stack[-1][4] = stack[-1][4] + total
