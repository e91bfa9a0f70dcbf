"""The Numba workspace's buffers, in the layout that all kernel sets share. `kernels/buffers.py` has the shapes."""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.buffers import HostRecords
from gpuboost.kernels.cpu.state import DRAWN, State
from gpuboost.kernels.records import MISSING_BIN, N_BINS
from gpuboost.kernels.tree_builder import log_row


class CpuBuffers(HostRecords):
    state: State

    def bins(self) -> HostArray:
        by_feature = self.state.by_tile.transpose(0, 2, 1).reshape(-1, self.settings.n_rows)
        return by_feature[: self.settings.n_features]  # The last tile may have room to spare.

    def features(self) -> HostArray:
        return self.state.drawn_features[: self.settings.tree_features]

    def draws(self) -> HostArray:
        return self.state.draws[: self.settings.n_train]

    def derivatives(self) -> HostArray:
        by_row = self.state.derivatives.reshape(self.settings.n_outputs, -1, 2)
        return by_row[:, : self.settings.n_train]

    def rows_of(self, task: int) -> HostArray:
        state = self.state
        node = state.tasks[task].node
        depth = state.nodes[log_row(state), node].depth
        order = state.order[depth % 2]
        return np.concatenate([order[start:stop] for start, stop in state.node_ranges[:, DRAWN, node]])

    def histogram(self, node: int) -> HostArray:
        # The codes that a feature does not have may hold the sums of one that an earlier round drew.
        codes = np.arange(N_BINS)
        has_code = (codes < self.state.n_value_bins[self.features(), None]) | (codes == MISSING_BIN)
        return np.where(has_code[:, None, :], self.state.pool[node % self.settings.n_histogram_slots], 0)

    def scores(self) -> HostArray:
        return self.state.scores
