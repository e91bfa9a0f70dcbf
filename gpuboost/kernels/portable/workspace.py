"""A fit in array calls. Work on rows and bins stays in the array library; the node table is on the host."""

from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.expression import run_in_blocks
from gpuboost.exact.hashing import ROW_SAMPLE, TREE_COLUMNS, combine, derive_key, shuffle
from gpuboost.exact.sums import choose_shift
from gpuboost.kernels import tree_builder
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.portable.buffers import PortableBuffers
from gpuboost.kernels.portable.refit import leaf_quantiles
from gpuboost.kernels.portable.scatter import count_exponents, sum_by_key, sum_in_buckets
from gpuboost.kernels.portable.search import Rules, best_subsets, best_thresholds
from gpuboost.kernels.protocol import BuiltHistograms, TrainingInputs, repeater, spans
from gpuboost.kernels.records import BY_SUBTRACTION, GROWN, HUBER_REFIT, MISSING_BIN, N_BINS, unpack_sets

KEYS_AT_ONCE = 1 << 16  # few calls for small nodes, and temporaries that stay in cache


class PortableWorkspace(tree_builder.HostState):
    def __init__(
        self, binned: BinnedMatrix[Array], inputs: TrainingInputs, map_items: Callable[..., list[Array]]
    ) -> None:
        super().__init__(inputs, candidates_per_node=2)  # a threshold and a subset
        bins = binned.storage
        self.layout = binned.layout
        xp = self.xp = array_namespace(bins)
        self.inputs, self.bins, self.map = inputs, bins, map_items
        self.n_features, self.n_rows = bins.shape
        self.width = int(binned.layout.n_value_bins.max()) + 1  # histograms leave out the bins that no feature has
        self.rows = xp.arange(self.n_rows, dtype=xp.int64, device=bins.device)
        self.targets = [self.load(target) for target in inputs.target]
        self.row_inputs = {} if inputs.weight is None else {"weight": self.load(inputs.weight)}
        self.refit_weights = self.load(inputs.refit_weights.astype(np.float64))
        self.scores = [xp.broadcast_to(self.load(scores), (self.n_rows,)) for scores in inputs.scores]
        self.drawn = self.rows[: int(inputs.settings.n_train)]  # a row stands once for each draw
        self.columns = self.positions = np.arange(self.n_features)  # and where each stands in the draw
        self.derivatives: list[list[Array]] = []  # [output][gradient or hessian][draw]
        self.exponent_counts: list[HostArray] = []  # [output][gradient or hessian, exponent]
        self.quantised: list[Array] = []
        self.node_of_row = self.rows
        self.pool: dict[int, Array] = {}  # by slot: [channel, column, bin]

    def load(self, array: HostArray) -> Array:
        return convert_like(array, self.bins)

    @property
    def tree_nodes(self) -> HostArray:
        return self.nodes[tree_builder.log_row(self), : self.tree_state[0]["n_nodes"]]

    def slot(self, node: int) -> int:
        return int(node % self.settings[0].n_histogram_slots)

    def draw_samples(self) -> None:
        if not self.loop_state[0]["new_round"]:
            return
        xp, settings = self.xp, self.settings[0]
        seed, number = int(settings.seed), int(tree_builder.current_round(self))
        if self.inputs.draws_rows:
            training, numbers = self.rows[: int(settings.n_train)], self.inputs.row_numbers
            hashes = combine(derive_key(seed, ROW_SAMPLE, number), training if numbers is None else self.load(numbers))
            self.drawn = xp.concat([training[hashes >= limit] for limit in self.inputs.draw_limits.tolist()])
        if self.inputs.draws_columns:
            key = derive_key(seed, TREE_COLUMNS, number)
            drawn_columns = shuffle(key, np.arange(settings.tree_features), self.n_features)
            self.positions = np.argsort(drawn_columns)
            self.columns = drawn_columns[self.positions]

    def couple_outputs(self) -> dict[str, Array]:
        if self.inputs.coupling is None:
            return {}
        xp, peak = self.xp, self.scores[0]
        top, total = xp.zeros_like(peak), xp.zeros_like(peak, dtype=xp.float32)
        for output, score in enumerate(self.scores):
            top, peak = xp.where(score > peak, float(output), top), xp.where(score > peak, score, peak)
        for score in self.scores:
            total = total + run_in_blocks(self.inputs.coupling, {"score": score, "max_score": peak})[0]
        return {"max_score": peak, "argmax": top, "sum_exp": total}

    def compute_gradients(self) -> None:
        if not self.loop_state[0]["new_round"]:
            return
        xp, settings = self.xp, self.settings[0]
        buckets = self.buckets[tree_builder.log_row(self) // settings.n_outputs]
        row_inputs, n_train = self.row_inputs | self.couple_outputs(), int(settings.n_train)
        self.derivatives = []
        self.exponent_counts = []
        for output, score in enumerate(self.scores):
            own = {"score": score, "target": self.targets[output % len(self.targets)]}
            own |= {
                "output": self.load(np.array([float(output)])),
                "parameter": self.load(self.inputs.parameters[[output]]),
            }
            results = run_in_blocks(self.inputs.program, row_inputs | own)
            results = [xp.broadcast_to(result, (self.n_rows,)) for result in results]
            self.derivatives.append([xp.take(result, self.drawn) for result in results[:2]])
            counts = np.array([count_exponents(values) for values in self.derivatives[output]])
            if settings.constant_hessian:
                counts[1] = 0  # The other kernel sets do not count constant hessians either.
            self.exponent_counts.append(counts)
            for metric, terms in enumerate(results[2:]):
                buckets[0, metric] += sum_in_buckets(terms[:n_train])
                if n_train < self.n_rows:
                    buckets[1, metric] += sum_in_buckets(terms[n_train:])

    def plant_roots(self) -> None:
        if not tree_builder.may_plant(self):
            return
        xp, derivatives = self.xp, self.derivatives[tree_builder.current_output(self)]
        counts = self.exponent_counts[tree_builder.current_output(self)]
        scales = [2.0 ** choose_shift(each) for each in counts]
        if self.settings[0].constant_hessian:
            scales[1] = 1.0
        tree_builder.plant_root(self, counts, *scales)
        self.quantised = [
            xp.round(xp.astype(values, xp.float64) * scale) for values, scale in zip(derivatives, scales, strict=True)
        ]
        self.node_of_row = xp.zeros_like(self.rows)

    def step_down(self, moves: HostArray) -> None:
        """Move the rows of the marked nodes to their children."""
        xp, nodes = self.xp, self.tree_nodes
        moving = np.flatnonzero(moves)
        splits = self.splits[tree_builder.log_row(self), moving]
        goes_left = np.arange(N_BINS) <= splits["bin"][:, None]
        goes_left[:, MISSING_BIN] = splits["missing_left"]
        goes_left = np.where(splits["categorical"][:, None], unpack_sets(splits["left_bins"]), goes_left)
        child = np.repeat(np.arange(len(nodes)), N_BINS).reshape(-1, N_BINS)
        child[moving] = nodes["left"][moving, None] + ~goes_left
        first_cell = np.zeros(len(nodes), np.int64)
        first_cell[moving] = splits["feature"].astype(np.int64) * self.n_rows
        cells = xp.take(self.load(first_cell), self.node_of_row) + self.rows
        bins = xp.astype(xp.take(xp.reshape(self.bins, (-1,)), cells), xp.int64)
        self.node_of_row = xp.take(self.load(child.ravel()), self.node_of_row * N_BINS + bins)

    def route_rows(self) -> None:
        if self.tree_state[0]["n_tasks"] and self.tree_state[0]["first_new"]:
            self.step_down(self.tree_nodes["moves_rows"] != 0)

    def build_histograms(self) -> None:
        xp, built = self.xp, self.tasks["node"][: self.tree_state[0]["n_tasks"]]
        if not len(built):
            return
        task_of_node = np.full(len(self.tree_nodes), -1)
        task_of_node[built] = np.arange(len(built))
        task = xp.take(self.load(task_of_node), xp.take(self.node_of_row, self.drawn))
        (listed,) = xp.nonzero(task >= 0)
        rows, task = xp.take(self.drawn, listed), xp.take(task, listed)
        constant_hessian = self.settings[0].constant_hessian
        values = [xp.take(each, listed) for each in self.quantised[: 1 if constant_hessian else 2]]
        offsets, n_keys = task * self.width, len(built) * self.width

        def sum_columns(some: slice) -> Array:
            columns, total = self.columns[some].tolist(), 0
            for part in spans(rows.shape[0], max(KEYS_AT_ONCE, 4 * n_keys)) if rows.shape[0] else [slice(0, 0)]:
                bins = xp.stack([xp.take(self.bins[column, :], rows[part]) for column in columns])
                if self.width < N_BINS:
                    bins = xp.minimum(bins, self.load(np.array(self.width - 1, np.uint8)))
                keys, channels = offsets[part] + xp.astype(bins, xp.int64), [each[part] for each in values]
                if len(columns) > 1:
                    keys = keys + self.load(np.arange(len(columns))[:, None] * n_keys)
                    channels = [xp.reshape(xp.broadcast_to(each, keys.shape), (-1,)) for each in channels]
                sums = sum_by_key(xp.reshape(keys, (-1,)), [None, *channels], len(columns) * n_keys)
                total = total + xp.stack([*sums, sums[0]] if constant_hessian else sums)
            return xp.reshape(total, (3, len(columns), len(built), self.width))

        # At most 512 columns at once: a running sum over all their keys then fits in int64.
        groups = list(spans(len(self.columns), min(KEYS_AT_ONCE // max(rows.shape[0], 1), 512)))
        histograms = xp.concat(self.map(sum_columns, groups), axis=1)
        self.store_histograms(histograms)

    def store_histograms(self, histograms: Array) -> None:
        """Put the tasks' histograms, as [channel, column, task, bin], in their slots."""
        for index, node in enumerate(self.current_tasks["node"]):
            self.pool[self.slot(node)] = self.xp.asarray(histograms[:, :, index, :], copy=True)

    def search_splits(self) -> None:
        settings, tree_state = self.settings[0], self.tree_state[0]
        if not tree_state["n_tasks"]:
            return
        xp, nodes, first_new = self.xp, self.tree_nodes, tree_state["first_new"]
        if first_new == 0:
            _, nodes[0]["gradient"], nodes[0]["hessian"] = to_host(xp.sum(self.pool[0][:, 0, :], axis=1))
        searched = first_new + np.flatnonzero(nodes["needs_search"][first_new:])
        for node in searched[nodes["histogram_source"][searched] == BY_SUBTRACTION]:
            parent, built = self.slot(nodes[node]["parent"]), self.slot(tree_builder.sibling(node))
            self.pool[self.slot(node)] = self.pool.pop(parent) - self.pool[built]
        usable = np.ones((len(searched), len(self.columns)), bool)
        if settings.node_features < len(self.columns):
            paths = nodes["path"][searched, None]
            usable = shuffle(paths, self.positions, len(self.columns)) < settings.node_features
        for row, node in zip(usable, searched.tolist() * bool(settings.interaction_words), strict=False):
            shared = [
                tree_builder.shared_interaction_sets(self, node, word) for word in range(settings.interaction_words)
            ]
            row &= (self.interaction_sets[self.columns] & np.array(shared, np.uint32)).any(axis=1)
        self.candidates["split_score"][searched - first_new] = -1
        for some in spans(len(searched), KEYS_AT_ONCE // (len(self.columns) * self.width)):
            histograms = xp.stack([self.pool[self.slot(node)] for node in searched[some]], axis=1)
            for kind, search in enumerate((best_thresholds, best_subsets)):
                own = np.flatnonzero(self.layout.categorical[self.columns] == kind)
                if len(own):
                    part = histograms if len(own) == len(self.columns) else xp.take(histograms, self.load(own), axis=2)
                    monotone = self.monotone[self.columns[own]]
                    splits = search(
                        part, Rules(settings, tree_state, usable[some, own], nodes[searched[some]], monotone)
                    )
                    splits["feature"] = self.columns[own[splits["feature"]]]
                    self.candidates[searched[some] - first_new, kind] = splits

    def choose_splits(self) -> None:
        tree_builder.choose_splits(self)

    def refit_leaves(self) -> None:
        settings = self.settings[0]
        if not settings.refit or self.tree_state[0]["status"] != GROWN or self.tree_state[0]["first_new"] == 0:
            return
        nodes = self.tree_nodes
        xp, output, leaf_of_node = self.xp, tree_builder.current_output(self), np.arange(len(nodes))
        for node, parent in enumerate(nodes["parent"][1:], 1):
            leaf_of_node[node] = node if nodes[parent]["is_split"] else leaf_of_node[parent]
        self.step_down(nodes["left"] != 0)
        leaf = xp.take(self.load(leaf_of_node), xp.take(self.node_of_row, self.drawn))
        residuals = xp.take(self.targets[output % len(self.targets)] - self.scores[output], self.drawn)
        parameter = float(self.inputs.parameters[output])
        level, delta = (0.5, parameter) if settings.refit == HUBER_REFIT else (parameter, 0.0)
        nodes["value"] = leaf_quantiles(
            leaf, residuals, xp.take(self.refit_weights, self.drawn), len(nodes), level, delta
        )
        tree_builder.settle_values(self)

    def update_scores(self) -> None:
        if self.tree_state[0]["status"] != GROWN:
            return
        self.step_down(self.tree_nodes["left"] != 0)
        output = tree_builder.current_output(self)
        self.scores[output] = self.scores[output] + self.xp.take(self.load(self.tree_nodes["value"]), self.node_of_row)

    def close_trees(self) -> None:
        tree_builder.close_trees(self)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        return repeater(operations)

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        xp = self.xp
        validation_rows = xp.zeros(self.n_rows - gradients.shape[0], dtype=xp.float32, device=self.bins.device)
        self.row_inputs["gradient"] = xp.concat([xp.astype(gradients, xp.float32), validation_rows])
        self.row_inputs["hessian"] = xp.concat([xp.astype(hessians, xp.float32), validation_rows])
        self.loop_state["new_round"] = 1

    def read_scores(self) -> Array:
        return self.xp.stack(self.scores)

    def read_exponent_counts(self) -> HostArray | None:
        return self.exponent_counts[tree_builder.current_output(self)] if tree_builder.may_plant(self) else None

    def write_exponent_counts(self, counts: HostArray) -> None:
        self.exponent_counts[tree_builder.current_output(self)] = counts

    def read_built_histograms(self) -> BuiltHistograms | None:
        if not len(self.current_tasks):
            return None
        n_channels = 2 if self.inputs.settings.constant_hessian else 3
        histograms = [self.buffers().histogram(node)[:, :n_channels] for node in self.current_tasks["node"]]
        return BuiltHistograms(self.columns, np.stack(histograms))

    def write_built_histograms(self, sums: HostArray) -> None:
        channels = [0, 1, 0] if self.inputs.settings.constant_hessian else [0, 1, 2]  # The count serves as hessian.
        codes = [*range(self.width - 1), MISSING_BIN]
        self.store_histograms(self.load(sums[..., codes].transpose(2, 1, 0, 3)[channels]))

    def buffers(self) -> Buffers:
        return PortableBuffers(self)
