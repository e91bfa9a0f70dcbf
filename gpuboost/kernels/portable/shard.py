"""The portable workspace of one worker of a distributed fit. `kernels/distributed.py` lists what it exchanges."""

import numpy as np
from array_api_compat import is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.selection import Contenders
from gpuboost.kernels import tree_builder
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.buffers import count_summed_channels
from gpuboost.kernels.distributed import find_steps, list_leaves_to_refit
from gpuboost.kernels.portable.histograms import COUNT, GRADIENT, HESSIAN
from gpuboost.kernels.portable.refit import LeafRows, sum_clipped_deviations
from gpuboost.kernels.portable.workspace import PortableWorkspace


class PortableResiduals(Contenders):
    """The `OwnResiduals` of these leaves. The array API cannot view a float's bits, so NumPy sums the digits."""

    def __init__(self, rows: LeafRows, leaves: HostArray) -> None:
        super().__init__(to_host(rows.residuals), to_host(rows.weights), np.searchsorted(leaves, to_host(rows.leaf)))
        self.rows = rows
        self.leaves = leaves

    def sum_deviations(self, medians: HostArray, delta: float) -> HostArray:
        median_of_node = np.zeros(self.rows.n_nodes)
        median_of_node[self.leaves] = medians
        return sum_clipped_deviations(self.rows, convert_like(median_of_node, self.rows.leaf), delta)[self.leaves]


class PortableShard(PortableWorkspace):
    def plant_roots(self) -> None:
        counts = self.exponent_counts[tree_builder.current_output(self)]
        self.inputs.communicator.allreduce_in_place(counts if tree_builder.may_plant(self) else np.zeros_like(counts))
        super().plant_roots()

    def store_histograms(self, sums: Array) -> None:
        xp = self.xp
        settings = self.inputs.settings
        by_task = xp.permute_dims(sums[: count_summed_channels(settings), ...], (1, 0, 2))
        totals = self.sum_over_workers(by_task)
        channels = [COUNT, GRADIENT, COUNT if settings.constant_hessian else HESSIAN]
        super().store_histograms(xp.stack([totals[:, channel, :] for channel in channels]))

    def sum_over_workers(self, own_sums: Array) -> Array:
        """A communicator takes the arrays of NumPy and of CuPy. Those of other libraries go to the host."""
        is_taken = is_numpy_array(own_sums) or is_cupy_array(own_sums)
        message = (own_sums if is_taken else to_host(own_sums)).copy(order="C")
        self.inputs.communicator.allreduce_in_place(message)
        return convert_like(message, own_sums)

    def find_leaf_steps(self, rows: LeafRows, parameter: float) -> HostArray:
        steps = np.zeros(rows.n_nodes)
        leaves = list_leaves_to_refit(self)
        if len(leaves):
            own = PortableResiduals(rows, leaves)
            refit = self.inputs.settings.refit
            steps[leaves] = find_steps(own, len(leaves), refit, parameter, self.inputs.communicator)
        return steps
