"""The portable workspace's buffers, in the layout that all kernel sets share."""

from typing import TYPE_CHECKING

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.buffers import HostRecords
from gpuboost.kernels.records import MISSING_BIN, N_BINS

if TYPE_CHECKING:
    from gpuboost.kernels.portable.workspace import PortableWorkspace


class PortableBuffers(HostRecords):
    def __init__(self, workspace: "PortableWorkspace") -> None:
        super().__init__(workspace)
        self.workspace = workspace

    def bins(self) -> HostArray:
        return to_host(self.workspace.bins)

    def columns(self) -> HostArray:
        return self.workspace.columns

    def draws(self) -> HostArray:
        return np.bincount(to_host(self.workspace.drawn), minlength=self.settings.n_train)

    def derivatives(self) -> HostArray:
        drawn = to_host(self.workspace.drawn)
        by_row = np.zeros((self.settings.n_outputs, self.settings.n_train, 2), np.float32)
        for output, channels in enumerate(self.workspace.derivatives):
            by_row[output, drawn] = np.column_stack([to_host(channel) for channel in channels])
        return by_row

    def rows_of(self, task: int) -> HostArray:
        drawn = to_host(self.workspace.drawn)
        node_of_draw = to_host(self.workspace.node_of_row)[drawn]
        return drawn[node_of_draw == self.workspace.tasks[task]["node"]]

    def histogram(self, node: int) -> HostArray:
        narrow = to_host(self.workspace.pool[self.workspace.slot(node)]).transpose(1, 0, 2)
        n_value_bins = narrow.shape[2] - 1
        full = np.zeros((*narrow.shape[:2], N_BINS), np.int64)
        full[..., :n_value_bins] = narrow[..., :n_value_bins]
        full[..., MISSING_BIN] = narrow[..., n_value_bins]
        return full

    def scores(self) -> HostArray:
        return to_host(self.workspace.read_scores())
