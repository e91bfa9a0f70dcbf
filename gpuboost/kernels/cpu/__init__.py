"""The CPU kernels: loops over NumPy arrays, compiled by Numba. Importing this package imports Numba.

A fit lives in `workspace.py`. Its operations are, in the order of a round, in `sampling.py`, `gradients.py`, `rows.py`
(with `sides.py`), `histogram.py` and `sparse_histogram.py` (with `chunks.py`), `search.py` and `sparse_search.py` (with
`small_nodes.py` and `scans.py`), `bookkeeping.py` and `refit.py`. They all take the arrays that `state.py` declares,
and the threads of `team.py` run them. `cell_index.py` prepares the sparse features for them.

Binning, SHAP and ranking are plain kernels, which this module calls on blocks of rows from several threads.
`distinct.py` and `sorting.py` serve the search for bin edges. `compiler.py`, `cache.py`, `linking.py`,
`intrinsics.py` and `formula.py` deal with Numba.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import cast

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.binned import NO_ENTRIES, BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import Matrix, divide_rounding_up, spans
from gpuboost.kernels.cpu import covers, distinct, interactions, ranking, shapley, sorting
from gpuboost.kernels.cpu.binning import Bins, allocate_bins, bin_dense_block, bin_sparse_block, make_coding
from gpuboost.kernels.cpu.entries import count_bins, take_entries
from gpuboost.kernels.cpu.shard import CpuShard
from gpuboost.kernels.cpu.workspace import CpuWorkspace
from gpuboost.kernels.llvm.kernels import LlvmKernels
from gpuboost.kernels.packing import pack_features
from gpuboost.kernels.protocol import (
    BinnedTrees,
    Limits,
    PackedTrees,
    PairWalk,
    Queries,
    Smoothness,
    SortedColumns,
    Walk,
    Workspace,
)
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.records import N_BINS, Edge, RecordArray
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets

CELLS_PER_THREAD = 1 << 14  # With fewer rows times features, coordination costs more than a thread brings.

# Each histogram goes through all values of a pack, which repays only if nodes have many rows or the values are few.
ROWS_PER_PACK_VALUE = 128
LARGEST_FREE_PACK = 32

RANKED_ROWS_PER_CALL = 1 << 14
SHAP_ROWS_PER_BLOCK = 256
INTERACTION_ROWS_PER_BLOCK = 64  # With fewer, LLVM passes over its vector loops, and a row takes four times as long.

# One call that sums by leaf takes at most so many trees and rows, which is a small fraction of a second.
SUMMED_TREES_PER_CALL = 32
SUMMED_ROWS_PER_CALL = 1 << 18


class CpuKernels(LlvmKernels):
    """`protocol.Kernels` for a CPU. It inherits prediction, and what needs no compiled code."""

    name = "numba"
    limits = Limits(
        block_cells=1 << 18,
        pool_bytes=1 << 29,
        rows_per_histogram_slot=4096,
        pool_cells_per_entry=8,
        log_bytes=1 << 22,
        burst_rows=1 << 22,
        tree_slots=1,
        wave_width=1024,
        speculation=1,
    )

    @property
    def most_workspaces(self) -> int:
        return self.n_threads

    def read_block(self, matrix: Matrix, rows: slice) -> HostArray:
        """Those rows, always contiguous, aligned and read-only, so that Numba compiles one version for each dtype."""
        block = np.require(self.load(matrix.read(rows)), requirements=["C", "A"]).view()
        block.flags.writeable = False
        return block

    def cut_rows(self, matrix: Matrix, wanted_rows: int) -> list[slice]:
        """Cut a matrix's rows into blocks of the wanted length, or shorter ones if those would have too many cells."""
        n_rows, n_features = matrix.shape
        most_rows = self.limits.block_cells // n_features
        return list(spans(n_rows, min(wanted_rows, most_rows)))

    def distinct_values(self, matrix: Matrix, is_wanted: HostArray, limit: int) -> ValueSets:
        found = ValueSets(is_wanted, limit)
        regions = distinct.cut_regions(matrix, np.flatnonzero(is_wanted), self)
        search = partial(distinct.search_region, matrix, limit, self)
        for region, lists in zip(regions, self.map(search, regions), strict=True):
            found.add_lists(region.columns, *lists)
        return found

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        return sorting.sort_columns(self.load(block), columns)

    def are_smooth(self, columns: SortedColumns, rule: Smoothness) -> HostArray:
        return sorting.are_smooth(columns, rule)

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Bins]:
        largest_pack = min(max(n_rows // ROWS_PER_PACK_VALUE, LARGEST_FREE_PACK), N_BINS)
        packing = pack_features(layout, largest_pack)
        self.check_room_for_bins(packing.n_packs)
        bins = allocate_bins(n_rows, packing, compact)
        coding_for = lru_cache(partial(make_coding, layout, packing))  # by the values' precision
        zero_bytes = packing.pack(layout.zero_codes[layout.dense_features])

        def bin_rows(matrix: Matrix, rows: slice, rows_among_all: slice) -> Ragged:
            coding = coding_for(matrix.dtype)
            if isinstance(matrix, SparseMatrix):
                block = layout.read_sparse(matrix, rows)
                return bin_sparse_block(block, coding, bins, rows_among_all.start, zero_bytes)
            return bin_dense_block(self.load(matrix.read(rows)), coding, bins, rows_among_all.start)

        entries = Ragged.join([NO_ENTRIES, *self.map_blocks(bin_rows, matrices)])
        return BinnedMatrix(layout, n_rows, bins._replace(entries=entries))

    def take_bins(self, binned: BinnedMatrix[Bins], rows: HostArray) -> BinnedMatrix[Bins]:
        source = binned.storage
        bins = allocate_bins(len(rows), source.packing, compact=len(source.by_pack) == 0)
        # In its default mode, `take` would fill a temporary array first.
        np.take(source.by_tile, rows, axis=1, out=bins.by_tile, mode="clip")
        if len(bins.by_pack):
            np.take(source.by_pack, rows, axis=1, out=bins.by_pack, mode="clip")
        if binned.layout.is_sparse.any():
            bins = bins._replace(entries=take_entries(source.entries, rows))
        return BinnedMatrix(binned.layout, len(rows), bins)

    def count_entries(self, binned: BinnedMatrix[Bins]) -> HostArray:
        counts = np.zeros(binned.layout.range_starts[-1], np.int64)
        count_bins(binned.storage.entries.values, counts)
        return counts

    def workspace(self, binned: BinnedMatrix[Bins], inputs: TrainingInputs) -> Workspace:
        n_cells = (len(binned.layout.dense_features) + 1) * binned.n_rows + len(binned.storage.entries.values)
        n_threads = min(self.n_threads // inputs.n_workspaces, 1 + n_cells // CELLS_PER_THREAD)
        workspace_class = CpuShard if inputs.is_distributed else CpuWorkspace
        return workspace_class(binned, inputs, n_threads)

    def sum_by_leaf(self, binned: BinnedMatrix[Bins], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        codes = covers.locate_codes(binned)
        sums = np.zeros(len(trees.left), np.int64)

        def sum_rows(rows: slice, numbers: slice) -> None:
            own_trees = trees._replace(roots=trees.roots[numbers], depths=trees.depths[numbers])
            room = np.empty(covers.CHUNK_ROWS, np.uint32)
            covers.add_to_leaves(codes, own_trees, rows.start, amounts[rows], sums, room)

        # Threads take different trees, so that no two add to the same sum.
        n_trees = len(trees.roots)
        trees_per_call = min(divide_rounding_up(n_trees, self.n_threads), SUMMED_TREES_PER_CALL)
        for rows in spans(len(amounts), SUMMED_ROWS_PER_CALL):
            self.map(partial(sum_rows, rows), list(spans(n_trees, trees_per_call)))
        return sums

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        n_columns, n_outputs = shape
        values = np.zeros((matrix.shape[0], n_columns * n_outputs))
        max_depth = int(trees.depths.max(initial=0))
        if isinstance(matrix, SparseMatrix):
            matrix, trees = shapley.only_tested_features(matrix, trees)

        def explain_rows(walk: Walk, rows: slice) -> None:
            shapley.add_credits(
                self.read_block(matrix, rows),
                trees.branches,
                trees.sets,
                cast(RecordArray[Edge], walk.edges),
                walk.factors,
                walk.credits,
                walk.tree_starts,
                values[rows],
                shapley.make_stack(max_depth),
            )

        blocks = self.cut_rows(matrix, SHAP_ROWS_PER_BLOCK)
        for walk in walks:
            self.map(partial(explain_rows, walk), blocks)
        return values.reshape(matrix.shape[0], n_columns, n_outputs)

    def add_interactions(self, matrix: Matrix, trees: PackedTrees, walks: Iterable[PairWalk], n_slots: int) -> Array:
        n_rows = matrix.shape[0]
        values = np.zeros((n_slots, n_rows))
        max_depth = int(trees.depths.max(initial=0))
        if isinstance(matrix, SparseMatrix):
            matrix, trees = shapley.only_tested_features(matrix, trees)

        def explain_rows(pairs: PairWalk, rows: slice) -> None:
            block = self.read_block(matrix, rows)
            stack = interactions.make_stack(max_depth, len(block))
            interactions.add_interactions(block, trees.branches, trees.sets, pairs, values, rows.start, stack)

        blocks = list(spans(n_rows, INTERACTION_ROWS_PER_BLOCK))
        for pairs in walks:
            self.map(partial(explain_rows, pairs), blocks)
        return values

    def map_queries(self, function: Callable[[HostArray], None], queries: Queries) -> None:
        """Cut the queries into ranges. Call the function with each range's starts, and the start after them."""
        n_queries = len(queries.starts) - 1
        queries_per_call = n_queries * RANKED_ROWS_PER_CALL // len(queries.rows)
        ranges = spans(n_queries, queries_per_call)
        self.map(function, [queries.starts[part.start : part.stop + 1] for part in ranges])

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        scores = np.ascontiguousarray(scores)
        ranked = np.empty_like(queries.rows)

        def rank_queries(starts: HostArray) -> None:
            ranking.rank_rows(scores, queries.rows, starts, ranked)

        self.map_queries(rank_queries, queries)
        return ranked

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        scores = np.ascontiguousarray(scores)
        sums = np.zeros((2, len(ranked)), np.int64)
        add_pairs = ranking.pair_kernel(program)

        def sum_queries(starts: HostArray) -> None:
            add_pairs(scores, ranked, starts, queries.gain, queries.ndcg_per_gain, queries.truncation_level, sums)

        self.map_queries(sum_queries, queries)
        return sums
