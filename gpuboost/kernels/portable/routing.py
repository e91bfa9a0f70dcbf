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

    # Two small tables on the host let all rows move at once. A node that is no parent leads to itself for any code.
    next_node = np.repeat(np.arange(n_nodes), N_BINS).reshape(n_nodes, N_BINS)
    goes_right = ~bin_goes_left(parent_splits)
    next_node[parents] = nodes["left"][parents, None] + goes_right
    feature_start = np.zeros(n_nodes, np.int64)  # where the node's feature begins in the flattened matrix
    feature_start[parents] = parent_splits["feature"].astype(np.int64) * n_rows

    cell = xp.take(convert_like(feature_start, codes), node_of_row) + all_rows
    code = xp.astype(xp.take(xp.reshape(codes, (-1,)), cell), xp.int64)
    return xp.take(convert_like(next_node.ravel(), codes), node_of_row * N_BINS + code)
