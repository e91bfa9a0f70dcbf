"""Moving rows down a growing tree. The rows stay where they are, and each holds the number of its node."""

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.portable.binning import CodeReader
from gpuboost.kernels.portable.split_rules import bin_goes_left
from gpuboost.kernels.records import N_BINS, Node, RecordArray, Split


def move_to_children(
    node_of_row: Array,
    parents: HostArray,
    nodes: RecordArray[Node],
    splits: RecordArray[Split],
    codes: CodeReader,
    all_rows: Array,
) -> Array:
    """Each row's node, after the rows of the nodes numbered in `parents` have gone down one level.

    `all_rows` counts the binned rows from 0.
    """
    if len(parents) == 0:
        return node_of_row
    xp = codes.xp
    n_nodes = len(nodes)
    parent_splits = splits[parents]

    # Small tables on the host let all rows move at once. A rule says, for each code, what to add to the node's number.
    features = np.full(n_nodes, parent_splits["feature"][0])  # Any feature will do for a node that keeps its rows.
    features[parents] = parent_splits["feature"]
    rules = np.zeros((1 + len(parents), N_BINS), np.int64)  # All other nodes share the first, and keep their rows.
    goes_right = ~bin_goes_left(parent_splits)
    rules[1:] = (nodes["left"][parents] - parents)[:, None] + goes_right
    rule_start = np.zeros(n_nodes, np.int64)  # in the flattened rules
    rule_start[parents] = np.arange(1, len(rules)) * N_BINS

    code = codes.read(features, node_of_row, all_rows)
    entry = xp.take(codes.load(rule_start), node_of_row) + code
    return node_of_row + xp.take(codes.load(rules.ravel()), entry)
