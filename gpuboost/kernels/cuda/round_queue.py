"""The `RoundQueue` of the CUDA kernels.

The stream gets, over and over: a kernel that empties the log, some cycles, copies of the log to one of two sets of
pinned buffers, and an event. The host waits for an event alone, while the next cycles are already behind it.
"""

from collections import deque
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.cycle import grow_trees
from gpuboost.kernels.cuda.declarations import FIXED_SUM, PART_BITS, WARP_SIZE
from gpuboost.kernels.cuda.hazards import Hazards
from gpuboost.kernels.cuda.launch import Records, clear, load_kernels
from gpuboost.kernels.cuda.memory import pin
from gpuboost.kernels.cuda.orders import Areas, Concordance, Part, Precisions, RankedHits, RankedQueries
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.protocol import FinishedTrees, Queries
from gpuboost.kernels.records import LoopState
from gpuboost.kernels.round_queue import ExitTables, LogCopy, RiskTables, RoundSums

N_COPIES = 2  # The host reads one while the other is on its way.
MOST_POOLED_BYTES = 1 << 23  # CuPy's pool would keep a larger buffer pinned after the fit.
WIDEST_BLOCK = 1024  # threads, for the kernels that have only one block for much work


class Mirror:
    """Pinned host memory for copies of the first entries of a contiguous array on the GPU."""

    def __init__(self, source: Array | Records) -> None:
        self.source = source.memory if isinstance(source, Records) else source
        self.memory = pin(max(self.source.nbytes, 1), is_pooled=self.source.nbytes <= MOST_POOLED_BYTES)
        self.values = np.frombuffer(self.memory, np.uint8, self.source.nbytes).view(source.dtype)

    def queue_copy(self, length: int) -> None:
        n_bytes = self.values[:length].nbytes
        if n_bytes:
            self.source.data.copy_to_host_async(self.memory.ptr, n_bytes, cupy.cuda.get_current_stream())


class LogMirror(NamedTuple):
    loop_state: Mirror
    nodes: Mirror
    splits: Mirror
    buckets: Mirror
    score_log: Mirror
    logged_sums: Mirror


def to_fractions(sums: HostArray) -> RoundSums:
    """The values of FIXED_SUM records."""
    fields = zip(sums["high"].tolist(), sums["low"].tolist(), sums["shift"].tolist(), strict=True)
    return [((high << PART_BITS) + low) / Fraction(2) ** (shift + PART_BITS) for high, low, shift in fields]


class CudaRoundQueue:
    def __init__(self, workspace: CudaWorkspace) -> None:
        self.workspace = workspace
        self.settings = workspace.settings
        # These are by the first of their rows, so that derivatives and metrics share them.
        self.ranked_queries: dict[int, RankedQueries] = {}
        self.ranked_hits: dict[int, RankedHits] = {}
        self.hazards: dict[int, Hazards] = {}
        self.launchers: list[Callable[[], None]] = []  # of `order_scores`, in order
        self.metric_sums: list[Records] = []
        self.sums_per_round = 0
        self.launch_reading: Callable[[], None] = lambda: None
        self.uncollected: deque[tuple[LogMirror, cupy.cuda.Event]] = deque()
        self.n_submitted = 0

    def part(self, rows: slice) -> Part:
        return Part(self.workspace.values, rows, self.workspace.shapes)

    def add_metric(self, launch_terms: Callable[[Records], None], n_sums: int) -> slice:
        """`launch_terms` adds to so many FIXED_SUM records, which are zero before it."""
        sums = Records.zeros(n_sums, FIXED_SUM)
        self.launchers.append(lambda: launch_terms(sums))
        self.metric_sums.append(sums)
        self.sums_per_round += n_sums
        return slice(self.sums_per_round - n_sums, self.sums_per_round)

    def rank_queries(self, rows: slice, queries: Queries) -> RankedQueries:
        if rows.start not in self.ranked_queries:
            self.ranked_queries[rows.start] = RankedQueries(self.part(rows), queries)
            self.launchers.append(self.ranked_queries[rows.start].rank)
        return self.ranked_queries[rows.start]

    def find_hazards(self, rows: slice, tables: RiskTables) -> Hazards:
        if rows.start not in self.hazards:
            self.hazards[rows.start] = Hazards(self.part(rows), tables)
            self.launchers.append(self.hazards[rows.start].find_baselines)
        return self.hazards[rows.start]

    def add_lambdas(self, rows: slice, queries: Queries, row_scale: HostArray, program: Program) -> None:
        ranked = self.rank_queries(rows, queries)
        self.launchers.append(ranked.prepare_lambdas(row_scale, program))

    def add_ndcg(self, rows: slice, queries: Queries, gain_factor: HostArray) -> slice:
        return self.add_metric(self.rank_queries(rows, queries).prepare_ndcg(gain_factor), 1)

    def add_hits(self, rows: slice, queries: Queries, hit_factor: HostArray) -> slice:
        if rows.start not in self.ranked_hits:
            self.ranked_hits[rows.start] = RankedHits(self.part(rows), queries)
            self.launchers.append(self.ranked_hits[rows.start].rank)
        return self.add_metric(self.ranked_hits[rows.start].prepare(hit_factor), 1)

    def add_cox_derivatives(self, rows: slice, tables: RiskTables) -> None:
        hazards = self.find_hazards(rows, tables)
        self.launchers.append(hazards.derive)

    def add_cox_loss(self, rows: slice, tables: RiskTables) -> slice:
        return self.add_metric(self.find_hazards(rows, tables).measure_loss, 2)

    def add_concordance(self, rows: slice, tables: ExitTables) -> slice:
        concordance = Concordance(self.part(rows), tables)
        return self.add_metric(concordance.measure, 2 * concordance.n_bits)

    def add_areas(self, rows: slice, classes: HostArray, whole_weight: HostArray, positives: list[int]) -> slice:
        return self.add_metric(Areas(self.part(rows), classes, whole_weight, positives).measure, len(positives))

    def add_precisions(self, rows: slice, classes: HostArray, whole_weight: HostArray, positives: list[int]) -> slice:
        return self.add_metric(Precisions(self.part(rows), classes, whole_weight, positives).measure, len(positives))

    def add_readings(self, stride: int, readings_per_growth: int, program: Program) -> None:
        n_outputs = self.settings.n_outputs
        kernel = load_kernels("following", follow=program, READINGS_PER_GROWTH=readings_per_growth)["follow_residuals"]
        values = self.workspace.values | {
            "stride": stride,
            "first_parameters": cupy.asarray(self.workspace.inputs.parameters),
            "magnitudes": cupy.empty((n_outputs, divide_rounding_up(self.settings.n_train, stride)), np.uint64),
        }
        self.launch_reading = lambda: kernel.launch((n_outputs,), WIDEST_BLOCK, values)

    @cached_property
    def logged_sums(self) -> Records:
        """[logged round][sum]. It is first asked for after the last metric has been added, and before the recording."""
        return Records.zeros((self.workspace.inputs.log_rounds + 1) * self.sums_per_round, FIXED_SUM)

    def order_scores(self) -> None:
        for launch in self.launchers:
            launch()
        values = self.workspace.values | {"logged_sums": self.logged_sums, "sums_per_round": self.sums_per_round}
        first_sum = 0
        for sums in self.metric_sums:
            n_sums = sums.memory.nbytes // FIXED_SUM.itemsize
            own_values = {"sums": sums, "n_sums": n_sums, "first_sum": first_sum}
            load_kernels("sorting")["log_sums"].launch((1,), WARP_SIZE, values | own_values)
            first_sum += n_sums

    def open_round(self, adds_last_tree: bool = False) -> None:
        self.workspace.draw_samples()
        self.order_scores()
        self.workspace.compute_gradients(adds_last_tree)
        self.launch_reading()

    def run_cycle(self, n_waves: int) -> None:
        # With several outputs, a round's trees are finished at different times. And orders need the new scores first.
        leaves_scores_to_gradients = self.settings.n_outputs == 1 and not self.launchers
        grow_trees(self.workspace, n_waves, updates_scores=not leaves_scores_to_gradients)
        self.open_round(adds_last_tree=leaves_scores_to_gradients)

    def read_first_sums(self) -> RoundSums:
        return to_fractions(self.logged_sums.download(self.sums_per_round))

    @cached_property
    def mirrors(self) -> list[LogMirror]:
        sources: dict[str, Any] = self.workspace.values | {"logged_sums": self.logged_sums}
        return [LogMirror(*(Mirror(sources[name]) for name in LogMirror._fields)) for _ in range(N_COPIES)]

    def submit(self, run_cycles: Callable[[], None], n_turns: int, stop_tree: int) -> None:
        assert len(self.uncollected) < N_COPIES
        values = self.workspace.values
        mirror = self.mirrors[self.n_submitted % N_COPIES]
        self.n_submitted += 1
        limits = {"n_turns": n_turns, "stop_tree": stop_tree}
        self.workspace.kernels["restart_log"].launch((1,), WIDEST_BLOCK, values | limits)
        clear(values["buckets"])
        run_cycles()

        most_nodes = n_turns * self.settings.n_tree_slots * self.settings.node_capacity
        most_logged_rounds = n_turns + 1
        with holding_signals():  # Each copy must get its event, by which `drain` knows that its buffer is free.
            mirror.loop_state.queue_copy(1)
            mirror.nodes.queue_copy(most_nodes)
            mirror.splits.queue_copy(most_nodes)
            mirror.buckets.queue_copy(most_logged_rounds * values["buckets"][0].size)
            mirror.score_log.queue_copy(most_logged_rounds * values["score_log"][0].size)
            mirror.logged_sums.queue_copy(most_logged_rounds * self.sums_per_round)
            self.uncollected.append((mirror, cupy.cuda.get_current_stream().record()))

    def collect(self) -> LogCopy:
        mirror, copied = self.uncollected[0]
        copied.synchronize()
        self.uncollected.popleft()
        loop_state: LoopState = mirror.loop_state.values[0]
        n_trees = loop_state.tree - loop_state.first_tree
        n_rounds = loop_state.tree // self.settings.n_outputs - loop_state.first_tree // self.settings.n_outputs
        buckets = mirror.buckets.values.reshape(self.workspace.values["buckets"].shape)
        scores = mirror.score_log.values.reshape(self.workspace.inputs.score_log_shape)
        sums = mirror.logged_sums.values.reshape(len(buckets), self.sums_per_round)
        trees = FinishedTrees(
            nodes=mirror.nodes.values.reshape(-1, self.settings.node_capacity)[:n_trees],
            splits=mirror.splits.values.reshape(-1, self.settings.node_capacity)[:n_trees],
            buckets=buckets[: n_rounds + 1],
            scores=scores[: n_rounds + 1],
        )
        sums_by_round = [to_fractions(own) for own in sums[1 : n_rounds + 1]]
        return LogCopy(trees, sums_by_round, had_no_more_trees=loop_state.tree >= loop_state.stop_tree)

    def drain(self) -> None:
        with holding_signals():  # The copies must end before their buffers return to CuPy's pinned pool.
            while self.uncollected:
                _, copied = self.uncollected.popleft()
                copied.synchronize()
