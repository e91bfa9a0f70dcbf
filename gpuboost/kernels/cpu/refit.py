"""Each leaf's exact quantile of residuals, by selection; `portable/refit.py` has the definition."""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels import tree_builder
from gpuboost.kernels.cpu.compiler import helper, widen
from gpuboost.kernels.cpu.rows import fill_sides
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import GROWN, HUBER_REFIT


@helper
def select(residuals: HostArray, weights: HostArray, wanted: int) -> float:
    """The least residual with `wanted` weight at or below it. Both arrays are reordered."""
    start, stop, seed = 0, len(residuals), 1
    while True:
        seed = (seed * 48271) % 2147483647
        pivot, below, equal = residuals[start + seed % (stop - start)], 0, 0
        for index in range(start, stop):
            below += weights[index] * (residuals[index] < pivot)
            equal += weights[index] * (residuals[index] == pivot)
        if below < wanted <= below + equal or equal == 0:  # the latter for NaN
            return pivot
        keeps_lower, end = wanted <= below, start
        for index in range(start, stop):  # swap the side that is kept to the front, without branches
            residual, weight = residuals[index], weights[index]
            residuals[index], weights[index] = residuals[end], weights[end]
            residuals[end], weights[end] = residual, weight
            end += residual < pivot if keeps_lower else residual > pivot
        if end == start:
            return pivot
        stop, wanted = end, wanted if keeps_lower else wanted - below - equal


@helper
def gather_leaf(state: State, thread: int, leaf: int, residuals: HostArray, weights: HostArray) -> None:
    """The residuals and weights of a leaf's drawn rows."""
    nodes, splits = state.nodes[tree_builder.log_row(state)], state.splits[tree_builder.log_row(state)]
    scores, sides = state.scores[tree_builder.current_output(state)], state.sides[thread]
    target, filled = state.target[tree_builder.current_output(state) % len(state.target)], 0
    holder, side = leaf, -1
    if leaf and not nodes[nodes[leaf]["parent"]]["moves_rows"]:  # its rows are still mixed with its sibling's
        holder, side = widen(nodes[leaf]["parent"]), leaf % 2
        fill_sides(splits[holder], sides)
    bins, order = (
        state.columns_memory[state.column_starts[splits[holder]["feature"] if side >= 0 else 0] :],
        state.order[nodes[holder]["depth"] % 2],
    )
    for row_list in range(0, len(state.bounds), 2):
        rows = order[state.bounds[row_list, holder, 0] : state.bounds[row_list, holder, 1]]
        for index in range(len(rows)):
            row = rows[index]
            if side < 0 or sides[bins[row * state.row_stride[0]]] == side:
                residuals[filled], weights[filled] = target[row] - scores[row], state.integer_weights[row]
                filled += 1


def refit_leaves(state: State, thread: int) -> None:
    if state.tree_state[0]["status"] != GROWN or state.tree_state[0]["first_new"] == 0:
        return
    # Waves under a leaf budget are one node wide here, so there are no surplus nodes.
    nodes, parameter = state.nodes[tree_builder.log_row(state)], state.parameters[tree_builder.current_output(state)]
    is_huber = state.settings[0].refit == HUBER_REFIT
    leaf = thread
    while leaf < state.tree_state[0]["n_nodes"]:
        if not nodes[leaf]["is_split"] and nodes[leaf]["count"]:
            start, node = 0, leaf
            while node:  # leaves lie in the buffers from left to right
                start += nodes[node - 1]["count"] if node % 2 == 0 else 0
                node = widen(nodes[node]["parent"])
            residuals = state.residuals[start : start + nodes[leaf]["count"]]
            weights = state.residual_weights[start : start + nodes[leaf]["count"]]
            gather_leaf(state, thread, leaf, residuals, weights)
            total = weights.sum()
            value = select(residuals, weights, widen(np.ceil((0.5 if is_huber else parameter) * total))) + 0.0
            if is_huber:
                pull = 0
                for index in range(len(residuals)):
                    pull += widen(np.rint(min(max((residuals[index] - value) / parameter, -1.0), 1.0) * weights[index]))
                value += pull / total * parameter
            nodes[leaf]["value"] = value
        leaf = next_item(state.team)


def settle_values(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.settle_values(state)
