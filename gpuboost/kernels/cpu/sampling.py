"""Which rows and features a round draws, and which of those features a node does.

Each draw is a hash of the seed, the round, and the row's or feature's number. So it does not depend on how the rows are
shared among threads or workers.
"""

from gpuboost.exact.hashing import ROW_SAMPLE, TREE_FEATURES, combine, derive_key, shuffle, unshuffle
from gpuboost.kernels.cpu.compiler import helper
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.split_rules import may_interact
from gpuboost.kernels.tree_builder import current_round, log_row

NOT_DRAWN = -1  # in `State.draw_positions`


@helper
def draw_features(state: State) -> None:
    """Draw the round's features, and list them in rising order, which is also tile by tile."""
    settings = state.settings[0]
    n_features = settings.n_features
    key = derive_key(settings.seed, TREE_FEATURES, current_round(state))
    for feature in range(n_features):
        state.draw_positions[feature] = NOT_DRAWN
    draws_all = settings.tree_features == n_features
    for position in range(settings.tree_features):
        feature = position if draws_all else shuffle(key, position, n_features)
        state.draw_positions[feature] = position
        state.features_as_drawn[position] = feature

    tile_width = state.by_tile.shape[2]
    n_drawn = 0
    for feature in range(n_features):
        if state.draw_positions[feature] != NOT_DRAWN:
            state.drawn_features[n_drawn] = feature
            state.tile_offsets[n_drawn] = feature % tile_width
            n_drawn += 1
        next_tile = feature // tile_width + 1
        state.tile_starts[next_tile] = n_drawn


@helper
def draw_rows(state: State, row_block: int) -> None:
    """Draw each training row of a block once for each limit that its hash reaches."""
    settings = state.settings[0]
    limits = state.draw_limits
    key = derive_key(settings.seed, ROW_SAMPLE, current_round(state))
    first_row = state.block_first_rows[row_block]
    stop_row = min(state.block_first_rows[row_block + 1], settings.n_train)
    draws = state.draws[first_row:stop_row]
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


def draw_samples(state: State, thread: int) -> None:
    if not state.loop_state[0].new_round:
        return
    if thread == 0:
        draw_features(state)
    row_block = thread
    while row_block < len(state.node_ranges):
        draw_rows(state, row_block)
        row_block = next_item(state.team)


@helper
def count_passed_over(state: State, node: int) -> int:
    """The barred features that come in a node's shuffle before it has `node_features` allowed ones."""
    settings = state.settings[0]
    nodes = state.nodes[log_row(state)]
    splits = state.splits[log_row(state)]
    n_allowed = 0
    place = 0
    while place < settings.tree_features and n_allowed < settings.node_features:
        position: int = unshuffle(nodes[node].path_hash, place, settings.tree_features)
        feature = state.features_as_drawn[position]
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
