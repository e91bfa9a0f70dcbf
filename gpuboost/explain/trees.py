"""What can be read straight from the nodes: the columns' importances, and a table with a row for each node."""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.records import unpack_sets
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model

NO_CHILD = -1  # The tree table has this in place of a leaf's children.


def column_of_node(model: Model) -> HostArray:
    """[node]: the column that it splits on, or LEAF. Several features may come from one column."""
    forest = model.forest
    return np.where(forest.is_leaf, LEAF, model.schema.column_of_feature[forest.nodes["feature"]])


def feature_importances(model: Model) -> HostArray:
    """[column]: its share of the gain of all splits. Without any gain, all shares are zero."""
    splits = model.forest.nodes[~model.forest.is_leaf]
    columns = model.schema.column_of_feature[splits["feature"]]
    gains = np.bincount(columns, weights=splits["gain"], minlength=len(model.schema.kinds))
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
        "on_statistic": np.isin(nodes["feature"], list(model.statistics)),
        "left_categories": left_categories(model, column),
        "missing_left": nodes["missing_left"] != 0,
        "value": nodes["value"].copy(),
        "count": nodes["count"].copy(),
        "cover": forest.covers.copy(),
        "weight": nodes["weight"].copy(),
        "gain": nodes["gain"].copy(),
    }


def left_categories(model: Model, column: HostArray) -> HostArray:
    """[node]: the list of labels that go left at a categorical split, and None elsewhere. `column` is [node]."""
    forest = model.forest
    categories = np.full(len(forest.nodes), None)
    categorical_splits = np.flatnonzero(forest.nodes["categorical"])
    for node, code_goes_left in zip(categorical_splits, unpack_sets(forest.sets), strict=True):
        labels = model.schema.labels[column[node]]
        categories[node] = [label for code, label in enumerate(labels) if code_goes_left[code]]
    return categories
