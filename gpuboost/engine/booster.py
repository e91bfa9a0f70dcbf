"""One model in the making: it takes rounds from the grower and gives them the user's units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.data.binning import count_bins
from gpuboost.engine.grower import Grower, collect_trees
from gpuboost.engine.metrics import MeanMetric, Metric, ScoreMetric
from gpuboost.engine.plan import Parameters, draw_limits, make_plan
from gpuboost.engine.problem import Problem
from gpuboost.exact import HostArray
from gpuboost.exact.expression import Program, trace, where
from gpuboost.exact.sums import bucket_total
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Job
from gpuboost.losses.base import ROW, total_weight
from gpuboost.model.forest import Forest


class Rounds(NamedTuple):
    forest: Forest
    values: HostArray  # [round, training or validation, metric]


def trace_program(problem: Problem, metrics: Sequence[MeanMetric]) -> Program:
    gradient, hessian = problem.loss.derivatives(ROW)
    results = [gradient, where(hessian > 0, hessian, 0), *(metric.term(problem.loss, ROW) for metric in metrics)]
    return trace(results if problem.weight is None else [result * ROW.weight for result in results])


class Booster:
    def __init__(
        self, problem: Problem, parameters: Parameters, metrics: Sequence[Metric], start: Forest | None = None
    ) -> None:
        self.problem, self.metrics, loss = problem, metrics, problem.loss
        if start is None:
            intercept = np.zeros(loss.n_outputs) if parameters.init == "zero" else loss.intercept(*problem.rows_of(0))
            start = Forest.empty(np.ldexp(intercept, -problem.target_shift))
        self.start = start
        self.batches: list[Rounds] = []
        self.diverged = False
        self.total_weights = [
            float(total_weight(problem.rows_of(part)[1], len(dataset.target)))
            for part, dataset in enumerate(problem.parts)
        ]

        plan, coupling = make_plan(problem, parameters), loss.coupling(ROW)
        job = Job(
            settings=plan.settings,
            bin_counts=count_bins(problem.edges),
            categorical=problem.categorical,
            target=problem.target,
            weight=problem.weight,
            scores=np.ldexp(self.start_scores(), problem.target_shift),
            program=trace_program(problem, [metric for metric in metrics if isinstance(metric, MeanMetric)]),
            coupling=None if coupling is None else trace([coupling]),
            draw_limits=draw_limits(parameters.subsample, parameters.bootstrap),
            keeps_parents=plan.keeps_parents,
            first_tree=len(start.sizes),
            log_rounds=plan.log_rounds,
        )
        self.workspace = problem.kernels.workspace(problem.bins, job)
        n_lanes = int(plan.settings[0]["n_lanes"])
        self.grower = Grower(self.workspace, job.first_tree, loss.n_outputs, n_lanes, plan.waves_per_step)
        self.most_rounds = 1 if any(isinstance(metric, ScoreMetric) for metric in metrics) else plan.log_rounds

    def start_scores(self) -> HostArray:
        """As [output, row]. Prediction adds trees in training's order, so these are the bits it had."""
        intercept, kernels = self.start.intercept[None, :], self.problem.kernels
        if not self.start.n_rounds:
            return intercept.T
        matrices = self.problem.matrices
        scores = [to_host(kernels.predict(each, self.start.packed(each.dtype), intercept)) for each in matrices]
        return np.ascontiguousarray(np.concatenate(scores).T)

    def measure(self, buckets: HostArray) -> HostArray:
        """One round's metrics as [training or validation, metric]. Score metrics see the present scores."""
        problem = self.problem
        values = np.empty((len(problem.parts), len(self.metrics)))
        for part, dataset in enumerate(problem.parts):
            sums = iter(buckets[part])
            for index, metric in enumerate(self.metrics):
                if isinstance(metric, MeanMetric):
                    mean = bucket_total(next(sums)) / self.total_weights[part]
                    values[part, index] = metric.finish(mean, problem.target_shift)
                else:
                    scores = self.workspace.read_scores()[:, problem.span_of(part)].T
                    scores = scores * math.ldexp(1.0, -problem.target_shift)
                    values[part, index] = metric.compute(problem.loss, scores, dataset.target, problem.rows_of(part)[1])
        return values

    def measure_start(self) -> HostArray:
        return self.measure(self.workspace.read_log(0).buckets[0])

    def advance(self, n_rounds: int) -> HostArray:
        """Add rounds and return their metrics. Fewer come back if the fit has diverged."""
        problem, log = self.problem, self.grower.grow(n_rounds)
        nodes, sizes, sets = collect_trees(log, problem.edges)
        with np.errstate(over="ignore"):
            nodes["value"] = np.ldexp(nodes["value"], -problem.target_shift)
            nodes["weight"] = np.ldexp(nodes["weight"], -problem.weight_shift)
            nodes["gain"] = np.ldexp(nodes["gain"], -problem.weight_shift - 2 * problem.target_shift)
        forest = Forest(self.start.intercept, nodes, sizes, sets)
        failed = forest.tree_of_node[~np.isfinite(nodes["value"])]
        if len(failed):
            self.diverged, n_rounds = True, int(failed[0]) // forest.n_outputs
        values = np.array([self.measure(buckets) for buckets in log.buckets[1 : n_rounds + 1]])
        self.batches.append(
            Rounds(forest.rounds(0, n_rounds), values.reshape(n_rounds, len(problem.parts), len(self.metrics)))
        )
        return self.batches[-1].values

    def result(self) -> Rounds:
        """All trees so far, and the metrics of the rounds that this booster added."""
        no_values = np.empty((0, len(self.problem.parts), len(self.metrics)))
        forest = Forest.join([self.start, *(batch.forest for batch in self.batches)])
        return Rounds(forest, np.concatenate([no_values, *(batch.values for batch in self.batches)]))
