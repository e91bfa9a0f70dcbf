"""One worker's part in refitting the leaves of a distributed fit: the sums for `exact/selection.py`.

The residuals are gathered from left to right, so each node's are one range. That also holds for a leaf whose rows have
moved on to surplus nodes, which the waves of a distributed fit may make on any kernel set.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.selection import DIGIT_VALUES, SIGN_BIT
from gpuboost.kernels.cpu.compiler import helper, hot_helper, kernel, unsigned, widen
from gpuboost.kernels.cpu.refit import gather_leaf, sum_clipped_deviations
from gpuboost.kernels.cpu.state import DRAWN, START, STOP, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.tree_builder import ROOT, log_row


@helper
def find_own_range(state: State, node: int) -> tuple[int, int]:
    """For a node that has received its rows: the worker's draws to its left, and those up to its right end."""
    start = 0
    stop = 0
    for row_block in range(len(state.node_ranges)):
        ranges = state.node_ranges[row_block, DRAWN]
        start += widen(ranges[node, START]) - widen(ranges[ROOT, START])
        stop += widen(ranges[node, STOP]) - widen(ranges[ROOT, START])
    return start, stop


@helper
def set_range(state: State, node: int, start: int, stop: int) -> None:
    state.residual_ranges[node, START] = start
    state.residual_ranges[node, STOP] = stop


@helper
def gather_node(state: State, thread: int, node: int) -> None:
    """For a node that has received its rows: note their range, and gather them unless they have moved on."""
    record = state.nodes[log_row(state), node]
    start, stop = find_own_range(state, node)
    set_range(state, node, start, stop)
    if record.moves_rows:
        return
    # The rows of two children that needed no histogram are still mixed in this node.
    first_leaf = widen(record.left) if record.left else node
    n_leaves = 2 if record.left else 1
    for leaf in range(first_leaf, first_leaf + n_leaves):
        n_gathered = gather_leaf(state, thread, leaf, state.residuals[start:stop], state.residual_weights[start:stop])
        set_range(state, leaf, start, start + n_gathered)
        start += n_gathered


def gather_residuals(state: State, thread: int) -> None:
    """Fill `residuals`, `residual_weights` and `residual_ranges` for a grown tree."""
    nodes = state.nodes[log_row(state)]
    node = widen(thread)
    while node < state.tree_state[0].n_nodes:
        if node == ROOT or nodes[nodes[node].parent].moves_rows:
            gather_node(state, thread, node)
        node = next_item(state.team)


@hot_helper
def key_of(bits: np.uint64) -> np.uint64:
    """As `keys_of`, from a residual's bits. Those of −0.0 are the sign bit alone, which is also the key of 0.0."""
    is_negative = bits > SIGN_BIT
    return ~bits if is_negative else bits | SIGN_BIT


@kernel
def sum_digits(
    bits: HostArray, weights: HostArray, contenders: HostArray, prefixes: HostArray, shift: int, sums: HostArray
) -> None:
    """Add to `sums`, as [leaf, digit], the weights of the residuals whose keys have their leaf's prefix.

    Those residuals are swapped to the front of the leaf's range in `contenders`, which then ends after them.
    """
    for leaf in range(len(contenders)):
        own_bits = bits[contenders[leaf, START] : contenders[leaf, STOP]]
        own_weights = weights[contenders[leaf, START] : contenders[leaf, STOP]]
        n_kept = 0
        for index in range(len(own_bits)):
            residual = own_bits[index]
            leading_digits = (key_of(residual) ^ prefixes[leaf]) >> unsigned(shift)
            if leading_digits < unsigned(DIGIT_VALUES):
                weight = own_weights[index]
                sums[leaf, leading_digits] += weight
                own_bits[index] = own_bits[unsigned(n_kept)]
                own_weights[index] = own_weights[unsigned(n_kept)]
                own_bits[unsigned(n_kept)] = residual
                own_weights[unsigned(n_kept)] = weight
                n_kept += 1
        contenders[leaf, STOP] = contenders[leaf, START] + n_kept


@kernel
def sum_deviations(
    residuals: HostArray, weights: HostArray, ranges: HostArray, medians: HostArray, delta: float, sums: HostArray
) -> None:
    """Write each leaf's sum of clipped deviations."""
    for leaf in range(len(ranges)):
        start = ranges[leaf, START]
        stop = ranges[leaf, STOP]
        sums[leaf] = sum_clipped_deviations(residuals[start:stop], weights[start:stop], medians[leaf], delta)
