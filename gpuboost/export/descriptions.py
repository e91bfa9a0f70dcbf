"""A model's categorical splits, link and inputs, in terms that any export can use."""

import json
import math
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.records import unpack_sets
from gpuboost.model.model import Model

METADATA_KEY = "gpuboost"  # An export has the text of `describe_inputs` under this name.
INVERSE_OF_LINK = {"identity": "identity", "log": "exponential", "logit": "sigmoid"}


class InverseLink(NamedTuple):
    """How raw scores become predictions."""

    function: str  # as Treelite names it: "identity", "exponential", "sigmoid" or "softmax"
    score_factor: float  # The scores are multiplied by this before a sigmoid.


def describe_link(model: Model) -> InverseLink:
    link = model.link
    if link.gives_classes and model.n_outputs > 1:
        return InverseLink("softmax", 1.0)
    return InverseLink(INVERSE_OF_LINK[link.name], link.score_factor)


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
            description["numbers"] = numbers_of_labels(model, feature, column)
        features.append(description)
    if schema.offset_column is not None:
        features.append({"column": schema.name_of(schema.offset_column), "kind": schema.kinds[schema.offset_column]})
    return json.dumps({"features": features, "classes": model.class_labels}, default=str)


def numbers_of_labels(model: Model, feature: int, column: int) -> list[tuple[object, float]]:
    """Pairs of a label and what stands for it in a feature: its code, or its target statistic.

    JSON has no NaN, so a label without a statistic is left out. It then counts as unseen, which comes to the same.
    """
    labels = model.schema.labels[column]
    if feature in model.statistics:
        numbers = model.statistics[feature].tolist()
    else:
        numbers = list(range(len(labels)))
    return [(label, number) for label, number in zip(labels, numbers, strict=True) if not math.isnan(number)]
