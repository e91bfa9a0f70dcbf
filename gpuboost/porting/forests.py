"""The libraries' random forests, which they configure as boosting, as parameters of our forests."""

import math
from typing import Any

from gpuboost.porting.configuration import Configuration

# Our forests have these under the same names as boosting.
SHARED = (
    *("n_estimators", "max_depth", "max_leaf_nodes", "min_split_gain", "random_splits", "max_bins", "class_weight"),
    *("categorical_features", "category_smoothing", "min_samples_group", "monotonic_cst", "interaction_cst"),
    *("random_state", "n_jobs", "device", "verbose"),
)
LARGEST_CLASS_HESSIAN = 0.25  # of a row, under the logistic loss
NEGLIGIBLE_L2 = 1.0  # It is XGBoost's default, and shrinks a leaf as one more row would.


def as_forest(configuration: Configuration, boosting: dict[str, Any]) -> dict[str, Any]:
    """A forest's parameters, from those that the configuration would have if it were boosting."""
    loss = boosting.get("loss", "squared_error")
    has_classes = loss in ("log_loss", "damped_log_loss")
    is_lacking = {
        "loss": loss != "squared_error" and not has_classes,
        "l2_regularization": boosting["l2_regularization"] > NEGLIGIBLE_L2,
        "l1_regularization": boosting["l1_regularization"] > 0,
        "max_delta_step": boosting["max_delta_step"] is not None,
        "min_split_gain": has_classes and boosting["min_split_gain"] > 0,
        "n_iter_no_change": "n_iter_no_change" in boosting,
    }
    for name, row in configuration.rows.items():
        if is_lacking.get(row.own_name):
            configuration.refuse(name, "Our forests average plain means of the targets or the classes, in all trees.")
    row_hessian = LARGEST_CLASS_HESSIAN if has_classes else 1.0
    # No boosted estimator takes `max_samples`, so none can take a forest's parameters by mistake.
    return {name: boosting[name] for name in SHARED if name in boosting} | {
        "min_samples_leaf": max(boosting["min_samples_leaf"], math.ceil(boosting["min_child_weight"] / row_hessian)),
        "max_features": boosting["max_features_per_tree"] * boosting["max_features"],
        "bootstrap": False,
        "max_samples": boosting["subsample"],
    }
