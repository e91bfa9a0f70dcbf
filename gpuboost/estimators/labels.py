"""Class labels to class numbers and class weights."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.estimators.inputs import as_finite_floats
from gpuboost.estimators.parameters import POSITIVE
from gpuboost.losses.classification import class_weights

MAX_CLASSES = 10_000
FEW_CLASSES = 16  # a comparison with each is faster than a search


def distinct_labels(values: HostArray, name: str) -> HostArray:
    if values.dtype.kind in "fc":
        as_finite_floats(values, name)
    if values.dtype != object:
        return np.unique(values)
    try:
        labels = sorted(set(values.tolist()))
        if any(label is None or label != label for label in labels):
            raise TypeError("a label is missing")
    except TypeError as error:
        raise ValueError(f"{name} has missing labels (None or NaN), or labels of mixed types: {error}") from error
    return np.fromiter(labels, object)


def find_classes(values: HostArray) -> HostArray:
    classes = distinct_labels(values, "y")
    if any(isinstance(label, float) and not label.is_integer() for label in classes[: MAX_CLASSES + 1].tolist()):
        raise ValueError("Unknown label type: y is continuous. Use BoostingRegressor, or give the classes as text.")
    if len(classes) == 1:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}, among the rows whose weight is not zero.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Is it a numeric target?")
    if classes.dtype == object and all(isinstance(label, int | float | np.number) for label in classes):
        return np.array(classes.tolist())
    return classes


def encode_labels(values: HostArray, classes: HostArray, name: str) -> HostArray:
    """Class numbers, in the narrowest type."""
    codes = np.zeros(len(values), np.min_scalar_type(len(classes)))
    if len(classes) <= FEW_CLASSES and values.dtype == classes.dtype != object:
        for label in classes[1:]:
            codes += values >= label
        if sum(np.count_nonzero(values == label) for label in classes) == len(values):
            return codes
    present, numbers = distinct_labels(values, name), {label: index for index, label in enumerate(classes.tolist())}
    unknown = [label for label in present.tolist() if label not in numbers]
    if unknown:
        raise ValueError(f"{name} has labels that are not among the model's classes: {unknown[:5]}.")
    return np.array([numbers[label] for label in present.tolist()], codes.dtype)[np.searchsorted(present, values)]


def weigh_classes(class_weight: Any, classes: HostArray, rows: Targets) -> HostArray:
    """Each class's factor on its rows' weights."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = class_weights(rows, len(classes))
        return math.fsum(totals) / len(classes) / np.where(totals > 0, totals, totals.max())
    if not isinstance(class_weight, Mapping) or not all(map(POSITIVE.accepts, class_weight.values())):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict of numbers above 0, not {class_weight!r}.")
    labels = classes.tolist()
    # As in scikit-learn, spare keys are fine if all classes are covered: a fold may lack a class.
    if not (set(class_weight) <= set(labels) or set(labels) <= set(class_weight)):
        raise ValueError(f"class_weight has the keys {list(class_weight)[:10]}, but the classes are {labels[:10]}.")
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)
