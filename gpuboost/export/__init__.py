"""Models for other runtimes. An export reads the float64 matrix that the estimator's `encode` gives."""

import json

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.records import unpack_sets
from gpuboost.losses.classification import Logistic as Logistic
from gpuboost.losses.classification import Softmax as Softmax
from gpuboost.losses.links import Link
from gpuboost.model.model import Model


def category_rules(model: Model) -> dict[int, HostArray]:
    """For each categorical split, the codes that do not go where missing values go.

    Any other number then counts as missing, as an unseen label does.
    """
    nodes, rules = model.forest.nodes, {}
    for node, members in zip(
        np.flatnonzero(nodes["categorical"]).tolist(), unpack_sets(model.forest.sets), strict=True
    ):
        n_levels = model.schema.level_counts[nodes["feature"][node]]
        rules[node] = np.flatnonzero(members[:n_levels] != nodes["missing_left"][node])
    return rules


def describe_link(link: Link, n_outputs: int) -> tuple[str, float]:
    """The function from scores to predictions, and the factor on the scores before it."""
    if link.gives_classes and n_outputs > 1:
        return "softmax", 1.0
    function = {"identity": "identity", "log": "exponential", "logit": "sigmoid"}[link.name]
    return function, link.score_factor


def describe_inputs(model: Model) -> str:
    """JSON from which a server can encode rows without gpuboost."""
    features = []
    for feature, column in enumerate(model.schema.sources.tolist()):
        features.append({"column": model.schema.name_of(column), "kind": model.schema.kinds[column]})
        if column in model.schema.labels:
            labels = model.schema.labels[column]
            numbers = model.statistics.get(feature, np.arange(len(labels))).tolist()
            features[-1]["numbers"] = tuple(pair for pair in zip(labels, numbers, strict=True) if pair[1] == pair[1])
    return json.dumps({"features": features, "classes": model.class_labels}, default=str)
