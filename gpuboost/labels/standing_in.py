"""Values that stand in for an earlier fit's statistic, on training rows whose targets it may have seen.

A model does not keep which rows those were, but its sketch tells what share of them. So the statistic is learnt again,
in order, from a random part of the rows of that size. The result is as well informed as the earlier statistic, and is
related to the new one in the same way. From the two, new trees learn how to correct the earlier trees.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.label_features import LabelFeature
from gpuboost.kernels.arrays import flush
from gpuboost.labels.learner import LabelLearner, read_columns
from gpuboost.labels.order import join_sketches, share_among
from gpuboost.labels.pairs import code_pairs, statistic_of
from gpuboost.labels.signals import Signal
from gpuboost.labels.slopes import deviations_within_labels, signal_along

# A stand-in needs this share of the statistic's rows. From fewer it would know far less than the statistic, and the new
# trees would make up for a lack that prediction does not have.
LEAST_PRESENT_SHARE = 0.6
LEAST_SEEN_SHARE = 0.05  # of the training rows. If the statistic has seen fewer, its own value serves better.
LEAST_PRESENT_LABELS = 0.95  # A statistic without a sketch is taken to have seen the rows if they have its labels.


class Relearnt(NamedTuple):
    """Both arrays are [row]."""

    looked_up: HostArray  # what prediction would give the row
    ordered: HostArray


class Match(NamedTuple):
    """How one statistic's values correspond to another's."""

    correlation: float
    scale: float
    shift: float


def needs_stand_in(learner: LabelLearner, feature: LabelFeature) -> bool:
    """Whether the training rows are largely those that an earlier statistic has seen."""
    if len(feature.row_sketch) == 0:  # It is from a file of format 1, which has no pairs.
        (column,) = feature.columns
        counts = learner.order.count_originals(learner.codes[column], learner.n_codes(column), learner.communicator)
        is_known = ~np.isnan(feature.values)
        return bool(np.count_nonzero(counts[is_known]) >= LEAST_PRESENT_LABELS * np.count_nonzero(is_known))
    present_share = share_among(feature.row_sketch, learner.order.sketch)
    return present_share >= LEAST_PRESENT_SHARE and seen_share(learner, feature) >= LEAST_SEEN_SHARE


def seen_share(learner: LabelLearner, feature: LabelFeature) -> float:
    """The share of the training rows that the statistic has seen. Without a sketch, it may have seen all."""
    return share_among(learner.order.sketch, feature.row_sketch) if len(feature.row_sketch) else 1.0


def rows_to_learn_from(learner: LabelLearner, feature: LabelFeature, older_sketches: Sequence[HostArray]) -> HostArray:
    """[row]: whether it takes the place of one that the statistic has seen.

    These rows overlap with those for the older statistics as far as the true ones do. So they begin after the rows that
    only the older ones have seen.
    """
    values = learner.look_up(feature)
    is_known = ~np.isnan(values)
    n_known = learner.communicator.total_count(np.count_nonzero(is_known))
    share = seen_share(learner, feature)
    share_seen_by_any = share_among(learner.order.sketch, join_sketches([*older_sketches, feature.row_sketch]))
    share_of_known = share * learner.communicator.total_count(len(values)) / max(n_known, 1)
    is_in_part = learner.order.random_part(max(share_seen_by_any - share, 0), share_of_known)
    return is_in_part & is_known & (values != 0)  # Labels of the first set have the value zero, and took no part.


def stand_ins(
    learner: LabelLearner, features: Sequence[LabelFeature], older_sketches: Sequence[HostArray]
) -> list[HostArray]:
    """[row] for each of these statistics, which must be from one fit, with the same columns and the same `along`.

    Each takes the signal that resembles it most, in its own unit. Its number may have meant another class, and the
    statistics in a file of format 1 are in the unit of the target.
    """
    candidates = learn_again(learner, features[0], rows_to_learn_from(learner, features[0], older_sketches))
    results = []
    for earlier in map(learner.look_up, features):
        matches = [match(learner, candidate.looked_up, earlier) for candidate in candidates]
        best = max(range(len(matches)), key=lambda number: matches[number].correlation)
        values = matches[best].scale * candidates[best].ordered.astype(np.float64) + matches[best].shift
        results.append(flush(values.astype(np.float32)))
    return results


def learn_again(learner: LabelLearner, feature: LabelFeature, is_taken: HostArray) -> list[Relearnt]:
    """A statistic like the feature for each signal, from the marked rows."""
    if feature.is_pair:
        coded = code_pairs(learner, feature.columns)
        codes, n_codes = coded.codes, coded.n_codes
    else:
        (column,) = feature.columns
        codes, n_codes = learner.codes[column], learner.n_codes(column)

    signals = learner.read_signals()
    if feature.along is not None:
        values = read_columns(learner.schema, learner.dataset, [feature.along])[feature.along]
        deviations = deviations_within_labels(values, codes, n_codes, learner.dataset)
        signals = (signal_along(signal, deviations, learner) for signal in signals)

    results = []
    for residual, hessian in signals:
        statistic = statistic_of(learner, codes, n_codes, Signal(residual * is_taken, hessian * is_taken))
        results.append(Relearnt(statistic.by_code[codes], statistic.by_row))
    return results


def match(learner: LabelLearner, new: HostArray, earlier: HostArray) -> Match:
    """The scale and shift that give the new values the earlier ones' mean and variance, on the rows that have both."""
    has_both = ~np.isnan(new) & ~np.isnan(earlier)
    n_rows = max(learner.communicator.total_count(np.count_nonzero(has_both)), 1)
    new, earlier = new[has_both].astype(np.float64), earlier[has_both].astype(np.float64)
    total = learner.sum_over_workers
    new_mean, earlier_mean = total(new) / n_rows, total(earlier) / n_rows
    new, earlier = new - new_mean, earlier - earlier_mean
    new_norm, earlier_norm = math.sqrt(total(new * new)), math.sqrt(total(earlier * earlier))
    if new_norm == 0 or earlier_norm == 0:
        return Match(0.0, 0.0, earlier_mean)
    scale = earlier_norm / new_norm
    return Match(total(new * earlier) / new_norm / earlier_norm, scale, earlier_mean - scale * new_mean)
