"""A binned matrix on the GPU: the dense features' packs by column, and the sparse features' entries by row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.cells import NO_CELL
from gpuboost.kernels.cuda.declarations import LOCATOR, PACK_MEMBER, WARP_SIZE
from gpuboost.kernels.cuda.launch import Shapes, launch_on_items, load_kernels
from gpuboost.kernels.cuda.transfer import load_row_numbers
from gpuboost.kernels.packing import Packing
from gpuboost.kernels.ragged import Ragged, starts_of

# From a length and a dtype to an array where the fit keeps its bins, which may be in host memory.
Allocate = Callable[[int, type], Array]

RECIPROCAL_SCALE = 2**16  # as `digit_of` in codes.cu has it


def find_reciprocals(packing: Packing) -> HostArray:
    periods = packing.strides * packing.radixes
    return (RECIPROCAL_SCALE + periods - 1) // periods


def locate_features(layout: BinLayout, packing: Packing) -> HostArray:
    """[feature]: LOCATOR records."""
    locators = np.zeros(layout.n_features, LOCATOR)
    locators["start"] = layout.range_starts[:-1]
    locators["start"][layout.dense_features] = packing.packs
    locators["reciprocal"][layout.dense_features] = find_reciprocals(packing)
    locators["n_value_bins"] = layout.n_value_bins
    locators["common_bin"] = np.minimum(layout.common_codes, layout.n_value_bins)
    return locators


def list_members(layout: BinLayout, packing: Packing) -> Ragged:
    """[pack]: the PACK_MEMBER records of its features, by rising stride."""
    members = np.zeros(len(layout.dense_features), PACK_MEMBER)
    members["feature"] = layout.dense_features
    members["first_cell"] = NO_CELL
    members["stride"] = packing.strides
    members["radix"] = packing.radixes
    members["reciprocal"] = find_reciprocals(packing)
    members["pack_size"] = packing.sizes[packing.packs]
    by_pack_then_stride = np.lexsort((packing.strides, packing.packs))
    return Ragged(members[by_pack_then_stride], starts_of(np.bincount(packing.packs)))


@dataclass(frozen=True, eq=False)
class Entries:
    """The sparse features' entries, which `BinnedMatrix` describes."""

    values: Array  # [entry], int32
    starts: Array  # [row and one more], int64
    row_lengths: HostArray  # With these on the host, it can lay out a copy of some rows without waiting for the GPU.

    @classmethod
    def allocate(cls, row_lengths: HostArray, allocate: Allocate) -> "Entries":
        """With `values` still to be written."""
        starts = starts_of(row_lengths)
        return cls(allocate(int(starts[-1]), np.int32), cupy.asarray(starts), row_lengths)

    def take(self, rows: HostArray, allocate: Allocate, shapes: Shapes) -> "Entries":
        taken = Entries.allocate(self.row_lengths[rows], allocate)
        arguments = {
            "source": self.values,
            "source_starts": self.starts,
            "rows": load_row_numbers(rows),
            "n_rows": len(rows),
            "target_starts": taken.starts,
            "target": taken.values,
        }
        launch_on_items(load_kernels("entries")["gather_entries"], WARP_SIZE * len(rows), arguments, shapes)
        return taken

    def count_by_bin(self, n_bins: int, shapes: Shapes) -> HostArray:
        counts = cupy.zeros(n_bins, np.uint32)
        arguments = {"entries": self.values, "n_entries": len(self.values), "counts": counts}
        launch_on_items(load_kernels("entries")["count_entries"], len(self.values), arguments, shapes)
        return counts.get().astype(np.int64)

    def translate(self, target_of_bin: HostArray, allocate: Allocate, shapes: Shapes) -> Array:
        """[entry]: what the table has for its bin."""
        targets = allocate(len(self.values), np.int32)
        arguments = {
            "entries": self.values,
            "n_entries": len(self.values),
            "target_of_bin": cupy.asarray(target_of_bin),
            "entry_targets": targets,
        }
        launch_on_items(load_kernels("entries")["aim_entries"], len(self.values), arguments, shapes)
        return targets


@dataclass(frozen=True, eq=False)
class CudaBins:
    """The storage of the CUDA kernels' `BinnedMatrix`."""

    packing: Packing
    by_column: Array  # [pack, row]
    entries: Entries | None  # None if no feature is sparse

    @property
    def arguments(self) -> dict[str, Any]:
        """What kernels make a `BinnedRows` of."""
        return {
            "by_column": self.by_column,
            "entries": None if self.entries is None else self.entries.values,
            "entry_starts": None if self.entries is None else self.entries.starts,
        }

    def take(self, rows: HostArray, allocate: Allocate, shapes: Shapes) -> "CudaBins":
        n_packs, n_source_rows = self.by_column.shape
        by_column = allocate(n_packs * len(rows), np.uint8).reshape(n_packs, len(rows))
        arguments = {
            "source": self.by_column,
            "n_source_rows": n_source_rows,
            "rows": load_row_numbers(rows),
            "n_rows": len(rows),
            "n_packs": n_packs,
            "target": by_column,
        }
        launch_on_items(load_kernels("gather")["gather_bins"], by_column.size, arguments, shapes)
        entries = None if self.entries is None else self.entries.take(rows, allocate, shapes)
        return CudaBins(self.packing, by_column, entries)
