"""What a forest changes in the plan of a fit.

A forest's trees do not depend on each other. So a device with several tree slots grows several trees for each output in
one round, and the kernels take each of them for the tree of an output of its own. Those replicas of the outputs follow
one another, so a tree has the same number however many there are, and all its draws go by that number.

A CPU has one tree slot. Its threads each grow trees of their own, in a workspace of their own, since the tiny nodes of
a deep tree would leave a team waiting most of the time.
"""

from collections.abc import Callable
from dataclasses import replace

from gpuboost.data.targets import Targets
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.plan import (
    NODE_BYTES,
    Plan,
    count_affordable_slots,
    count_tree_slots,
    limits_of,
    make_plan,
    size_log,
)
from gpuboost.engine.scaling import exponent_of
from gpuboost.engine.training_data import TrainingData
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.protocol import Limits
from gpuboost.kernels.records import Settings

MOST_GROWING_BYTES = 1 << 30  # for the nodes and the rows of the trees that grow side by side
GROWING_BYTES_PER_THREAD = 1 << 29  # the same on a CPU. The threads form teams if a tree needs more.
BYTES_PER_ENTRY = 8  # of a sparse feature, in a workspace's two indexes
BYTES_PER_ROW = 36  # of one such tree: its derivatives, draws, row lists, nodes' numbers and out-of-bag sums
# On a GPU every wave goes through all rows, and has a quarter as many nodes as the tree has histograms. So more trees
# get room only while each keeps this many.
WANTED_HISTOGRAM_SLOTS = 2048

# Weighted gradients and hessians are rounded apart, so even equal targets give ratios that differ by about 2**−23.
NOISE_SHARE = 2.0**-40
# Boosting's penalty goes by the root's noise, and a deep node has far less. Classes were measured to gain nothing.
CATEGORY_PENALTY_SHARE = 0.1
EXACT_BITS = 52  # Sums of whole numbers stay exact in float64 while they are below twice 2 to this power.


def count_tree_bytes(settings: Settings) -> int:
    return settings.node_capacity * NODE_BYTES + settings.n_rows * BYTES_PER_ROW


def count_averagers(data: TrainingData, parameters: Parameters) -> int:
    """The workspaces that grow a forest's trees at the same time."""
    n_threads = data.kernels.most_workspaces
    if n_threads == 1 or data.communicator.size > 1:
        return 1
    plan = make_plan(data, parameters, n_folds=1)
    settings = plan.settings
    further_outputs_bytes = (settings.n_outputs - 1) * settings.n_rows * BYTES_PER_ROW
    workspace_bytes = count_tree_bytes(settings) + further_outputs_bytes + plan.cells.n_entries * BYTES_PER_ENTRY
    team_size = divide_rounding_up(workspace_bytes, GROWING_BYTES_PER_THREAD)
    return max(min(n_threads // team_size, parameters.n_estimators), 1)


def count_growing_trees(plan: Plan, limits: Limits) -> int:
    """The most trees that can grow side by side, given the plan for one tree for each output."""
    settings = plan.settings
    affordable_slots = count_affordable_slots(limits, plan.cells, settings.tree_features)
    trees_in_pool = affordable_slots // min(settings.n_histogram_slots, WANTED_HISTOGRAM_SLOTS)
    return max(min(limits.tree_slots, trees_in_pool, MOST_GROWING_BYTES // count_tree_bytes(settings)), 1)


def plan_side_by_side(data: TrainingData, parameters: Parameters, n_averagers: int) -> Plan:
    limits = limits_of(data)
    # Trees that grow at once share the bytes for histograms, as folds would.
    plan = make_plan(data, parameters, n_folds=n_averagers)
    n_growing = count_growing_trees(plan, limits)
    if n_growing > 1:
        plan = make_plan(data, parameters, n_folds=n_growing)

    # The trees are spread evenly over the fewest rounds, so that few are grown only to fill the last.
    n_outputs = data.loss.n_outputs
    n_rounds = divide_rounding_up(parameters.n_estimators, max(n_growing // n_outputs, 1))
    n_replicas = divide_rounding_up(parameters.n_estimators, n_rounds)
    settings = plan.settings
    settings.n_outputs = n_replicas * n_outputs
    settings.n_tree_slots = count_tree_slots(limits, settings.n_outputs, n_growing)
    if n_replicas > 1 and settings.n_draw_limits:
        settings.n_samples = settings.n_outputs
    log_rounds, log_trees = size_log(limits, data.communicator.total_count(data.n_train), settings)
    return replace(plan, log_rounds=log_rounds, log_trees=log_trees)


def share_of_variance(rows: Targets) -> float:
    """In the mean square of these targets. The kernels take that for the noise, as boosting's gradients are centred."""
    mean = rows.mean(rows.target)
    mean_square = rows.mean(rows.target * rows.target)
    return max(1 - mean * mean / mean_square, 0.0) if mean_square > 0 else 0.0


def make_forest_plan(
    data: TrainingData, parameters: Parameters, values_of: Callable[[int], Targets], n_averagers: int
) -> Plan:
    """`values_of` gives an output's rows, with the values that its leaves average as their targets."""
    values_by_output = map(values_of, range(data.loss.n_outputs))
    own_ranges = [(rows.target.min(), rows.target.max()) for rows in values_by_output if rows.n_rows]
    ranges = [each for of_worker in data.communicator.allgather(own_ranges) for each in of_worker]

    plan = plan_side_by_side(data, parameters, n_averagers)
    settings = plan.settings
    settings.lowest_step = min(lowest for lowest, _ in ranges)
    settings.highest_step = max(highest for _, highest in ranges)
    settings.is_forest = True
    # Without weights or constraints, equal targets score exactly 0, so even the least gain is real.
    settings.noise_share = NOISE_SHARE if settings.constrained or not settings.constant_hessian else 0.0
    is_regression = data.objective.task == "regression"
    settings.category_penalty *= CATEGORY_PENALTY_SHARE * share_of_variance(values_of(0)) if is_regression else 0.0
    largest_sum = max(-settings.lowest_step, settings.highest_step, 1.0) * parameters.n_estimators
    settings.out_of_bag_scale = 2.0 ** (EXACT_BITS - exponent_of(largest_sum))
    return plan
