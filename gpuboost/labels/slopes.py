"""Statistics of a label's slope along a numeric column.

A label with a bin can have any slope, but one that has only a statistic of its mean cannot. So where the rare labels
show slopes of their own, each gets a statistic of that too. It is still a function of the label alone, and the trees
combine it with the numeric column.

Every numeric column is tried, but only on the rows of a sample of the labels.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_features import STATISTIC, LabelFeature
from gpuboost.labels.learner import LabelLearner, Learnt, read_columns
from gpuboost.labels.signals import Signal, rough_ranks
from gpuboost.labels.statistics import LabelSums, learn_statistic

SAMPLE_ROWS = 10_000
MOST_TRIES = 256  # for each label column. With several signals, the first ones are tried.
MOST_SLOPES = 4  # for each label column
LEAST_EVIDENCE = 5.0  # as `Statistic.evidence`. It is high because so many are tried.


class Slope(NamedTuple):
    column: int
    along: int  # the numeric column
    signal: int


class LabelSample(NamedTuple):
    column: int
    rows: HostArray  # rising
    codes: HostArray  # [sampled row]: its label's number among the sampled ones
    n_codes: int


def learn_slopes(learner: LabelLearner) -> Iterator[Learnt]:
    """For the columns with many labels, once the learner has learnt them. It takes at most two passes."""
    slopes = choose_slopes(learner)
    if not slopes:
        return
    values = read_columns(learner.schema, learner.dataset, sorted({slope.along for slope in slopes}))
    for number, signal in enumerate(learner.read_signals()):
        for column, along, _ in (slope for slope in slopes if slope.signal == number):
            codes = learner.codes[column]
            deviations = deviations_within_labels(values[along], codes, learner.n_codes(column), learner.dataset)
            statistic = learner.statistic_of_rare(column, signal_along(signal, deviations, learner))
            feature = LabelFeature(
                STATISTIC, (column,), statistic.by_code, signal=number, along=along, row_sketch=learner.order.sketch
            )
            yield Learnt(feature, statistic.by_row)


def choose_slopes(learner: LabelLearner) -> list[Slope]:
    """For each column, the slopes with the most evidence among the labels that are not in its first set."""
    numeric_columns = [each for each in learner.schema.feature_columns if each not in learner.schema.labels]
    samples = [sample_labels(learner, column) for column in learner.many_label_columns]
    samples = [sample for sample in samples if learner.communicator.total_count(len(sample.rows))]
    if not numeric_columns or not samples:
        return []

    sampled_rows = np.unique(np.concatenate([sample.rows for sample in samples]))
    values = read_columns(learner.schema, learner.dataset.take(sampled_rows), numeric_columns[:MOST_TRIES])
    slopes = []
    for sample in samples:
        places = np.searchsorted(sampled_rows, sample.rows)
        evidence = weigh_slopes(learner, sample, {along: each[places] for along, each in values.items()})
        shown = [slope for slope in evidence if evidence[slope] >= LEAST_EVIDENCE]
        slopes += sorted(shown, key=evidence.__getitem__, reverse=True)[:MOST_SLOPES]
    return sorted(slopes)


def sample_labels(learner: LabelLearner, column: int) -> LabelSample:
    """All rows of evenly spaced rare labels."""
    is_rare = learner.is_rare(column)
    stride = 1 + learner.communicator.total_count(np.count_nonzero(is_rare)) // SAMPLE_ROWS
    rare_rows = np.flatnonzero(is_rare)
    codes, remainders = np.divmod(learner.codes[column][rare_rows], stride)
    is_sampled = remainders == 0
    return LabelSample(column, rare_rows[is_sampled], codes[is_sampled], learner.n_codes(column) // stride + 1)


def weigh_slopes(learner: LabelLearner, sample: LabelSample, values: dict[int, HostArray]) -> dict[Slope, float]:
    """The evidence for each slope. `values` has the sampled rows of each numeric column."""
    _, rows, codes, n_codes = sample
    dataset = learner.dataset.take(rows)
    rows_by_stage = learner.order.take(rows).rows_by_stage()
    deviations = {along: deviations_within_labels(values[along], codes, n_codes, dataset) for along in values}
    evidence = {}
    for number, signal in enumerate(islice(learner.read_signals(), MOST_TRIES // len(values))):
        sampled_signal = Signal(signal.residual[rows], signal.hessian[rows])
        for along in values:
            slope_signal = signal_along(sampled_signal, deviations[along], learner)
            statistic = learn_statistic(codes, n_codes, slope_signal, rows_by_stage, learner.communicator)
            evidence[Slope(sample.column, along, number)] = statistic.evidence
    return evidence


def deviations_within_labels(values: HostArray, codes: HostArray, n_codes: int, dataset: Dataset) -> HostArray:
    """[row]: its value's rank less the mean rank of its label, between −1 and 1. It is 0 for a missing value.

    Ranks tame outliers. And without the label's mean, the label's own effect cannot pass for a slope.
    """
    is_present = ~np.isnan(values)
    ranks = np.where(is_present, rough_ranks(values, dataset), 0)
    all_rows = np.arange(len(codes))
    rank_sums = LabelSums(ranks, n_codes, dataset.communicator).of_rows(all_rows, codes)
    counts = dataset.communicator.allreduce(np.bincount(codes[is_present], minlength=n_codes))
    mean_ranks = rank_sums / np.maximum(counts, 1)
    return np.where(is_present, ranks - mean_ranks[codes], 0)


def signal_along(signal: Signal, deviations: HostArray, learner: LabelLearner) -> Signal:
    """The signal whose Newton step is a slope along the deviations, beyond the one that all labels share."""
    residual = signal.residual * deviations
    hessian = signal.hessian * deviations * deviations
    total_hessian = learner.sum_over_workers(hessian)
    shared_slope = learner.sum_over_workers(residual) / total_hessian if total_hessian > 0 else 0.0
    return Signal(residual - shared_slope * hessian, hessian)
