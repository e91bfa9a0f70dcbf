"""The exchange between the workers of a distributed fit, for every kernel set.

Each worker has some of the rows, and all grow the same trees. For that they sum two things over all workers: the
gradients' counts by exponent, which set a tree's scales, and the histograms. Both are integers, so the sums are exact.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.buffers import count_summed_channels
from gpuboost.kernels.protocol import Workspace, repeater
from gpuboost.kernels.records import N_BINS, Settings


def distribute(local: Workspace, communicator: Communicator, layout: BinLayout, settings: Settings) -> Workspace:
    """A workspace that does what `local` does, for all workers' rows."""
    return cast(Workspace, DistributedWorkspace(local, communicator, layout, settings))


def lay_out_tasks(tasks: HostArray, counts: HostArray) -> int:
    """Give HistogramTask records this worker's own counts of rows, and return their total."""
    tasks["count"] = counts
    tasks["start"] = np.cumsum(counts) - counts
    return int(counts.sum())


class DistributedWorkspace:
    """Wraps one worker's workspace, and adds an exchange to two of its operations."""

    def __init__(self, local: Workspace, communicator: Communicator, layout: BinLayout, settings: Settings) -> None:
        self.local = local
        self.communicator = communicator
        self.layout = layout
        self.n_channels = count_summed_channels(settings)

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
        built = self.local.read_built_histograms()
        if built is None:
            return
        n_tasks = len(built.sums)
        cells = self.cells_in_use(built.features)
        own_sums = built.sums.reshape(n_tasks, -1)
        sums_of_all_workers = np.zeros_like(own_sums)
        sums_of_all_workers[:, cells] = self.communicator.allreduce(own_sums.take(cells, axis=1))
        self.local.write_built_histograms(sums_of_all_workers.reshape(built.sums.shape))

    def cells_in_use(self, features: HostArray) -> HostArray:
        """Where the bins that those features really have are, in a flattened [position, channel, code].

        Only these travel. They come in the layout's order, so workers agree on it however their kernel sets order the
        features.
        """
        position_of_feature = np.full(self.layout.n_features, -1)
        position_of_feature[features] = np.arange(len(features))
        position_of_bin = position_of_feature[self.layout.feature_of_bin]
        is_drawn = position_of_bin >= 0
        cells_per_feature = self.n_channels * N_BINS
        in_first_channel = position_of_bin[is_drawn] * cells_per_feature + self.layout.code_of_bin[is_drawn]
        channel_starts = N_BINS * np.arange(self.n_channels)
        return (channel_starts[:, None] + in_first_channel).ravel()
