"""The label features of a warm start.

The earlier trees must go on predicting as they did, so their features keep their places and their tables. Whatever the
new rows add, such as new labels, goes into further features.

An earlier statistic has seen the earlier rows' targets, and any of those rows may be here again. So no new tree reads
its value. If most of its rows are here, the training rows get values from `standing_in.py` in its place, which are of
the same kind but without the leak. On the very same rows every feature comes out as before, and the result is that of
one long fit.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, MISSING_CODE, Label
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_features import SET, STATISTIC, LabelFeature
from gpuboost.data.schema import Schema
from gpuboost.labels.encoding import Encoding
from gpuboost.labels.learner import SET_SIZE, LabelLearner, Learnt, columns_with_many_labels
from gpuboost.labels.pairs import Pair, learn_pairs
from gpuboost.labels.signals import Signal
from gpuboost.labels.slopes import learn_slopes
from gpuboost.labels.standing_in import needs_stand_in, stand_ins


def are_equal(first: LabelFeature, second: LabelFeature) -> bool:
    have_same_values = np.array_equal(first.values, second.values, equal_nan=True)
    return first.description == second.description and have_same_values and np.array_equal(first.keys, second.keys)


class Continuation:
    """Builds the encoding of a warm start, given the schema of its model with the new labels added."""

    def __init__(self, learner: LabelLearner) -> None:
        self.learner = learner
        self.schema = learner.schema
        self.earlier = dict(self.schema.label_features)
        for column in columns_with_many_labels(self.schema):
            plain_codes = plain_set(column, len(self.schema.labels[column]), len(self.schema.labels[column]))
            self.earlier.setdefault(self.schema.first_feature(column), plain_codes)
        self.added: list[Learnt] = []
        self.training_values: dict[int, HostArray] = {}
        self.retired: set[int] = set()

    def build(self) -> Encoding:
        fresh = []
        for column in columns_with_many_labels(self.schema):
            fresh += self.learner.learn_column(column)
        fresh += learn_slopes(self.learner)
        statistics = [feature for feature in self.earlier.values() if feature.kind == STATISTIC]
        pairs = sorted(Pair(feature.columns, feature.signal) for feature in statistics if feature.is_pair)
        if pairs:
            fresh += learn_pairs(self.learner, pairs)

        for learnt in fresh:
            if not any(are_equal(learnt.feature, feature) for feature in self.earlier.values()):
                self.add_what_is_new(learnt)
        for number, feature in self.earlier.items():
            self.carry_over(number, feature, fresh)
        self.replace_seen_statistics()

        added = dict(enumerate(self.added, start=len(self.schema.column_of_feature)))
        label_features = dict(self.schema.label_features) | {number: each.feature for number, each in added.items()}
        self.training_values |= {number: each.training_values for number, each in added.items()}
        schema = replace(self.schema, label_features=label_features)
        return Encoding(schema, self.training_values, frozenset(self.retired))

    def carry_over(self, number: int, feature: LabelFeature, fresh: list[Learnt]) -> None:
        """Decide what the training rows have for an earlier feature."""
        for learnt in fresh:
            if are_equal(learnt.feature, feature):
                self.training_values[number] = learnt.training_values
                return
        if feature.kind == SET:
            self.training_values[number] = np.where(self.is_hidden(feature), np.nan, self.learner.look_up(feature))
        elif feature.kind == STATISTIC:  # A count has seen no target, and is simply looked up.
            self.retired.add(number)

    def replace_seen_statistics(self) -> None:
        """Give the training rows stand-ins for the retired statistics that have seen them."""
        # By columns and slope, and then by the fit, from the oldest on. What remains differs only in the signal.
        grouped: dict[Hashable, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number in sorted(self.retired):
            feature = self.earlier[number]
            if needs_stand_in(self.learner, feature):
                grouped[feature.columns, feature.along][feature.row_sketch.tobytes()].append(number)

        for numbers_by_fit in grouped.values():
            older_sketches: list[HostArray] = []
            for numbers in numbers_by_fit.values():
                features = [self.earlier[number] for number in numbers]
                for number, values in zip(numbers, stand_ins(self.learner, features, older_sketches), strict=True):
                    self.training_values[number] = self.mix_with_safe_values(self.earlier[number], values)
                older_sketches.append(features[0].row_sketch)
            # Stand-ins are related to each other only roughly, so new trees read just those for the latest fit.
            self.retired.difference_update(numbers)

    def mix_with_safe_values(self, feature: LabelFeature, stand_in: HostArray) -> HostArray:
        """[row]: the statistic's own value where that gives nothing away, and elsewhere the stand-in."""
        own_values = self.learner.look_up(feature)
        is_safe = np.isnan(own_values) | (own_values == 0)  # A zero is of a label that was in the first set.
        if not feature.is_pair:
            # A bin tells the trees at least as much. And they correct each such label, so they need its true score.
            (column,) = feature.columns
            sets = [*self.earlier.values(), *(learnt.feature for learnt in self.added)]
            is_safe |= has_own_bin(column, self.learner.n_codes(column), sets)[self.learner.codes[column]]
        return np.where(self.is_hidden(feature), np.nan, np.where(is_safe, own_values, stand_in))

    def is_hidden(self, feature: LabelFeature) -> HostArray | bool:
        """[row]. A pair's statistic has no hidden rows."""
        return False if feature.is_pair else self.learner.hidden[feature.columns[0]]

    def add_what_is_new(self, learnt: Learnt) -> None:
        """Add a set for the frequent labels that have no bin yet, and a statistic if any label is without one."""
        feature = learnt.feature
        if feature.is_pair:
            return
        (column,) = feature.columns
        has_bin = has_own_bin(column, len(feature.values), self.earlier.values())
        has_bin[MISSING_CODE] = True
        if feature.kind == STATISTIC and not has_bin.all():
            self.added.append(learnt)
        new_members = np.flatnonzero(~np.isnan(feature.values) & ~has_bin)
        if feature.kind == SET and len(new_members):
            self.added.append(self.learner.make_set(column, new_members, self.learner.hidden[column]))


def has_own_bin(column: int, n_codes: int, features: Iterable[LabelFeature]) -> HostArray:
    """[code]: whether one of these features is a set that gives it a bin."""
    has_bin = np.zeros(n_codes, bool)
    for feature in features:
        if feature.kind == SET and feature.columns == (column,):
            # A new label has the value of missing ones, and so no bin of its own.
            has_bin |= ~np.isnan(feature.values) & (feature.values != feature.values[MISSING_CODE])
    return has_bin


def plain_set(column: int, n_with_bins: int, n_labels: int) -> LabelFeature:
    """The set in which the first labels have their codes as bins."""
    values = np.full(n_labels + 1, np.nan, np.float32)
    values[:n_with_bins] = np.arange(n_with_bins)
    return LabelFeature(SET, (column,), values)


def continue_encoding(
    schema: Schema, training: Dataset, read_signals: Callable[[], Iterator[Signal]], seed: int
) -> Encoding:
    """For a warm start. `schema` is from `extend_schema`."""
    paired = [column for feature in schema.label_features.values() for column in feature.columns]
    columns = sorted({*columns_with_many_labels(schema), *paired})
    if not columns:
        return Encoding(schema)
    return Continuation(LabelLearner(schema, training, columns, read_signals, seed)).build()


def extend_schema(schema: Schema, found: Schema) -> Schema:
    """A model's schema, with the labels that a warm start's rows add, and with its empty columns filled.

    `found` is the schema of those rows alone, with its columns in the same order. New labels get the next codes, and
    every earlier feature takes them as missing, as it did while they were unseen.
    """
    kinds = [new if old == EMPTY else old for old, new in zip(schema.kinds, found.kinds, strict=True)]
    labels = {}
    label_features = dict(schema.label_features)
    for column in (column for column, kind in enumerate(kinds) if kind == CATEGORY):
        known = schema.labels.get(column, [])
        labels[column] = known + new_labels(schema, column, found.labels.get(column, []))
        n_labels = len(labels[column])
        for number, feature in schema.label_features.items():
            if feature.columns == (column,):
                padded = np.pad(feature.values, (0, n_labels - len(known)), mode="edge")
                label_features[number] = replace(feature, values=padded)
        if n_labels > SET_SIZE:
            label_features.setdefault(schema.first_feature(column), plain_set(column, len(known), n_labels))
    return replace(schema, kinds=kinds, labels=labels, label_features=dict(sorted(label_features.items())))


def new_labels(schema: Schema, column: int, labels: list[Label]) -> list[Label]:
    """Those of the labels that match none of the column's."""
    codes = schema.fitted_column(column).codes_of(labels)
    return [label for label, code in zip(labels, codes, strict=True) if code is None]
