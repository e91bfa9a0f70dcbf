"""The exchange between the workers of a distributed fit, for every kernel set.

Each worker has some of the rows, and all grow the same trees. For that they sum two things over all workers: the
gradients' counts by exponent, which set a tree's scales, and the histograms. Both are integers, so the sums are exact.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.kernels.protocol import Workspace, repeater


def distribute(local: Workspace, communicator: Communicator) -> Workspace:
    """A workspace that does what `local` does, for all workers' rows."""
    return cast(Workspace, DistributedWorkspace(local, communicator))


def lay_out_tasks(tasks: HostArray, counts: HostArray) -> int:
    """Give HistogramTask records this worker's own counts of rows, and return their total."""
    tasks["count"] = counts
    tasks["start"] = np.cumsum(counts) - counts
    return int(counts.sum())


class DistributedWorkspace:
    """Wraps one worker's workspace, and adds an exchange to two of its operations."""

    def __init__(self, local: Workspace, communicator: Communicator) -> None:
        self.local = local
        self.communicator = communicator

    def __getattr__(self, name: str) -> Any:
        """The other operations need no exchange."""
        return getattr(self.local, name)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        """Nothing can be recorded, because the host takes part in each exchange."""
        return repeater(operations)

    def plant_roots(self) -> None:
        counts = self.local.read_exponent_counts()
        if counts is not None:
            self.local.write_exponent_counts(self.communicator.allreduce(counts))
        self.local.plant_roots()

    def build_histograms(self) -> None:
        self.local.build_histograms()
        own_sums = self.local.read_built_histograms()
        if own_sums is not None:
            self.local.write_built_histograms(self.communicator.allreduce(own_sums))
