"""A workspace's buffers on the host, in one layout for all kernel sets, so that `lockstep.py` can compare them."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.records import Settings

if TYPE_CHECKING:
    from gpuboost.kernels.tree_builder import HostState

NOT_KEPT: HostArray = np.empty(0)  # in place of a buffer that a kernel set does without


def count_summed_channels(settings: Settings) -> int:
    """A histogram's channels are count, gradient and hessian. If every hessian is 1, the count serves as the last."""
    return 2 if settings.constant_hessian else 3


class Buffers(Protocol):
    """Each method waits for the work so far. The workspace must grow one tree at a time."""

    def records(self, name: str) -> HostArray:
        """The flat array of "loop_state", "tree_state", "nodes", "splits", "tasks" or "candidates" records."""

    def buckets(self) -> HostArray:
        """The metrics' sums as [logged round, training or validation, metric, bucket]."""

    def bins(self) -> HostArray:
        """The dense features' codes, as [dense feature, row]."""

    def entries(self) -> Ragged:
        """[row]: the cells of those of its entries that have one, rising."""

    def features(self) -> HostArray:
        """The round's features, rising, without the sparse ones that have no cells."""

    def draws(self) -> HostArray:
        """As [sample, training row], how often the round has drawn the row."""

    def derivatives(self) -> HostArray:
        """Float32 as [output, training row, gradient or hessian]. Those of rows that are not drawn mean nothing."""

    def rows_of(self, task: int) -> HostArray:
        """The rows that a task's histogram sums, once for each draw, in any order."""

    def histogram(self, node: int) -> HostArray:
        """As [channel, cell], with the cells of `cells.py`. With constant hessians there may be no third channel.

        It is NOT_KEPT if the node is searched without a histogram.
        """

    def scores(self) -> HostArray:
        """As [output, row]."""


class HostRecords:
    """The part of `Buffers` that the portable and the Numba kernels share."""

    def __init__(self, state: "HostState") -> None:
        self.state = state
        self.settings: Settings = state.settings[0]

    def records(self, name: str) -> HostArray:
        return getattr(self.state, name).ravel()

    def buckets(self) -> HostArray:
        return self.state.buckets
