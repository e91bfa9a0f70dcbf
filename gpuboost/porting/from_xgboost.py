"""XGBoost's parameters, with the defaults of its release 3.2, as ours."""

from typing import Any

import numpy as np

from gpuboost.losses import Tweedie
from gpuboost.porting import common
from gpuboost.porting.common import Columns, Objective, as_bound, as_limit, as_positive, as_share, regression
from gpuboost.porting.configuration import (
    Configuration,
    as_column_sets,
    as_directions,
    as_flag,
    as_integer,
    as_items,
    as_number,
    as_numbers,
    as_word,
)
from gpuboost.porting.forests import as_forest
from gpuboost.porting.objectives import Pinball, PseudoHuber
from gpuboost.porting.units import TWO_CLASS_SOFTMAX, Units

USUAL_RATE = 0.3
# XGBRFRegressor and XGBRFClassifier have defaults for these, where the boosted estimators have None.
FOREST_PARAMETERS = ("learning_rate", "subsample", "colsample_bynode", "reg_lambda")
OLD_BASE_SCORE = 0.5  # the default before release 2.0, which stored configurations often spell out
PAIRED_POSITIONS = 32  # where its ranking cuts off pairs and metrics by default. We cut off pairs at 30.
UNSET = 2**32 - 1  # what a booster's saved configuration has for that default

# The `base_score` whose raw score is zero.
ZERO_BASE_SCORE = {
    "binary:logistic": 0.5,
    "reg:logistic": 0.5,
    "count:poisson": 1.0,
    "reg:gamma": 1.0,
    "reg:tweedie": 1.0,
}
DART_PARAMETERS = ("rate_drop", "one_drop", "skip_drop", "sample_type", "normalize_type")
# Each of these is used only by its own objective, booster or updater, or with another that is checked.
OTHERWISE_UNUSED = (
    *("quantile_alpha", "huber_slope", "tweedie_variance_power", "ndcg_exp_gain"),
    *("lambdarank_pair_method", "lambdarank_num_pair_per_sample", "lambdarank_unbiased", "lambdarank_bias_norm"),
    *("aft_loss_distribution", "aft_loss_distribution_scale", "feature_selector", "refresh_leaf", "sampling_method"),
)


def is_from_estimator(configuration: Configuration) -> bool:
    """Whether it is the `get_params()` of a scikit-learn estimator, which always has this name."""
    return "importance_type" in configuration.params


def read_classification(configuration: Configuration, name: str | None) -> Objective:
    n_classes = configuration.read("num_class", as_integer, 0)
    if name == "multi:softprob" and n_classes == 2:
        return common.classification("log_loss", TWO_CLASS_SOFTMAX)
    # XGBClassifier says "binary:logistic" until it has seen more classes. For two, both of these losses are the same.
    may_be_softmax = name == "multi:softprob" or n_classes > 2 or is_from_estimator(configuration)
    return common.classification("damped_log_loss" if may_be_softmax else "log_loss", Units())


def read_ranking(configuration: Configuration) -> Objective:
    configuration.require("lambdarank_pair_method", as_word, "topk")
    configuration.require("lambdarank_num_pair_per_sample", as_integer, PAIRED_POSITIONS, 30, UNSET)
    configuration.require("lambdarank_unbiased", as_flag, False)
    configuration.require("ndcg_exp_gain", as_flag, True)
    parameters = {"loss": "lambdarank", "metrics": [f"ndcg@{PAIRED_POSITIONS}"]}
    return Objective(common.RANKING, parameters, (), Units(hessian=2.0))


def read_objective(configuration: Configuration, name: str | None) -> Objective:
    read = configuration.read
    match name:
        case "reg:squarederror":
            return regression("squared_error")
        case "reg:absoluteerror":
            return regression("absolute_error")
        case "reg:quantileerror":
            if not configuration.has("quantile_alpha"):
                configuration.refuse("objective", "It needs `quantile_alpha`.")
            return common.quantile(read("quantile_alpha", common.as_pinball, Pinball()))
        case "reg:pseudohubererror":
            return regression(PseudoHuber(read("huber_slope", as_positive, 1.0)), "mphe")
        case "reg:logistic":
            return common.cross_entropy()
        case "count:poisson":
            return common.poisson(read("max_delta_step", as_number, common.POISSON_DAMPING), "poisson-nloglik")
        case "reg:gamma":
            return regression("gamma", "gamma-nloglik", "gamma-deviance")
        case "reg:tweedie":
            return regression(read("tweedie_variance_power", common.as_tweedie, Tweedie(1.5)), "tweedie-nloglik")
        case "binary:logistic" | "binary:logitraw" | "multi:softprob":
            return read_classification(configuration, name)
        case "rank:ndcg":
            return read_ranking(configuration)
        case "survival:cox":
            return Objective(common.SURVIVAL, {"loss": "cox"}, ["cox-nloglik"])
    has_classes = read("num_class", as_integer, 0) > 2
    return read_classification(configuration, name) if has_classes else Objective()


def read_positive_weight(configuration: Configuration, name: str | None) -> float:
    weight = configuration.read("scale_pos_weight", as_positive, 1.0)
    if name in ("reg:squarederror", "reg:gamma") and weight != 1:
        configuration.refuse("scale_pos_weight", "It weighs the rows whose target is 1. Pass `sample_weight`.")
    has_softmax = configuration.read("num_class", as_integer, 0) > 2
    is_used = name in (None, "binary:logistic", "binary:logitraw", "reg:logistic") and not has_softmax
    return weight if is_used else 1.0


def read_start(configuration: Configuration, name: str | None, objective: Objective) -> dict[str, Any]:
    base_scores = set(configuration.read("base_score", as_numbers, []))
    if not base_scores and not configuration.read("boost_from_average", as_flag, True):
        base_scores = {OLD_BASE_SCORE}
    configuration.ignore("boost_from_average")
    if not base_scores or objective.task in (common.RANKING, common.SURVIVAL):
        return {}  # Ranking and survival see only differences of scores.
    is_equal_for_all_classes = name == "multi:softprob" and len(base_scores) == 1
    if is_equal_for_all_classes or base_scores == {ZERO_BASE_SCORE.get(name or "", 0.0)}:
        return {"init": "zero"}
    if base_scores != {OLD_BASE_SCORE}:
        configuration.refuse("base_score", "Leave it out if XGBoost estimated it. For another start, pass `offset`.")
    return {}


def read_tree_size(configuration: Configuration) -> dict[str, Any]:
    max_depth = configuration.read("max_depth", as_limit, 6)
    max_leaves = configuration.read("max_leaves", as_limit, None)
    policy = configuration.read("grow_policy", as_word, "depthwise")
    if policy not in ("depthwise", "lossguide"):
        configuration.refuse("grow_policy", 'It must be "depthwise" or "lossguide".')
    if policy == "depthwise" and max_leaves is not None:
        # We spend a budget best first. Within the levels that it takes to reach the budget, that is nearly the same.
        levels = (max_leaves - 1).bit_length()
        max_depth = levels if max_depth is None else min(max_depth, levels)
    return {"max_depth": max_depth, "max_leaf_nodes": max_leaves}


def count_drawn(share: float, n_columns: int) -> int:
    """XGBoost rounds down, in float32."""
    return max(int(np.float32(share) * np.float32(n_columns)), 1)


def read_sampling(configuration: Configuration, columns: Columns) -> dict[str, Any]:
    subsample = configuration.read("subsample", as_share, 1.0)
    if subsample < 1:
        configuration.require("sampling_method", as_word, "uniform")
    by_tree = configuration.read("colsample_bytree", as_share, 1.0)
    by_level = configuration.read("colsample_bylevel", as_share, 1.0)
    by_node = configuration.read("colsample_bynode", as_share, 1.0)
    if columns is None:
        return {"subsample": subsample, "max_features_per_tree": by_tree, "max_features": by_level * by_node}
    n_of_tree = count_drawn(by_tree, len(columns))
    n_of_node = count_drawn(by_node, count_drawn(by_level, n_of_tree))
    shares = {"max_features_per_tree": n_of_tree / len(columns), "max_features": n_of_node / n_of_tree}
    return {"subsample": subsample} | shares


def read_columns(configuration: Configuration, columns: Columns) -> dict[str, Any]:
    parameters: dict[str, Any] = {"category_smoothing": 0.0}
    kinds = configuration.read("feature_types", as_items, [])
    if categorical := [position for position, kind in enumerate(kinds) if kind == "c"]:
        parameters["categorical_features"] = categorical
    if directions := configuration.read("monotone_constraints", as_directions, None):
        parameters["monotonic_cst"] = directions
    if column_sets := configuration.read("interaction_constraints", as_column_sets, None):
        # In XGBoost a column that no set lists interacts with no other. We would let all such interact.
        parameters["interaction_cst"] = column_sets + [[each] for each in common.unlisted_columns(column_sets, columns)]
    return parameters


def read_stopping(configuration: Configuration, objective: Objective) -> dict[str, Any]:
    given = configuration.read("eval_metric", as_items, [])
    metrics = [f"{each}@{PAIRED_POSITIONS}" if each in ("ndcg", "map") else each for each in given]
    patience = configuration.read("early_stopping_rounds", as_limit, None)
    last_first = metrics[-1:] + metrics[:-1]  # XGBoost stops by its last metric.
    return common.stopping(configuration, "eval_metric", last_first, objective, patience)


def is_silent(configuration: Configuration) -> bool:
    configuration.ignore("verbose")
    is_quiet = configuration.read("verbosity", as_integer, 1) == 0
    return configuration.read("silent", as_flag, False) or is_quiet


def count_forest_trees(configuration: Configuration) -> int | None:
    """The trees of a random forest, which is one round of several at the rate 1. None if this is boosting."""
    read = configuration.read
    n_side_by_side = read("num_parallel_tree", as_integer, 1)
    if read("learning_rate", as_positive, USUAL_RATE) == 1:
        if n_side_by_side > 1 and read("num_boost_round", as_integer, 1) == 1:
            return n_side_by_side
        if is_from_estimator(configuration) and all(map(configuration.has, FOREST_PARAMETERS)):
            return read("num_boost_round", as_integer, common.USUAL_ROUNDS)
    if n_side_by_side > 1:
        configuration.refuse("num_parallel_tree", "Forests cannot be boosted. A forest has one round at the rate 1.")
    return None


def refuse_the_rest(configuration: Configuration) -> None:
    booster = configuration.read("booster", as_word, "gbtree")
    drops_trees = configuration.read("rate_drop", as_number, 0.0) > 0 or configuration.read("one_drop", as_flag, False)
    if booster == "gblinear":
        configuration.refuse("booster", "gpuboost has only trees.")
    elif booster != "gbtree" and (booster != "dart" or drops_trees):
        configuration.refuse("booster")
    configuration.require("multi_strategy", as_word, "one_output_per_tree")
    configuration.require("process_type", as_word, "default")
    configuration.require("max_cat_to_onehot", as_integer, 4)
    configuration.require("max_cat_threshold", as_integer, 64)
    configuration.require("missing", lambda value: str(float(value)), "nan")
    if len(set(configuration.read("feature_weights", as_numbers, []))) > 1:
        configuration.refuse("feature_weights")
    common.refuse_callbacks(configuration)
    configuration.ignore("top_k", *DART_PARAMETERS, *OTHERWISE_UNUSED)


def from_xgboost(configuration: Configuration, columns: Columns) -> dict[str, Any]:
    read = configuration.read
    name = common.objective_name(configuration)
    objective = read_objective(configuration, name)
    class_weight, units = common.weigh_positives(read_positive_weight(configuration, name), objective.units)
    parameters = {
        **objective.parameters,
        **class_weight,
        "n_estimators": read("num_boost_round", as_integer, common.USUAL_ROUNDS),
        "learning_rate": read("learning_rate", as_positive, USUAL_RATE),
        **read_start(configuration, name, objective),
        **read_tree_size(configuration),
        "min_samples_leaf": 1,
        "min_child_weight": read("min_child_weight", as_number, 1.0),
        "min_split_gain": read("min_split_loss", as_number, 0.0),
        "l2_regularization": read("reg_lambda", as_number, 1.0),
        "l1_regularization": read("reg_alpha", as_number, 0.0),
        "max_delta_step": read("max_delta_step", as_bound, common.POISSON_DAMPING if name == "count:poisson" else None),
        "max_bins": common.read_bins(configuration),
        **read_sampling(configuration, columns),
        **read_columns(configuration, columns),
        **common.NO_EXTRAS,
        **read_stopping(configuration, objective),
        "random_state": read("seed", common.as_seed, 0),
        **common.placement(configuration, "nthread", "device", "gpu_id"),
    }
    if is_silent(configuration):
        parameters["verbose"] = False
    refuse_the_rest(configuration)
    if n_trees := count_forest_trees(configuration):
        return as_forest(configuration, parameters | {"n_estimators": n_trees})
    return units.convert(parameters)
