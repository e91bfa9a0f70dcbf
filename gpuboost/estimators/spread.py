"""Making the normal loss's spread as wide as the errors of new rows.

A mean comes closer to its training rows than to any others. A spread that learns from those residuals is soon too
narrow, and the held-out likelihood then ends the fit long before the mean is good. So where held-out rows choose the
rounds, two short trials come first:

1. The folds learn the mean alone. That gives each held-out row an honest error, and the rounds that the mean needs.
2. They learn the spread from those errors, which gives the rounds that the spread needs.

The fit itself then goes as under any loss. Its spread learns from the same errors, at the pace with which it is at its
best in the same round as the mean.

A fit with given rounds must grow the trees that a warm start would, so its spread does learn from the residuals. Folds
then repeat that fit, and their held-out rows calibrate the spread.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster
from gpuboost.engine.checkpoint import Choice
from gpuboost.engine.held_out import ScoreLog
from gpuboost.engine.identity import describe_parameters
from gpuboost.engine.loop import boost
from gpuboost.engine.matching import FoldScores, read_fold
from gpuboost.engine.metrics import LOSS, RMSE, MeanMetric
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Binning, Parameters
from gpuboost.engine.progress import Progress
from gpuboost.engine.result import FitResult
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.estimators.rounds import RoundsSearch, boost_folds
from gpuboost.losses import SquaredError
from gpuboost.losses.normal import NO_ERROR, TaughtNormal, held_error_term

FEWEST_FOLDS = 2  # A fold's spread learns from the rows that the other folds hold out.
HIGHEST_SPREAD_RATE = 0.4  # A spread may go faster than the mean only up to this learning rate.
# Two neighbours that disagree give each other a large error. New rows do not, so the folds overrate the detail.
TRUSTED_SHARE = 0.7  # of the rounds that they choose for the spread
SPREAD_LOSS = MeanMetric("loss", held_error_term, degree=0)


class Lesson(NamedTuple):
    """What a spread learns from. Errors are in the user's unit."""

    errors: HostArray  # [training row]: the magnitude of its held-out error, or NO_ERROR
    typical_error: float  # their root mean square
    pace: float  # the spread's learning rate over the mean's

    def give_to(self, data: TrainingData, rows: HostArray | slice = slice(None)) -> TrainingData:
        """`rows` are the first rows of `data`, as positions in `errors`. Any others are validation rows."""
        errors = np.full(data.targets.n_rows, NO_ERROR)
        own_errors = self.errors[rows]
        errors[: len(own_errors)] = np.where(own_errors < 0, NO_ERROR, np.ldexp(own_errors, data.target_shift))
        return data.with_loss(TaughtNormal(self.typical_error, self.pace), errors)


def prepare_lesson(
    folds: Sequence[TrainingData], rows_by_fold: Sequence[HostArray], n_rows: int, trial: Parameters, progress: Progress
) -> Lesson | None:
    """`rows_by_fold` has each fold's training and then its held-out rows, among this worker's `n_rows`."""
    if len(folds) < FEWEST_FOLDS:
        return None
    errors, typical_error, mean_rounds = find_errors(folds, rows_by_fold, n_rows, trial, progress)
    lesson = Lesson(errors, typical_error, pace=1.0)
    boosters = [
        Booster(lesson.give_to(fold, rows), trial, [SPREAD_LOSS], n_folds=len(folds), keeps_trees=False)
        for fold, rows in zip(folds, rows_by_fold, strict=True)
    ]
    _, spread_rounds = boost_folds(boosters, trial, progress)
    highest_pace = max(HIGHEST_SPREAD_RATE / trial.learning_rate, 1.0)
    return lesson._replace(pace=min(TRUSTED_SHARE * spread_rounds / mean_rounds, highest_pace))


def find_errors(
    folds: Sequence[TrainingData], rows_by_fold: Sequence[HostArray], n_rows: int, trial: Parameters, progress: Progress
) -> tuple[HostArray, float, float]:
    """The trial of the mean alone. It gives the `errors` and the `typical_error` of a lesson, and its own rounds."""
    logs = [ScoreLog(for_the_mean(fold), len(folds), wants_many_rows=True) for fold in folds]
    # Unlike its square, this metric is finite for targets of any size.
    boosters = [Booster(log.data, trial, [RMSE], n_folds=len(folds), keeps_trees=False, score_log=log) for log in logs]
    monitor, n_rounds = boost_folds(boosters, trial, progress)

    errors = np.full(n_rows, NO_ERROR)
    mean_squares = []  # [fold], at the scale of the first
    first_shift = folds[0].target_shift
    for log, rows in zip(logs, rows_by_fold, strict=True):
        held = log.data.targets.take(log.rows)
        (scores,) = log.part_way(n_rounds, monitor.best_round)
        errors[rows[log.rows]] = np.ldexp(np.abs(held.target - scores), -log.data.target_shift)
        mean_squares.append(held.mean(np.square(np.ldexp(errors[rows[log.rows]], first_shift))))
    typical_error = math.ldexp(math.sqrt(math.fsum(mean_squares) / len(folds)), -first_shift)
    return errors, typical_error, n_rounds


def for_the_mean(data: TrainingData) -> TrainingData:
    return data.with_loss(SquaredError())


def teach_spread(search: RoundsSearch, data: TrainingData, final: Parameters, progress: Progress) -> TrainingData:
    """The data for a fit with these parameters, with a lesson from the folds of a default fit's trial."""
    trial = search.schedule.trial_parameters(final, data.loss)
    progress.announce("measuring the errors", later_rounds=final.n_estimators)
    rows_by_fold = [np.concatenate(rows) for rows in search.list_folds()]
    lesson = prepare_lesson(search.make_folds(data), rows_by_fold, data.n_train, trial, progress)
    progress.announce("", later_rounds=0)
    return data if lesson is None else lesson.give_to(data)


def choose_with_spread(
    search: RoundsSearch,
    prepare: Callable[[Binning], TrainingData],
    candidates: Sequence[Parameters],
    progress: Progress,
) -> tuple[Choice, TrainingData]:
    """As `RoundsSearch.choose`, and the data for the final fit. The mean alone chooses the candidate."""
    number = 0
    if len(candidates) > 1:
        number = search.choose(lambda binning: for_the_mean(prepare(binning)), candidates, progress).candidate
    candidate = candidates[number]
    data = teach_spread(search, prepare(candidate.binning), candidate, progress)
    choice = search.choose(lambda _: data, [candidate], progress)
    return choice._replace(candidate=number), data


def repeat_on_folds(folds: Sequence[TrainingData], parameters: Parameters, progress: Progress) -> list[FoldScores]:
    """The held-out predictions of a fit with given rounds. A higher rate would overfit by another amount."""
    if not folds:
        return []
    n_rounds = parameters.n_estimators
    logs = [ScoreLog(fold, len(folds)) for fold in folds]
    boosters = [
        Booster(log.data, parameters, [LOSS], n_folds=len(folds), keeps_trees=False, score_log=log) for log in logs
    ]
    progress.announce("measuring the errors", later_rounds=n_rounds)
    boost(boosters, Monitor([LOSS], n_rounds, progress=progress))
    progress.announce("", later_rounds=0)
    return [read_fold(log, log.by_round[n_rounds], compared_rows=np.arange(0)) for log in logs]


def equals_one_fit(start: FitResult, data: TrainingData, parameters: Parameters) -> bool:
    """Whether a warm start has the rows and the parameters of the fit before it. Only then can folds repeat the two."""
    if start.model.has_taught_spread or not start.model.is_shifted:
        return False
    earlier = replace(Parameters(**start.parameters), n_estimators=parameters.n_estimators)
    if describe_parameters(earlier, data.schema) != describe_parameters(parameters, data.schema):
        return False
    # Other targets would have another mean and standard deviation.
    targets = data.targets_of(TRAIN)
    intercept = data.loss.intercept(targets, data.loss.row_parameters(targets, data.target_shift))
    return np.array_equal(data.score_scale.in_users_units(intercept), start.model.fitted_forest.intercept)
