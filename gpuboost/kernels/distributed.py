"""What the workers of a distributed fit exchange as they grow a tree, and what the kernel sets share of that.

Each worker has some of the rows, and all grow the same trees, one at a time. Each kernel set has a workspace for a
worker in its `shard.py`, which adds these messages to the operations. A message is one contiguous int64 array, which
`Communicator.allreduce_in_place` sums over the workers. Kernel sets can be mixed, so all send the same:

- `plant_roots`: the counts of the derivatives as [gradient or hessian, exponent], which set the tree's scales. If no
  tree is planted they are zeros, so that a worker need not ask its device whether one is.
- `build_histograms`: if there are tasks, their histograms as [task, channel, cell], with the cells of `cells.py`.
  Constant hessians have no channel.
- `refit_leaves`: if a tree is grown and has leaves with rows, the weights as [leaf, digit] for each pass of
  `exact/selection.py`. The Huber loss adds the clipped deviations as [leaf]. Leaves go by their nodes' numbers.

Nothing can be recorded, since the host gives each message's length.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.exact.selection import Selection
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.records import GROWN, HUBER_REFIT, Node, RecordArray
from gpuboost.kernels.tree_builder import ROOT, HostState, log_row


def stage_through_host(message: Array, allreduce: Callable[[HostArray], HostArray]) -> None:
    """`Communicator.allreduce_in_place` for a transport that reads only the host's memory. It waits for a GPU once."""
    total = allreduce(to_host(message))
    if isinstance(message, np.ndarray):
        message[...] = total
    else:
        message.set(total)  # CUDA has taken its own copy of pageable memory when this returns.


class OwnResiduals(Protocol):
    """The residuals and integer weights of one worker's drawn rows, by leaf. Both methods give new int64 arrays."""

    def sum_digits(self, selection: Selection) -> HostArray:
        """[leaf, digit]: the weights of the residuals whose keys have their leaf's prefix."""

    def sum_deviations(self, medians: HostArray, delta: float) -> HostArray:
        """[leaf]: the weighted deviations from its median, each in units of `delta`, within ±1, and rounded."""


def list_leaves_to_refit(state: HostState) -> HostArray:
    """The leaves that have rows on any worker, if the tree has just been grown and its loss refits them."""
    tree_state = state.tree_state[0]
    has_non_finite_root = tree_state.first_new == ROOT  # Only such a tree is grown without a wave.
    if not state.settings[0].refit or tree_state.status != GROWN or has_non_finite_root:
        return np.empty(0, np.intp)
    nodes: RecordArray[Node] = state.nodes[log_row(state)][: tree_state.n_nodes]
    is_split = nodes["is_split"] != 0
    survives = is_split[nodes["parent"]]
    survives[ROOT] = True
    return np.flatnonzero(survives & ~is_split & (nodes["count"] > 0))


def find_steps(own: OwnResiduals, n_leaves: int, refit: int, parameter: float, communicator: Communicator) -> HostArray:
    """[leaf]: the steps of `portable/refit.py`, for all workers' rows. `parameter` is the level, or Huber's delta."""
    level = 0.5 if refit == HUBER_REFIT else parameter
    quantiles, weights = communicator.select(own.sum_digits, n_leaves, lambda totals: np.ceil(level * totals))
    if refit != HUBER_REFIT:
        return quantiles
    deviations = own.sum_deviations(quantiles, parameter)
    communicator.allreduce_in_place(deviations)
    return quantiles + deviations / weights * parameter
