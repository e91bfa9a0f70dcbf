"""A default fit's `best_score_`: the user's first metric on the trial's folds, after their best round.

Another metric may decide the trial, and this one must not slow it down. So one that is made of sums is recorded in
passing, and one that needs all scores is computed only once, from logged scores.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from gpuboost.engine.booster import Booster
from gpuboost.engine.held_out import ScoreLog
from gpuboost.engine.loop import mean_over_folds
from gpuboost.engine.metric_functions import MetricFunction
from gpuboost.engine.metrics import Metric, ScoredRows, ScoreMetric, as_best_score
from gpuboost.engine.training_data import VALIDATION
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses.listwise import ListwiseLoss


class TrialScore:
    """What the folds' boosters have to record for the score, and the score once they have run.

    Attributes
    ----------
    recorded : list of Metric
        The boosters' metrics. The deciding one is the first.
    needs_log : bool
        Whether each booster needs a `ScoreLog`.
    """

    def __init__(self, deciding: Metric, scored: Metric) -> None:
        self.metric = scored
        self.recorded = [deciding]
        self.needs_log = False
        if scored is deciding:
            return
        if isinstance(scored, ScoreMetric):
            self.needs_log = scored.has_direction
        else:
            self.recorded.append(scored)

    def after(self, n_rounds: int, boosters: Sequence[Booster]) -> float | None:
        """The mean over the folds, as `as_best_score` gives it."""
        if self.needs_log:
            assert isinstance(self.metric, ScoreMetric)
            logs = [booster.score_log for booster in boosters if booster.score_log is not None]
            values = [measure_logged(self.metric, log, n_rounds) for log in logs]
        else:
            values = [booster.result().metrics[n_rounds - 1, VALIDATION, -1] for booster in boosters]
        (mean,) = mean_over_folds([np.array([value]) for value in values])
        return as_best_score(mean, self.metric)


def measure_logged(metric: ScoreMetric, log: ScoreLog, n_rounds: int) -> float:
    data = log.data
    given = log.sample.targets
    rows = data.targets.take(log.rows)._replace(target=given.target, offset=None)
    kernels = numpy_kernels()
    cache = data.loss.make_cache(data.targets.take(log.rows), kernels) if isinstance(data.loss, ListwiseLoss) else None
    scores, _ = log.split(log.by_round[n_rounds])
    scored = ScoredRows(data.loss, scores, rows, cache, kernels, data.objective.classes, given.weight)
    if not isinstance(metric.compute, MetricFunction):
        return metric.factor * metric.compute(scored)
    # A scorer may refuse a fold that lacks a class. The user never asked for these folds, so that must not end the fit.
    with data.kernels.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return metric.factor * metric.compute(scored)
        except ValueError:
            return math.nan
