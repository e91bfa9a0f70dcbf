"""The part of a CUDA workspace that sums histograms: the round's packs, the entries' targets, and their launches."""

from collections.abc import Mapping
from typing import Any

import cupy
import numpy as np

from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.buffers import count_summed_channels
from gpuboost.kernels.cuda.bins import Allocate, CudaBins, Entries, list_members
from gpuboost.kernels.cuda.cell_tables import choose_targets
from gpuboost.kernels.cuda.declarations import ROUND_PACK, TILE, VECTORS, WARP_SIZE
from gpuboost.kernels.cuda.launch import Records, Shapes, load_kernels
from gpuboost.kernels.records import N_BINS
from gpuboost.kernels.training_inputs import TrainingInputs

SHARED_CELL_BYTES = 4  # of a histogram's cell in shared memory
FLUSH_COST = 1.05  # the factor by which each further turn of histogram blocks is taken to slow a launch
ENTRIES_PER_THREAD = 2  # of an average row. Fewer would leave threads idle in the shorter rows.


def count_parts(n_spans: int, n_tree_slots: int, n_processors: int) -> int:
    """Into how many parts a histogram kernel is to cut the rows. Its grid has a block for each part and span.

    A processor holds one such block at a time, so blocks run in turns. More turns let the blocks fill the processors
    more evenly, but each block also pays for flushing its cells.
    """

    def estimate_time(n_parts: int) -> float:
        n_turns = divide_rounding_up(n_parts * n_spans, n_processors)
        n_full_parts = n_parts - n_tree_slots + 1  # Each tree slot's last part may be nearly empty.
        return n_turns / n_full_parts * FLUSH_COST**n_turns

    fewest_turns = divide_rounding_up(n_tree_slots * n_spans, n_processors)
    choices = [n_turns * n_processors // n_spans for n_turns in range(fewest_turns, 4 * fewest_turns + 1)]
    return min(choices, key=estimate_time)


class PackHistograms:
    """Sums the dense features' cells and the totals. `values` has the buffers that it adds to the workspace's."""

    def __init__(
        self, binned: BinnedMatrix[CudaBins], inputs: TrainingInputs, shapes: Shapes, allocate: Allocate
    ) -> None:
        settings = inputs.settings
        packing = binned.storage.packing
        most_packs = min(packing.n_packs, settings.tree_features)
        n_channels = count_summed_channels(settings)
        pack_bytes = n_channels * N_BINS * SHARED_CELL_BYTES
        # A span is the packs that one block sums.
        span = TILE if TILE * pack_bytes <= shapes.shared_bytes else TILE // 2
        n_spans = divide_rounding_up(most_packs, span)

        self.n_tiles = divide_rounding_up(most_packs, TILE)
        self.threads = shapes.histogram_threads
        self.shared_bytes = span * pack_bytes
        self.n_blocks = n_spans * count_parts(n_spans, settings.n_tree_slots, shapes.processors) if n_spans else 0
        self.kernel = load_kernels("histogram", CHANNELS=n_channels, SPAN=span)["build_histograms"]
        members = list_members(binned.layout, packing)
        self.values: dict[str, Any] = {
            "members": Records.upload(members.values),
            "member_starts": cupy.asarray(members.starts.astype(np.int32)),
            "round_packs": Records.zeros(self.n_tiles * TILE, ROUND_PACK),
            "n_round_packs": cupy.zeros(1, np.int32),
            "by_row": Records(allocate(settings.n_train * self.n_tiles * TILE, np.uint8), VECTORS["uint4"]),
        }

    def build(self, values: Mapping[str, Any]) -> None:
        if self.n_blocks:
            self.kernel.launch((self.n_blocks,), self.threads, values, self.shared_bytes)


class EntryHistograms:
    """The same for the sparse features' cells, and for the totals if there are no packs."""

    def __init__(self, entries: Entries, inputs: TrainingInputs, shapes: Shapes, allocate: Allocate) -> None:
        settings = inputs.settings
        n_channels = count_summed_channels(settings)
        cell_bytes = n_channels * SHARED_CELL_BYTES
        most_hot_cells = min(shapes.hot_cells, shapes.shared_bytes // cell_bytes)
        hot_cells, target_of_bin = choose_targets(inputs.cells, most_hot_cells)
        useful_threads = max(len(entries.values) // max(settings.n_rows * ENTRIES_PER_THREAD, 1), 1)

        self.threads = shapes.histogram_threads
        # The most that a launch may ask for is set on the kernel, which fits share. So they all ask for the same.
        self.shared_bytes = most_hot_cells * cell_bytes
        self.n_blocks = count_parts(1, settings.n_tree_slots, shapes.processors)
        self.kernel = load_kernels("entry_histogram", CHANNELS=n_channels)["build_entry_histograms"]
        self.values: dict[str, Any] = {
            "entry_targets": entries.translate(target_of_bin, allocate, shapes),
            "hot_cells": cupy.asarray(hot_cells),
            "n_hot": len(hot_cells),
            "threads_per_row": min(1 << (useful_threads.bit_length() - 1), WARP_SIZE),
        }

    def build(self, values: Mapping[str, Any]) -> None:
        self.kernel.launch((self.n_blocks,), self.threads, values, self.shared_bytes)
