"""A fit's label features: which they are, where they stand, and what the training rows have for them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_features import SET, LabelFeature
from gpuboost.data.schema import Schema
from gpuboost.kernels.blocks import Matrix
from gpuboost.labels.learner import LabelLearner, columns_with_many_labels
from gpuboost.labels.pairs import choose_pairs, learn_pairs, paired_columns
from gpuboost.labels.signals import Signal
from gpuboost.labels.slopes import learn_slopes


@dataclass(frozen=True)
class Encoding:
    """A schema with its label features. The dicts are by feature, and their arrays are [training row]."""

    schema: Schema
    training_values: Mapping[int, HostArray] = field(default_factory=dict)
    retired: frozenset[int] = frozenset()  # the statistics of a warm start that only its earlier trees may read

    def encode(self, dataset: Dataset, is_training: bool) -> Dataset:
        """The dataset with the features that the trees read."""
        known_values = self.training_values if is_training else {}

        def read_matrices() -> Iterator[Matrix]:
            for span, inputs in dataset.matrices_with_rows():
                yield self.schema.features(inputs, {feature: values[span] for feature, values in known_values.items()})

        return replace(dataset, read_matrices=read_matrices, n_features=len(self.schema.column_of_feature))

    def for_new_trees(self) -> "Encoding":
        """The encoding in which a retired statistic tells only whether it knows a label."""
        if not self.retired:
            return self
        label_features = dict(self.schema.label_features)
        for number in self.retired:
            feature = label_features[number]
            label_features[number] = replace(feature, values=np.where(np.isnan(feature.values), feature.values, 0))
        kept_values = {number: values for number, values in self.training_values.items() if number not in self.retired}
        return Encoding(replace(self.schema, label_features=label_features), kept_values)


def is_plain_codes(feature: LabelFeature) -> bool:
    """Whether looking a feature up would change nothing."""
    n_labels = len(feature.values) - 1
    return feature.kind == SET and np.array_equal(
        feature.values, np.append(np.arange(n_labels), np.nan), equal_nan=True
    )


def learn_encoding(
    schema: Schema, training: Dataset, read_signals: Callable[[], Iterator[Signal]], most_pairs: int, seed: int
) -> Encoding:
    """For a new model. A column's first feature stands in its place, and all others follow the last column.

    Pairs come last, so the features without them are the first of those with them.
    """
    columns = columns_with_many_labels(schema)
    columns_to_pair = paired_columns(schema) if most_pairs else []
    if not columns and not columns_to_pair:
        return Encoding(schema)
    learner = LabelLearner(schema, training, sorted({*columns, *columns_to_pair}), read_signals, seed)

    by_feature = {}
    further = []
    for column in columns:
        first, *others = learner.learn_column(column)
        by_feature[schema.first_feature(column)] = first
        further += others
    further += learn_slopes(learner)
    if columns_to_pair:
        further += learn_pairs(learner, choose_pairs(learner, most_pairs))
    by_feature |= dict(enumerate(further, start=len(schema.feature_columns)))

    label_features = {
        number: learnt.feature
        for number, learnt in by_feature.items()
        if not (number < len(schema.feature_columns) and is_plain_codes(learnt.feature))
    }
    training_values = {number: learnt.training_values for number, learnt in by_feature.items()}
    return Encoding(replace(schema, label_features=label_features), training_values)
