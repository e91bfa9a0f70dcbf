"""Training a model: `train` for one, and `train_folds` for those of a cross-validation."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster
from gpuboost.engine.checkpoint import Checkpointer
from gpuboost.engine.covers import with_covers
from gpuboost.engine.evidence import Evidence
from gpuboost.engine.loop import boost
from gpuboost.engine.metrics import Metric, as_best_score, is_out_of_range
from gpuboost.engine.monitor import PART_NAMES, Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.result import FitResult, History
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses import Quantile
from gpuboost.losses.survival import Cox, RiskSets
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model


class TrainingInterrupt(KeyboardInterrupt):
    """Ctrl-C during the rounds. It carries the model of those that had finished."""

    def __init__(self, result: FitResult) -> None:
        super().__init__()
        self.result = result


def train(
    data: TrainingData,
    parameters: Parameters,
    monitor: Monitor,
    start: FitResult | None = None,
    checkpointer: Checkpointer | None = None,
    evidence: Evidence | None = None,
) -> FitResult:
    """Boost until the monitor is done. `start` is the fit that a warm start adds to.

    With `evidence` the model is calibrated.
    """
    if monitor.stops_early:
        require_comparable(monitor.metrics[0], data)
    resumed = None if checkpointer is None else checkpointer.resume(data, parameters, monitor)
    start_model = None if start is None else start.model
    start_forest = None if start_model is None else start_model.fitted_forest
    score_log = None if evidence is None else evidence.make_log(data)
    booster = Booster(data, parameters, monitor.metrics, start_forest, resumed, score_log=score_log)
    if resumed is not None:
        monitor.catch_up(resumed.metrics)

    def note_progress() -> None:
        if checkpointer is not None:
            checkpointer.note(booster, monitor.n_done)

    def result_so_far() -> FitResult:
        n_rounds = monitor.best_round if monitor.stops_early else monitor.n_done
        history = join_history({} if start is None else start.history, booster, monitor)
        result = make_result(booster, max(n_rounds, booster.start.n_rounds), history, parameters)
        if start is not None:
            result = replace(result, members=start.members)
        if monitor.stops_early:  # The history does not have the value of a warm start's model on these rows.
            result = replace(result, best_score=0.0 - monitor.best_value)
        else:
            result = with_best_score(result, monitor.metrics[0])
        if evidence is not None:
            result = replace(result, model=evidence.calibrate(result.model, booster, parameters, start_model))
        return with_covers(result, data, booster.start.n_rounds)

    try:
        boost([booster], monitor, after_burst=note_progress)
        return result_so_far()
    except KeyboardInterrupt as interrupt:
        if monitor.n_done == booster.start.n_rounds:
            raise  # A model without a new round must not replace the one that the estimator has.
        # Ctrl-C may have come between the counting of the last round and its comparison with the best.
        monitor.track_best(booster.result().metrics[monitor.n_done - booster.start.n_rounds - 1])
        raise TrainingInterrupt(result_so_far()).with_traceback(interrupt.__traceback__) from None
    finally:
        if checkpointer is not None:
            checkpointer.finish(booster, monitor.n_done)


def train_folds(folds: Sequence[TrainingData], parameters: Parameters, monitor: Monitor) -> list[FitResult]:
    """Boost the folds in step. Each model ends at the round whose mean over the folds was the best.

    Most of these models are thrown away, so they have no covers. Pass any that is kept through `with_covers`.
    """
    for fold in folds:
        require_comparable(monitor.metrics[0], fold)
    boosters = [Booster(fold, parameters, monitor.metrics, n_folds=len(folds)) for fold in folds]
    boost(boosters, monitor)
    used = replace(parameters, n_estimators=monitor.best_round)
    return [make_result(each, monitor.best_round, join_history({}, each, monitor), used) for each in boosters]


def require_comparable(metric: Metric, data: TrainingData) -> None:
    if is_out_of_range(metric, data.loss, data.target_shift):
        raise ValueError(
            f"The rounds cannot be chosen by {metric.name!r}: for targets of this size it is beyond the range of "
            "floats. Set metrics='rmse', or rescale y."
        )


def with_best_score(result: FitResult, metric: Metric) -> FitResult:
    """Note the score that the model's last round has on any validation rows."""
    if "validation" not in result.history:
        return result
    value = result.history["validation"][metric.name][result.model.forest.n_rounds - 1]
    return replace(result, best_score=as_best_score(value, metric))


def join_history(earlier: History, booster: Booster, monitor: Monitor) -> History:
    """The metrics of the rounds before a warm start, or NaN where it had other metrics, and then those of this fit."""
    n_earlier = booster.start.n_rounds
    values = booster.result().metrics[: monitor.n_done - n_earlier]
    history: History = {}
    for part, part_name in enumerate(PART_NAMES[: len(booster.data.parts)]):
        history[part_name] = {}
        for index, metric in enumerate(monitor.metrics):
            earlier_values = earlier.get(part_name, {}).get(metric.name, np.full(n_earlier, np.nan))
            history[part_name][metric.name] = np.concatenate([earlier_values[:n_earlier], values[:, part, index]])
    return history


def make_result(booster: Booster, n_rounds: int, history: History, parameters: Parameters) -> FitResult:
    data = booster.data
    model = make_model(data, booster.result().forest.rounds(0, n_rounds))
    return FitResult(model, history, asdict(parameters), data.kernels.device, data.kernels.name, record=data.record)


def make_model(data: TrainingData, forest: Forest) -> Model:
    loss = data.loss
    model = Model(
        task=data.objective.task,
        forest=forest,
        schema=data.schema,
        typical_values=data.typical_values,
        loss_name=loss.name,
        loss_parameters=loss.defining_parameters(),
        link=loss.prediction_link(),
        classes=data.objective.classes,
        output_names=data.objective.output_names,
        has_offset=data.targets.offset is not None,
    )
    if isinstance(loss, Quantile):
        return replace(model, quantiles=tuple(np.atleast_1d(loss.quantile).tolist()))
    if isinstance(loss, Cox):
        _, events = data.targets.target.T
        return replace(model, baseline=baseline_hazard(data, forest), has_censoring=not events.all())
    return model


def baseline_hazard(data: TrainingData, forest: Forest) -> HostArray:
    """As `Model.baseline`, from the training rows' scores under the finished forest."""
    (matrix,) = data.encoded_parts[TRAIN].read_matrices()
    offset = data.parts[TRAIN].targets.offset
    start = forest.intercept[None, :] if offset is None else forest.intercept + offset[:, None]
    scores = to_host(data.kernels.predict(matrix, forest.packed(matrix.dtype), start))
    risk_sets = RiskSets(data.targets_of(TRAIN), numpy_kernels())
    return np.array(risk_sets.baseline(scores[:, 0]))
