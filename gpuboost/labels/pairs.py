"""Statistics and counts for pairs of label columns.

Trees find an interaction of two frequent labels by themselves. Where each pair of labels has only a few rows, as with a
manager and a resource, they cannot, but a statistic of the pair can show it.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.label_features import COUNT, STATISTIC, LabelFeature, pair_keys
from gpuboost.data.schema import Schema
from gpuboost.labels.hiding import MOST_HIDDEN_POSITIONS
from gpuboost.labels.learner import FEW_LABELS, LabelLearner, Learnt, make_count
from gpuboost.labels.signals import Signal
from gpuboost.labels.statistics import Statistic, learn_statistic

MOST_PAIRED_COLUMNS = 12
LEAST_EVIDENCE = 3.0  # It is higher than for one column, since many pairs are tried.
RIDGE = 1.001  # It keeps the regression on two equal columns solvable.


class Pair(NamedTuple):
    """What a statistic of two columns is for."""

    columns: tuple[int, ...]
    signal: int


class PairCodes(NamedTuple):
    keys: HostArray  # of the pairs of labels that any worker has, rising
    codes: HostArray  # [row]: the place of its key

    @property
    def n_codes(self) -> int:
        return len(self.keys) + 1  # The last one is for all other pairs.


def paired_columns(schema: Schema) -> list[int]:
    """The columns whose pairs are tried, rising: those with the most labels."""
    by_labels = sorted(schema.labels, key=lambda column: -len(schema.labels[column]))
    columns = sorted(column for column in by_labels[:MOST_PAIRED_COLUMNS] if len(schema.labels[column]) > 1)
    return columns if len(columns) > 1 else []


def code_pairs(learner: LabelLearner, columns: Sequence[int]) -> PairCodes:
    first, second = columns
    keys_of_rows = pair_keys(learner.signed_codes(first), learner.signed_codes(second))
    own_keys, own_codes = np.unique(keys_of_rows, return_inverse=True)
    keys = np.unique(np.concatenate(learner.communicator.allgather(own_keys)))
    return PairCodes(keys, np.searchsorted(keys, own_keys)[own_codes].astype(np.int32))


def statistic_of(learner: LabelLearner, codes: HostArray, n_codes: int, signal: Signal) -> Statistic:
    return learn_statistic(codes, n_codes, signal, learner.rows_by_stage, learner.communicator)


def without_main_effects(learner: LabelLearner, signal: Signal, first: HostArray, second: HostArray) -> Signal:
    """The signal that is left after a regression on two columns' own statistics, which are [row]."""
    total = learner.sum_over_workers
    first_square = RIDGE * total(signal.hessian * first * first)
    second_square = RIDGE * total(signal.hessian * second * second)
    product = total(signal.hessian * first * second)
    # A column without any effect has statistics of zero. Any square then gives it the slope zero.
    first_square = first_square if first_square > 0 else 1.0
    second_square = second_square if second_square > 0 else 1.0
    first_moment = total(signal.residual * first)
    second_moment = total(signal.residual * second)
    determinant = first_square * second_square - product * product
    first_slope = (first_moment * second_square - second_moment * product) / determinant
    second_slope = (second_moment * first_square - first_moment * product) / determinant
    fitted = first_slope * first + second_slope * second
    return Signal(signal.residual - signal.hessian * fitted, signal.hessian)


def choose_pairs(learner: LabelLearner, most_pairs: int) -> list[Pair]:
    """The pairs with the most evidence of an effect beyond those of their two columns."""
    columns = paired_columns(learner.schema)
    evidence_of_pair = {}
    for number, signal in enumerate(learner.read_signals()):
        main_effects = {}
        for column in columns:
            statistic = statistic_of(learner, learner.codes[column], learner.n_codes(column), signal)
            main_effects[column] = np.nan_to_num(statistic.by_row).astype(np.float64)
        for first, second in combinations(columns, 2):
            coded = code_pairs(learner, (first, second))
            if len(coded.keys) <= FEW_LABELS:
                continue
            rest = without_main_effects(learner, signal, main_effects[first], main_effects[second])
            evidence = statistic_of(learner, coded.codes, coded.n_codes, rest).evidence
            if evidence >= LEAST_EVIDENCE:
                evidence_of_pair[Pair((first, second), number)] = evidence
    best_first = sorted(evidence_of_pair, key=lambda pair: -evidence_of_pair[pair])
    return sorted(best_first[:most_pairs])


def learn_pairs(learner: LabelLearner, pairs: Sequence[Pair]) -> list[Learnt]:
    """A statistic for each of these, and then a count for each two columns among them."""
    coded_by_columns = {columns: code_pairs(learner, columns) for columns in sorted({pair.columns for pair in pairs})}
    features = []
    for number, signal in enumerate(learner.read_signals()):
        for columns in (pair.columns for pair in pairs if pair.signal == number):
            coded = coded_by_columns[columns]
            statistic = statistic_of(learner, coded.codes, coded.n_codes, signal)
            feature = LabelFeature(
                STATISTIC, columns, statistic.by_code, coded.keys, number, row_sketch=learner.order.sketch
            )
            features.append(Learnt(feature, statistic.by_row))

    is_hidden = learner.order.position < MOST_HIDDEN_POSITIONS
    for columns, coded in coded_by_columns.items():
        counts = learner.order.count_originals(coded.codes, coded.n_codes, learner.communicator)
        features.append(make_count(LabelFeature(COUNT, columns, counts, coded.keys), coded.codes, is_hidden))
    return features
