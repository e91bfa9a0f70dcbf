"""The CUDA workspace's buffers on the host, in the layout that `kernels/buffers.py` sets for all kernel sets.

Only the first tree slot is read.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.declarations import TILE
from gpuboost.kernels.training_inputs import TrainingInputs


def untile(tiles: HostArray) -> HostArray:
    """From the pool's [histogram, tile, channel, bin, position in the tile] to [histogram, position, channel, bin]."""
    n_histograms, _, n_channels, n_bins, _ = tiles.shape
    return tiles.transpose(0, 1, 4, 2, 3).reshape(n_histograms, -1, n_channels, n_bins)


def tile(histograms: HostArray) -> HostArray:
    """The inverse of `untile`. The last tile is filled up with zeros."""
    n_histograms, n_positions, n_channels, n_bins = histograms.shape
    n_tiles = divide_rounding_up(n_positions, TILE)
    padded = np.zeros((n_histograms, n_tiles * TILE, n_channels, n_bins), np.int64)
    padded[:, :n_positions] = histograms
    by_tile = padded.reshape(n_histograms, n_tiles, TILE, n_channels, n_bins)
    return np.ascontiguousarray(by_tile.transpose(0, 1, 3, 4, 2))


class CudaBuffers:
    def __init__(self, values: Mapping[str, Any], inputs: TrainingInputs) -> None:
        """`values` has the kernels' arguments by name."""
        self.values = values
        self.inputs = inputs
        self.settings = inputs.settings

    def records(self, name: str) -> HostArray:
        # Unlike the other kernel sets, this one has the state of several trees.
        records = self.values["tree_states" if name == "tree_state" else name]
        return records.memory.get().view(records.dtype)

    def buckets(self) -> HostArray:
        return self.values["buckets"].get()

    def bins(self) -> HostArray:
        return self.values["by_column"].get()

    def drawn_features(self) -> HostArray:
        """The round's features by position, which is not in rising order."""
        return self.values["drawn_features"].get()[: self.settings.tree_features]

    def features(self) -> HostArray:
        return np.sort(self.drawn_features())

    def draws(self) -> HostArray:
        if self.inputs.draws_rows:
            return self.values["draws"].get()
        return np.ones(self.settings.n_train, np.uint8)

    def derivatives(self) -> HostArray:
        return self.records("derivatives").view(np.float32).reshape(self.settings.n_outputs, -1, 2)

    def rows_of(self, task: int) -> HostArray:
        node, start, count = self.records("tasks")[task]
        is_root = node == 0
        if not is_root:
            return self.values["row_lists"][0, start : start + count].get()
        if self.inputs.draws_rows:
            return self.values["root_rows"][:count].get()
        return np.arange(count)

    def histogram(self, node: int) -> HostArray:
        slot = node % self.settings.n_histogram_slots
        (by_position,) = untile(self.values["pool"][0, slot : slot + 1].get())
        return by_position[np.argsort(self.drawn_features())]

    def scores(self) -> HostArray:
        return self.values["scores"].get()
