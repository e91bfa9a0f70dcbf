"""From a user's parameters to the settings and buffer sizes of a fit.

The kernels allocate everything before the first round, so the plan has to bound three things:

- The tree: its depth, its leaves, and the room for its nodes.
- The wave: the nodes of a tree that are expanded together. Its width is the most that it may have.
- The pool: a ring of histogram slots for each tree, in which node i has slot i % n_histogram_slots. While a node's
  histogram is still there, only its smaller child is summed from rows, and the other is found by subtraction.

The sizes of waves and pools decide speed and memory. They never change a tree.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.tables import MAX_ROWS
from gpuboost.data.targets import Targets
from gpuboost.engine.constraints import interaction_sets_by_feature, monotone_directions
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cells import CellLayout, lay_out_cells
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, FEWEST_SLOTS, Limits
from gpuboost.kernels.records import HUBER_REFIT, NO_REFIT, QUANTILE_REFIT, Node, Settings, Split
from gpuboost.kernels.training_inputs import margin_of_draws
from gpuboost.losses import Loss
from gpuboost.model.model import MULTILABEL

# Sorting L levels by noise gains about (2/π)(L − 1) times what one split on noise does, so many levels would
# win over real signal. With several classes the noise is misjudged, and a penalty was measured to do harm.
CATEGORY_PENALTY = 0.5
LARGEST_PENALTY = 1e100  # It is beyond any sum, and its square is still finite.
REFITS = {None: NO_REFIT, "quantile": QUANTILE_REFIT, "huber": HUBER_REFIT}
LARGEST_INT32 = 2**31 - 1

N_HASHES = 2**32
POISSON_TERMS = 24  # At a rate of at most 1, the rest of the series is far too small to move a limit.
MOST_DRAWS_OF_A_ROW = 12  # More have a probability below 1 / N_HASHES.

DEEPEST_FULL_TREE = 31  # Such a tree already has more leaves than a fit can have rows.
ROOM_FOR_SPECULATION = 4  # the nodes that there is room for, for each one that a tree under a leaf budget keeps

NODE_BYTES = Node.struct.itemsize + Split.struct.itemsize  # in the log
BYTES_PER_CELL = 3 * 8  # a count, a gradient and a hessian, as int64
BYTES_PER_SCORE = 8
SLOTS_FOR_SIX_LEVELS = 48  # what a full tree of depth 6 needs, and may have however few the rows are
SMALL_POOL_CELLS = 1 << 20  # So many sparse cells may be kept however few the entries are.
MOST_SLOTS_PER_LEAF = 4  # twice the nodes of the finished tree

DEEPEST_TREE_IN_ONE_STEP = 16
WAVES_IN_A_PARTIAL_STEP = 8
MOST_LOGGED_ROUNDS = 256
METRIC_SUM_BYTES = 2 * 8 * N_BUCKETS  # int64 buckets, for the training and the validation rows
MOST_LOG_BYTES = 1 << 25  # To hold one whole round, the log may outgrow a kernel set's `log_bytes` up to this.


@dataclass(frozen=True)
class Plan:
    """What the kernels and the grower are told of a fit. `TrainingInputs` describes the fields that it shares."""

    settings: Settings
    cells: CellLayout
    monotone: HostArray
    interaction_sets: HostArray
    draw_limits: HostArray
    keeps_parents: bool
    log_rounds: int
    log_trees: int
    waves_per_cycle: int  # the waves in the cycle that the grower records and replays


class TreeBounds(NamedTuple):
    """The largest tree that the parameters and the rows allow."""

    max_depth: int
    max_leaves: int
    max_splits: int  # the leaf budget, in splits; 0 if there is none, or if the other bounds are tighter

    @property
    def has_leaf_budget(self) -> bool:
        return self.max_splits > 0


class BufferSizes(NamedTuple):
    """`Settings` and `TrainingInputs` describe these."""

    node_capacity: int
    n_tree_slots: int
    n_histogram_slots: int
    wave_width: int
    keeps_parents: bool


def draw_limits(subsample: float, bootstrap: bool) -> HostArray:
    """The 32-bit hashes from which a row is drawn at least once, twice and so on. Empty if rows are not sampled."""
    rate = Fraction(subsample)
    if bootstrap:
        # A row's draws follow a Poisson law. A library's exp could move a limit, so its series is summed in fractions.
        series = np.cumsum([rate**count / math.factorial(count) for count in range(POISSON_TERMS)])
        cumulative_probabilities = list(series[:MOST_DRAWS_OF_A_ROW] / series[-1])
    elif rate < 1:
        cumulative_probabilities = [1 - rate]
    else:
        cumulative_probabilities = []
    limits = [min(round(probability * N_HASHES), N_HASHES - 1) for probability in cumulative_probabilities]
    return np.array(limits, np.int64)


def plan_draws(parameters: Parameters, settings: Settings) -> HostArray:
    """The `draw_limits` of a fit. Only a sample can leave rows out, so missing targets need one, even of all rows."""
    limits = draw_limits(parameters.subsample, parameters.bootstrap)
    if settings.has_missing_targets and len(limits) == 0:
        return np.zeros(1, np.int64)
    return limits


def count_distinct_rows(parameters: Parameters, n_rows: int) -> int:
    """The most rows that a sample has. A bootstrap leaves out over a third, which saves a deep tree that much room."""
    if not parameters.bootstrap:
        return n_rows
    chance_of_a_draw = -math.expm1(-parameters.subsample)
    return min(math.ceil(chance_of_a_draw * n_rows) + margin_of_draws(n_rows), n_rows)


def tree_bounds(parameters: Parameters, n_rows: int) -> TreeBounds:
    most_draws = 2 * n_rows if parameters.bootstrap else n_rows
    leaves_by_draws = max(most_draws // parameters.min_samples_leaf, 2)
    # A row's draws stay together. The 1 leaves room for a split even with one row.
    leaves_by_rows = count_distinct_rows(parameters, n_rows) + 1
    max_leaves = min(leaves_by_draws, leaves_by_rows, 2**DEEPEST_FULL_TREE)
    if parameters.max_depth is not None:
        max_leaves = min(max_leaves, 2 ** min(parameters.max_depth, DEEPEST_FULL_TREE))

    max_splits = 0
    if parameters.max_leaf_nodes is not None and parameters.max_leaf_nodes < max_leaves:
        max_leaves = parameters.max_leaf_nodes
        max_splits = max_leaves - 1

    max_depth = max_leaves - 1  # In the deepest tree, each split has a leaf as one of its children.
    if parameters.max_depth is not None:
        max_depth = min(max_depth, parameters.max_depth)
    return TreeBounds(max_depth, max_leaves, max_splits)


def is_constrained(parameters: Parameters, monotone: HostArray) -> bool:
    """Whether leaves may take other than Newton steps in a way that changes which split is best."""
    return parameters.l1_regularization > 0 or bool(monotone.any())


def has_constant_hessian(loss: Loss, targets: Targets) -> bool:
    return loss.constant_hessian and targets.weight is None


def allows_large_trees(parameters: Parameters) -> bool:
    """Whether a tree could have more nodes than 16 bits can number.

    Kernels are compiled for the answer, so it does not depend on the rows at hand.
    """
    bounds = tree_bounds(parameters, MAX_ROWS)
    most_nodes = 2 * bounds.max_leaves
    if bounds.has_leaf_budget:
        most_nodes *= ROOM_FOR_SPECULATION
    return most_nodes > 2**16


def count_node_capacity(bounds: TreeBounds, wave_width: int) -> int:
    """The room for one tree's nodes: the root, and two for each expansion.

    Under a leaf budget, only the first node of a wave is sure to be in the best-first tree. Expanding the others is
    speculation, and needs room for nodes that pruning will drop.
    """
    n_expansions = bounds.max_leaves - 1
    if bounds.has_leaf_budget and wave_width > 1:
        n_expansions *= ROOM_FOR_SPECULATION
    return 1 + 2 * n_expansions


def count_useful_slots(bounds: TreeBounds, node_capacity: int, grows_by_levels: bool) -> int:
    """The histogram slots that one tree would have if memory were free."""
    if grows_by_levels:
        # Only a level and its parents are needed at once. The leaves need no histograms, so the widest such pair is
        # the two levels above them, with a half and a quarter as many nodes.
        return max(3 * bounds.max_leaves // 4, 2)
    slots_for_all_nodes = node_capacity + 1  # This is even, as children come in pairs.
    return min(slots_for_all_nodes, MOST_SLOTS_PER_LEAF * bounds.max_leaves)


def count_affordable_slots(limits: Limits, cells: CellLayout, n_tree_features: int) -> int:
    """The histogram slots that fit in the pool's bytes, for all trees together."""
    slot_bytes = (cells.n_sparse_cells + cells.count_dense_cells(n_tree_features)) * BYTES_PER_CELL
    return max(limits.pool_bytes // slot_bytes, FEWEST_SLOTS)


def count_worthwhile_slots(limits: Limits, cells: CellLayout, n_rows: int) -> int:
    """A node with few rows or entries is summed again faster than its histogram is fetched from a large pool."""
    slots_by_rows = max(n_rows // limits.rows_per_histogram_slot, SLOTS_FOR_SIX_LEVELS)
    pool_cells = max(cells.n_entries * limits.pool_cells_per_entry, SMALL_POOL_CELLS)
    slots_by_entries = max(pool_cells // cells.n_sparse_cells, FEWEST_SLOTS)
    return min(slots_by_rows, slots_by_entries)


def count_tree_slots(limits: Limits, n_outputs: int, n_trees_in_pool: int) -> int:
    """How many of a round's trees grow side by side, if the pool has all useful slots for `n_trees_in_pool` trees.

    The trees are spread evenly over the fewest turns: 35 trees, at most 32 at once, need 18 tree slots and not 32.
    """
    most_tree_slots = max(min(n_trees_in_pool, limits.tree_slots), 1)
    n_turns = divide_rounding_up(n_outputs, most_tree_slots)
    return divide_rounding_up(n_outputs, n_turns)


def size_buffers(bounds: TreeBounds, limits: Limits, cells: CellLayout, n_rows: int, settings: Settings) -> BufferSizes:
    """Size the pool for the waves that the kernel set would like, and then narrow the waves to suit that pool."""
    widest_wave = min(limits.speculation, bounds.max_splits) if bounds.has_leaf_budget else limits.wave_width
    node_capacity = count_node_capacity(bounds, widest_wave)

    # If the depth alone bounds the tree and its last level of splits fits in a wave, each wave is one whole level.
    last_level_splits = bounds.max_leaves // 2
    is_bound_by_depth = not bounds.has_leaf_budget and bounds.max_leaves == 2**bounds.max_depth
    grows_by_levels = is_bound_by_depth and last_level_splits <= widest_wave

    useful_slots = count_useful_slots(bounds, node_capacity, grows_by_levels)
    affordable_slots = count_affordable_slots(limits, cells, settings.tree_features)
    n_histogram_slots = min(useful_slots, affordable_slots, count_worthwhile_slots(limits, cells, n_rows))
    n_tree_slots = count_tree_slots(limits, settings.n_outputs, affordable_slots // useful_slots)

    if n_histogram_slots < useful_slots:
        # The ring wraps. A wave's children take half of it, so that the last wave's, their likely parents, stay.
        wave_width = min(widest_wave, n_histogram_slots // 4)
        keeps_parents = False
    elif grows_by_levels:
        # The children of this widest wave are leaves, and take no slots.
        wave_width = last_level_splits
        keeps_parents = True
    else:
        # Each of a wave's children needs a slot of its own.
        wave_width = min(widest_wave, n_histogram_slots // 2)
        keeps_parents = n_histogram_slots > node_capacity
    return BufferSizes(node_capacity, n_tree_slots, n_histogram_slots, wave_width, keeps_parents)


def size_log(
    limits: Limits, n_rows: int, settings: Settings, sums_per_tree: int = 0, n_logged_rows: int = 0
) -> tuple[int, int]:
    """The rounds and the trees that can wait on the device before the host has to read them.

    Each tree has room for the most nodes that it could get. So with many outputs the log may hold only a part of a
    round, which is some whole turns of the tree slots.
    """
    n_outputs = settings.n_outputs
    tree_bytes = settings.node_capacity * NODE_BYTES
    round_bytes = n_outputs * (tree_bytes + n_logged_rows * BYTES_PER_SCORE)
    if round_bytes <= MOST_LOG_BYTES:
        round_bytes += n_outputs * sums_per_tree * METRIC_SUM_BYTES
        n_rounds = min(limits.log_bytes // round_bytes, limits.burst_rows // n_rows, MOST_LOGGED_ROUNDS)
        n_rounds = max(n_rounds, 1)
        return n_rounds, n_rounds * n_outputs
    n_turns = max(MOST_LOG_BYTES // (settings.n_tree_slots * tree_bytes), 1)
    return 1, min(n_turns * settings.n_tree_slots, n_outputs)


def count_waves_per_cycle(bounds: TreeBounds) -> int:
    """A wave for each level if that is likely to finish a tree. Other trees take several shorter cycles."""
    if bounds.max_depth <= DEEPEST_TREE_IN_ONE_STEP and not bounds.has_leaf_budget:
        return bounds.max_depth
    return min(bounds.max_depth, WAVES_IN_A_PARTIAL_STEP)


def scaled(value: float, shift: int) -> float:
    """A penalty or a bound times 2**shift, kept finite."""
    with np.errstate(over="ignore"):
        return min(float(np.ldexp(float(value), shift)), LARGEST_PENALTY)


def describe_data(settings: Settings, data: TrainingData) -> None:
    """Fill in what the data and the loss decide."""
    settings.n_rows = data.targets.n_rows
    settings.n_train = data.n_train
    settings.n_features = data.n_features
    settings.n_categorical = int(data.schema.categorical.sum())
    settings.n_outputs = data.loss.n_outputs
    has_target_for_each_output = data.targets.target.ndim == 2 or data.held_errors is not None
    settings.n_targets = data.loss.n_outputs if has_target_for_each_output else 1
    settings.has_missing_targets = data.has_missing_targets
    settings.constant_hessian = has_constant_hessian(data.loss, data.targets)
    settings.n_free_outputs = int(data.loss.prediction_link().has_spread)
    settings.refit = REFITS[data.loss.refits]


def set_regularization(settings: Settings, data: TrainingData, parameters: Parameters) -> None:
    """Fill in the penalties and bounds, in the units of the scaled targets and weights."""
    hessian_unit = data.loss.hessian_unit(data.targets_of(TRAIN), data.weight_shift)
    hessian_shift = data.weight_shift + hessian_unit
    # Logarithms and log-odds have no unit. So if their hessians are tiny, the gradients and the gains are as tiny.
    gradient_unit = hessian_unit if data.loss.has_unknown_scale and data.loss.link != "identity" else 0
    max_step = math.inf if parameters.max_delta_step is None else parameters.max_delta_step
    settings.learning_rate = parameters.learning_rate
    settings.l2 = scaled(parameters.l2_regularization, hessian_shift)
    settings.l1 = scaled(parameters.l1_regularization, data.gradient_shift + gradient_unit)
    settings.min_gain = scaled(parameters.min_split_gain, data.gain_shift + gradient_unit)
    settings.min_child_weight = scaled(parameters.min_child_weight, hessian_shift)
    settings.min_samples_leaf = min(parameters.min_samples_leaf, LARGEST_INT32)
    settings.min_samples_group = parameters.min_samples_group
    settings.max_step = scaled(max_step, data.target_shift)
    settings.lowest_step = -math.inf
    settings.highest_step = math.inf
    settings.category_smoothing = scaled(parameters.category_smoothing, 0)
    link = data.loss.prediction_link()
    is_each_tree_alone = data.loss.n_outputs == 1 or data.objective.task == MULTILABEL or link.has_spread
    if is_each_tree_alone and parameters.category_smoothing > 0:
        settings.category_penalty = CATEGORY_PENALTY


def set_sampling(settings: Settings, parameters: Parameters) -> None:
    """Fill in how rows, features, splits and depths are drawn, after `describe_data`."""
    settings.seed = parameters.random_state
    settings.n_draw_limits = len(plan_draws(parameters, settings))
    settings.n_samples = settings.n_outputs if settings.has_missing_targets else 1
    settings.trees_per_draw = settings.n_outputs
    settings.tree_features = max(round(parameters.max_features_per_tree * settings.n_features), 1)
    settings.node_features = max(round(parameters.max_features * settings.tree_features), 1)
    settings.random_node_limit = round(parameters.random_splits * N_HASHES)
    settings.depth_spread = parameters.depth_spread


def plan_cells(data: TrainingData, settings: Settings) -> CellLayout:
    """One child of any split lacks the feature's common bin, so a sparse feature needs the entries for a leaf."""
    entry_counts = data.kernels.count_entries(data.binned)
    if data.binned.layout.is_sparse.any():
        entry_counts = data.communicator.allreduce(entry_counts)
    most_draws_of_a_row = max(settings.n_draw_limits, 1)
    fewest_entries = divide_rounding_up(settings.min_samples_leaf, most_draws_of_a_row)
    return lay_out_cells(data.binned.layout, entry_counts, fewest_entries)


def limits_of(data: TrainingData) -> Limits:
    """Workers must grow the same nodes in the same order, whatever their kernel sets and their shares of the rows."""
    return DISTRIBUTED_LIMITS if data.communicator.size > 1 else data.kernels.limits


def make_plan(
    data: TrainingData, parameters: Parameters, n_folds: int, sums_per_tree: int = 0, n_logged_rows: int = 0
) -> Plan:
    """`n_folds` is the number of models that grow at the same time, and share the bytes for histograms.

    `sums_per_tree` counts the metrics' sums that the log holds for each output apart.
    `n_logged_rows` counts all workers' rows whose scores are logged after each round.
    """
    is_distributed = data.communicator.size > 1
    limits = limits_of(data)
    limits = limits._replace(pool_bytes=limits.pool_bytes // n_folds)
    n_rows_of_all_workers = data.communicator.total_count(data.n_train)

    settings = Settings.zeros()
    describe_data(settings, data)
    set_regularization(settings, data, parameters)
    set_sampling(settings, parameters)

    monotone = monotone_directions(parameters.monotonic_cst, data.schema)
    interaction_sets = interaction_sets_by_feature(parameters.interaction_cst, data.schema)
    settings.constrained = is_constrained(parameters, monotone)
    settings.interaction_words = interaction_sets.shape[1]

    bounds = tree_bounds(parameters, n_rows_of_all_workers)
    cells = plan_cells(data, settings)
    sizes = size_buffers(bounds, limits, cells, n_rows_of_all_workers, settings)
    settings.max_depth = bounds.max_depth
    settings.given_depth = bounds.max_depth if parameters.max_depth is None else parameters.max_depth
    settings.max_splits = bounds.max_splits
    settings.node_capacity = sizes.node_capacity
    settings.n_tree_slots = sizes.n_tree_slots
    settings.n_histogram_slots = sizes.n_histogram_slots
    settings.wave_width = sizes.wave_width
    log_rounds, log_trees = size_log(limits, n_rows_of_all_workers, settings, sums_per_tree, n_logged_rows)

    return Plan(
        settings=settings,
        cells=cells,
        monotone=monotone,
        interaction_sets=interaction_sets,
        draw_limits=plan_draws(parameters, settings),
        # The kernels take this to mean that a wave sums at most half of their rows. But the child that is smaller over
        # all workers may have most of one worker's rows.
        keeps_parents=sizes.keeps_parents and not is_distributed,
        log_rounds=log_rounds,
        log_trees=log_trees,
        waves_per_cycle=count_waves_per_cycle(bounds),
    )
