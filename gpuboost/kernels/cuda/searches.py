"""The part of a CUDA workspace that searches for splits: the features by kind, the candidates, and the launches."""

from collections.abc import Mapping
from typing import Any

import cupy
import numpy as np

from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.buffers import count_summed_channels
from gpuboost.kernels.cuda.cell_tables import list_searched_features
from gpuboost.kernels.cuda.declarations import WARP_SIZE
from gpuboost.kernels.cuda.launch import Records, Shapes, load_kernels
from gpuboost.kernels.records import Split
from gpuboost.kernels.training_inputs import TrainingInputs


class Searches:
    """`values` has the buffers that it adds to the workspace's, and `sizes` its fields of the workspace's SIZES."""

    def __init__(self, inputs: TrainingInputs, shapes: Shapes) -> None:
        settings = inputs.settings
        layout = inputs.cells.bins
        narrow, wide, categorical = list_searched_features(inputs.cells)
        self.n_tree_slots = settings.n_tree_slots
        self.most_new_nodes = 2 * settings.wave_width
        self.wave_groups = divide_rounding_up(shapes.search_blocks * shapes.processors, settings.n_tree_slots)

        # A node's first group of numeric features also keeps its totals, so there is always one.
        most_narrow_groups = max(divide_rounding_up(len(narrow), WARP_SIZE), 0 if len(wide) else 1)
        items_by_kind = self.count_items(most_narrow_groups) + self.count_items(len(wide))
        self.n_numeric_items = max(items_by_kind, self.count_items(len(narrow) + len(wide)))
        self.n_subset_items = self.count_items(len(categorical))
        self.subset_threads = WARP_SIZE * (1 + int(categorical["last_bin"].max(initial=0)) // WARP_SIZE)
        variant = {"CHANNELS": count_summed_channels(settings), "CONSTRAINED": settings.constrained}
        self.kernels = load_kernels("search", **variant)
        if len(categorical):
            self.kernels = self.kernels | load_kernels("subsets", **variant)

        self.sizes = {
            "n_narrow": len(narrow),
            "n_wide": len(wide),
            "n_categorical": len(categorical),
            "most_narrow_groups": most_narrow_groups,
            "wave_groups": self.wave_groups,
            "slot_candidates": self.n_numeric_items + self.n_subset_items,
        }
        searched = np.concatenate([narrow, wide, categorical])
        places = np.zeros(layout.n_features, np.int32)
        places[searched["feature"]] = np.arange(len(searched))
        self.n_searched = len(searched)
        self.values: dict[str, Any] = {
            "searched": Records.upload(searched),
            "places": cupy.asarray(places),
            "dense_features": cupy.asarray(layout.dense_features.astype(np.int32)),
            "sparse_codes": cupy.asarray(inputs.cells.sparse_codes),
            "monotone": cupy.asarray(np.stack([inputs.monotone, np.zeros_like(inputs.monotone)])),
            "interaction_sets": cupy.asarray(inputs.interaction_sets),
            "candidates": Records.zeros(settings.n_tree_slots * self.sizes["slot_candidates"], Split.struct),
            "candidates_per_node": cupy.zeros(settings.n_tree_slots, np.int32),
        }

    def count_items(self, most_groups: int) -> int:
        """The most groups of one kind that all of a tree's new nodes have together. See `count_groups`."""
        return min(most_groups * self.most_new_nodes, max(self.wave_groups, self.most_new_nodes))

    def search(self, values: Mapping[str, Any]) -> None:
        self.kernels["search_splits"].launch((self.n_numeric_items, self.n_tree_slots), WARP_SIZE, values)
        if self.n_subset_items:
            # These blocks are larger, so fewer of them fill the card.
            n_blocks = min(self.n_subset_items, divide_rounding_up(self.wave_groups * WARP_SIZE, self.subset_threads))
            self.kernels["search_subsets"].launch((n_blocks, self.n_tree_slots), self.subset_threads, values)
