"""What can be read straight from the nodes: the columns' importances, and a table with a row for each node."""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import Label
from gpuboost.data.label_features import COUNT, STATISTIC
from gpuboost.data.schema import Schema
from gpuboost.kernels.records import unpack_sets
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model

NO_CHILD = -1  # The tree table has this in place of a leaf's children.


def column_of_node(model: Model) -> HostArray:
    """[node]: the column that it splits on, or LEAF. Several features may come from one column."""
    forest = model.forest
    return np.where(forest.is_leaf, LEAF, model.schema.column_of_feature[forest.nodes["feature"]])


def paired_column_of_node(model: Model) -> HostArray:
    """[node]: the second column, if it splits on a feature of a pair of columns, and else LEAF."""
    forest = model.forest
    last_column = model.schema.last_column_of_feature[forest.nodes["feature"]]
    return np.where(forest.is_leaf | (last_column == column_of_node(model)), LEAF, last_column)


def feature_importances(model: Model) -> HostArray:
    """[column]: its share of the gain of all splits. Without any gain, all shares are zero."""
    schema = model.schema
    # Each column of a pair gets half of a gain. Any other feature gives both halves to its one column.
    first_gains, last_gains = np.zeros((2, len(schema.kinds)))
    for nodes in model.forest.node_blocks():
        is_split = nodes["feature"] != LEAF
        features = nodes["feature"][is_split]
        split_gains = nodes["gain"][is_split]
        np.add.at(first_gains, schema.column_of_feature[features], split_gains)
        np.add.at(last_gains, schema.last_column_of_feature[features], split_gains)
    gains = 0.5 * first_gains + 0.5 * last_gains
    total_gain = math.fsum(gains)
    if total_gain == 0:
        return np.zeros(len(gains))
    return gains / total_gain


def tree_table(model: Model) -> dict[str, HostArray]:
    """Arrays as [node], which docs/reading.md describes. All are copies, which the user is free to change."""
    forest = model.forest
    nodes = forest.nodes
    root = forest.starts[forest.tree_of_node]
    left_within_tree = forest.left - root
    has_threshold = ~forest.is_leaf & (nodes["categorical"] == 0)
    column = column_of_node(model)
    titles = np.array([*model.schema.titles, None], object)  # LEAF picks the last entry.
    return {
        "tree": forest.tree_of_node.copy(),
        "round": forest.tree_of_node // forest.n_outputs,
        "output": forest.output_of_node.copy(),
        "node": np.arange(len(nodes)) - root,
        "depth": forest.depth.copy(),
        "left": np.where(forest.is_leaf, NO_CHILD, left_within_tree),
        "right": np.where(forest.is_leaf, NO_CHILD, left_within_tree + 1),
        "feature": column,
        "feature_name": titles[column],
        "threshold": np.where(has_threshold, nodes["threshold"], np.nan),
        "on_statistic": splits_on(model, STATISTIC),
        "on_count": splits_on(model, COUNT),
        "paired_with": titles[paired_column_of_node(model)],
        "sum_sign": sum_signs(model),
        "left_categories": left_categories(model),
        "missing_left": nodes["missing_left"] != 0,
        "value": nodes["value"].copy(),
        "count": nodes["count"].copy(),
        "cover": forest.covers.copy(),
        "weight": nodes["weight"].copy(),
        "gain": nodes["gain"].copy(),
    }


def splits_on(model: Model, kind: str) -> HostArray:
    """[node]: whether it splits on a label feature of this kind."""
    features = [number for number, feature in model.schema.label_features.items() if feature.kind == kind]
    return np.isin(model.forest.nodes["feature"], features)


def sum_signs(model: Model) -> HostArray:
    """[node]: 1 if it splits on a sum of two columns, −1 if on a difference, and else 0."""
    signs = np.zeros(len(model.schema.column_of_feature) + 1, np.int8)  # LEAF picks the last entry.
    for number, feature in model.schema.sum_features.items():
        signs[number] = -1 if feature.is_difference else 1
    return signs[model.forest.nodes["feature"]]


def left_categories(model: Model) -> HostArray:
    """[node]: at a categorical split, the list of the labels that have a bin and go left; None elsewhere."""
    forest = model.forest
    categories = np.full(len(forest.nodes), None)
    categorical_splits = np.flatnonzero(forest.nodes["categorical"])
    features = forest.nodes["feature"][categorical_splits].tolist()
    bins_by_feature = {feature: labels_with_bins(model.schema, feature) for feature in set(features)}
    for node, feature, bin_goes_left in zip(categorical_splits, features, unpack_sets(forest.sets), strict=True):
        categories[node] = [label for label, code in bins_by_feature[feature] if bin_goes_left[code]]
    return categories


def labels_with_bins(schema: Schema, feature: int) -> list[tuple[Label, int]]:
    return [(label, int(number)) for label, number in schema.numbers_of_labels(feature)]
