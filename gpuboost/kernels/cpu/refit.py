"""New steps for a grown tree's leaves, from an exact quantile of their residuals.

A thread takes one leaf at a time, gathers the residuals and integer weights of its drawn rows, and selects the quantile
without sorting. `tree_builder.settle_values` then turns the steps into values. `portable/refit.py` has the definition.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, widen
from gpuboost.kernels.cpu.sides import (
    FeatureCells,
    Sides,
    cells_of_feature,
    entry_goes_left,
    goes_left,
    is_on_sparse_feature,
    sides_of_pack,
)
from gpuboost.kernels.cpu.state import DRAWN, START, STOP, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import GROWN, HUBER_REFIT, Node, RecordArray
from gpuboost.kernels.tree_builder import ROOT, current_output, log_row

# Park and Miller's generator picks the pivots. They decide only how long a selection takes.
RANDOM_MULTIPLIER = 48271
RANDOM_MODULUS = 2**31 - 1


@helper
def select(residuals: HostArray, weights: HostArray, wanted_weight: int) -> float:
    """The least residual with `wanted_weight` at or below it, by quickselect. Both arrays are reordered."""
    n_candidates = len(residuals)  # The answer is among this many at the front.
    random = 1
    while True:
        random = random * RANDOM_MULTIPLIER % RANDOM_MODULUS
        pivot = residuals[random % n_candidates]
        weight_below = 0
        weight_equal = 0
        for index in range(n_candidates):
            weight_below += weights[index] * (residuals[index] < pivot)
            weight_equal += weights[index] * (residuals[index] == pivot)
        pivot_is_nan = weight_equal == 0
        if weight_below < wanted_weight <= weight_below + weight_equal or pivot_is_nan:
            return pivot

        # Move the side that has the answer to the front. Every residual is swapped, and stays if it is then counted.
        answer_is_below = wanted_weight <= weight_below
        n_kept = 0
        for index in range(n_candidates):
            residual = residuals[index]
            weight = weights[index]
            residuals[index] = residuals[n_kept]
            weights[index] = weights[n_kept]
            residuals[n_kept] = residual
            weights[n_kept] = weight
            is_kept = residual < pivot if answer_is_below else residual > pivot
            n_kept += is_kept
        if n_kept == 0:
            return pivot
        n_candidates = n_kept
        if not answer_is_below:
            wanted_weight -= weight_below + weight_equal


@helper
def quantile(residuals: HostArray, weights: HostArray, level: float) -> float:
    """The least residual with a share `level` of the weight at or below it. Both arrays are reordered."""
    wanted_weight = widen(np.ceil(level * weights.sum()))
    return select(residuals, weights, wanted_weight) + 0.0  # Either zero could be selected, and this makes both +0.


@helper
def sum_clipped_deviations(residuals: HostArray, weights: HostArray, median: float, delta: float) -> int:
    """The terms are in units of delta and rounded, so that their order does not matter."""
    total = 0
    for index in range(len(residuals)):
        deviation = (residuals[index] - median) / delta
        clipped = min(max(deviation, -1.0), 1.0)
        total += widen(np.rint(clipped * weights[index]))
    return total


@helper
def huber_step(residuals: HostArray, weights: HostArray, delta: float) -> float:
    """Friedman's step: the median, plus the mean deviation from it, with each deviation clipped at ±delta."""
    median = quantile(residuals, weights, 0.5)
    return median + sum_clipped_deviations(residuals, weights, median, delta) / weights.sum() * delta


@helper
def count_rows_to_the_left(nodes: RecordArray[Node], node: int) -> int:
    """The drawn rows of all the leaves to the left of a node."""
    n_rows = 0
    while node != ROOT:
        parent = nodes[node].parent
        left_child = nodes[parent].left
        if node != left_child:
            n_rows += nodes[left_child].count
        node = parent
    return n_rows


@helper
def gather_leaf(state: State, thread: int, leaf: int, residuals: HostArray, weights: HostArray) -> int:
    """Write the residuals and weights of the drawn rows of a node without children to the arrays, and count them."""
    nodes = state.nodes[log_row(state)]
    output = current_output(state)
    scores = state.scores[output]
    target = state.target[output % len(state.target)]

    is_mixed_with_sibling = leaf != ROOT and not nodes[nodes[leaf].parent].moves_rows
    holder = nodes[leaf].parent if is_mixed_with_sibling else leaf  # the node in whose ranges the rows are
    split = state.splits[log_row(state), holder]
    is_left_child = nodes[holder].left == leaf
    # Threads share the row blocks here, so they cannot use the marks, and look a sparse feature up in each row.
    searches_entries = is_mixed_with_sibling and is_on_sparse_feature(state, split)
    reads_pack = is_mixed_with_sibling and not searches_entries
    cells = cells_of_feature(state, widen(split.feature)) if searches_entries else FeatureCells(0, 0, 0)
    sides = sides_of_pack(state, thread, split) if reads_pack else Sides(state.all_codes, state.all_codes, 0)
    order = state.order[nodes[holder].depth % 2]

    n_gathered = 0
    for row_block in range(len(state.node_ranges)):
        ranges = state.node_ranges[row_block, DRAWN]
        rows = order[ranges[holder, START] : ranges[holder, STOP]]
        for index in range(len(rows)):
            row = rows[index]
            if reads_pack and goes_left(sides, row) != is_left_child:
                continue
            if searches_entries and entry_goes_left(state, split, cells, widen(row)) != is_left_child:
                continue
            residuals[n_gathered] = target[row] - scores[row]
            weights[n_gathered] = state.integer_weights[row]
            n_gathered += 1
    return n_gathered


def refit_leaves(state: State, thread: int) -> None:
    """Leave each leaf's refitted step in its `value`.

    Under a leaf budget a local fit on the CPU expands one node in a wave. So no node is surplus, and a leaf's rows are
    in its own ranges or in its parent's.
    """
    tree_state = state.tree_state[0]
    has_non_finite_root = tree_state.first_new == ROOT  # Only such a tree is grown without a wave.
    if tree_state.status != GROWN or has_non_finite_root:
        return
    nodes = state.nodes[log_row(state)]
    parameter = state.parameters[current_output(state)]
    node = thread
    while node < tree_state.n_nodes:
        record = nodes[node]
        if not record.is_split and record.count > 0:
            # The leaves share two buffers, in which they lie from left to right.
            start = count_rows_to_the_left(nodes, node)
            residuals = state.residuals[start : start + record.count]
            weights = state.residual_weights[start : start + record.count]
            gather_leaf(state, thread, node, residuals, weights)
            if state.settings[0].refit == HUBER_REFIT:
                record.value = huber_step(residuals, weights, parameter)
            else:
                record.value = quantile(residuals, weights, parameter)
        node = next_item(state.team)
