"""What can be read straight from the nodes."""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.records import unpack_sets
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model


def feature_importances(model: Model) -> HostArray:
    splits = model.forest.nodes[model.forest.nodes["feature"] != LEAF]
    gains = np.bincount(model.schema.sources[splits["feature"]], splits["gain"], len(model.schema.kinds))
    return gains / (math.fsum(gains) or 1.0)


def tree_table(model: Model) -> dict[str, HostArray]:
    forest, schema = model.forest, model.schema
    nodes, tree = forest.nodes, forest.tree_of_node
    is_split, is_categorical = nodes["feature"] != LEAF, nodes["categorical"] != 0
    column = np.where(is_split, schema.sources[nodes["feature"]], LEAF)
    left = np.where(is_split, forest.left - forest.starts[tree], -1)
    names = np.array([*schema.titles, None], object)
    categories = np.full(len(nodes), None)
    for node, members in zip(np.flatnonzero(is_categorical), unpack_sets(forest.sets), strict=True):
        categories[node] = [
            label for label, member in zip(schema.labels[column[node]], members, strict=False) if member
        ]
    return {
        "tree": tree.copy(),
        "round": tree // forest.n_outputs,
        "output": tree % forest.n_outputs,
        "node": np.arange(len(nodes)) - forest.starts[tree],
        "depth": forest.depth.copy(),
        "left": left,
        "right": np.where(is_split, left + 1, -1),
        "feature": column,
        "feature_name": names[column],
        "threshold": np.where(is_split & ~is_categorical, nodes["threshold"], np.nan),
        "on_statistic": np.isin(nodes["feature"], list(model.statistics)),
        "left_categories": categories,
        "missing_left": nodes["missing_left"] != 0,
        **{name: nodes[name].copy() for name in ("value", "count", "weight", "gain")},
    }
