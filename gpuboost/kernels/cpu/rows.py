"""Which rows and columns a round draws, and which node holds each row.

Rows are cut into shards. Shard s has two lists in `order`: list 2s has a row once for each draw, and list
2s + 1 has the other rows, which only need their scores. A node's rows are a range of each list, in rising
or falling order. Even and odd levels take turns in two copies of `order`.
"""

from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import ROW_SAMPLE, TREE_COLUMNS, combine, derive_key, shuffle
from gpuboost.kernels.cpu.compiler import helper, widen
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import GROWN, IDLE, MISSING_BIN, N_BINS
from gpuboost.kernels.tree_builder import current_output, current_round, log_row


@helper
def draw_columns(state: State) -> None:
    settings, positions, tile_width = state.settings[0], state.positions, state.by_tile.shape[2]
    n_features, key = settings.n_features, derive_key(settings.seed, TREE_COLUMNS, current_round(state))
    for feature in range(n_features):
        positions[feature] = -1
    for position in range(settings.tree_features):
        positions[shuffle(key, position, n_features) if settings.tree_features < n_features else position] = position
    n_drawn = 0
    for feature in range(n_features):
        if positions[feature] >= 0:
            state.columns[n_drawn], state.tile_offsets[n_drawn] = feature, feature % tile_width
            n_drawn += 1
        state.tile_starts[feature // tile_width + 1] = n_drawn


@helper
def draw_shard(state: State, shard: int) -> None:
    settings, first_row = state.settings[0], state.shards[shard, 0]
    draws = state.draws[first_row : state.shards[shard + 1, 0]]
    training = draws[: max(settings.n_train - first_row, 0)]
    key, limits = derive_key(settings.seed, ROW_SAMPLE, current_round(state)), state.draw_limits
    numbers = state.row_numbers[first_row:]
    if len(limits) == 1:
        limit = limits[0]
        for index in range(len(training)):
            training[index] = combine(key, numbers[index] if len(numbers) else first_row + index) >= limit
    elif len(limits):
        for index in range(len(training)):
            row_hash, count = combine(key, numbers[index] if len(numbers) else first_row + index), 0
            for position in range(len(limits)):
                count += row_hash >= limits[position]
            training[index] = count


@helper
def list_root_rows(state: State, shard: int) -> None:
    first_row, start, stop = state.shards[shard, 0], state.shards[shard, 1], state.shards[shard + 1, 1]
    order, draws = state.order[0], state.draws[first_row : state.shards[shard + 1, 0]]
    front, back = start, stop
    if len(state.draw_limits):
        for index in range(len(draws)):
            order[np.uint64(front)] = order[np.uint64(back - 1)] = first_row + index
            for copy in range(1, draws[index]):
                order[front + copy] = first_row + index
            front += draws[index]
            back -= draws[index] == 0
    else:
        rows = order[start:stop]
        for index in range(len(rows)):
            rows[index] = first_row + index
        front = back = start + min(max(state.settings[0].n_train - first_row, 0), len(rows))
    state.bounds[2 * shard, 0, 0], state.bounds[2 * shard, 0, 1] = start, front
    state.bounds[2 * shard + 1, 0, 0], state.bounds[2 * shard + 1, 0, 1] = back, stop


def draw_samples(state: State, thread: int) -> None:
    if not state.loop_state[0]["new_round"]:
        return
    if thread == 0:
        draw_columns(state)
    shard = thread
    while shard < len(state.shards) - 1:
        draw_shard(state, shard)
        shard = next_item(state.team)


@helper
def fill_sides(split: Any, sides: HostArray) -> None:
    """1 for each bin that goes left."""
    if split["categorical"]:
        for index in range(N_BINS):
            sides[index] = split["left_bins"][index >> 5] >> (index & 31) & 1
    else:
        last_bin = split["bin"]
        for index in range(N_BINS):
            sides[index] = index <= last_bin
        sides[MISSING_BIN] = split["missing_left"]


@helper
def partition(source: HostArray, target: HostArray, bins: HostArray, stride: int, sides: HostArray) -> int:
    """Fill `target` with the left rows from its front and the others from its back, without branches."""
    front = 0
    for index in range(len(source)):
        row = source[index]
        target[np.uint64(front)] = target[np.uint64(len(source) - 1 - index + front)] = row
        front += widen(sides[bins[row * stride]])
    return front


def route_rows(state: State, thread: int) -> None:
    tree_state, sides = state.tree_state[0], state.sides[thread]
    if tree_state["status"] == IDLE or (tree_state["n_tasks"] == 0 and tree_state["first_new"]):
        return
    nodes, splits = state.nodes[log_row(state)], state.splits[log_row(state)]
    shard = thread
    while shard < len(state.shards) - 1:
        if tree_state["first_new"] == 0:
            list_root_rows(state, shard)
        for index in range((tree_state["n_nodes"] - tree_state["first_new"]) // 2):
            node = state.chosen[index]
            if not nodes[node]["moves_rows"]:
                continue
            fill_sides(splits[node], sides)
            left, depth = nodes[node]["left"], widen(nodes[node]["depth"])
            source, target = state.order[depth % 2], state.order[1 - depth % 2]
            bins = state.columns_memory[state.column_starts[splits[node]["feature"]] :]
            for row_list in range(2 * shard, 2 * shard + 2):
                bounds = state.bounds[row_list]
                start, stop = bounds[node, 0], bounds[node, 1]
                middle = start + partition(source[start:stop], target[start:stop], bins, state.row_stride[0], sides)
                bounds[left, 0], bounds[left, 1] = start, middle
                bounds[left + 1, 0], bounds[left + 1, 1] = middle, stop
        shard = next_item(state.team)


def update_scores(state: State, thread: int) -> None:
    """Also takes the last step down, which no histogram needed."""
    if state.tree_state[0]["status"] != GROWN:
        return
    nodes, splits = state.nodes[log_row(state)], state.splits[log_row(state)]
    scores, sides, values = state.scores[current_output(state)], state.sides[thread], state.ratios[thread]
    shard = thread
    while shard < len(state.shards) - 1:
        for node in range(state.tree_state[0]["n_nodes"]):
            if nodes[node]["moves_rows"] or (node and not nodes[nodes[node]["parent"]]["moves_rows"]):
                continue
            left = nodes[node]["left"]
            fill_sides(splits[node], sides)  # without a split, both sides get the node's own value
            values[0], values[1] = nodes[left + 1 if left else node]["value"], nodes[left or node]["value"]
            bins = state.columns_memory[state.column_starts[splits[node]["feature"] if left else 0] :]
            stride = state.row_stride[0]
            order = state.order[nodes[node]["depth"] % 2]
            for row_list in range(2 * shard, 2 * shard + 2):
                rows, previous = order[state.bounds[row_list, node, 0] : state.bounds[row_list, node, 1]], -1
                for index in range(len(rows)):
                    row = rows[index]
                    if row != previous:  # a row's draws stand together
                        scores[row] += values[sides[bins[row * stride]]]
                    previous = widen(row)
        shard = next_item(state.team)
