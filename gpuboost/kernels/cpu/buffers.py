"""The Numba workspace's buffers, in the layout that all kernel sets share. `kernels/buffers.py` has the shapes."""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.buffers import NOT_KEPT, HostRecords
from gpuboost.kernels.cells import TOTAL_CELL, CellLayout
from gpuboost.kernels.cpu.chunks import is_small
from gpuboost.kernels.cpu.sampling import find_draw_position
from gpuboost.kernels.cpu.sparse_histogram import has_sparse_sums
from gpuboost.kernels.cpu.state import COUNTS, DRAWN, GRADIENTS, HESSIANS, NOT_DRAWN, State
from gpuboost.kernels.ragged import Ragged, join_ranges, starts_of
from gpuboost.kernels.tree_builder import log_row

CHANNEL_FIELDS = {COUNTS: "count", GRADIENTS: "gradient", HESSIANS: "hessian"}  # in `CellSums`


def drawn_dense(state: State) -> HostArray:
    return state.drawn_dense[: state.n_drawn_dense[0]]


def read_histogram(state: State, node: int) -> HostArray:
    """A node's histogram as [channel, cell]."""
    slot = node % len(state.pool)
    radixes = state.radixes[drawn_dense(state)]
    dense_part = state.pool[slot, :, : radixes.sum()]
    sparse_part = np.zeros((len(dense_part), len(state.cell_codes)), np.int64)
    if has_sparse_sums(state):
        items = state.sparse_pool[slot][join_ranges(state.band_starts[:-1], state.list_lengths[slot])]
        for channel, sums in enumerate(sparse_part):
            sums[items["cell"]] = items[CHANNEL_FIELDS[channel]]
    else:
        sparse_part[:, TOTAL_CELL] = dense_part[:, : radixes[0]].sum(axis=1)
    return np.concatenate([sparse_part, dense_part], axis=1)


def write_histogram(state: State, node: int, histogram: HostArray) -> None:
    slot = node % len(state.pool)
    sparse_part, dense_part = np.split(histogram, [len(state.cell_codes)], axis=1)
    state.pool[slot, :, : dense_part.shape[1]] = dense_part
    items = state.sparse_pool[slot]
    items["cell"] = np.arange(len(items))
    items["count"] = sparse_part[COUNTS]
    items["gradient"] = sparse_part[GRADIENTS]
    items["hessian"] = sparse_part[COUNTS if state.settings[0].constant_hessian else HESSIANS]
    state.list_lengths[slot] = np.diff(state.band_starts)


class CpuBuffers(HostRecords):
    state: State

    def __init__(self, state: State, cells: CellLayout) -> None:
        super().__init__(state)
        self.cells = cells

    def bins(self) -> HostArray:
        state = self.state
        by_pack = state.by_tile.transpose(0, 2, 1).reshape(-1, self.settings.n_rows)
        return np.take_along_axis(state.byte_codes, by_pack[state.packs], axis=1)

    def entries(self) -> Ragged:
        state = self.state
        n_rows = self.settings.n_rows
        if state.row_length[0]:
            rows = np.repeat(np.arange(n_rows), state.row_length[0])
        else:
            lengths = np.diff(state.row_starts)  # [stripe, row]
            rows = np.repeat(np.tile(np.arange(n_rows), len(lengths)), lengths.ravel())
        is_real = state.row_cells < self.cells.n_sparse_cells
        by_row = np.argsort(rows[is_real], kind="stable")
        return Ragged(state.row_cells[is_real][by_row], starts_of(np.bincount(rows[is_real], minlength=n_rows)))

    def features(self) -> HostArray:
        state = self.state
        sparse = [each for each in self.cells.sparse_features if find_draw_position(state, each) != NOT_DRAWN]
        return np.sort(np.append(state.dense_features[drawn_dense(state)], np.array(sparse, np.int64)))

    def draws(self) -> HostArray:
        return self.state.draws[:, : self.settings.n_train]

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
        return NOT_KEPT if is_small(self.state, node) else read_histogram(self.state, node)

    def scores(self) -> HostArray:
        return self.state.scores
