"""The CUDA workspace's buffers, in the layout that all kernel sets share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.protocol import TrainingInputs


class CudaBuffers:
    def __init__(self, values: Mapping[str, Any], inputs: TrainingInputs) -> None:
        """`values` has the kernels' arguments by name."""
        self.values = values
        self.inputs = inputs
        self.settings = inputs.settings

    def records(self, name: str) -> HostArray:
        records = self.values[name]
        return records.memory.get().view(records.dtype)

    def buckets(self) -> HostArray:
        return self.values["buckets"].get()

    def bins(self) -> HostArray:
        return self.values["by_column"].get()

    def columns_as_drawn(self) -> HostArray:
        return self.values["columns"].get()[: self.settings.tree_features]

    def columns(self) -> HostArray:
        return np.sort(self.columns_as_drawn())

    def draws(self) -> HostArray:
        return self.values["draws"].get() if self.inputs.draws_rows else np.ones(self.settings.n_train, np.uint8)

    def derivatives(self) -> HostArray:
        return self.records("derivatives").view(np.float32).reshape(self.settings.n_outputs, -1, 2)

    def rows_of(self, task: int) -> HostArray:
        node, start, count = self.records("tasks")[task]
        if node > 0:
            return self.values["row_lists"][0, start : start + count].get()
        return self.values["root_rows"][:count].get() if self.inputs.draws_rows else np.arange(count)

    def histogram(self, node: int) -> HostArray:
        tiles = self.values["pool"][0, node % int(self.settings.n_histogram_slots)].get()
        _, n_channels, n_bins, _ = tiles.shape
        by_position = tiles.transpose(0, 3, 1, 2).reshape(-1, n_channels, n_bins)
        return by_position[np.argsort(self.columns_as_drawn())]

    def scores(self) -> HostArray:
        return self.values["scores"].get()
