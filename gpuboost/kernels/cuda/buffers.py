"""The CUDA workspace's buffers on the host, in the layout that `kernels/buffers.py` sets for all kernel sets.

Only the first tree slot is read.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cells import NO_CELL
from gpuboost.kernels.packing import Packing
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.training_inputs import TrainingInputs


class CudaBuffers:
    def __init__(self, values: Mapping[str, Any], inputs: TrainingInputs, packing: Packing) -> None:
        """`values` has the kernels' arguments by name."""
        self.values = values
        self.inputs = inputs
        self.settings = inputs.settings
        self.packing = packing

    def records(self, name: str) -> HostArray:
        # Unlike the other kernel sets, this one has the state of several trees.
        on_device = self.values["tree_states" if name == "tree_state" else name]
        records = on_device.memory.get().view(on_device.dtype)
        if name != "candidates":
            return records
        # A wave with few nodes gives each more candidates than there would be room for in the widest wave.
        per_node = int(self.values["candidates_per_node"].get()[0])
        return np.resize(records, 2 * self.settings.wave_width * per_node)

    def buckets(self) -> HostArray:
        return self.values["buckets"].get()

    def bins(self) -> HostArray:
        return self.packing.unpack(self.values["by_column"].get())

    def entries(self) -> Ragged:
        if "entry_targets" not in self.values:
            return Ragged(np.empty(0, np.int32), np.zeros(self.settings.n_rows + 1, np.int64))
        targets = self.values["entry_targets"].get()
        has_cell = targets != NO_CELL
        cell_of_target = np.append(self.values["hot_cells"].get(), np.arange(self.inputs.cells.n_sparse_cells))
        return Ragged(cell_of_target[targets[has_cell]], starts_of(has_cell)[self.values["entry_starts"].get()])

    def features(self) -> HostArray:
        searched = self.records("searched")
        return np.sort(searched["feature"][searched["draw_position"] < self.settings.tree_features])

    def count_cells(self) -> int:
        """Those of the round's histograms."""
        cells = self.inputs.cells
        features = self.features() if self.inputs.draws_features else cells.bins.dense_features
        return int(cells.dense_starts(features[~cells.bins.is_sparse[features]])[-1])

    def draws(self) -> HostArray:
        if self.inputs.draws_rows:
            return self.values["draws"].get()
        return np.ones((1, self.settings.n_train), np.uint8)

    def derivatives(self) -> HostArray:
        return self.records("derivatives").view(np.float32).reshape(self.settings.n_outputs, -1, 2)

    def rows_of(self, task: int) -> HostArray:
        node, start, count = self.records("tasks")[task]
        is_root = node == 0
        if not is_root:
            return self.values["row_lists"][0, start : start + count].get()
        if self.inputs.draws_rows:
            sample = self.records("loop_state")[0].tree % self.settings.n_samples
            return self.values["root_rows"][sample, :count].get()
        return np.arange(count)

    def histogram(self, node: int) -> HostArray:
        slot = node % self.settings.n_histogram_slots
        return self.values["pool"][0, slot].get()[:, : self.count_cells()]

    def scores(self) -> HostArray:
        return self.values["scores"].get()
