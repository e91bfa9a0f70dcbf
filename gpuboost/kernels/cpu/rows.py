"""Which node holds each row, and the addition of a finished tree to its rows' scores.

The rows are cut into row blocks, and a thread works on one block at a time. Each block has its own stretch of
`State.order`, which holds two lists of row numbers. The DRAWN list has a row once for each of its draws, and feeds the
histograms. The UNDRAWN list has the other rows, validation rows too, which only need their scores.

A node's rows are a range of each list, and `State.node_ranges` says which. A split moves that range into the other of
the two copies of `order`, so a node's rows are in the copy `depth % 2`:

    order[0]   [ 0  1  2  3  4  5  6 ]    the parent, of which 0, 3 and 4 go left
    order[1]   [ 0  3  4 | 6  5  2  1 ]   its left child, and its right child

So a node's rows always rise or always fall, and reading them sweeps through memory in one direction.
"""

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.sides import Sides, close_sides, goes_left, open_sides
from gpuboost.kernels.cpu.state import DRAWN, N_LISTS, START, STOP, UNDRAWN, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import GROWN, IDLE
from gpuboost.kernels.tree_builder import ROOT, current_output, log_row


@helper
def list_root_rows(state: State, row_block: int) -> None:
    """Fill a block's stretch of `order` with its drawn rows from the front, and with the others from the back."""
    first_row = state.block_first_rows[row_block]
    sample = current_output(state) % len(state.draws)
    draws = state.draws[sample, first_row : state.block_first_rows[row_block + 1]]
    start = state.block_first_places[row_block]
    stop = state.block_first_places[row_block + 1]
    order = state.order[0]
    if len(state.draw_limits):
        drawn_stop = start
        undrawn_start = stop
        for index in range(len(draws)):
            # The row is written at both ends, and stays at the end that then moves on.
            row = first_row + index
            order[unsigned(drawn_stop)] = row
            order[unsigned(undrawn_start - 1)] = row
            for repeat in range(1, draws[index]):
                order[drawn_stop + repeat] = row
            drawn_stop += draws[index]
            undrawn_start -= draws[index] == 0
    else:
        # All training rows are drawn, and they come before the validation rows.
        rows = order[start:stop]
        for index in range(len(rows)):
            rows[index] = first_row + index
        n_training_rows = min(max(state.settings[0].n_train - first_row, 0), len(rows))
        drawn_stop = start + n_training_rows
        undrawn_start = drawn_stop
    ranges = state.node_ranges[row_block]
    ranges[DRAWN, ROOT, START] = start
    ranges[DRAWN, ROOT, STOP] = drawn_stop
    ranges[UNDRAWN, ROOT, START] = undrawn_start
    ranges[UNDRAWN, ROOT, STOP] = stop


@helper
def partition(rows: HostArray, parted: HostArray, sides: Sides) -> int:
    """Fill `parted` from its front with the rows that go left, and from its back with the others. Count the former."""
    n_left = 0
    for index in range(len(rows)):
        # The row is written at both ends, and stays at the end that then moves on.
        row = rows[index]
        n_right = index - n_left
        parted[unsigned(n_left)] = row
        parted[unsigned(len(rows) - 1 - n_right)] = row
        n_left += goes_left(sides, row)
    return n_left


@helper
def route_node(state: State, thread: int, row_block: int, node: int) -> None:
    """Move a block's rows from an expanded node to its children."""
    parent = state.nodes[log_row(state), node]
    sides = open_sides(state, thread, row_block, node)
    parent_order = state.order[parent.depth % 2]
    child_order = state.order[(parent.depth + 1) % 2]
    for row_list in range(N_LISTS):
        ranges = state.node_ranges[row_block, row_list]
        start = ranges[node, START]
        stop = ranges[node, STOP]
        n_left = partition(parent_order[start:stop], child_order[start:stop], sides)
        ranges[parent.left, START] = start
        ranges[parent.left, STOP] = start + n_left
        ranges[parent.left + 1, START] = start + n_left
        ranges[parent.left + 1, STOP] = stop
    close_sides(state, row_block, node)


def route_rows(state: State, thread: int) -> None:
    """Give a new root its rows, or move the rows of the nodes that the last wave expanded."""
    tree_state = state.tree_state[0]
    is_first_wave = tree_state.first_new == ROOT
    # Even a root that needs no histogram must have its rows, for `update_scores`.
    has_work = is_first_wave or tree_state.n_tasks > 0
    if tree_state.status == IDLE or not has_work:
        return
    nodes = state.nodes[log_row(state)]
    n_expanded = (tree_state.n_nodes - tree_state.first_new) // 2
    row_block = thread
    while row_block < len(state.node_ranges):
        if is_first_wave:
            list_root_rows(state, row_block)
        for index in range(n_expanded):
            node = state.chosen[index]
            if nodes[node].moves_rows:
                route_node(state, thread, row_block, node)
        row_block = next_item(state.team)


@hot_helper
def holds_rows(state: State, node: int) -> bool:
    """Whether rows have reached a node of the finished tree, and have not moved on to its children."""
    nodes = state.nodes[log_row(state)]
    received_rows = node == ROOT or nodes[nodes[node].parent].moves_rows != 0
    return received_rows and not nodes[node].moves_rows


@helper
def add_leaf_values(state: State, thread: int, row_block: int, node: int) -> None:
    """Add their leaves' values to the scores of a block's rows that ended at this node.

    If neither child of a node needed a histogram, its rows were never moved. They take that last step down here.
    """
    nodes = state.nodes[log_row(state)]
    values = state.side_values[thread]  # It is indexed by whether a row goes left.
    left_child = nodes[node].left
    if left_child:
        sides = open_sides(state, thread, row_block, node)
        values[0] = nodes[left_child + 1].value
        values[1] = nodes[left_child].value
    else:
        # Both sides get the same value, so any bytes and any table will do.
        sides = Sides(state.left_table[thread], state.all_codes, 0)
        values[0] = nodes[node].value
        values[1] = nodes[node].value

    scores = state.scores[current_output(state)]
    order = state.order[nodes[node].depth % 2]
    for row_list in range(N_LISTS):
        ranges = state.node_ranges[row_block, row_list]
        rows = order[ranges[node, START] : ranges[node, STOP]]
        previous_row = -1
        for index in range(len(rows)):
            row = rows[index]
            if row != previous_row:  # The draws of one row stand together, and only the first counts.
                scores[row] += values[unsigned(goes_left(sides, row))]
            previous_row = widen(row)
    if left_child:
        close_sides(state, row_block, node)


def update_scores(state: State, thread: int) -> None:
    tree_state = state.tree_state[0]
    if tree_state.status != GROWN:
        return
    row_block = thread
    while row_block < len(state.node_ranges):
        for node in range(tree_state.n_nodes):
            if holds_rows(state, node):
                add_leaf_values(state, thread, row_block, node)
        row_block = next_item(state.team)
