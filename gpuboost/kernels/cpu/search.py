"""Sibling subtraction and split search; `portable/search.py` has the definition."""

from typing import Any

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.exact.hashing import shuffle
from gpuboost.kernels import frontier
from gpuboost.kernels.cpu.compiler import helper
from gpuboost.kernels.cpu.histogram import UNWRITTEN
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import DERIVED, LAST_VALUE_BIN, MISSING_BIN

GROUP = 8  # columns searched for one candidate
NEARLY_ONE = 1 - 2.0**-40  # far more than rounding can move a product


@helper
def search_feature(
    state: State, histogram: HostArray, feature: int, total: tuple[int, int, int], best: Any
) -> None:
    """Improve `best` with a feature's splits."""
    settings, growth = state.settings[0], state.growth[0]
    counts, gradients, hessians = (
        histogram[0],
        histogram[1],
        histogram[0 if settings["constant_hessian"] else 2],
    )
    unit, l2 = 1.0 / growth["hessian_scale"], settings["l2"]
    min_count, min_hessian = settings["min_samples_leaf"], growth["min_hessian"]
    n_missing, best_rank = counts[MISSING_BIN], best["rank"]
    for missing_left in range(2 if n_missing else 1):
        count, gradient = missing_left * n_missing, missing_left * gradients[MISSING_BIN]
        hessian = missing_left * hessians[MISSING_BIN]
        for last_bin in range(state.bin_counts[feature]):
            count += counts[last_bin]
            gradient += gradients[last_bin]
            hessian += hessians[last_bin]
            if count < min_count:
                continue
            if total[0] - count < min_count:
                break
            left_hessian, right_hessian = float(hessian) * unit + l2, float(total[2] - hessian) * unit + l2
            gap = float(gradient) * right_hessian - float(total[1] - gradient) * left_hessian
            if gap * gap < best_rank * NEARLY_ONE * (left_hessian * right_hessian):  # saves most divisions
                continue
            if counts[last_bin] == 0 or min(hessian, total[2] - hessian) < min_hessian:
                continue
            rank = gap * gap / (left_hessian * right_hessian)
            if rank > best_rank or (
                rank == best_rank and best["feature"] == feature and last_bin < best["bin"]
            ):
                best_rank = rank
                best["rank"], best["feature"], best["bin"], best["missing_left"] = (
                    rank,
                    feature,
                    last_bin,
                    missing_left,
                )
                best["left_count"], best["left_gradient"], best["left_hessian"] = count, gradient, hessian
    if best["feature"] == feature:
        if not best["missing_left"] and best["left_count"] + n_missing == total[0]:
            best["bin"] = LAST_VALUE_BIN
        if n_missing == 0:
            best["missing_left"] = 2 * best["left_count"] >= total[0]


@helper
def sum_bins(sums: HostArray, n_bins: int) -> int:
    total = sums[MISSING_BIN]
    for index in range(n_bins):
        total += sums[index]
    return total


@helper
def search_group(state: State, node: int, group: int, best: Any) -> None:
    settings, pool, record = state.settings[0], state.pool, state.nodes[frontier.log_row(state), node]
    n_columns, n_channels = np.int64(settings["tree_features"]), 2 if settings["constant_hessian"] else 3
    best["rank"], best["feature"] = -1.0, -1
    total = (record["count"], record["gradient"], record["hessian"])
    if node == 0:  # nobody knows its sums yet
        feature = state.columns[group * GROUP]
        n_bins, histogram = state.bin_counts[feature], pool[0, feature]
        total = (
            total[0],
            sum_bins(histogram[1], n_bins),
            sum_bins(histogram[2 if n_channels == 3 else 0], n_bins),
        )
        if group == 0:
            record["gradient"], record["hessian"] = (total[1], total[2]) if total[0] else (0, 0)
    for column in range(group * GROUP, min((group + 1) * GROUP, n_columns) if total[0] else 0):
        feature = state.columns[column]
        histogram = pool[node % len(pool), feature]
        if record["histogram"] == DERIVED:
            parent, built = (
                pool[record["parent"] % len(pool), feature],
                pool[frontier.sibling(node) % len(pool), feature],
            )
            for channel in range(n_channels):
                own, whole, part = histogram[channel], parent[channel], built[channel]
                for index in range(state.bin_counts[feature]):
                    own[index] = whole[index] - part[index]
                own[MISSING_BIN] = whole[MISSING_BIN] - part[MISSING_BIN]
        if (
            settings["node_features"] == n_columns
            or shuffle(record["path"], state.positions[feature], n_columns) < settings["node_features"]
        ):
            search_feature(state, histogram, feature, total, best)


def search_splits(state: State, thread: int) -> None:
    growth, n_groups = state.growth[0], state.candidates.shape[1]
    if growth["n_tasks"] == 0:
        return
    if thread == 0:
        for task in range(growth["n_tasks"]):
            for tile in range(state.flushes.shape[1]):
                state.flushes[task, tile] = UNWRITTEN
    item = thread
    while item < (growth["n_nodes"] - growth["first_new"]) * n_groups:
        index, group = divmod(item, n_groups)
        if state.nodes[frontier.log_row(state), growth["first_new"] + index]["searched"]:
            search_group(state, growth["first_new"] + index, group, state.candidates[index, group])
        item = next_item(state.team)


def choose_splits(state: State, thread: int) -> None:
    if thread == 0:
        frontier.choose_splits(state)


def close_trees(state: State, thread: int) -> None:
    if thread == 0:
        frontier.close_trees(state)
