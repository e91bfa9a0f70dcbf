"""The portable workspace's buffers, in the layout that all kernel sets share. `Buffers` describes each method."""

from typing import TYPE_CHECKING

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.buffers import HostRecords
from gpuboost.kernels.ragged import Ragged

if TYPE_CHECKING:
    from gpuboost.kernels.portable.workspace import PortableWorkspace


class PortableBuffers(HostRecords):
    def __init__(self, workspace: "PortableWorkspace") -> None:
        super().__init__(workspace)
        self.workspace = workspace

    def bins(self) -> HostArray:
        return to_host(self.workspace.codes)

    def entries(self) -> Ragged:
        cells, starts = self.workspace.entries
        return Ragged(to_host(cells), to_host(starts))

    def features(self) -> HostArray:
        return self.workspace.features

    def draws(self) -> HostArray:
        n_train = self.settings.n_train
        return np.array([np.bincount(to_host(rows), minlength=n_train) for rows in self.workspace.samples])

    def derivatives(self) -> HostArray:
        by_row = np.zeros((self.settings.n_outputs, self.settings.n_train, 2), np.float32)
        for output, (gradients, hessians) in enumerate(self.workspace.derivatives):
            drawn_rows = to_host(self.workspace.sample_of(output))
            by_row[output, drawn_rows] = np.column_stack([to_host(gradients), to_host(hessians)])
        return by_row

    def rows_of(self, task: int) -> HostArray:
        drawn_rows = to_host(self.workspace.drawn_rows)
        node_of_draw = to_host(self.workspace.node_of_row)[drawn_rows]
        return drawn_rows[node_of_draw == self.workspace.tasks[task].node]

    def histogram(self, node: int) -> HostArray:
        return to_host(self.workspace.pool[self.workspace.slot(node)])

    def scores(self) -> HostArray:
        return to_host(self.workspace.read_scores())
