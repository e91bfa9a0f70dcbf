"""From a user's parameters to the settings and buffer sizes of a fit."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.tables import MAX_ROWS
from gpuboost.engine.constraints import interaction_sets_by_feature, monotone_directions
from gpuboost.engine.problem import Binning, Problem
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, Limits
from gpuboost.kernels.records import HUBER_REFIT, N_BINS, NO_REFIT, QUANTILE_REFIT, Node, Settings, Split

FEWEST_SLOTS = 48  # enough for six levels
MOST_LOGGED_ROUNDS = 256
# Sorting L levels by noise gains about (2/π)(L − 1) times what one split on noise does, so many levels would
# win over real signal. With several classes the noise is misjudged, and a penalty was measured to do harm.
CATEGORY_PENALTY = 0.5
ROOM_FOR_SPECULATION = 4  # nodes for each one that a tree under a leaf budget keeps
LARGEST_PENALTY = 1e100  # beyond any sum, and its square is finite


@dataclass(frozen=True)
class Parameters:
    """Checked, with nothing left automatic."""

    n_estimators: int = 100
    learning_rate: float = 0.1
    max_depth: int | None = 6
    max_leaf_nodes: int | None = None
    min_samples_leaf: int = 20
    l2_regularization: float = 1.0
    l1_regularization: float = 0.0
    min_split_gain: float = 0.0
    min_child_weight: float = 0.0
    max_delta_step: float | None = None
    subsample: float = 1.0
    bootstrap: bool = False
    max_features: float = 1.0
    max_features_per_tree: float = 1.0
    category_smoothing: float = 10.0
    init: str | None = None
    monotonic_cst: Any = None
    interaction_cst: Any = None
    max_bins: int = 255
    random_state: int = 0

    @property
    def binning(self) -> Binning:
        return Binning(self.max_bins, self.category_smoothing, self.random_state)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    monotone: HostArray
    interaction_sets: HostArray
    keeps_parents: bool
    log_rounds: int
    waves_per_step: int


def draw_limits(subsample: float, bootstrap: bool) -> HostArray:
    """The 32-bit hashes from which a row is drawn at least once, twice and so on."""
    rate = Fraction(subsample)
    if bootstrap:  # Poisson counts, in rational arithmetic since a library's exp could move a limit
        terms = np.cumsum([rate**count / math.factorial(count) for count in range(24)])
        at_most = list(terms[:-1] / terms[-1])
    else:
        at_most = [1 - rate] if rate < 1 else []
    return np.array([min(round(share * 2**32), 2**32 - 1) for share in at_most[:12]], np.int64)


def scaled(value: float, shift: int) -> float:
    with np.errstate(over="ignore"):
        return min(float(np.ldexp(float(value), shift)), LARGEST_PENALTY)


def tree_bounds(parameters: Parameters, n_rows: int) -> tuple[int, int, int]:
    """The most levels and leaves that a tree can have, and its budget of splits if that can bind, else 0."""
    by_rows = max(n_rows * (1 + parameters.bootstrap) // parameters.min_samples_leaf, 2)
    leaves = min(by_rows, n_rows + 1, 2 ** min(parameters.max_depth or 31, 31))
    budget = parameters.max_leaf_nodes
    max_splits = budget - 1 if budget is not None and budget < leaves else 0
    leaves = max_splits + 1 if max_splits else leaves
    return min(parameters.max_depth or leaves, leaves - 1), leaves, max_splits


def allows_large_trees(parameters: Parameters) -> bool:
    """Whether a tree could have more nodes than 16 bits can number.

    Kernels are compiled for the answer, so it does not depend on the rows at hand.
    """
    _, leaves, max_splits = tree_bounds(parameters, MAX_ROWS)
    return 2 * leaves * (ROOM_FOR_SPECULATION if max_splits else 1) > 2**16


def size_pool(limits: Limits, shape: tuple[int, int], n_outputs: int, slots: int) -> tuple[int, int]:
    """The lanes and each one's slots, given the rows and columns of a tree and the slots that it could use."""
    slot_bytes = -(-shape[1] // 32) * 32 * N_BINS * 24
    available = max(limits.pool_bytes // slot_bytes, 4)
    most_lanes = max(min(available // slots, limits.tree_slots), 1)
    n_tree_slots = -(-n_outputs // -(-n_outputs // most_lanes))  # as few as need no more turns
    return n_tree_slots, min(slots, available, max(shape[0] // limits.rows_per_slot, FEWEST_SLOTS))


def make_plan(problem: Problem, parameters: Parameters) -> Plan:
    # Communicator must grow the same nodes in the same order, whatever their kernel sets and their shares of the rows.
    limits = DISTRIBUTED_LIMITS if problem.communicator.size > 1 else problem.kernels.limits
    n_outputs, all_rows = problem.loss.n_outputs, problem.communicator.total_count(problem.n_train)
    depth, leaves, max_splits = tree_bounds(parameters, all_rows)
    width = min(limits.speculation, max_splits) if max_splits else limits.wave_width
    # Speculation gets room for three surplus expansions for each kept one. A wave of one needs none, since
    # the first waiting node is always kept.
    capacity = 1 + 2 * (leaves - 1) * (ROOM_FOR_SPECULATION if max_splits and width > 1 else 1)
    full_levels = not max_splits and leaves == 2**depth and leaves // 2 <= width
    tree_features = max(round(parameters.max_features_per_tree * problem.n_features), 1)
    wanted = max(3 * leaves // 4, 2) if full_levels else min(capacity + 1, 4 * leaves)  # two levels, or all
    n_tree_slots, n_histogram_slots = size_pool(limits, (all_rows, tree_features), n_outputs, wanted)
    keeps_parents = n_histogram_slots == wanted and (full_levels or n_histogram_slots > capacity)
    width = min(
        width, n_histogram_slots // (2 if n_histogram_slots == wanted else 4)
    )  # in a short pool, so that the newest parents stay
    if full_levels and keeps_parents:
        width = leaves // 2  # the last level needs no slots

    monotone = monotone_directions(parameters.monotonic_cst, problem.schema)
    interaction_sets = interaction_sets_by_feature(parameters.interaction_cst, problem.schema)
    hessian_shift = problem.weight_shift + problem.loss.hessian_unit(problem.rows_of(0), problem.weight_shift)

    settings = Settings.zeros()
    settings.learning_rate = parameters.learning_rate
    settings.l2 = scaled(parameters.l2_regularization, hessian_shift)
    settings.l1 = scaled(parameters.l1_regularization, problem.gradient_shift)
    settings.min_gain = scaled(parameters.min_split_gain, problem.gain_shift)
    settings.min_child_weight = scaled(parameters.min_child_weight, hessian_shift)
    settings.max_step = scaled(parameters.max_delta_step or math.inf, problem.target_shift)
    settings.category_smoothing = scaled(parameters.category_smoothing, 0)
    settings.category_penalty = CATEGORY_PENALTY if n_outputs == 1 and parameters.category_smoothing else 0.0
    settings.seed = parameters.random_state
    settings.n_rows = len(problem.target)
    settings.n_train = problem.n_train
    settings.n_features = problem.n_features
    settings.n_categorical = int(problem.categorical.sum())
    settings.n_outputs = n_outputs
    settings.tree_features = tree_features
    settings.node_features = max(round(parameters.max_features * tree_features), 1)
    settings.n_draw_limits = len(draw_limits(parameters.subsample, parameters.bootstrap))
    settings.max_depth = depth
    settings.max_splits = max_splits
    settings.min_samples_leaf = min(parameters.min_samples_leaf, 2**31 - 1)
    settings.constant_hessian = problem.loss.constant_hessian and problem.weight is None
    settings.n_targets = n_outputs if problem.target.ndim == 2 else 1
    settings.refit = {None: NO_REFIT, "quantile": QUANTILE_REFIT, "huber": HUBER_REFIT}[problem.loss.refits]
    settings.constrained = parameters.l1_regularization > 0 or bool(monotone.any())
    settings.interaction_words = interaction_sets.shape[1]
    settings.n_tree_slots = n_tree_slots
    settings.node_capacity = capacity
    settings.wave_width = width
    settings.n_histogram_slots = n_histogram_slots
    round_bytes = n_outputs * capacity * (Node.struct.itemsize + Split.struct.itemsize)
    log_rounds = min(max(limits.log_bytes // round_bytes, 1), MOST_LOGGED_ROUNDS)
    return Plan(
        settings,
        monotone,
        interaction_sets,
        keeps_parents and problem.communicator.size == 1,
        log_rounds,
        depth if depth <= 16 and not max_splits else min(depth, 8),
    )
