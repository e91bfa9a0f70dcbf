"""A forest's form of `update_scores`: a finished tree is added only for the rows that its sample has left out.

Those are the UNDRAWN lists of `rows.py`, so the growing of the tree has already taken them down.
"""

import numpy as np

from gpuboost.kernels.cpu.compiler import helper
from gpuboost.kernels.cpu.rows import holds_rows
from gpuboost.kernels.cpu.sides import close_sides, goes_left, open_sides
from gpuboost.kernels.cpu.state import START, STOP, UNDRAWN, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import GROWN
from gpuboost.kernels.tree_builder import ROOT, current_output, log_row


@helper
def add_leaf(state: State, output: int, row: int, leaf: int) -> None:
    value = state.nodes[log_row(state), leaf].value
    state.scores[output, row] += np.rint(value * state.settings[0].out_of_bag_scale)
    state.times_left_out[output, row] += 1


@helper
def add_rows_of_node(state: State, thread: int, row_block: int, node: int) -> None:
    """For a block's rows that ended at this node, which may be one step above their leaves."""
    ranges = state.node_ranges[row_block, UNDRAWN]
    if ranges[node, START] == ranges[node, STOP]:
        return
    record = state.nodes[log_row(state), node]
    rows = state.order[record.depth % 2, ranges[node, START] : ranges[node, STOP]]
    output = current_output(state)
    if record.left == 0:
        for row in rows:
            add_leaf(state, output, row, node)
        return
    sides = open_sides(state, thread, row_block, node)
    for row in rows:
        add_leaf(state, output, row, record.left + 1 - goes_left(sides, row))
    close_sides(state, row_block, node)


def add_out_of_bag(state: State, thread: int) -> None:
    tree_state = state.tree_state[0]
    if tree_state.status != GROWN:
        return
    if state.nodes[log_row(state), ROOT].count == 0:
        return
    row_block = thread
    while row_block < len(state.node_ranges):
        for node in range(tree_state.n_nodes):
            if holds_rows(state, node):
                add_rows_of_node(state, thread, row_block, node)
        row_block = next_item(state.team)
