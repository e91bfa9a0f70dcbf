"""Walking fitted trees. In prediction, several rows step down together, so that no step waits for the last."""

from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel
from gpuboost.kernels.records import MISSING_LEFT, N_BINS, N_POINTS

WALKERS = 64
ONE = np.uint64(1)


@helper
def has_missing(rows: HostArray) -> bool:
    found = False
    for index in range(len(rows)):
        for feature in range(rows.shape[1]):
            found |= rows[index, feature] != rows[index, feature]
    return found


@helper
def step(branches: HostArray, node: int, rows: HostArray, index: int) -> int:
    branch = branches[np.uint32(node)]
    return branch["left"] + (rows[index, np.uint32(branch["feature"])] > branch["threshold"])


@helper
def walk_eight(branches: HostArray, root: int, depth: int, rows: HostArray, nodes: HostArray) -> None:
    """For thresholds and present values only. The eight nodes stay in registers."""
    a = b = c = d = e = f = g = h = root
    for _ in range(depth):
        a, b = step(branches, a, rows, 0), step(branches, b, rows, 1)
        c, d = step(branches, c, rows, 2), step(branches, d, rows, 3)
        e, f = step(branches, e, rows, 4), step(branches, f, rows, 5)
        g, h = step(branches, g, rows, 6), step(branches, h, rows, 7)
    nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], nodes[5], nodes[6], nodes[7] = a, b, c, d, e, f, g, h


@helper
def goes_right(branch: Any, sets: HostArray, value: float) -> bool:
    right = value > branch["threshold"]
    if len(sets) > 1:
        code = np.uint8(value if (value >= 0) & (value < N_BINS) else 0)
        outside = sets[branch["rule"] >> 1, code >> 5] >> (code & 31) & 1 == 0
        right = outside if (branch["rule"] > MISSING_LEFT) & (value == value) else right
    return right | (value != value) & (branch["rule"] & MISSING_LEFT == 0)


@helper
def walk_any(branches: HostArray, sets: HostArray, root: int, depth: int, rows: HostArray, nodes: HostArray) -> None:
    for index in range(len(rows)):
        nodes[index] = root
    for _ in range(depth):
        for index in range(len(rows)):
            branch = branches[nodes[index]]
            nodes[index] = branch["left"] + goes_right(branch, sets, rows[index, np.uint32(branch["feature"])])


@kernel
def add_trees(
    block: HostArray,
    branches: HostArray,
    values: HostArray,
    roots: HostArray,
    depths: HostArray,
    sets: HostArray,
    scores: HostArray,
    nodes: HostArray,
) -> None:
    """`nodes` is room for WALKERS node numbers."""
    for start in range(0, len(block), WALKERS):
        rows, own_scores, output = block[start : start + WALKERS], scores[start:], 0
        is_plain = len(sets) == 1 and rows.shape[1] < 8 * len(roots) and not has_missing(rows)  # if worth a look
        n_plain = len(rows) // 8 * 8 if is_plain else 0
        for tree in range(len(roots)):
            for first in range(0, n_plain, 8):
                walk_eight(branches, roots[tree], depths[tree], rows[first:], nodes[first:])
            walk_any(branches, sets, roots[tree], depths[tree], rows[n_plain:], nodes[n_plain:])
            for index in range(len(rows)):
                own_scores[index, output] += values[nodes[index]]
            output = output + 1 if output + 1 < scores.shape[1] else 0


@kernel
def add_credits(
    block: HostArray,
    branches: HostArray,
    sets: HostArray,
    edges: HostArray,
    factors: HostArray,
    credits: HostArray,
    tree_starts: HostArray,
    values: HostArray,
    marks: HostArray,
    sums: HostArray,
) -> None:
    """SHAP. By depth, `marks` has room for an edge and its case, and `sums` for a product and a sum of leaves."""
    marks[0, 1] = 2
    for point in range(N_POINTS):
        sums[0, 0, point] = 1.0
    for tree in range(len(tree_starts) - 1):
        for row in range(len(block)):
            for number in range(tree_starts[tree], tree_starts[tree + 1]):
                edge = edges[np.uint64(number)]
                branch, depth = branches[np.uint32(edge["parent"])], np.uint64(edge["depth"])
                right = goes_right(branch, sets, block[row, np.uint32(branch["feature"])])
                case = np.uint64((marks[np.uint32(edge["earlier"]), 1] >> 1) * (1 + (right == edge["right"])))
                marks[depth, 0], marks[depth, 1] = number, case
                for point in range(N_POINTS):
                    product = sums[depth - ONE, 0, point] * factors[np.uint64(number), case, point]
                    sums[depth, 0, point], sums[depth, 1, point] = product, product * edge["value"]
                for _ in range(edge["n_closed"]):
                    own, total = credits[np.uint64(marks[depth, 0]), np.uint64(marks[depth, 1])], sums[depth, 1]
                    credit = (own[0] * total[0] + own[1] * total[1]) + (own[2] * total[2] + own[3] * total[3])
                    values[row, np.uint32(edges[np.uint64(marks[depth, 0])]["credited"])] += credit
                    depth -= ONE
                    for point in range(N_POINTS):
                        sums[depth, 1, point] += total[point]
