"""The label features of a warm start.

The earlier trees must go on predicting as they did, so their features keep their places and their tables. Whatever the
new rows add, such as new labels, goes into further features.

An earlier statistic has seen the earlier rows' targets, and any of those rows may be here again. So no new tree reads
its value. And if the rows do overlap, the scores that the fit starts from use the ordered statistic of the new rows in
its place, which is the same kind of value without the leak. On the very same rows every feature comes out as before,
and the result is that of one long fit.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, MISSING_CODE, Label
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_features import COUNT, SET, STATISTIC, LabelFeature
from gpuboost.data.schema import Schema
from gpuboost.labels.encoding import Encoding
from gpuboost.labels.learner import SET_SIZE, LabelLearner, Learnt, columns_with_many_labels
from gpuboost.labels.order import SKETCH_KEYS
from gpuboost.labels.pairs import Pair, learn_pairs
from gpuboost.labels.signals import Signal
from gpuboost.labels.slopes import learn_slopes


def are_alike(first: LabelFeature, second: LabelFeature) -> bool:
    """Whether two features stand for the same thing, though perhaps from other rows."""
    return first.description == second.description


def are_equal(first: LabelFeature, second: LabelFeature) -> bool:
    have_same_values = np.array_equal(first.values, second.values, equal_nan=True)
    return are_alike(first, second) and have_same_values and np.array_equal(first.keys, second.keys)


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

        for number, feature in self.earlier.items():
            self.carry_over(number, feature, fresh)
        for learnt in fresh:
            if not any(are_equal(learnt.feature, feature) for feature in self.earlier.values()):
                self.add_what_is_new(learnt)

        added = dict(enumerate(self.added, start=len(self.schema.column_of_feature)))
        label_features = dict(self.schema.label_features) | {number: each.feature for number, each in added.items()}
        self.training_values |= {number: each.training_values for number, each in added.items()}
        # Statistics have now seen the rows of both fits, and the lowest keys of both are a sample of those.
        sketch = np.union1d(self.schema.row_sketch, self.learner.sketch_for(label_features.values()))[:SKETCH_KEYS]
        schema = replace(self.schema, label_features=label_features, row_sketch=sketch)
        return Encoding(schema, self.training_values, frozenset(self.retired))

    def carry_over(self, number: int, feature: LabelFeature, fresh: list[Learnt]) -> None:
        """Decide what the training rows have for an earlier feature."""
        alike = [learnt for learnt in fresh if are_alike(learnt.feature, feature)]
        for learnt in alike:
            if are_equal(learnt.feature, feature):
                self.training_values[number] = learnt.training_values
                return
        if feature.kind == SET:
            (column,) = feature.columns
            self.training_values[number] = np.where(self.learner.hidden[column], np.nan, self.look_up(feature))
            return
        if feature.kind == COUNT:  # It has seen no target.
            return

        self.retired.add(number)
        if self.learner.order.shares_rows_with(self.schema.row_sketch):
            earlier_values = self.look_up(feature)
            stand_ins = alike[0].training_values if alike else np.float32(np.nan)
            # A zero is of a label in the first set. It has seen no target, or so many that one hardly counts.
            is_safe = np.isnan(earlier_values) | (earlier_values == 0) | (stand_ins == 0)
            self.training_values[number] = np.where(is_safe, earlier_values, stand_ins)

    def look_up(self, feature: LabelFeature) -> HostArray:
        return feature.look_up([self.learner.signed_codes(column) for column in feature.columns])

    def add_what_is_new(self, learnt: Learnt) -> None:
        """Add a set for the frequent labels that have no bin yet, and a statistic if any label is without one."""
        feature = learnt.feature
        if feature.is_pair:
            return
        (column,) = feature.columns
        has_bin = np.zeros(len(feature.values), bool)
        for earlier in self.earlier.values():
            if earlier.kind == SET and earlier.columns == feature.columns:
                # A new label has the value of missing ones, and so no bin of its own.
                has_bin |= ~np.isnan(earlier.values) & (earlier.values != earlier.values[MISSING_CODE])
        has_bin[MISSING_CODE] = True
        if feature.kind == STATISTIC and not has_bin.all():
            self.added.append(learnt)
        new_members = np.flatnonzero(~np.isnan(feature.values) & ~has_bin)
        if feature.kind == SET and len(new_members):
            self.added.append(self.learner.make_set(column, new_members, self.learner.hidden[column]))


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
    codes = schema.fitted_columns[column].codes_of(labels)
    return [label for label, code in zip(labels, codes, strict=True) if code is None]
