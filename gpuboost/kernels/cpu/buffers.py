"""The Numba workspace's buffers, in the layout that all kernel sets share."""

from typing import TYPE_CHECKING

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.buffers import HostRecords
from gpuboost.kernels.tree_builder import log_row

if TYPE_CHECKING:
    from gpuboost.kernels.cpu.workspace import CpuWorkspace


class CpuBuffers(HostRecords):
    def __init__(self, workspace: "CpuWorkspace") -> None:
        super().__init__(workspace)
        self.workspace = workspace

    def bins(self) -> HostArray:
        by_feature = self.workspace.by_tile.transpose(0, 2, 1).reshape(-1, self.settings.n_rows)
        return by_feature[: self.settings.n_features]

    def columns(self) -> HostArray:
        return self.workspace.columns[: self.settings.tree_features]

    def draws(self) -> HostArray:
        return self.workspace.draws[: self.settings.n_train]

    def derivatives(self) -> HostArray:
        by_row = self.workspace.derivatives.reshape(self.settings.n_outputs, -1, 2)
        return by_row[:, : self.settings.n_train]

    def rows_of(self, task: int) -> HostArray:
        workspace = self.workspace
        node = workspace.tasks[task]["node"]
        order = workspace.order[workspace.nodes[log_row(workspace), node]["depth"] % 2]
        bounds_of_drawn_rows = workspace.bounds[::2, node]
        return np.concatenate([order[start:stop] for start, stop in bounds_of_drawn_rows])

    def histogram(self, node: int) -> HostArray:
        return self.workspace.pool[node % self.settings.n_histogram_slots, self.columns()]

    def scores(self) -> HostArray:
        return self.workspace.scores
