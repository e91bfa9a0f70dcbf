"""A model's intercept, categorical splits and inputs, in terms that any export can use."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.label_features import LabelFeature, split_pair_keys
from gpuboost.data.schema import Schema
from gpuboost.kernels.records import unpack_sets
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model

METADATA_KEY = "gpuboost"  # An export has the text of `describe_inputs` under this name.


def with_intercept_in_trees(forest: Forest) -> Forest:
    """Each output's first tree takes the intercept into its values. Adding the trees in order then rounds as we do."""
    nodes = forest.nodes.copy()
    first_round = slice(forest.starts[forest.n_outputs])
    nodes["value"][first_round] += forest.intercept[forest.output_of_node[first_round]]
    return replace(forest, intercept=np.zeros(forest.n_outputs), nodes=nodes)


def codes_opposite_missing(model: Model) -> dict[int, HostArray]:
    """By categorical split, in the order of the nodes: the codes that do not go where missing values go.

    An export tests for these, so that any other number goes with the missing values, as an unseen label does.
    """
    nodes = model.forest.nodes
    splits = np.flatnonzero(nodes["categorical"]).tolist()
    codes = {}
    for node, code_goes_left in zip(splits, unpack_sets(model.forest.sets), strict=True):
        n_labels = model.schema.label_counts[nodes["feature"][node]]
        codes[node] = np.flatnonzero(code_goes_left[:n_labels] != nodes["missing_left"][node])
    return codes


def describe_inputs(model: Model) -> str:
    """JSON from which a server can encode rows without gpuboost: the classes, and where each feature comes from."""
    schema = model.schema
    features = []
    for feature, column in enumerate(schema.column_of_feature.tolist()):
        description: dict[str, object] = {"column": schema.name_of(column), "kind": schema.kinds[column]}
        if column in schema.labels:
            description |= describe_labels(schema, feature)
        if feature in schema.sum_features:
            first, second = schema.sum_features[feature].terms
            description["paired_with"] = schema.name_of(second.column)
            description["centres"] = [first.centre, second.centre]
            description["factors"] = [first.factor, second.factor]
        features.append(description)
    if schema.offset_column is not None:
        features.append({"column": schema.name_of(schema.offset_column), "kind": schema.kinds[schema.offset_column]})
    return json.dumps({"features": features, "classes": model.class_labels}, default=str)


def describe_labels(schema: Schema, feature: int) -> dict[str, object]:
    """Labels with their "numbers", and the number for all "other" labels and for missing values.

    JSON has no NaN, so null stands for it. A label is left out if it has the number of the others.
    """
    label_feature = schema.label_features.get(feature)
    if label_feature is None:
        return {"numbers": schema.numbers_of_labels(feature), "other": None}
    *numbers, other = (None if math.isnan(value) else value for value in label_feature.values.tolist())
    description: dict[str, object] = {"other": other}
    labels: Sequence[object] = schema.labels[label_feature.columns[0]]
    if label_feature.is_pair:
        description["paired_with"] = schema.name_of(label_feature.columns[1])
        labels = pairs_of_labels(schema, label_feature)
    pairs = zip(labels, numbers, strict=True)
    return {"numbers": [(label, number) for label, number in pairs if number != other]} | description


def pairs_of_labels(schema: Schema, feature: LabelFeature) -> list[tuple[object, ...]]:
    """[key]: its two labels, with None for a missing value."""
    labels_by_side = []
    for column, codes in zip(feature.columns, split_pair_keys(feature.keys), strict=True):
        labels = [*schema.labels[column], None]  # MISSING_CODE picks the last entry.
        labels_by_side.append([labels[code] for code in codes.tolist()])
    return list(zip(*labels_by_side, strict=True))
