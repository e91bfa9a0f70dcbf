"""Rows walking down fitted trees, for their scores.

One row's steps form a chain of loads, each of which waits for the last. So several rows step down a tree together, and
their loads overlap. A leaf is its own left child and sends every row left, so all rows simply take as many steps as
the tree is deep. `protocol.PackedTrees` describes the trees, and `rows` is always [row, feature].
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel
from gpuboost.kernels.split_rules import value_goes_left

CHUNK_ROWS = 64  # the rows that go through all the trees together
FEATURES_SCANNED_PER_TREE = 8  # A tree's faster walk repays a look through this many features for missing values.


@helper
def has_missing(rows: HostArray) -> bool:
    found = False
    for index in range(len(rows)):
        for feature in range(rows.shape[1]):
            value = rows[index, feature]
            found |= value != value  # Without an early return, the loop runs on vectors.
    return found


@helper
def step_plainly(branches: HostArray, node: int, rows: HostArray, index: int) -> int:
    """The child that a row goes to: `value_goes_left` for a branch with a threshold and a value that is present."""
    branch = branches[np.uint32(node)]
    goes_right = rows[index, np.uint32(branch["feature"])] > branch["threshold"]
    return branch["left"] + goes_right


@helper
def walk_eight(branches: HostArray, root: int, depth: int, rows: HostArray, leaves: HostArray) -> None:
    """Find the leaves of eight rows without missing values, in a tree without category sets.

    Each row's node has a variable of its own, so that all eight stay in registers.
    """
    node_0 = root
    node_1 = root
    node_2 = root
    node_3 = root
    node_4 = root
    node_5 = root
    node_6 = root
    node_7 = root
    for _ in range(depth):
        node_0 = step_plainly(branches, node_0, rows, 0)
        node_1 = step_plainly(branches, node_1, rows, 1)
        node_2 = step_plainly(branches, node_2, rows, 2)
        node_3 = step_plainly(branches, node_3, rows, 3)
        node_4 = step_plainly(branches, node_4, rows, 4)
        node_5 = step_plainly(branches, node_5, rows, 5)
        node_6 = step_plainly(branches, node_6, rows, 6)
        node_7 = step_plainly(branches, node_7, rows, 7)
    leaves[0] = node_0
    leaves[1] = node_1
    leaves[2] = node_2
    leaves[3] = node_3
    leaves[4] = node_4
    leaves[5] = node_5
    leaves[6] = node_6
    leaves[7] = node_7


@helper
def walk_any(branches: HostArray, sets: HostArray, root: int, depth: int, rows: HostArray, nodes: HostArray) -> None:
    """Find the leaves of any rows in any tree, and leave them in `nodes`."""
    for index in range(len(rows)):
        nodes[index] = root
    for _ in range(depth):
        for index in range(len(rows)):
            branch = branches[nodes[index]]
            value = rows[index, np.uint32(branch["feature"])]
            goes_right = not value_goes_left(branch, sets, value)
            nodes[index] = branch["left"] + goes_right


@kernel
def add_trees(
    block: HostArray,
    branches: HostArray,
    values: HostArray,
    roots: HostArray,
    depths: HostArray,
    sets: HostArray,
    scores: HostArray,
    leaves: HostArray,
) -> None:
    """Add the trees, in order, to the scores of a block of rows, which are [row, output].

    `leaves` is room for CHUNK_ROWS node numbers.
    """
    has_only_thresholds = len(sets) == 1
    scan_pays = block.shape[1] < FEATURES_SCANNED_PER_TREE * len(roots)
    for start in range(0, len(block), CHUNK_ROWS):
        rows = block[start : start + CHUNK_ROWS]
        chunk_scores = scores[start:]
        n_plain = 0  # the rows that can take the faster walk
        if has_only_thresholds and scan_pays and not has_missing(rows):
            n_plain = len(rows) // 8 * 8
        output = 0
        for tree in range(len(roots)):
            for first in range(0, n_plain, 8):
                walk_eight(branches, roots[tree], depths[tree], rows[first:], leaves[first:])
            walk_any(branches, sets, roots[tree], depths[tree], rows[n_plain:], leaves[n_plain:])
            for index in range(len(rows)):
                chunk_scores[index, output] += values[leaves[index]]
            output += 1
            if output == scores.shape[1]:
                output = 0
