"""A forest's parameters, and its fit from the user's arguments to a `FitResult`. Nothing here changes the estimator."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.sources import Source
from gpuboost.engine.averaging import grow_forest
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.result import FitResult
from gpuboost.engine.self_check import Variant
from gpuboost.engine.training import TrainingInterrupt, make_model
from gpuboost.engine.training_data import TrainingData
from gpuboost.estimators.defaults import draw_seed
from gpuboost.estimators.fitting import BaseFit
from gpuboost.estimators.out_of_bag import merge_copies, with_out_of_bag
from gpuboost.estimators.parameters import EnsembleParameters
from gpuboost.estimators.rules import NONE, PROBABILITY, RULES, Rule, integer, is_number, one_of
from gpuboost.estimators.task import Task
from gpuboost.kernels.protocol import Kernels

FLOAT_SHARE = Rule(
    "a float above 0.0 and at most 1.0",
    lambda value: is_number(value) and not isinstance(value, Integral) and 0 < value <= 1,
)
# These differ from boosting's, which the other parameters share.
OWN_RULES = {
    "n_estimators": integer(1),
    "max_depth": integer(1) | NONE,
    "min_samples_leaf": integer(1),
    "min_weight_fraction_leaf": Rule("a number from 0 to 0.5", lambda value: is_number(value) and 0 <= value <= 0.5),
    "max_features": FLOAT_SHARE | integer(1) | one_of("sqrt", "log2", None),
    "max_samples": FLOAT_SHARE | integer(1) | NONE,
    "random_splits": PROBABILITY,
}

# A far lighter leaf than a typical row, which weighs 1 here, would have little but rounding for its mean.
LEAST_LEAF_WEIGHT = 1e-4

# What makes the trees of boosting those of a forest.
UNSHRUNK_TREES: dict[str, Any] = {
    "learning_rate": 1.0,
    "depth_spread": 0,
    "l2_regularization": 0.0,
    "l1_regularization": 0.0,
    "min_child_weight": LEAST_LEAF_WEIGHT,
    "max_delta_step": None,
    "max_features_per_tree": 1.0,
    "max_label_pairs": 0,
    "summed_columns": (),
    "init": None,
}


@dataclass(kw_only=True, eq=False, repr=False)
class ForestParameters(EnsembleParameters):
    """The parameters that a forest adds to those that it shares with boosting."""

    n_estimators: int = 300
    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    min_samples_leaf: int = 1
    min_weight_fraction_leaf: float = 0.0
    min_split_gain: float = 0.0
    max_features: float | int | str | None = 1.0
    bootstrap: bool = True
    max_samples: float | int | None = None
    random_splits: float = 0.0


FOREST_RULES = {field.name: (RULES | OWN_RULES)[field.name] for field in fields(ForestParameters)}


def count_node_columns(max_features: float | str | None, n_columns: int) -> int:
    """As in scikit-learn, all are rounded down, and a count may be above the number of columns."""
    if max_features is None:
        return n_columns
    if isinstance(max_features, str):
        count = math.isqrt(n_columns) if max_features == "sqrt" else n_columns.bit_length() - 1
    elif isinstance(max_features, int):
        count = max_features
    else:
        count = int(max_features * n_columns)
    return min(max(count, 1), n_columns)


def share_of_rows(max_samples: float | None, n_rows: int) -> float:
    if max_samples is None:
        return 1.0
    if not isinstance(max_samples, int):
        return max(max_samples, 1 / n_rows)
    if max_samples > n_rows:
        raise ValueError(f"max_samples={max_samples} is more than the {n_rows:,} rows whose weight is above zero.")
    return max_samples / n_rows


def with_least_leaf_weight(parameters: Parameters, data: TrainingData, fraction: float) -> Parameters:
    """The parameters under which a leaf has at least this fraction of the mean weight of a sample."""
    scaled_weight = fraction * parameters.subsample * data.targets.weight_of_terms(terms_per_row=1)
    with np.errstate(over="ignore"):
        least_weight = float(np.ldexp(scaled_weight, -data.weight_shift))
    return replace(parameters, min_child_weight=max(least_weight, parameters.min_child_weight))


class ForestFit(BaseFit):
    """A `BaseFit` that averages its trees."""

    def kernel_variant(self, parameters: Parameters) -> Variant:
        return super().kernel_variant(parameters)._replace(is_forest=True)

    def resolve_values(self) -> dict[str, Any]:
        """For `parameters_`: those that decide the model, with a count of columns, a share of rows, and a seed."""
        deciding_names = {field.name for field in fields(Parameters)} | {"max_samples", "min_weight_fraction_leaf"}
        given = {name: getattr(self.estimator, name) for name in FOREST_RULES if name in deciding_names}
        values = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
        values["max_features"] = count_node_columns(values["max_features"], len(self.schema.feature_columns))
        values["max_samples"] = share_of_rows(values["max_samples"], self.n_rows)
        values["random_state"] = draw_seed(values["random_state"])
        return values

    def engine_parameters(self, values: dict[str, Any]) -> Parameters:
        """A column with many labels may become several features, and a node draws the same share of those."""
        renamed = dict(values)
        del renamed["min_weight_fraction_leaf"]  # `grow` applies it, once the weights are known.
        renamed["subsample"] = renamed.pop("max_samples")
        renamed["max_features"] /= len(self.schema.feature_columns)
        return Parameters(**UNSHRUNK_TREES, **renamed)

    def grow(self, kernels: Kernels, parameters: Parameters, values: dict[str, Any]) -> FitResult:
        (training,) = self.datasets(kernels)
        merged = training
        places: HostArray | slice = slice(None)
        if parameters.samples_rows:
            merged, places = merge_copies(training, self.schema)
        self.reserve(kernels, [merged.n_rows])
        data = self.prepare(kernels, [merged], parameters.binning)
        parameters = with_least_leaf_weight(parameters, data, values["min_weight_fraction_leaf"])
        forest, out_of_bag_scores, interrupt = grow_forest(data, parameters, self.progress)
        result = FitResult(make_model(data, forest), {}, values, kernels.device, kernels.name, record=data.record)
        if interrupt is not None:
            raise TrainingInterrupt(result).with_traceback(interrupt.__traceback__)
        if out_of_bag_scores is None:
            return result
        scores = merged.gather(out_of_bag_scores)[places]
        return with_out_of_bag(result, scores, training, self.sources[0].find_kept_rows())


def fit_forest(estimator: ForestParameters, task: Task, sources: Sequence[Source]) -> FitResult:
    """Grow a forest with an estimator's parameters, which must have been checked, on its one source."""
    fit = ForestFit(estimator, task, sources)
    if fit.targets[0].offset is not None:
        raise ValueError(f"{fit.owner} takes no offset, since its trees average the targets themselves.")
    fit.check_constraints(estimator)
    values = fit.resolve_values()
    parameters = fit.engine_parameters(values)
    kernels = fit.choose_kernels([parameters])
    # Whatever holds the device's memory lives in `grow`, and so is gone when the scope gives that back.
    with kernels.scope(), closing(fit.progress):
        return fit.grow(kernels, parameters, values)
