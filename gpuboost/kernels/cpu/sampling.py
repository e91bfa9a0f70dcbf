"""Which rows and features a round draws, and which of those features a node does.

Each draw is a hash of the seed, the round, and the row's or feature's number. So it does not depend on how the rows are
shared among threads or workers.
"""

import math

from gpuboost.exact.hashing import ROW_SAMPLE, TREE_FEATURES, combine, derive_key, shuffle, unshuffle
from gpuboost.kernels.cpu.compiler import helper
from gpuboost.kernels.cpu.state import NOT_DRAWN, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.split_rules import may_interact
from gpuboost.kernels.tree_builder import current_round, draw_number, log_row


@helper
def find_draw_position(state: State, feature: int) -> int:
    """How many features the round drew before this one, or NOT_DRAWN."""
    settings = state.settings[0]
    if settings.tree_features == settings.n_features:
        return feature
    position: int = unshuffle(state.feature_key[0], feature, settings.n_features)
    return position if position < settings.tree_features else NOT_DRAWN


@helper
def list_drawn_packs(state: State) -> None:
    """List the packs that have a drawn feature, tile by tile."""
    tile_width = state.by_tile.shape[2]
    n_drawn = 0
    for pack in range(len(state.pack_sizes)):
        for member in state.pack_members[state.pack_starts[pack] : state.pack_starts[pack + 1]]:
            if state.first_cells[member] != NOT_DRAWN:
                state.tile_offsets[n_drawn] = pack % tile_width
                n_drawn += 1
                break
        next_tile = pack // tile_width + 1
        state.tile_starts[next_tile] = n_drawn


def draw_features(state: State, thread: int) -> None:
    """Draw a new round's features, and give the dense ones their cells. A search asks about a sparse one if need be."""
    if thread != 0 or not state.loop_state[0].new_round:
        return
    state.feature_key[0] = derive_key(state.settings[0].seed, TREE_FEATURES, current_round(state))
    n_drawn = 0
    n_cells = 0
    for position in range(len(state.dense_features)):
        state.first_cells[position] = NOT_DRAWN
        if find_draw_position(state, state.dense_features[position]) != NOT_DRAWN:
            state.drawn_dense[n_drawn] = position
            state.first_cells[position] = n_cells
            n_drawn += 1
            n_cells += state.radixes[position]
    state.n_drawn_dense[0] = n_drawn
    list_drawn_packs(state)


@helper
def draw_block(state: State, row_block: int, sample: int) -> None:
    """Draw each training row of a block once for each limit that its hash reaches, unless its target is missing."""
    settings = state.settings[0]
    limits = state.draw_limits
    key = derive_key(settings.seed, ROW_SAMPLE, draw_number(state, sample))
    first_row = state.block_first_rows[row_block]
    stop_row = min(state.block_first_rows[row_block + 1], settings.n_train)
    draws = state.draws[sample, first_row:stop_row]
    row_numbers = state.row_numbers[first_row:]
    is_distributed = len(row_numbers) > 0
    if len(limits) == 1:
        # Sampling without replacement has a loop of its own, which can run on vectors.
        limit = limits[0]
        for index in range(len(draws)):
            row_number = row_numbers[index] if is_distributed else first_row + index
            draws[index] = combine(key, row_number) >= limit
    elif len(limits) > 1:
        for index in range(len(draws)):
            row_number = row_numbers[index] if is_distributed else first_row + index
            row_hash = combine(key, row_number)
            n_reached = 0
            for limit_index in range(len(limits)):
                n_reached += row_hash >= limits[limit_index]
            draws[index] = n_reached
    if settings.has_missing_targets:
        target = state.target[sample % len(state.target), first_row:]
        for index in range(len(draws)):
            draws[index] = 0 if math.isnan(target[index]) else draws[index]


def draw_rows(state: State, thread: int) -> None:
    if not state.loop_state[0].new_round:
        return
    row_block = thread
    while row_block < len(state.node_ranges):
        for sample in range(len(state.draws)):
            draw_block(state, row_block, sample)
        row_block = next_item(state.team)


@helper
def find_drawn_feature(state: State, position: int) -> int:
    """The feature that the round drew after so many others."""
    settings = state.settings[0]
    if settings.tree_features == settings.n_features:
        return position
    feature: int = shuffle(state.feature_key[0], position, settings.n_features)
    return feature


@helper
def count_passed_over(state: State, node: int) -> int:
    """The barred features that come in a node's shuffle before it has `node_features` allowed ones."""
    settings = state.settings[0]
    nodes = state.nodes[log_row(state)]
    splits = state.splits[log_row(state)]
    n_allowed = 0
    place = 0
    while place < settings.tree_features and n_allowed < settings.node_features:
        feature = find_drawn_feature(state, unshuffle(nodes[node].path_hash, place, settings.tree_features))
        n_allowed += may_interact(settings, nodes, splits, state.interaction_sets, node, feature)
        place += 1
    return place - n_allowed


def draw_node_features(state: State, thread: int) -> None:
    """Under interaction constraints, find how far each new node's draw goes."""
    tree_state = state.tree_state[0]
    if tree_state.n_tasks == 0:
        return
    nodes = state.nodes[log_row(state)]
    node = tree_state.first_new + thread
    while node < tree_state.n_nodes:
        if nodes[node].needs_search:
            nodes[node].n_passed_over = count_passed_over(state, node)
        node = tree_state.first_new + next_item(state.team)
