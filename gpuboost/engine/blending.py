"""Combining models of the same rows into one, whose raw score is the weighted sum of theirs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.loop import mean_over_folds
from gpuboost.engine.metrics import Metric
from gpuboost.engine.monitor import PART_NAMES
from gpuboost.engine.result import FitResult
from gpuboost.engine.scoring import Scorer
from gpuboost.model.forest import Forest

GREEDY_STEPS = 10

# A combined model's history is measured on the host, which is slow beside training. So it computes about this many
# scores, and skips rounds if need be.
HISTORY_SCORES = 1 << 21
FOLD_HISTORY_SCORES = 1 << 18
FEWEST_MEASURED_ROUNDS = 20


class Member(NamedTuple):
    """A model, with a scorer for each part of its data."""

    result: FitResult
    scorers: Sequence[Scorer]


class Blend(NamedTuple):
    weights: dict[int, float]  # by member, for those that have any. The best single member is the first.
    value: float  # the deciding metric's mean over the folds


def choose_blend(members: Mapping[int, Sequence[Member]], metric: Metric, best: int) -> Blend:
    """Greedy forward selection with replacement (Caruana et al., 2004), from each member's models by fold.

    It starts with the `best` member. Each step adds the one with which the mean of the held-out raw scores is best, and
    the best of all steps is kept. Ties go to the lower number, and to the earlier step.
    """
    numbers = sorted(members)
    scorers = [fold.scorers[-1] for fold in members[best]]
    scores_by_fold = []  # [fold][member, output, row]
    for folds in zip(*(members[number] for number in numbers), strict=True):
        scores_by_fold.append(np.array([each.scorers[-1].raw_scores(each.result.model.forest) for each in folds]))

    picks: list[int] = []
    blends = []
    totals = [np.zeros_like(scores[0]) for scores in scores_by_fold]
    for n_picks in range(1, GREEDY_STEPS + 1):
        means_by_fold = ((total + scores) / n_picks for total, scores in zip(totals, scores_by_fold, strict=True))
        pairs = zip(scorers, means_by_fold, strict=True)
        values = mean_over_folds([scorer.measure(metric, means) for scorer, means in pairs])
        place = int(np.argmin(as_losses(values, metric))) if picks else numbers.index(best)
        picks.append(numbers[place])
        blends.append(Blend({number: picks.count(number) / n_picks for number in picks}, float(values[place])))
        for total, scores in zip(totals, scores_by_fold, strict=True):
            total += scores[place]
    return blends[np.argmin(as_losses(np.array([blend.value for blend in blends]), metric))]


def as_losses(values: HostArray, metric: Metric) -> HostArray:
    """A metric's values so that lower is better, and an undefined one is the worst."""
    return np.where(np.isnan(values), np.inf, -values if metric.higher_is_better else values)


def combine(
    members: Sequence[Member], weights: Sequence[float], metrics: Sequence[Metric], is_fold: bool = False
) -> FitResult:
    """One model, with the parameters of the first member.

    The members differ in their features only by those of pairs of columns, which come last.
    """
    first = members[0].result
    if len(members) == 1:
        return first
    widest = max(members, key=lambda member: len(member.result.model.schema.column_of_feature))
    forest = Forest.weighted_sum([member.result.model.forest for member in members], weights)

    most_scores = FOLD_HISTORY_SCORES if is_fold else HISTORY_SCORES
    scores_per_round = forest.n_outputs * sum(scorer.dataset.n_rows for scorer in widest.scorers)
    n_measured = max(most_scores // scores_per_round, FEWEST_MEASURED_ROUNDS)
    stride = math.ceil(forest.n_rounds / n_measured)
    parts = zip(PART_NAMES, widest.scorers, strict=False)
    history = {name: scorer.history(forest, metrics, stride) for name, scorer in parts}

    pairs = zip(members, weights, strict=True)
    records = tuple({"weight": weight, "parameters": member.result.parameters} for member, weight in pairs)
    return replace(first, model=replace(widest.result.model, forest=forest), history=history, members=records)
