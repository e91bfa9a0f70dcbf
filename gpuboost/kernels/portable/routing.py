"""Moving rows down a growing tree. The rows stay where they are, and each holds the number of its node."""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.portable.split_rules import bin_goes_left
from gpuboost.kernels.records import N_BINS, Node, RecordArray, Split


def move_to_children(
    node_of_row: Array,
    parents: HostArray,
    nodes: RecordArray[Node],
    splits: RecordArray[Split],
    codes: Array,
    all_rows: Array,
) -> Array:
    """Each row's node, after the rows of the nodes numbered in `parents` have gone down one level.

    `codes` is the binned matrix as [feature, row], and `all_rows` counts its rows from 0.
    """
    xp = array_namespace(codes)
    n_nodes = len(nodes)
    n_rows = codes.shape[1]
    parent_splits = splits[parents]

    # Small tables on the host let all rows move at once. A rule says, for each code, what to add to the node's number.
    feature_start = np.zeros(n_nodes, np.int64)  # where the node's feature begins in the flattened matrix
    feature_start[parents] = parent_splits["feature"].astype(np.int64) * n_rows
    rules = np.zeros((1 + len(parents), N_BINS), np.int64)  # All other nodes share the first, and keep their rows.
    goes_right = ~bin_goes_left(parent_splits)
    rules[1:] = (nodes["left"][parents] - parents)[:, None] + goes_right
    rule_start = np.zeros(n_nodes, np.int64)  # in the flattened rules
    rule_start[parents] = np.arange(1, len(rules)) * N_BINS

    cell = xp.take(convert_like(feature_start, codes), node_of_row) + all_rows
    code = xp.astype(xp.take(xp.reshape(codes, (-1,)), cell), xp.int64)
    entry = xp.take(convert_like(rule_start, codes), node_of_row) + code
    return node_of_row + xp.take(convert_like(rules.ravel(), codes), entry)
