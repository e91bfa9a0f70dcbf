"""The CUDA workspace of one worker of a distributed fit. `kernels/distributed.py` lists what it exchanges.

Kernels pack each message, the communicator sums it where it lies, and kernels unpack it, all in the current stream.
The host needs only a message's outline, for its length. That is sent off before the work that fills the message is
queued, so the GPU has that work to do while the host waits for the outline and queues the exchange.
"""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.cuda.bins import Allocate, CudaBins
from gpuboost.kernels.cuda.declarations import HUBER_PASS, N_EXPONENTS, OUTLINE
from gpuboost.kernels.cuda.launch import Records, Shapes, load_kernels
from gpuboost.kernels.cuda.memory import pinned_buffer
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from gpuboost.kernels.protocol import repeater
from gpuboost.kernels.records import GROWING
from gpuboost.kernels.training_inputs import N_DERIVATIVES, TrainingInputs


class Outline:
    """An OUTLINE record on the GPU, and its way to the host."""

    def __init__(self) -> None:
        self.on_device = Records.zeros(1, OUTLINE)
        self.on_host = pinned_buffer((1, OUTLINE.itemsize), "uint8")[0]
        self.arrival: cupy.cuda.Event | None = None

    def send(self) -> None:
        """Queue a copy of what the work so far has written."""
        self.on_device.memory.get(out=self.on_host, blocking=False)
        self.arrival = cupy.cuda.get_current_stream().record()

    def read(self, field: str) -> int:
        """Wait for that copy if it may not have arrived, but not for any later work."""
        if self.arrival is not None:
            self.arrival.synchronize()
            self.arrival = None
        return int(self.on_host.view(OUTLINE)[field][0])


class CudaShard(CudaWorkspace):
    def __init__(
        self, binned: BinnedMatrix[CudaBins], inputs: TrainingInputs, shapes: Shapes, allocate_bins: Allocate
    ) -> None:
        super().__init__(binned, inputs, shapes, allocate_bins)
        self.kernels |= load_kernels("messages")
        self.outline = Outline()
        self.may_be_growing = False  # Once an outline shows that no tree is, the cycle's other waves are left out.
        self.message_room = cupy.empty(0, np.int64)
        most_lines = max(self.most_new_nodes * self.n_channels, self.settings.node_capacity)
        self.values |= {"lines": cupy.empty(most_lines, np.int32), "outline": self.outline.on_device}

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        return repeater(operations)

    def make_message(self, n_words: int) -> Array:
        """All messages share one buffer, which is as long as the longest so far."""
        if len(self.message_room) < n_words:
            del self.message_room  # The allocator may then use its memory again.
            self.message_room = cupy.empty(n_words, np.int64)
        return self.message_room[:n_words]

    def exchange_lines(self, buffer: Array, line_length: int) -> None:
        """Sum over the workers the first words of the listed lines, which run along the buffer's last axis."""
        n_lines = self.outline.read("n_lines")
        if n_lines == 0:
            return
        message = self.make_message(n_lines * line_length)
        values: dict[str, Any] = {
            "lines": self.values["lines"],
            "n_lines": n_lines,
            "line_length": line_length,
            "pitch": buffer.shape[-1],
            "buffer": buffer,
            "message": message,
        }
        threads = self.shapes.row_threads
        grid_height = self.shapes.blocks(n_lines, 1)
        grid = (self.shapes.blocks(line_length, threads, grid_height), grid_height)
        self.kernels["pack_lines"].launch(grid, threads, values)
        self.inputs.communicator.allreduce_in_place(message)
        self.kernels["unpack_lines"].launch(grid, threads, values)

    def plant_roots(self) -> None:
        message = self.make_message(N_DERIVATIVES * N_EXPONENTS)
        values = self.values | {"message": message}
        self.kernels["pack_exponent_counts"].launch((N_DERIVATIVES,), N_EXPONENTS, values)
        self.inputs.communicator.allreduce_in_place(message)
        self.kernels["unpack_exponent_counts"].launch((N_DERIVATIVES,), N_EXPONENTS, values)
        super().plant_roots()
        self.may_be_growing = True

    def route_rows(self) -> None:
        if not self.may_be_growing:
            return
        self.launch_routing(self.values | {"only_count": True})
        self.launch_on_trees("lay_out_own_tasks", self.shapes.choose_threads)
        self.outline.send()
        super().route_rows()

    def build_histograms(self) -> None:
        if not self.may_be_growing:
            return
        super().build_histograms()
        self.exchange_lines(self.values["pool"], self.outline.read("line_length"))
        self.may_be_growing = self.outline.read("status") == GROWING

    def refit_leaves(self) -> None:
        if self.refits:
            self.launch_on_trees("list_leaves_to_refit", self.shapes.choose_threads)
            self.outline.send()
        super().refit_leaves()

    def sum_digits(self) -> None:
        super().sum_digits()
        line_length = 1 if self.values["pass"] == HUBER_PASS else self.outline.read("line_length")
        self.exchange_lines(self.values["digit_sums"], line_length)
