"""A classifier's target that is a 0/1 matrix. Each column is a label, and is learnt as two classes are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.data.target_matrix import has_any_target, refuse_entries, require_columns
from gpuboost.data.targets import Targets
from gpuboost.engine.label_metrics import CLASSES_OF_A_LABEL, are_all_right
from gpuboost.engine.scaling import unit_of_weights
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.labels import weigh_classes
from gpuboost.estimators.several_targets import rank_patterns

MOST_COUNTED_LABELS = 255
WIDEST_WEIGHT_RATIO = 2.0**40  # Beyond this, exact sums would lose the lighter entries.


def encode_label_matrix(target: HostArray, objective: Objective, name: str) -> HostArray:
    """Float32 of [row, label]: 0, 1, or NaN where it is missing."""
    require_columns(target, name, objective.loss.n_outputs)
    is_wrong = (target != 0) & (target != 1) & ~np.isnan(target)
    requirement = f"{name} has several columns, so each is a label and must hold 0, 1 or missing values"
    refuse_entries(target, is_wrong, requirement, objective.output_names)
    return target.astype(np.float32, copy=False)


def label_strata(target: HostArray) -> HostArray:
    return rank_patterns(np.concatenate([target == 1, np.isnan(target)], axis=1))


def label_kinds(target: HostArray) -> HostArray:
    """A row's number of labels, and whether it has each entry. A label can be learnt without either of its values."""
    n_labels = np.minimum(np.count_nonzero(target == 1, axis=1), MOST_COUNTED_LABELS)
    return np.column_stack([n_labels.astype(np.uint8), np.isnan(target)])


def class_weight_by_label(class_weight: Any, n_labels: int) -> Sequence[Any]:
    """The parameter for each label, from one for all or a list."""
    by_label = class_weight if isinstance(class_weight, list | tuple) else [class_weight] * n_labels
    if len(by_label) != n_labels:
        raise ValueError(f"class_weight has {len(by_label)} entries for {n_labels} labels.")
    for own in by_label:
        if isinstance(own, Mapping) and not set(own) <= {0, 1}:
            raise ValueError(
                f"With several labels, class_weight weighs a label's 0 and 1, but it has the keys {list(own)[:10]}. "
                "To weigh each label in its own way, give a list with a dict for each."
            )
    return by_label


def weigh_labels(class_weight: Any, training: Targets) -> HostArray:
    """`Targets.label_weights`. A label's weights bear on its own trees alone."""
    factors = np.ones((training.n_columns, 2))
    unit_of_rows = unit_of_weights(training)
    for label, own in enumerate(class_weight_by_label(class_weight, training.n_columns)):
        rows = training.of_column(label)
        if rows.total_weight == 0:
            continue  # `TrainingData` refuses such a label, and knows its name.
        own_factors = weigh_classes(own, CLASSES_OF_A_LABEL, rows)
        # The engine counts the rows' weights in their unit. Each label gets the one that a fit to it alone would have.
        own_unit = unit_of_weights(rows.weighted_by_class(own_factors))
        factors[label] = own_factors * (unit_of_rows / own_unit)
    if not factors.max() <= WIDEST_WEIGHT_RATIO * factors.min():
        raise ValueError(f"class_weight makes some entries over {WIDEST_WEIGHT_RATIO:.0e} times as heavy as others.")
    return factors


def with_label_weights(parts: Sequence[Dataset], class_weight: Any) -> list[Dataset]:
    """The training data and any validation data. Their rows get weights too, which makes the fit a weighted one."""
    label_weights = weigh_labels(class_weight, parts[0].targets)
    weighted_parts = []
    for part in parts:
        weight = np.ones(part.n_rows) if part.targets.weight is None else part.targets.weight
        weighted_parts.append(replace(part, targets=part.targets._replace(weight=weight, label_weights=label_weights)))
    return weighted_parts


def subset_accuracy(y: HostArray, predicted: HostArray, sample_weight: HostArray | None) -> float:
    """The share of the rows whose known labels are all predicted right. Rows without any do not count."""
    refuse_entries(y, (y != 0) & (y != 1) & ~np.isnan(y), "y must hold 0, 1 or missing values", names=())
    weight = has_any_target(y) * (1.0 if sample_weight is None else sample_weight)
    if not weight.any():
        raise ValueError("y has no label to score: every entry is missing, or has the weight zero.")
    return float(np.average(are_all_right(y, predicted), weights=weight))
