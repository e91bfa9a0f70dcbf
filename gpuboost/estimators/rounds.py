"""Choosing a default fit's rounds on held-out rows. `defaults.py` has all numbers of the schedule.

The rows are binned once, for the final fit. A trial takes its folds from those bins, and boosts them in step until
their mean held-out loss has stopped falling. The final fit then learns from all rows, for a few more rounds than that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import CachedCollective
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.engine.booster import Booster
from gpuboost.engine.checkpoint import Choice
from gpuboost.engine.held_out import ScoreLog
from gpuboost.engine.loop import boost
from gpuboost.engine.matching import FoldScores, follow_compared_rows, read_fold
from gpuboost.engine.metrics import MeanMetric, Metric, is_out_of_range
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Binning, Parameters
from gpuboost.engine.progress import Progress
from gpuboost.engine.training_data import TRAIN, VALIDATION, TrainingData
from gpuboost.engine.trial_score import TrialScore
from gpuboost.estimators import defaults
from gpuboost.estimators.holdout import NO_FOLD, count_kinds, find_groups, own_values, sample_rows
from gpuboost.estimators.task import Task


class Outcome(NamedTuple):
    """What one candidate's trial has found."""

    loss: float  # the least mean held-out loss
    n_rounds: float  # those that the folds bear out
    best_score: float | None = None  # as in `FitResult`
    folds: tuple[FoldScores, ...] = ()  # the predictions after them, if the task has a use for them


class RoundsSearch:
    """Chooses the rounds for one training set, and the best of some candidates.

    Attributes
    ----------
    dataset : Dataset
        The training rows. Binning must read them from here, so that a stream needs no further pass.
    """

    def __init__(
        self,
        task: Task,
        schema: Schema,
        dataset: Dataset,
        seed: int,
        scored_metric: Metric,
        fewest_folds: int = 1,
        uses_all_rows: bool = False,
    ) -> None:
        """`scored_metric` gives the choice's `best_score`, and has no say in it."""
        self.task = task
        # The task's own first metric decides, so that the model does not depend on what the user has it record.
        self.metric = next(iter(task.named_metrics.values()))
        self.scored_metric = scored_metric
        self.seed = seed
        self.n_rows = dataset.communicator.total_count(dataset.n_rows)
        self.schedule = defaults.plan_trial(self.n_rows, self.count_telling_rows(dataset), fewest_folds, uses_all_rows)
        is_sampled = self.schedule.sample_share < 1
        rows = sample_rows(task, dataset, self.schedule.sample_share, seed) if is_sampled else None
        self.finder = CopyFinder(dataset, schema, rows)
        self.dataset = self.finder.reading_along() if dataset.is_streamed else dataset

    def count_telling_rows(self, dataset: Dataset) -> int:
        """The rows outside the commonest kind, such as the events or the claims. All rows, if there is one kind."""
        kinds = self.task.kinds(dataset.targets.target)
        n_uncommon = self.n_rows - int(count_kinds(kinds[:, 0], dataset).max())
        return n_uncommon or self.n_rows

    @property
    def fold_sizes(self) -> list[int]:
        """This worker's rows in each fold, with the held-out ones."""
        return [len(self.finder.rows)] * self.schedule.n_folds_run

    @CachedCollective
    def fold_of_row(self) -> HostArray | None:
        """The fold that holds out each of this worker's sampled rows. None if held-out rows could tell nothing."""
        part = self.finder.part
        groups = find_groups(self.task, self.finder)
        if groups.n_groups < defaults.FEWEST_GROUPS:
            return None
        fold_of_group = groups.deal(defaults.N_FOLDS, self.seed)
        groups.keep_each_kind(fold_of_group)
        fold_of_group[fold_of_group >= self.schedule.n_folds_run] = NO_FOLD
        fold_of_row = fold_of_group[groups.of_row]

        held_outcomes, _ = self.task.split_queries(part.gather(part.targets.target)[fold_of_row != NO_FOLD])
        is_each_fold_used = np.isin(np.arange(self.schedule.n_folds_run), fold_of_group).all()
        if not is_each_fold_used or (held_outcomes == held_outcomes[0]).all():
            return None
        return own_values(fold_of_row, part)

    def list_folds(self) -> list[tuple[HostArray, HostArray]]:
        """This worker's training rows and held-out rows in each fold."""
        fold_of_row = self.fold_of_row
        if fold_of_row is None:
            return []
        rows = self.finder.rows
        numbers = range(self.schedule.n_folds_run)
        return [(rows[fold_of_row != number], rows[fold_of_row == number]) for number in numbers]

    def make_folds(self, data: TrainingData) -> list[TrainingData]:
        return [data.fold(*rows) for rows in self.list_folds()]

    def choose(
        self, prepare: Callable[[Binning], TrainingData], candidates: Sequence[Parameters], progress: Progress
    ) -> Choice:
        """The candidate with the least held-out loss, and its rounds. Its `n_estimators` is the most it may have.

        `prepare` gives all rows with a candidate's binning, and keeps what it has made.
        """
        loss = prepare(candidates[0].binning).loss
        trials = [self.schedule.trial_parameters(candidate, loss) for candidate in candidates]
        # This stands if no trial gives a finite loss.
        best = Choice(0, defaults.rounds_by_rule(loss, self.n_rows, candidates[0].learning_rate))
        least_loss = math.inf
        has_seen_signal = False
        for number, (candidate, trial) in enumerate(zip(candidates, trials, strict=True)):
            data = prepare(candidate.binning)
            adds_pairs = candidate.max_label_pairs > candidates[0].max_label_pairs
            if adds_pairs and not any(feature.is_pair for feature in data.schema.label_features.values()):
                continue
            # On noise, each further try is another chance of a lucky one. Only new features can show something new.
            if number > 0 and not adds_pairs and not has_seen_signal:
                continue
            later_trial_rounds = sum(later.n_estimators for later in trials[number + 1 :])
            progress.announce("choosing the rounds", later_trial_rounds + candidate.n_estimators)
            held_loss, n_rounds, best_score, folds = self.run_trial(data, trial, progress)
            has_seen_signal = has_seen_signal or n_rounds > 1
            if held_loss + defaults.CANDIDATE_MARGIN * abs(held_loss) < least_loss:
                best = Choice(number, self.schedule.final_rounds(candidate, trial, n_rounds), best_score, folds)
                least_loss = held_loss
        progress.announce("", later_rounds=0)
        return best

    def deciding_metric(self, data: TrainingData) -> Metric:
        """A loss that floats cannot hold in the user's units stays in those of the scaled targets."""
        if isinstance(self.metric, MeanMetric) and is_out_of_range(self.metric, data.loss, data.target_shift):
            return replace(self.metric, degree=0)
        return self.metric

    def run_trial(self, data: TrainingData, trial: Parameters, progress: Progress) -> Outcome:
        score = TrialScore(self.deciding_metric(data), self.scored_metric)
        calibrates = self.task.evidence() is not None
        rows_by_fold = self.list_folds()
        n_folds = len(rows_by_fold)
        boosters = []
        compared_rows = {}  # by the fold's log
        for training_rows, held_rows in rows_by_fold:
            fold = data.fold(training_rows, held_rows)
            log = None
            if calibrates:
                log = ScoreLog(fold, n_folds)
                compared_rows[log] = follow_compared_rows(log, data.parts[TRAIN], training_rows)
            elif score.needs_log:
                log = ScoreLog(fold, n_folds, wants_many_rows=True)
            boosters.append(Booster(fold, trial, score.recorded, n_folds=n_folds, keeps_trees=False, score_log=log))
        # Cox's loss, for one, is undefined on rows without an event.
        boosters = [booster for booster in boosters if math.isfinite(booster.measure_start()[VALIDATION, 0])]
        if not boosters:
            return Outcome(math.inf, 0)

        monitor, n_rounds = boost_folds(boosters, trial, progress)
        logs = [booster.score_log for booster in boosters if calibrates and booster.score_log is not None]
        folds = tuple(read_fold(log, log.part_way(n_rounds, monitor.best_round), compared_rows[log]) for log in logs)
        return Outcome(monitor.best_value, n_rounds, score.after(monitor.best_round, boosters), folds)


def boost_folds(boosters: Sequence[Booster], trial: Parameters, progress: Progress) -> tuple[Monitor, float]:
    """Boost until their first metric has stopped improving. The number is that of the rounds that they bear out."""
    metric = boosters[0].metrics[0]
    patience = defaults.trial_patience(trial.learning_rate)
    monitor = Monitor([metric], trial.n_estimators, patience, defaults.TRIAL_TOLERANCE, progress=progress)
    boost(boosters, monitor)
    sign = -1 if metric.higher_is_better else 1
    curves = [booster.result().metrics[:, VALIDATION, 0].tolist() for booster in boosters]
    gains = [sign * (curve[0] - curve[monitor.best_round - 1]) for curve in curves]
    return monitor, defaults.trusted_rounds(monitor.best_round, gains)


def chosen_parameters(candidates: Sequence[Parameters], choice: Choice) -> Parameters:
    return replace(candidates[choice.candidate], n_estimators=choice.n_rounds)
