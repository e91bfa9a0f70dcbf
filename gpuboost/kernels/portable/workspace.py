"""One fit in array calls: its buffers, and the ten operations of `Workspace` in the order in which they run.

Whatever has an entry for each row or bin stays in the array library, on its device. The nodes of the growing tree are
NumPy records on the host, which `tree_builder.py` keeps. Trees grow one at a time.
"""

from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.sums import choose_shift
from gpuboost.kernels import tree_builder
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.cells import TOTAL_CELL
from gpuboost.kernels.portable import histograms, refit, sampling
from gpuboost.kernels.portable.bands import make_bands
from gpuboost.kernels.portable.binning import CodeReader, PortableBins
from gpuboost.kernels.portable.buffers import PortableBuffers
from gpuboost.kernels.portable.gradients import (
    Derivatives,
    add_metric_terms,
    count_derivative_exponents,
    couple_outputs,
    quantize,
)
from gpuboost.kernels.portable.histograms import CELLS_AT_ONCE, GRADIENT, HESSIAN, EntryCells, MapSlices, TaskRows
from gpuboost.kernels.portable.routing import move_to_children
from gpuboost.kernels.portable.scatter import sum_by_key
from gpuboost.kernels.portable.search import search_subsets, search_thresholds
from gpuboost.kernels.portable.split_rules import SplitContext, first_in_ties, is_within_draw, may_interact, tie_rank
from gpuboost.kernels.protocol import repeater
from gpuboost.kernels.records import BY_SUBTRACTION, GROWN, HUBER_REFIT, Node, RecordArray, Split, TreeState
from gpuboost.kernels.split_rules import NO_SPLIT
from gpuboost.kernels.training_inputs import TrainingInputs

NO_TASK = -1


class PortableWorkspace(tree_builder.HostState):
    def __init__(self, binned: BinnedMatrix[PortableBins], inputs: TrainingInputs, map_slices: MapSlices) -> None:
        super().__init__(inputs, candidates_per_node=1)
        xp = array_namespace(binned.storage.codes)
        self.xp = xp
        self.inputs = inputs
        self.map_slices = map_slices

        # Of the whole fit.
        self.layout = binned.layout
        self.codes = binned.storage.codes  # [dense feature, row]
        self.entries = EntryCells.of(binned.storage.entries, inputs.cells, like=self.codes)
        self.code_reader = CodeReader(binned.storage, binned.layout)
        self.n_rows = binned.n_rows
        self.all_rows = xp.arange(self.n_rows, dtype=xp.int64, device=self.codes.device)
        self.training_rows = self.all_rows[: inputs.settings.n_train]
        self.targets = [self.load(target) for target in inputs.target]  # [output][row], or one for all outputs
        self.scores = [xp.broadcast_to(self.load(scores), (self.n_rows,)) for scores in inputs.scores]  # [output][row]
        self.logged_rows = self.load(inputs.logged_rows)
        self.times_left_out = [0 * self.all_rows for _ in self.scores] if inputs.is_forest else []  # [output][row]
        self.refit_weights = self.load(inputs.refit_weights.astype(np.float64))
        self.parameters = inputs.parameters
        self.smoothing = np.zeros(inputs.settings.n_outputs)
        self.row_inputs: dict[str, Array] = {}  # the ROW_INPUTS that are given, and are the same for all outputs
        if inputs.weight is not None:
            self.row_inputs["weight"] = self.load(inputs.weight)

        # Of the round.
        self.samples = [self.training_rows]  # A row stands in each once for each time that it is drawn.
        all_features = np.arange(binned.layout.n_features)
        self.use_features(sampling.FeatureDraw(all_features, all_features))
        self.derivatives: list[Derivatives] = []  # [output]
        self.exponent_counts: list[HostArray] = []  # [output][gradient or hessian, exponent]

        # Of the growing tree.
        self.quantized: list[Array] = []  # the gradients by draw, and then the hessians unless they are constant
        self.node_of_row = self.all_rows
        self.pool: dict[int, Array] = {}  # histograms, by slot

    def load(self, array: HostArray) -> Array:
        return convert_like(array, self.codes)

    @property
    def tree(self) -> TreeState:
        return self.tree_state[0]

    @property
    def tree_nodes(self) -> RecordArray[Node]:
        """A view of the growing tree's nodes so far."""
        nodes: RecordArray[Node] = self.nodes[tree_builder.log_row(self)]
        return nodes[: self.tree.n_nodes]

    @property
    def tree_splits(self) -> RecordArray[Split]:
        return self.splits[tree_builder.log_row(self)]

    def slot(self, node: int) -> int:
        return int(node) % self.inputs.settings.n_histogram_slots

    def target_of(self, output: int) -> Array:
        return self.targets[output % len(self.targets)]

    def sample_of(self, output: int) -> Array:
        return self.samples[output % len(self.samples)]

    @property
    def drawn_rows(self) -> Array:
        """The growing tree's sample."""
        return self.sample_of(tree_builder.current_output(self))

    def draw_rows(self, sample: int) -> Array:
        draw_number = int(tree_builder.draw_number(self, sample))
        return sampling.draw_rows(self.training_rows, self.target_of(sample), self.inputs, draw_number)

    def use_features(self, draw: sampling.FeatureDraw) -> None:
        """Make these the round's features, apart from those that cannot split."""
        has_cells = ~self.layout.is_sparse
        has_cells[self.inputs.cells.sparse_features] = True
        self.features = draw.features[has_cells[draw.features]]
        self.draw_positions = draw.positions[has_cells[draw.features]]
        self.whole_draw = draw
        self.bands = make_bands(self.inputs.cells, self.features, like=self.codes)

    def draw_samples(self) -> None:
        if not self.loop_state[0].new_round:
            return
        round_number = int(tree_builder.current_round(self))
        if self.inputs.draws_rows:
            self.samples = [self.draw_rows(sample) for sample in range(self.inputs.settings.n_samples)]
        if self.inputs.draws_features:
            self.use_features(sampling.draw_features(self.inputs.settings, round_number))

    def compute_gradients(self) -> None:
        if not self.loop_state[0].new_round:
            return
        xp = self.xp
        settings = self.inputs.settings
        buckets = self.buckets[tree_builder.logged_round(self)]
        row_inputs = self.row_inputs
        if self.inputs.coupling is not None:
            row_inputs = row_inputs | couple_outputs(self.scores, self.inputs.coupling)

        self.derivatives = []
        self.exponent_counts = []
        for output in range(settings.n_outputs):
            gradient, hessian, *metric_terms = self.evaluate_loss(output, row_inputs)
            drawn_rows = self.sample_of(output)
            derivatives = Derivatives(xp.take(gradient, drawn_rows), xp.take(hessian, drawn_rows))
            counts = count_derivative_exponents(derivatives, bool(settings.constant_hessian))
            self.derivatives.append(derivatives)
            self.exponent_counts.append(counts)
            first_sum = output % self.inputs.n_sum_groups * len(metric_terms)
            add_metric_terms(buckets[:, first_sum:], metric_terms, settings.n_train)
        if len(self.inputs.logged_rows):
            logged_scores = xp.stack([xp.take(scores, self.logged_rows) for scores in self.scores])
            self.score_log[tree_builder.logged_round(self)] = to_host(logged_scores)

    def evaluate_loss(self, output: int, row_inputs: dict[str, Array]) -> list[Array]:
        """For one output: the gradient, the hessian and each metric's term, as [row]."""
        output_inputs = {
            "score": self.scores[output],
            "other_score": self.scores[(output + 1) % len(self.scores)],
            "target": self.target_of(output),
            "output": self.load(np.array([float(output)])),
            "parameter": self.load(self.parameters[[output]]),
            "smoothing": self.load(self.smoothing[[output]]),
        }
        results = run_in_blocks(self.inputs.program, row_inputs | output_inputs)
        return [self.xp.broadcast_to(result, (self.n_rows,)) for result in results]  # A result may be a constant.

    def plant_roots(self) -> None:
        if not tree_builder.may_plant(self):
            return
        output = tree_builder.current_output(self)
        derivatives = self.derivatives[output]
        gradient_counts, hessian_counts = self.exponent_counts[output]

        gradient_scale = 2.0 ** choose_shift(gradient_counts)
        hessian_scale = 1.0
        self.quantized = [quantize(derivatives.gradients, gradient_scale)]
        if not self.inputs.settings.constant_hessian:
            hessian_scale = 2.0 ** choose_shift(hessian_counts)
            self.quantized.append(quantize(derivatives.hessians, hessian_scale))
        tree_builder.plant_root(self, self.exponent_counts[output], gradient_scale, hessian_scale)
        self.node_of_row = self.xp.zeros_like(self.all_rows)

    def route_rows(self) -> None:
        is_first_wave = self.tree.first_new == 0
        if self.tree.n_tasks and not is_first_wave:
            expanded = self.chosen[: (self.tree.n_nodes - self.tree.first_new) // 2]
            self.move_rows_down(expanded[self.tree_nodes["moves_rows"][expanded] != 0])

    def move_rows_down(self, parents: HostArray) -> None:
        self.node_of_row = move_to_children(
            self.node_of_row, parents, self.tree_nodes, self.tree_splits, self.code_reader, self.all_rows
        )

    def move_rows_to_leaves(self) -> None:
        """The waves move no rows to children that need no search, so a row is at most one level above its leaf."""
        self.move_rows_down(np.flatnonzero(self.tree_nodes["left"]))

    def build_histograms(self) -> None:
        if not self.tree.n_tasks:
            return
        listed = self.list_task_rows()
        dense_features = self.features[~self.layout.is_sparse[self.features]]
        sparse_part = histograms.sum_sparse_cells(self.entries, self.inputs.cells.n_sparse_cells, listed)
        dense_parts = histograms.sum_dense_cells(self.codes, self.layout, dense_features, listed, self.map_slices)
        self.store_histograms(self.xp.concat([sparse_part, *dense_parts], axis=2))

    def list_task_rows(self) -> TaskRows:
        xp = self.xp
        n_tasks = self.tree.n_tasks
        task_of_node = np.full(self.tree.n_nodes, NO_TASK)
        task_of_node[self.current_tasks["node"]] = np.arange(n_tasks)
        task_of_draw = xp.take(self.load(task_of_node), xp.take(self.node_of_row, self.drawn_rows))
        (draws,) = xp.nonzero(task_of_draw >= 0)
        return TaskRows(
            n_tasks=n_tasks,
            rows=xp.take(self.drawn_rows, draws),
            task=xp.take(task_of_draw, draws),
            derivatives=[xp.take(values, draws) for values in self.quantized],
        )

    def store_histograms(self, sums: Array) -> None:
        """Put the tasks' histograms, as [channel, task, cell], in their slots."""
        for task, node in enumerate(self.current_tasks["node"]):
            # A view would keep the whole wave's histograms in memory for as long as any one of them is needed.
            self.pool[self.slot(node)] = self.xp.asarray(sums[:, task, :], copy=True)

    def search_splits(self) -> None:
        if not self.tree.n_tasks:
            return
        nodes = self.tree_nodes
        first_new = self.tree.first_new
        if first_new == 0:
            self.sum_root(nodes[0])
        searched = first_new + np.flatnonzero(nodes["needs_search"][first_new:])
        self.subtract_histograms(searched, nodes)
        if self.inputs.draws_among_allowed:
            self.draw_node_features(searched, nodes)
        self.search_in_batches(searched, nodes)
        if self.inputs.widens_draws:
            tree_builder.widen_draws(self)
            self.search_in_batches(searched[nodes["needs_search"][searched] != 0], nodes)

    def search_in_batches(self, searched: HostArray, nodes: RecordArray[Node]) -> None:
        is_allowed = may_interact(nodes, self.tree_splits, self.interaction_sets, searched, self.features)
        may_use = is_allowed & is_within_draw(self.inputs.settings, nodes[searched], self.draw_positions)
        n_bins = sum(band.cells.shape[0] * band.cells.shape[1] for band in self.bands)
        for batch in spans(len(searched), CELLS_AT_ONCE // max(n_bins, 1)):
            self.search_nodes(searched[batch], nodes, may_use[batch])

    def draw_node_features(self, searched: HostArray, nodes: RecordArray[Node]) -> None:
        """Under interaction constraints, find how far each of these nodes' draws goes."""
        settings = self.inputs.settings
        features, positions = self.whole_draw  # A feature that cannot split still takes its place in a node's draw.
        is_allowed = may_interact(nodes, self.tree_splits, self.interaction_sets, searched, features)
        path_hashes = nodes["path_hash"][searched]
        nodes["n_passed_over"][searched] = sampling.count_passed_over(settings, path_hashes, positions, is_allowed)

    def sum_root(self, root: Node) -> None:
        """Every other node gets its sums from its parent's split."""
        sums = to_host(self.pool[0][:, TOTAL_CELL])
        root.gradient = sums[GRADIENT]
        root.hessian = sums[HESSIAN]

    def subtract_histograms(self, searched: HostArray, nodes: RecordArray[Node]) -> None:
        for node in searched[nodes["histogram_source"][searched] == BY_SUBTRACTION].tolist():
            of_parent = self.pool.pop(self.slot(nodes[node].parent))
            of_sibling = self.pool[self.slot(tree_builder.sibling(node))]
            self.pool[self.slot(node)] = of_parent - of_sibling

    def search_nodes(self, searched: HostArray, nodes: RecordArray[Node], may_use: HostArray) -> None:
        """Write these nodes' best splits to `candidates`. `may_use` is [node, feature]."""
        own_histograms = self.xp.stack([self.pool[self.slot(node)] for node in searched], axis=1)
        best = np.zeros(len(searched), Split.struct)
        best["split_score"] = NO_SPLIT
        monotone = np.zeros_like(self.monotone) if tree_builder.is_free_output(self) else self.monotone
        first_feature = first_in_ties(self.inputs.settings, nodes[searched])
        for band in self.bands:
            own_features = self.features[band.positions]
            context = SplitContext(
                settings=self.inputs.settings,
                tree_state=self.tree,
                nodes=nodes[searched],
                features=own_features,
                monotone=monotone[own_features],
                may_use=may_use[:, band.positions],
            )
            search = search_subsets if band.is_categorical else search_thresholds
            splits = search(band.spread(own_histograms), context)
            splits["feature"] = own_features[splits["feature"]]
            comes_first = tie_rank(splits["feature"], first_feature) < tie_rank(best["feature"], first_feature)
            wins_tie = (splits["split_score"] == best["split_score"]) & comes_first
            is_better = (splits["split_score"] > best["split_score"]) | wins_tie
            best[is_better] = splits[is_better]
        self.candidates[searched - self.tree.first_new, 0] = best

    def choose_splits(self) -> None:
        tree_builder.choose_splits(self)

    def refit_leaves(self) -> None:
        settings = self.inputs.settings
        if not settings.refit or self.tree.status != GROWN:
            return
        has_non_finite_gradient = self.tree.first_new == 0  # Only such a tree ends before its first wave.
        if has_non_finite_gradient:
            return
        xp = self.xp
        nodes = self.tree_nodes
        output = tree_builder.current_output(self)
        self.move_rows_to_leaves()
        node_of_draw = xp.take(self.node_of_row, self.drawn_rows)
        rows = refit.LeafRows(
            n_nodes=len(nodes),
            leaf=xp.take(self.load(refit.surviving_leaves(nodes)), node_of_draw),
            residuals=xp.take(self.target_of(output) - self.scores[output], self.drawn_rows),
            weights=xp.take(self.refit_weights, self.drawn_rows),
        )
        nodes["value"] = self.find_leaf_steps(rows, float(self.parameters[output]))
        tree_builder.settle_values(self)

    def find_leaf_steps(self, rows: refit.LeafRows, parameter: float) -> HostArray:
        """By node. `parameter` is the quantile's level, or Huber's delta."""
        if self.inputs.settings.refit == HUBER_REFIT:
            return refit.leaf_steps(rows, level=0.5, huber_delta=parameter)
        return refit.leaf_steps(rows, level=parameter, huber_delta=0.0)

    def update_scores(self) -> None:
        if self.tree.status != GROWN:
            return
        self.move_rows_to_leaves()
        output = tree_builder.current_output(self)
        leaf_values = self.xp.take(self.load(self.tree_nodes["value"]), self.node_of_row)
        if not self.inputs.is_forest:
            self.scores[output] = self.scores[output] + leaf_values
        elif self.tree_nodes[0].count > 0:
            self.add_out_of_bag(output, leaf_values)

    def add_out_of_bag(self, output: int, leaf_values: Array) -> None:
        xp = self.xp
        (draws,) = sum_by_key(self.drawn_rows, [xp.ones_like(self.drawn_rows, dtype=xp.float64)], self.n_rows)
        is_left_out = draws == 0
        whole_values = quantize(leaf_values, self.inputs.settings.out_of_bag_scale)
        self.scores[output] = self.scores[output] + xp.where(is_left_out, whole_values, 0.0)
        self.times_left_out[output] = self.times_left_out[output] + xp.astype(is_left_out, xp.int64)

    def close_trees(self) -> None:
        tree_builder.close_trees(self)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        return repeater(operations)

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        xp = self.xp
        n_validation_rows = self.n_rows - gradients.shape[0]
        padding = xp.zeros(n_validation_rows, dtype=xp.float32, device=self.codes.device)
        self.row_inputs["gradient"] = xp.concat([xp.astype(gradients, xp.float32), padding])
        self.row_inputs["hessian"] = xp.concat([xp.astype(hessians, xp.float32), padding])
        self.loop_state[0].new_round = 1

    def write_parameters(self, parameters: HostArray, smoothing: HostArray) -> None:
        self.parameters = parameters
        self.smoothing = smoothing

    def read_scores(self) -> Array:
        return self.xp.stack(self.scores)

    def read_times_left_out(self) -> Array:
        return self.xp.stack(self.times_left_out)

    def buffers(self) -> Buffers:
        return PortableBuffers(self)
