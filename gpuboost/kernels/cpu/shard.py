"""The Numba workspace of one worker of a distributed fit. `kernels/distributed.py` lists what it exchanges."""

from collections.abc import Callable

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.selection import DIGIT_VALUES, Selection
from gpuboost.kernels.cpu import bookkeeping, shard_refit
from gpuboost.kernels.cpu.buffers import read_histogram, write_histogram
from gpuboost.kernels.cpu.state import DRAWN, START, STOP
from gpuboost.kernels.cpu.team import N_THREADS
from gpuboost.kernels.cpu.workspace import CpuWorkspace
from gpuboost.kernels.distributed import find_steps, list_leaves_to_refit
from gpuboost.kernels.protocol import repeater
from gpuboost.kernels.threads import map_in_threads
from gpuboost.kernels.tree_builder import current_output, log_row, may_plant

DRAWS_PER_JOB = 1 << 16  # Fewer are summed sooner than another thread is started.


class CpuResiduals:
    """The `OwnResiduals` of these leaves, after `gather_residuals`."""

    def __init__(self, workspace: CpuWorkspace, leaves: HostArray) -> None:
        self.residuals = workspace.residuals
        self.weights = workspace.residual_weights
        self.n_threads = int(workspace.team[N_THREADS])
        self.ranges = workspace.residual_ranges[leaves]  # [leaf, START or STOP]
        self.contenders = self.ranges.copy()  # the front of each range, where those stand that may be the quantile

    def share_out(self, ranges: HostArray, job: Callable[[slice], None]) -> None:
        """Call a job on the threads, with slices of the leaves that have about equally many draws in these ranges."""
        job_of_leaf = np.cumsum(ranges[:, STOP] - ranges[:, START]) // DRAWS_PER_JOB
        _, firsts = np.unique(job_of_leaf, return_index=True)
        stops = [*firsts[1:], len(ranges)]
        map_in_threads(job, [slice(first, stop) for first, stop in zip(firsts, stops, strict=True)], self.n_threads)

    def sum_digits(self, selection: Selection) -> HostArray:
        sums = np.zeros((len(self.ranges), DIGIT_VALUES), np.int64)
        bits = self.residuals.view(np.uint64)

        def job(leaves: slice) -> None:
            prefixes = selection.prefixes[leaves]
            shard_refit.sum_digits(bits, self.weights, self.contenders[leaves], prefixes, selection.shift, sums[leaves])

        self.share_out(self.contenders, job)
        return sums

    def sum_deviations(self, medians: HostArray, delta: float) -> HostArray:
        sums = np.zeros(len(self.ranges), np.int64)

        def job(leaves: slice) -> None:
            ranges = self.ranges[leaves]
            shard_refit.sum_deviations(self.residuals, self.weights, ranges, medians[leaves], delta, sums[leaves])

        self.share_out(self.ranges, job)
        return sums


class CpuShard(CpuWorkspace):
    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        return repeater(operations)

    def plant_roots(self) -> None:
        by_thread = self.exponent_counts[:, current_output(self)]
        counts = by_thread.sum(axis=0) if may_plant(self) else np.zeros_like(by_thread[0])
        self.inputs.communicator.allreduce_in_place(counts)
        if may_plant(self):
            by_thread[0] = counts
            by_thread[1:] = 0
            super().plant_roots()

    def lay_out_own_tasks(self) -> None:
        """The tasks count all workers' rows, and the threads must share out only this worker's."""
        tasks = self.current_tasks
        ranges = self.node_ranges[:, DRAWN, tasks["node"]]
        counts = (ranges[..., STOP] - ranges[..., START]).sum(axis=0)
        tasks["count"] = counts
        tasks["start"] = np.cumsum(counts) - counts
        self.tree_state[0].n_listed = int(counts.sum())

    def build_histograms(self) -> None:
        tasks = self.current_tasks
        if not len(tasks):
            return
        self.lay_out_own_tasks()
        super().build_histograms()
        message = np.stack([read_histogram(self, node) for node in tasks["node"]])
        message[tasks["count"] == 0] = 0  # Without rows, nothing was written there.
        self.inputs.communicator.allreduce_in_place(message)
        for node, histogram in zip(tasks["node"], message, strict=True):
            write_histogram(self, node, histogram)

    def refit_leaves(self) -> None:
        refit = self.inputs.settings.refit
        if not refit:
            return
        leaves = list_leaves_to_refit(self)
        if len(leaves):
            self.submit(shard_refit.gather_residuals)
            parameter = float(self.parameters[current_output(self)])
            steps = find_steps(CpuResiduals(self, leaves), len(leaves), refit, parameter, self.inputs.communicator)
            self.nodes[log_row(self)]["value"][leaves] = steps
        self.submit(bookkeeping.settle_values)
