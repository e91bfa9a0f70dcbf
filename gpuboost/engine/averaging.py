"""Growing a forest, whose trees are fitted to the targets themselves, each on its own sample, and are averaged.

It is the boosting loop, with a loss that reads no score and a learning rate of 1. `forest_plan.py` says how several
trees come to grow at once. In the end each leaf is divided by the number of trees, so the model is the usual sum.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.booster import Booster
from gpuboost.engine.covers import LARGEST_EXPONENT
from gpuboost.engine.forest_plan import count_averagers, make_forest_plan
from gpuboost.engine.forest_size import SizeGuard
from gpuboost.engine.grower import GrownRounds
from gpuboost.engine.loop import boost
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.plan import Plan
from gpuboost.engine.progress import Progress
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.exact.program import Program
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.losses.averaging import AveragedLoss
from gpuboost.model.forest import Forest


class RoundCounter(Monitor):
    """A forest has no metrics, and ends only with its last round."""

    def review(self, values: HostArray) -> None:
        self.n_done += 1
        self.progress.count_round()


class Averager(Booster):
    """Grows some of a forest's trees. Each of its rounds has `n_replicas` trees for each output."""

    has_own_threads = True

    def __init__(self, data: TrainingData, parameters: Parameters, first_round: int, n_averagers: int) -> None:
        """Other averagers grow the rounds before `first_round`. All of them run at once, on threads of their own."""
        self.n_estimators = parameters.n_estimators
        self.first_round = first_round
        self.n_averagers = n_averagers
        super().__init__(data, parameters, metrics=[])

    def averaged_values(self, output: int) -> Targets:
        """An output's rows, with the scaled values that its leaves average."""
        data = self.data
        assert isinstance(data.loss, AveragedLoss)
        return data.loss.averaged_values(data.targets_of(TRAIN), output, self.loss_parameters[output])

    def make_plan(self, parameters: Parameters, n_folds: int) -> Plan:
        plan = make_forest_plan(self.data, parameters, self.averaged_values, self.n_averagers)
        self.n_replicas = plan.settings.n_outputs // self.data.loss.n_outputs
        self.out_of_bag_scale = plan.settings.out_of_bag_scale
        return plan

    def make_queue(self, inputs: TrainingInputs) -> None:
        """A queue would copy the whole log several times a second, and that of deep trees is too large for this."""

    def training_inputs(self, parameters: Parameters, plan: Plan, program: Program) -> TrainingInputs:
        return replace(
            super().training_inputs(parameters, plan, program),
            parameters=np.tile(self.loss_parameters, self.n_replicas),
            scores=np.zeros((plan.settings.n_outputs, 1)),
            first_tree=self.first_round * plan.settings.n_outputs,
            n_workspaces=self.n_averagers,
            n_forest_trees=self.n_estimators * self.data.loss.n_outputs,
        )

    def in_users_units(self, finished_trees: GrownRounds) -> Forest:
        """Every hessian is its row's weight, so a node's sum of them is its cover, and needs no walk of the rows."""
        if self.data.targets.weight is None:
            return super().in_users_units(finished_trees)
        covers = np.ldexp(finished_trees.nodes["weight"], min(-self.data.weight_shift, LARGEST_EXPONENT))
        return replace(super().in_users_units(finished_trees), weight_sums=covers)

    def fill_empty_trees(self, forest: Forest) -> None:
        """A sample of a few rows may have none. Its tree then predicts the mean of all."""
        roots = forest.starts[:-1]
        is_empty = forest.nodes["count"][roots] == 0
        if is_empty.any():
            values_by_output = map(self.averaged_values, range(forest.n_outputs))
            means = np.ldexp([rows.mean(rows.target) for rows in values_by_output], -self.data.target_shift)
            forest.nodes["value"][roots[is_empty]] = means[forest.output_of_tree[is_empty]]

    def add_out_of_bag(self, sums: HostArray, counts: HostArray) -> None:
        """Add to each [output, row] the leaves of the trees that have left the row out, and their number."""
        by_replica = (self.n_replicas, *sums.shape)
        # These are whole numbers, so their sums are exact.
        sums += to_host(self.workspace.read_scores()).reshape(by_replica).sum(axis=0)
        counts += to_host(self.workspace.read_times_left_out()).reshape(by_replica).sum(axis=0)


def take_average(averagers: Sequence[Averager]) -> Forest:
    """The mean of the finished trees. They are given up on the way, since they may fill most of the memory."""
    parts = [rounds.forest for averager in averagers for rounds in averager.finished]
    for averager in averagers:
        averager.finished.clear()
    n_surplus = max(sum(part.n_rounds for part in parts) - averagers[0].n_estimators, 0)
    parts[-1] = parts[-1].rounds(0, parts[-1].n_rounds - n_surplus)
    forest = Forest.drain(parts)
    averagers[0].fill_empty_trees(forest)
    forest.nodes["value"] /= forest.n_rounds
    forest.nodes["gain"] /= forest.n_rounds
    return forest


def out_of_bag_scores(averagers: Sequence[Averager]) -> HostArray:
    """[row, output]: the raw score by the trees that have left the row out, or NaN if none has."""
    first = averagers[0]
    data = first.data
    sums = np.zeros((data.loss.n_outputs, data.n_train))
    counts = np.zeros(sums.shape, np.int64)
    for averager in averagers:
        averager.add_out_of_bag(sums, counts)
    means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
    return first.start.intercept + np.ldexp(means.T / first.out_of_bag_scale, -data.target_shift)


class GrownForest(NamedTuple):
    forest: Forest
    out_of_bag_scores: HostArray | None  # of this worker's rows; None without samples, and after an interrupt
    interrupt: KeyboardInterrupt | None  # It has ended the fit before the last tree.


def make_averagers(data: TrainingData, parameters: Parameters) -> list[Averager]:
    """Each grows a run of consecutive trees. The first ones have one tree more, if the trees do not divide evenly."""
    n_averagers = count_averagers(data, parameters)
    n_each, n_longer = divmod(parameters.n_estimators, n_averagers)
    first_rounds = [number * n_each + min(number, n_longer) for number in range(n_averagers)]
    return [Averager(data, parameters, first_round, n_averagers) for first_round in first_rounds]


def grow_forest(data: TrainingData, parameters: Parameters, progress: Progress) -> GrownForest:
    averagers = make_averagers(data, parameters)
    n_rounds = divide_rounding_up(parameters.n_estimators, averagers[0].n_replicas)
    n_each, n_longer = divmod(n_rounds, len(averagers))
    guard = SizeGuard(averagers, parameters.n_estimators)
    try:
        progress.announce("", later_rounds=min(n_longer, 1))
        boost(averagers, RoundCounter(metrics=[], n_rounds=n_each, progress=progress), guard.check)
        if n_longer:
            boost(averagers[:n_longer], RoundCounter(metrics=[], n_rounds=1, progress=progress), guard.check)
    except KeyboardInterrupt as interrupt:
        if not any(averager.finished for averager in averagers):
            raise
        # The out-of-bag sums may already have trees that the host has not read.
        return GrownForest(take_average(averagers), None, interrupt)
    return GrownForest(take_average(averagers), out_of_bag_scores(averagers) if parameters.samples_rows else None, None)
