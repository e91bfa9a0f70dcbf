"""One model in the making. It sets up a workspace, takes rounds from the grower, and gives them the user's units."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.following import FollowingGrower, Reader
from gpuboost.engine.grower import Grower, GrownRounds, collect_roots, collect_trees
from gpuboost.engine.held_out import ScoreLog
from gpuboost.engine.metrics import Metric, QueuedRows, ScoredRows, ScoreMetric, list_terms
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.plan import Plan, allows_large_trees, make_plan
from gpuboost.engine.queued import QueuedGrower
from gpuboost.engine.term_sums import TermSums
from gpuboost.engine.training_data import TRAIN, VALIDATION, TrainingData
from gpuboost.exact.program import Program, trace
from gpuboost.exact.values import as_value, where
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.kernels.round_queue import ReadMetric, RoundQueue, RoundSums
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.losses.base import ROW
from gpuboost.losses.listwise import ListwiseCache, ListwiseLoss
from gpuboost.model.forest import Forest


class Rounds(NamedTuple):
    """Consecutive rounds of a fit."""

    forest: Forest
    metrics: HostArray  # [round, part, metric], where a part is the training rows or the validation rows


def trace_row_program(data: TrainingData, metrics: Sequence[Metric]) -> Program:
    """What the kernels compute for each row and output: the gradient, the hessian, and the metrics' terms."""
    has_label_weights = data.targets.label_weights is not None
    row = ROW._replace(target=where(ROW.target > 0, as_value(1, "float64"), 0)) if has_label_weights else ROW
    gradient, hessian = data.loss.tree_derivatives(row)
    results = [gradient, where(hessian < 0, 0, hessian)]  # This keeps a NaN, which then ends the fit with an error.
    results += [term(data.loss, row) for term in list_terms(metrics)]
    # A listwise loss has applied the weights itself.
    if data.targets.weight is not None and not isinstance(data.loss, ListwiseLoss):
        results = [result * ROW.weight for result in results]
    if has_label_weights:
        results = [result * abs(ROW.target).astype("float32") for result in results]
    if data.has_missing_targets:
        has_target = ROW.target == ROW.target  # NaN alone differs from itself.
        results = [where(has_target, result, 0) for result in results]
    return trace(results)


def kernel_targets(targets: Targets) -> HostArray:
    """[column, row]. Where labels have weights, an entry is its weight, with a minus sign if the label is 0.

    The kernels know of only one weight for each row. This way the program can apply one for each entry.
    """
    by_column = np.atleast_2d(targets.target.T)
    if targets.label_weights is None:
        return by_column
    weight_of_no, weight_of_yes = targets.label_weights.T[:, :, None]
    return by_column * weight_of_yes - (1 - by_column) * weight_of_no


def listwise_derivatives(listwise_cache: ListwiseCache, n_train: int, scores: Array) -> tuple[Array, Array]:
    """The training rows' gradients and hessians, from all rows' scores as [1, row]."""
    return listwise_cache.derivatives(scores[0, :n_train])


def start_scores(data: TrainingData, forest: Forest) -> HostArray:
    """All rows' scaled scores after a forest, as [output, row], or as [output, 1] if they are the same for all rows."""
    shifts, origins = data.score_scale
    scores = (forest.intercept + origins)[None, :]
    if forest.n_rounds or data.targets.offset is not None:
        scores = np.repeat(scores, data.targets.n_rows, axis=0)
    for part, dataset in enumerate(data.encoded_parts):
        own_scores = scores[data.rows_of(part)]
        if dataset.targets.offset is not None:
            own_scores += data.loss.prediction_link().offset_by_output(dataset.targets.offset, forest.n_outputs)
        if forest.n_rounds == 0:
            continue
        # Prediction adds the trees in the order of training, so a fit that goes on from here gets the same bits.
        for rows, matrix in dataset.matrices_with_rows():
            own_scores[rows] = to_host(data.kernels.predict(matrix, forest.packed(matrix.dtype), own_scores[rows]))
    return np.ldexp(scores.T, shifts[:, None], order="C")


class Booster:
    """Adds rounds to a forest, and measures the metrics after each.

    Attributes
    ----------
    start : Forest
        The trees that were there before this fit, with the intercept.
    n_rounds : int
        Those of `start`, and all that have been added.
    has_diverged : bool
        Whether a round had a gradient or a leaf that is not finite. No round from that one on is kept.
    most_rounds : int
        The most rounds that one burst may have.
    runs_ahead : bool
        Whether a burst may be queued before the last one is closed.
    has_own_threads : bool
        Whether its bursts run at the same time as those of the boosters that advance with it.
    """

    has_own_threads = False

    def __init__(
        self,
        data: TrainingData,
        parameters: Parameters,
        metrics: Sequence[Metric],
        start: Forest | None = None,
        resumed: Rounds | None = None,
        n_folds: int = 1,
        keeps_trees: bool = True,
        score_log: ScoreLog | None = None,
    ) -> None:
        """`start` is a model to add to. `resumed` is what this very fit had finished when it was cut off.

        `n_folds` counts the boosters that advance together. Without `keeps_trees`, only the validation metrics are
        wanted, and the training metrics are NaN. A `score_log` gets its rows' scores after each round.
        """
        self.data = data
        self.keeps_trees = keeps_trees
        self.score_log = score_log
        self.metrics = metrics
        loss = data.loss
        program = trace_row_program(data, metrics)
        self.measured_parts = range(TRAIN if keeps_trees else VALIDATION, len(data.parts))
        self.term_sums = TermSums(data, metrics, self.measured_parts)
        self.loss_parameters = loss.row_parameters(data.targets_of(TRAIN), data.target_shift)
        plan = self.make_plan(parameters, n_folds)
        self.start = self.plant_intercept(parameters) if start is None else start
        self.finished = [] if resumed is None else [resumed]
        self.n_rounds = self.start.n_rounds + (0 if resumed is None else len(resumed.metrics))
        self.has_diverged = False

        self.listwise_caches: list[ListwiseCache | None] = [None] * len(data.parts)
        self.queued_metrics: dict[tuple[int, int], ReadMetric] = {}  # by the part, and the metric's position

        inputs = self.training_inputs(parameters, plan, program)
        self.workspace = data.kernels.workspace(data.binned, inputs)
        self.queue = self.make_queue(inputs)
        if isinstance(loss, ListwiseLoss):
            kernels = data.kernels if self.queue is None else numpy_kernels()
            self.listwise_caches = [loss.make_cache(data.targets_of(part), kernels) for part in range(len(data.parts))]

        score_metrics = [metric for metric in metrics if isinstance(metric, ScoreMetric)]
        self.grower: Grower | QueuedGrower
        if self.queue is None:
            self.grower = self.make_grower(inputs, plan.waves_per_cycle)
            needs_host_each_round = isinstance(loss, ListwiseLoss) or inputs.is_distributed or bool(score_metrics)
        else:
            self.grower = self.make_queued_grower(self.queue, inputs, plan.waves_per_cycle)
            needs_host_each_round = any(metric.enqueue is None for metric in score_metrics)
        self.most_rounds = 1 if needs_host_each_round else plan.log_rounds
        self.runs_ahead = self.queue is not None and not needs_host_each_round

    def make_plan(self, parameters: Parameters, n_folds: int) -> Plan:
        n_logged_rows = 0 if self.score_log is None else self.score_log.n_rows
        return make_plan(self.data, parameters, n_folds, self.term_sums.sums_per_tree, n_logged_rows)

    def make_queue(self, inputs: TrainingInputs) -> RoundQueue | None:
        """A distributed fit has none, as the host takes part in each of its waves."""
        return None if inputs.is_distributed else self.data.kernels.round_queue(self.workspace)

    def make_grower(self, inputs: TrainingInputs, n_waves: int) -> Grower:
        data = self.data
        if data.loss.follows_residuals:
            reader = Reader(self.workspace, inputs, data, self.scores_after)
            return FollowingGrower(self.workspace, inputs, n_waves, reader)
        cache = self.listwise_caches[TRAIN]
        derivatives = None if cache is None else partial(listwise_derivatives, cache, data.n_train)
        return Grower(self.workspace, inputs, n_waves, derivatives)

    def make_queued_grower(self, queue: RoundQueue, inputs: TrainingInputs, n_waves: int) -> QueuedGrower:
        """Hand the queue all that would otherwise need the host."""
        data = self.data
        if data.loss.follows_residuals:
            Reader(self.workspace, inputs, data, self.scores_after).leave_to(queue)
        cache = self.listwise_caches[TRAIN]
        if cache is not None:
            cache.queue_derivatives(queue, data.rows_of(TRAIN))
        for part in self.measured_parts:
            cache = self.listwise_caches[part]
            rows = QueuedRows(
                queue, data.rows_of(part), data.loss, data.targets_of(part), cache, data.objective.classes
            )
            for index, metric in enumerate(self.metrics):
                if isinstance(metric, ScoreMetric) and metric.enqueue is not None:
                    self.queued_metrics[part, index] = metric.enqueue(rows)
        return QueuedGrower(self.workspace, queue, inputs, n_waves)

    def plant_intercept(self, parameters: Parameters) -> Forest:
        """A forest without trees."""
        data = self.data
        if parameters.init == "zero":
            return Forest.empty(np.zeros(data.loss.n_outputs))
        scaled_intercept = data.loss.intercept(data.targets_of(TRAIN), self.loss_parameters)
        return Forest.empty(data.score_scale.in_users_units(scaled_intercept))

    def scores_after(self, n_rounds: int) -> HostArray:
        return start_scores(self.data, self.result().forest.rounds(0, n_rounds))

    def training_inputs(self, parameters: Parameters, plan: Plan, program: Program) -> TrainingInputs:
        data = self.data
        forest = self.result().forest
        coupling = data.loss.coupling(ROW)
        target_by_column = kernel_targets(data.targets)[: plan.settings.n_targets]
        if data.held_errors is not None:
            target_by_column = np.vstack([target_by_column, data.held_errors])
        return TrainingInputs(
            settings=plan.settings,
            cells=plan.cells,
            monotone=plan.monotone,
            interaction_sets=plan.interaction_sets,
            parameters=self.loss_parameters,
            target=np.ascontiguousarray(target_by_column),
            narrow_target=data.narrow_target,
            weight=None if isinstance(data.loss, ListwiseLoss) else data.targets.weight,
            scores=start_scores(data, forest),
            program=program,
            n_sum_groups=self.term_sums.n_groups,
            coupling=None if coupling is None else trace([coupling]),
            draw_limits=plan.draw_limits,
            communicator=data.communicator,
            n_train_of_all_workers=data.communicator.total_count(data.n_train),
            row_numbers=data.parts[TRAIN].row_numbers,
            keeps_parents=plan.keeps_parents,
            has_large_trees=allows_large_trees(parameters),
            first_tree=forest.n_trees,
            log_rounds=plan.log_rounds,
            log_trees=plan.log_trees,
            logged_rows=np.empty(0, np.int64) if self.score_log is None else self.score_log.logged_rows,
        )

    def close_burst(self) -> HostArray:
        """Take in the grower's burst, and return its metrics as [round, part, metric].

        Fewer rounds come back if the fit has diverged, or if a queued burst has left some to the next.
        """
        collect_whole = partial(collect_trees, layout=self.data.binned.layout)
        finished_trees = self.grower.close_burst(collect_whole if self.keeps_trees else collect_roots)
        if finished_trees is None or self.has_diverged:
            return self.no_metrics()
        forest = self.in_users_units(finished_trees)
        n_rounds = forest.n_rounds
        failed_trees = forest.tree_of_node[~np.isfinite(forest.nodes["value"])]
        if len(failed_trees):
            self.has_diverged = True
            n_rounds = int(failed_trees[0]) // forest.n_outputs

        # The first sums are from before the first round.
        values = self.measure(finished_trees.buckets[1 : n_rounds + 1], finished_trees.sums[:n_rounds])
        if self.score_log is not None:
            logged_scores = self.logged_scores(finished_trees, self.score_log.logged_rows)
            self.score_log.add(self.n_rounds, logged_scores[:n_rounds])
        self.n_rounds += n_rounds
        self.finished.append(Rounds(forest.rounds(0, n_rounds if self.keeps_trees else 0), values))
        return values

    def logged_scores(self, finished_trees: GrownRounds, rows: HostArray) -> HostArray:
        """After each of a burst's rounds, as [round, output, logged row]."""
        if self.queue is None and isinstance(self.data.loss, ListwiseLoss):
            # The kernels log them as they open the next round, and that waits for the host's derivatives.
            return to_host(self.workspace.read_scores())[None, :, rows]
        return finished_trees.scores[1:]

    def in_users_units(self, finished_trees: GrownRounds) -> Forest:
        data = self.data
        nodes, sizes, sets, *_ = finished_trees
        shift_of_node = np.repeat(np.resize(data.score_scale.shifts, len(sizes)), sizes)
        with np.errstate(over="ignore"):
            nodes["value"] = np.ldexp(nodes["value"], -shift_of_node)
            nodes["weight"] = np.ldexp(nodes["weight"], -data.weight_shift)
            nodes["gain"] = np.ldexp(nodes["gain"], -data.gain_shift)
        return Forest(self.start.intercept, nodes, sizes, sets)

    def measure_start(self) -> HostArray:
        """The metrics before the first round of this fit, as [part, metric]."""
        sums = [] if self.queue is None else [self.queue.read_first_sums()]
        return self.measure(self.workspace.read_log(0).buckets[:1], sums)[0]

    def no_metrics(self) -> HostArray:
        return np.empty((0, len(self.data.parts), len(self.metrics)))

    def measure(self, own_buckets: HostArray, sums: Sequence[RoundSums]) -> HostArray:
        """Metrics as [round, part, metric], from the kernels' sums as [round, part, sum, bucket].

        The metrics of a queue come from its `sums`. Other score metrics see the present scores, which is why a fit
        with any of them advances one round at a time.
        """
        data = self.data
        buckets = data.communicator.allreduce(own_buckets)
        values = np.full((len(buckets), len(data.parts), len(self.metrics)), np.nan)
        for part in self.measured_parts:
            for index, metric in enumerate(self.metrics):
                if not isinstance(metric, ScoreMetric):
                    values[:, part, index] = self.term_sums.measure(metric, part, buckets[:, part])
                elif (part, index) in self.queued_metrics:
                    values[:, part, index] = [self.queued_metrics[part, index](own) for own in sums]
                elif len(values):
                    values[:, part, index] = metric.compute(self.scored(part))
        return values * [metric.factor for metric in self.metrics]

    def scored(self, part: int) -> ScoredRows:
        """A part's present scores and its targets, in the user's units."""
        data = self.data
        scaled_scores = self.workspace.read_scores()[:, data.rows_of(part)].T
        scores = data.score_scale.in_users_units(scaled_scores)
        targets = data.targets_of(part)._replace(target=data.parts[part].targets.target, offset=None)
        cache = self.listwise_caches[part]
        given_weight = data.parts[part].targets.weight
        return ScoredRows(data.loss, scores, targets, cache, data.kernels, data.objective.classes, given_weight)

    def result(self) -> Rounds:
        """All trees so far, and the metrics of the rounds that this fit has added."""
        finished = list(self.finished)  # Another thread may ask while this one adds to the list.
        forest = Forest.join([self.start, *(rounds.forest for rounds in finished)])
        return Rounds(forest, np.concatenate([self.no_metrics(), *(rounds.metrics for rounds in finished)]))
