"""Filling a `CudaBins` from blocks of features that are on the GPU, dense or sparse."""

from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.bins import Allocate, CudaBins, Entries, list_members, locate_features
from gpuboost.kernels.cuda.declarations import TILE, WARP_SIZE
from gpuboost.kernels.cuda.edges import EdgeTables
from gpuboost.kernels.cuda.launch import Records, Shapes, launch_on_items, load_kernels
from gpuboost.kernels.cuda.memory import give_back_cached_memory
from gpuboost.kernels.cuda.transfer import SparseBlock
from gpuboost.kernels.packing import Packing


class Binner:
    """Takes the blocks in the order of their rows."""

    def __init__(
        self, layout: BinLayout, packing: Packing, edges: EdgeTables, n_rows: int, allocate: Allocate, shapes: Shapes
    ) -> None:
        self.layout = layout
        self.edges = edges
        self.packing = packing
        self.allocate = allocate
        self.shapes = shapes
        self.has_entries = bool(layout.is_sparse.any())
        self.by_column = allocate(packing.n_packs * n_rows, np.uint8).reshape(packing.n_packs, n_rows)
        self.entries_by_block: list[Array] = []
        self.row_lengths = np.empty(n_rows if self.has_entries else 0, np.int32)
        self.n_binned_rows = 0

        members = list_members(layout, packing)
        self.tables = {
            "members": Records.upload(members.values),
            "member_starts": cupy.asarray(members.starts.astype(np.int32)),
            "most_members": members.lengths.max(initial=0),
            "locators": Records.upload(locate_features(layout, packing)) if self.has_entries else None,
            "n_features": layout.n_features,
            "n_packs": packing.n_packs,
            "by_column": self.by_column,
            "column_length": n_rows,
        }

    def describe(self, block: Array | SparseBlock) -> dict[str, Any]:
        """The arguments of all kernels that bin this block."""
        if isinstance(block, SparseBlock):
            arguments = {"block": block.values, "columns": block.features, "row_starts": block.row_starts}
        else:
            arguments = {"block": block, "columns": None, "row_starts": None}
        arguments |= self.edges.arguments(self.layout.edges, arguments["block"].dtype.name)
        arguments |= {"n_rows": len(block), "first_row": self.n_binned_rows}
        return self.tables | arguments

    def add(self, block: Array | SparseBlock) -> None:
        arguments = self.describe(block)
        feature_type = arguments["block"].dtype
        n_bytes = self.packing.n_packs * len(block)
        if n_bytes and isinstance(block, SparseBlock):
            kernel = load_kernels("sparse_binning", Feature=feature_type)["pack_sparse_block"]
            launch_on_items(kernel, n_bytes, arguments, self.shapes)
        elif n_bytes:
            kernel = load_kernels("packs", Feature=feature_type)["pack_block"]
            n_patches = divide_rounding_up(len(block), TILE) * divide_rounding_up(self.packing.n_packs, TILE)
            kernel.launch((self.shapes.blocks(n_patches, 1),), self.shapes.row_threads, arguments)
        rows = slice(self.n_binned_rows, self.n_binned_rows + len(block))
        if self.has_entries:
            self.row_lengths[rows] = self.add_entries(len(block), arguments)
        self.n_binned_rows = rows.stop

    def add_entries(self, n_rows: int, arguments: dict[str, Any]) -> HostArray:
        """Count a block's entries, make room for them, and write them. Return each row's count."""
        kernel = load_kernels("sparse_binning", Feature=arguments["block"].dtype)["list_entries"]
        arguments = arguments | {"row_lengths": cupy.empty(n_rows, np.int32), "entry_starts": None, "entries": None}
        launch_on_items(kernel, WARP_SIZE * n_rows, arguments, self.shapes)
        entries = Entries.allocate(arguments["row_lengths"].get(), self.allocate)
        arguments |= {"entry_starts": entries.starts, "entries": entries.values}
        launch_on_items(kernel, WARP_SIZE * n_rows, arguments, self.shapes)
        self.entries_by_block.append(entries.values)
        return entries.row_lengths

    def finish(self) -> CudaBins:
        if not self.has_entries:
            return CudaBins(self.packing, self.by_column, None)
        give_back_cached_memory()  # Entries that took part of a cached block of features would keep all of it.
        entries = Entries.allocate(self.row_lengths, self.allocate)
        stream = cupy.cuda.get_current_stream()
        place = entries.values.data
        for part in self.entries_by_block:  # Unlike `concatenate`, this needs no kernel that CuPy would compile.
            place.copy_from_async(part.data, part.nbytes, stream)
            place = place + part.nbytes
        stream.synchronize()  # The parts may be in host memory, which is not freed in the stream's order.
        return CudaBins(self.packing, self.by_column, entries)
