"""One model in the making: it takes rounds from the grower and gives them the user's units."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.grower import Grower, collect_trees
from gpuboost.engine.metrics import MeanMetric, Metric, Scored, ScoreMetric
from gpuboost.engine.plan import Parameters, allows_large_trees, draw_limits, make_plan
from gpuboost.engine.problem import Problem
from gpuboost.exact.expression import Program, trace, where
from gpuboost.exact.sums import bucket_total
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.distributed import distribute
from gpuboost.kernels.protocol import TrainingInputs
from gpuboost.losses.base import ROW
from gpuboost.losses.listwise import Arrangement, ListLoss
from gpuboost.model.forest import Forest


class Rounds(NamedTuple):
    forest: Forest
    values: HostArray  # [round, training or validation, metric]


def trace_program(problem: Problem, metrics: Sequence[Metric]) -> Program:
    gradient, hessian = problem.loss.row_derivatives(ROW)
    results = [gradient, where(hessian < 0, 0, hessian)]  # NaN stays, and is reported
    results += [metric.term(problem.loss, ROW) for metric in metrics if isinstance(metric, MeanMetric)]
    is_weighed_here = problem.weight is not None and not isinstance(problem.loss, ListLoss)
    return trace([result * ROW.weight for result in results] if is_weighed_here else results)


def training_derivatives(arrangement: Arrangement, n_train: int, scores: Array) -> tuple[Array, Array]:
    return arrangement.derivatives(scores[0, :n_train])


class Booster:
    def __init__(
        self,
        problem: Problem,
        parameters: Parameters,
        metrics: Sequence[Metric],
        start: Forest | None = None,
        earlier: Rounds | None = None,
    ) -> None:
        """`start` is a model to add to. `earlier` is what this very fit had finished when it was cut off."""
        self.problem, self.metrics, loss = problem, metrics, problem.loss
        parts = [problem.rows_of(part) for part in range(len(problem.parts))]
        program, coupling, plan = trace_program(problem, metrics), loss.coupling(ROW), make_plan(problem, parameters)
        row_parameters = loss.row_parameters(parts[0], problem.target_shift)
        if start is None:
            intercept = np.zeros(loss.n_outputs) if parameters.init else loss.intercept(parts[0], row_parameters)
            start = Forest.empty(np.ldexp(intercept, -problem.target_shift))
        self.start, self.diverged = start, False
        self.batches = [] if earlier is None else [earlier]
        forest = self.result().forest
        terms_per_row = loss.n_outputs if coupling is None else 1  # separate outputs are averaged
        self.total_weights = [float(rows.total_weight) * terms_per_row for rows in parts]
        self.arrangements: list[Any] = [
            loss.arrange(rows, problem.kernels) if isinstance(loss, ListLoss) else None for rows in parts
        ]

        is_listwise = isinstance(loss, ListLoss)
        n_targets = int(plan.settings.n_targets)
        inputs = TrainingInputs(
            settings=plan.settings,
            monotone=plan.monotone,
            interaction_sets=plan.interaction_sets,
            parameters=row_parameters,
            target=np.ascontiguousarray(np.atleast_2d(problem.target.T)[:n_targets]),
            weight=None if is_listwise else problem.weight,
            scores=self.start_scores(forest),
            program=program,
            coupling=None if coupling is None else trace([coupling]),
            draw_limits=draw_limits(parameters.subsample, parameters.bootstrap),
            row_numbers=problem.pieces[0].numbers,
            keeps_parents=plan.keeps_parents,
            has_large_trees=allows_large_trees(parameters),
            first_tree=len(forest.sizes),
            log_rounds=plan.log_rounds,
        )
        self.workspace = problem.kernels.workspace(problem.binned, inputs)
        if inputs.is_distributed:
            self.workspace = distribute(self.workspace, problem.communicator, problem.binned.layout, inputs.settings)
        derivatives = partial(training_derivatives, self.arrangements[0], problem.n_train) if is_listwise else None
        self.grower = Grower(self.workspace, inputs, plan.waves_per_step, derivatives)
        waits_each_round = (
            is_listwise or inputs.is_distributed or any(isinstance(metric, ScoreMetric) for metric in metrics)
        )
        self.most_rounds = 1 if waits_each_round else plan.log_rounds

    def start_scores(self, forest: Forest) -> HostArray:
        """Scaled, as [output, row] or [output, 1]. Prediction adds in training's order, so these are its bits."""
        problem, scores = self.problem, forest.intercept[None, :]
        if forest.n_rounds or problem.offset is not None:
            scores = np.repeat(scores, len(problem.target), axis=0)
            if problem.offset is not None:
                scores += np.concatenate([part.offset for part in problem.parts if part.offset is not None])[:, None]
            for part, pieces in enumerate(problem.pieces if forest.n_rounds else ()):
                own = scores[problem.span_of(part)]
                for rows, matrix in pieces.with_rows():
                    own[rows] = to_host(problem.kernels.predict(matrix, forest.packed(matrix.dtype), own[rows]))
        return np.ldexp(scores.T, problem.target_shift, order="C")

    def measure(self, buckets: HostArray) -> HostArray:
        """One round's metrics as [training or validation, metric]. Score metrics see the present scores."""
        problem, buckets = self.problem, self.problem.communicator.allreduce(buckets)
        values = np.empty((len(problem.parts), len(self.metrics)))
        for part, dataset in enumerate(problem.parts):
            sums = iter(buckets[part])
            for index, metric in enumerate(self.metrics):
                if isinstance(metric, MeanMetric):
                    mean = bucket_total(next(sums)) / self.total_weights[part]
                    values[part, index] = metric.finish(mean, problem.loss, problem.target_shift)
                else:
                    scores = self.workspace.read_scores()[:, problem.span_of(part)].T
                    scores = scores * math.ldexp(1.0, -problem.target_shift)
                    rows = Targets(dataset.target, problem.rows_of(part).weight)
                    scored = Scored(problem.loss, scores, rows, self.arrangements[part], problem.kernels)
                    values[part, index] = metric.compute(scored)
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
            nodes["gain"] = np.ldexp(nodes["gain"], -problem.gain_shift)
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
