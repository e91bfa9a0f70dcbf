"""From class labels to class numbers and class weights."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.checks import as_finite_floats
from gpuboost.data.integers import exact_array
from gpuboost.data.target_matrix import MAX_OUTPUTS
from gpuboost.data.targets import Targets
from gpuboost.estimators.rules import POSITIVE
from gpuboost.losses.classification import class_weights

MAX_CLASSES = MAX_OUTPUTS
FEW_CLASSES = 16  # Up to this many, a comparison with each is faster than a search.
GUESSING_ROWS = 4096  # So many rows usually have all classes, which spares a sort of the others.


def are_all_among(values: HostArray, classes: HostArray) -> bool:
    return sum(np.count_nonzero(values == label) for label in classes) == len(values)


def distinct_labels(values: HostArray, name: str) -> HostArray:
    """Sorted. Missing labels are refused."""
    if values.dtype.kind in "biuf" and len(values) > GUESSING_ROWS:
        guessed = np.unique(values[:: len(values) // GUESSING_ROWS])
        if len(guessed) <= FEW_CLASSES and np.isfinite(guessed).all() and are_all_among(values, guessed):
            return guessed
    if values.dtype.kind in "fc":
        as_finite_floats(values, name)
    if values.dtype != object:
        return np.unique(values)
    if len(values) and isinstance(values[0], list | set | np.ndarray):
        raise ValueError(f"{name} has several labels in a row. Make a 0/1 matrix of it, as MultiLabelBinarizer does.")
    try:
        labels = sorted(set(values.tolist()))
        if any(label is None or label != label for label in labels):
            raise TypeError("a label is missing")
    except TypeError as error:
        raise ValueError(f"{name} has missing labels (None or NaN), or labels of mixed types: {error}") from error
    return np.fromiter(labels, object)


def find_classes(values: HostArray) -> HostArray:
    classes = distinct_labels(values, "y")
    first_labels = classes[: MAX_CLASSES + 1].tolist()
    if any(isinstance(label, float) and not label.is_integer() for label in first_labels):
        raise ValueError("Unknown label type: y is continuous. Use BoostingRegressor, or give the classes as text.")
    if len(classes) == 1:
        raise ValueError(f"y has only one class, {first_labels[0]!r}, among the rows whose weight is not zero.")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Is it a numeric target?")
    if classes.dtype == object and all(isinstance(label, int | float | np.number) for label in classes):
        return as_numeric_classes(classes.tolist())
    return classes


def as_numeric_classes(labels: list[Any]) -> HostArray:
    """Sorted whole numbers in an array of a numeric type, unless none holds them all exactly."""
    classes = exact_array(labels)
    if classes.dtype == object and labels[0] >= 0 and labels[-1] <= np.iinfo(np.uint64).max:
        return np.array([int(label) for label in labels], np.uint64)
    return classes


def encode_by_comparison(values: HostArray, classes: HostArray, number_type: np.dtype[Any]) -> HostArray | None:
    """The class numbers, or None if some value is no class."""
    if not are_all_among(values, classes):
        return None
    numbers = np.zeros(len(values), number_type)
    for label in classes[1:]:
        numbers += values >= label
    return numbers


def encode_labels(values: HostArray, classes: HostArray, name: str) -> HostArray:
    """Each value's position in `classes`, in the narrowest integer type."""
    number_type = np.min_scalar_type(len(classes))
    can_compare = values.dtype == classes.dtype and classes.dtype != object
    if can_compare and len(classes) <= FEW_CLASSES:
        numbers = encode_by_comparison(values, classes, number_type)
        if numbers is not None:
            return numbers

    present = distinct_labels(values, name)
    number_of_label = {label: number for number, label in enumerate(classes.tolist())}
    unknown = [label for label in present.tolist() if label not in number_of_label]
    if unknown:
        raise ValueError(f"{name} has labels that are not among the model's classes: {unknown[:5]}.")
    numbers_of_present = np.array([number_of_label[label] for label in present.tolist()], number_type)
    return numbers_of_present[np.searchsorted(present, values)]


def weigh_classes(class_weight: Any, classes: HostArray, training: Targets) -> HostArray:
    """Each class's factor on its rows' weights."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = class_weights(training, len(classes))
        mean_total = math.fsum(totals) / len(classes)
        # A class without training rows may still have validation rows. They weigh as the commonest class's do.
        return mean_total / np.where(totals > 0, totals, totals.max())
    if not isinstance(class_weight, Mapping) or not all(map(POSITIVE.accepts, class_weight.values())):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict of numbers above 0, not {class_weight!r}.")

    labels = classes.tolist()
    has_spare_keys = not set(class_weight) <= set(labels)
    covers_all_classes = set(labels) <= set(class_weight)
    # As in scikit-learn, spare keys are fine if all classes are covered, since a fold may lack a class.
    if has_spare_keys and not covers_all_classes:
        raise ValueError(f"class_weight has the keys {list(class_weight)[:10]}, but the classes are {labels[:10]}.")
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)
