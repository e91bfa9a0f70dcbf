"""LightGBM's parameters, with the defaults of its release 4.7, as ours."""

from typing import Any

from gpuboost.losses import Tweedie
from gpuboost.porting import common, table
from gpuboost.porting.common import Columns, Objective, as_bound, as_limit, as_positive, as_share, regression
from gpuboost.porting.configuration import (
    Configuration,
    as_column_sets,
    as_directions,
    as_flag,
    as_integer,
    as_integers,
    as_items,
    as_number,
    as_numbers,
    as_word,
    look_up,
)
from gpuboost.porting.forests import as_forest
from gpuboost.porting.objectives import ClippedError, Fair, Pinball
from gpuboost.porting.units import TWO_CLASS_SOFTMAX, Units

USUAL_ALPHA = 0.9
USUAL_CUTOFFS = [1, 2, 3, 4, 5]
FOREST_WORDS = ("rf", "random_forest")
NO_METRIC = ("none", "null", "na", "custom")

# We lack these, so they must have the values at which they do nothing, or else LightGBM's defaults.
NEUTRAL_NUMBERS = {
    "path_smooth": 0,
    "cegb_penalty_split": 0,
    "max_cat_to_onehot": 4,
    "max_cat_threshold": 32,
    "cat_l2": 10,
    "multi_error_top_k": 1,
}
NEUTRAL_FLAGS = {"linear_tree": False, "use_missing": True, "zero_as_missing": False, "reg_sqrt": False}
NEUTRAL_FOR_EACH_COLUMN = {"feature_contri": 1, "cegb_penalty_feature_lazy": 0, "cegb_penalty_feature_coupled": 0}
NEUTRAL_IF_EMPTY = (
    *("max_bin_by_feature", "forcedbins_filename", "forcedsplits_filename", "input_model"),
    *("config", "ignore_column", "weight_column", "group_column"),
)
# Each of these is used only by its own objective or metric, or with another parameter that is checked.
OTHERWISE_UNUSED = (
    *("alpha", "fair_c", "poisson_max_delta_step", "tweedie_variance_power", "sigmoid", "is_unbalance"),
    *("scale_pos_weight", "lambdarank_truncation_level", "label_gain", "lambdarank_position_bias_regularization"),
    *("drop_rate", "max_drop", "skip_drop", "xgboost_dart_mode", "uniform_drop", "top_rate", "other_rate"),
    *("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction", "bagging_by_query", "linear_lambda"),
    *("cegb_tradeoff", "monotone_constraints_method", "monotone_penalty", "refit_decay_rate", "auc_mu_weights"),
    "snapshot_freq",
)
LOGGING_BEFORE_4 = ("silent", "verbose_eval")  # Configurations from before its release 4 have these.


def sigmoid_units(configuration: Configuration) -> Units:
    """LightGBM's log-odds are `sigmoid` times its score."""
    slope = configuration.read("sigmoid", as_positive, 1.0)
    return Units(gradient=slope, hessian=slope * slope, score=slope)


def read_ranking(configuration: Configuration) -> Objective:
    configuration.require("lambdarank_truncation_level", as_integer, 30)
    gains = configuration.read("label_gain", as_numbers, [])
    if gains != [2**grade - 1 for grade in range(len(gains))]:
        configuration.refuse("label_gain")
    return Objective(common.RANKING, {"loss": "lambdarank"}, (), sigmoid_units(configuration))


def read_objective(configuration: Configuration, name: str | None) -> Objective:
    read = configuration.read
    match name:
        case "regression":
            return regression("squared_error")
        case "regression_l1":
            return regression("absolute_error")
        case "quantile":
            return common.quantile(read("alpha", common.as_pinball, Pinball(USUAL_ALPHA)))
        case "huber":
            return regression(ClippedError(read("alpha", as_positive, USUAL_ALPHA)), "huber")
        case "fair":
            return regression(Fair(read("fair_c", as_positive, 1.0)), "fair")
        case "cross_entropy":
            return common.cross_entropy()
        case "poisson":
            return common.poisson(read("poisson_max_delta_step", as_positive, common.POISSON_DAMPING), "poisson")
        case "gamma":
            return regression("gamma", "gamma", "gamma_deviance")
        case "tweedie":
            return regression(read("tweedie_variance_power", common.as_tweedie, Tweedie(1.5)), "tweedie")
        case "binary":
            return common.classification("log_loss", sigmoid_units(configuration))
        case "multiclass":
            # With more classes its softmax has our factor, K / (K − 1), in the hessian.
            has_two_classes = read("num_class", as_integer, 0) == 2
            return common.classification("log_loss", TWO_CLASS_SOFTMAX if has_two_classes else Units())
        case "lambdarank":
            return read_ranking(configuration)
    return Objective(units=sigmoid_units(configuration))


def read_class_weight(configuration: Configuration, name: str | None, units: Units) -> tuple[dict[str, Any], Units]:
    """Three parameters may weigh the classes, and we take one of them."""
    choices = []
    if (class_weight := configuration.given("class_weight")) is not None:
        choices.append(("class_weight", {"class_weight": class_weight}, units))
    if name in (None, "binary"):
        if configuration.read("is_unbalance", as_flag, False):
            # LightGBM gives the commoner class the weight 1, and so do we, since we scale a median weight up to 1.
            choices.append(("is_unbalance", {"class_weight": "balanced"}, units))
        if (weight := configuration.read("scale_pos_weight", as_positive, 1.0)) != 1:
            choices.append(("scale_pos_weight", *common.weigh_positives(weight, units)))
    if not choices:
        return {}, units
    (first, parameters, units), *others = choices
    for other, _, _ in others:
        configuration.refuse(other, f"`{first}` weighs the classes too. Give their product as one `class_weight`.")
    return parameters, units


def count_drawn(share: float, n_columns: int) -> int:
    """LightGBM rounds a half up, where we round it to the even number."""
    return max(int(share * n_columns + 0.5), 1)


def read_sampling(configuration: Configuration, name: str | None, columns: Columns) -> dict[str, Any]:
    subsample = 1.0
    if configuration.read("bagging_freq", as_integer, 0) > 0:  # Without it LightGBM draws no rows.
        subsample = configuration.read("bagging_fraction", as_share, 1.0)
        if name in (None, "binary"):
            configuration.require("pos_bagging_fraction", as_share, 1.0)
            configuration.require("neg_bagging_fraction", as_share, 1.0)
    if subsample < 1:
        configuration.require("bagging_by_query", as_flag, False)
    configuration.require("data_sample_strategy", as_word, "bagging")
    by_tree = configuration.read("feature_fraction", as_share, 1.0)
    by_node = configuration.read("feature_fraction_bynode", as_share, 1.0)
    if columns is not None:
        n_of_tree = count_drawn(by_tree, len(columns))
        by_tree = n_of_tree / len(columns)
        by_node = count_drawn(by_node, n_of_tree) / n_of_tree
    return {"subsample": subsample, "max_features_per_tree": by_tree, "max_features": by_node}


def as_categorical(value: Any) -> list[Any]:
    """As text it is "auto", "0,1" or "name:a,b"."""
    if not isinstance(value, str):
        return as_items(value)
    if value.startswith("name:"):
        return value.removeprefix("name:").split(",")
    return [] if value == "auto" else as_integers(value)


def read_columns(configuration: Configuration, columns: Columns) -> dict[str, Any]:
    parameters: dict[str, Any] = {
        "category_smoothing": configuration.read("cat_smooth", as_number, 10.0),
        "min_samples_group": configuration.read("min_data_per_group", as_integer, 100),
    }
    if categorical := configuration.read("categorical_feature", as_categorical, []):
        parameters["categorical_features"] = categorical
    if directions := configuration.read("monotone_constraints", as_directions, None):
        parameters["monotonic_cst"] = directions
        configuration.require("monotone_constraints_method", as_word, "basic")
        configuration.require("monotone_penalty", as_number, 0.0)
    if column_sets := configuration.read("interaction_constraints", as_column_sets, None):
        parameters["interaction_cst"] = column_sets
        if unlisted := common.unlisted_columns(column_sets, columns):
            reason = f"LightGBM never uses a column that no set lists, and we would. Drop the columns {unlisted}."
            configuration.refuse("interaction_constraints", reason)
    return parameters


def list_metrics(configuration: Configuration, objective: Objective) -> list[Any]:
    """The metrics, with one for each cutoff of those of ranking."""
    cutoffs = sorted(configuration.read("eval_at", as_integers, [])) or USUAL_CUTOFFS
    names = configuration.read("metric", as_items, [])
    if not names and objective.task == common.RANKING:
        names = ["ndcg"]
    metrics = []
    for name in names:
        word = str(name).lower()
        found = look_up(word, table.METRICS, "lightgbm")
        if found is not None and found[0][0] in common.METRICS_OF_TASK[common.RANKING]:
            metrics += [f"{word}@{cutoff}" for cutoff in cutoffs]
        elif word not in NO_METRIC:
            metrics.append(word)
    return metrics


def read_stopping(configuration: Configuration, objective: Objective) -> dict[str, Any]:
    patience = configuration.read("early_stopping_round", as_limit, None)
    parameters = common.stopping(configuration, "metric", list_metrics(configuration, objective), objective, patience)
    if tolerance := configuration.read("early_stopping_min_delta", as_number, 0.0):
        parameters["tol"] = tolerance
    return parameters


def refuse_the_rest(configuration: Configuration) -> None:
    configuration.require("boosting", as_word, "gbdt", "gbrt", *FOREST_WORDS)
    configuration.require("task", as_word, "train", "training")
    for name, number in NEUTRAL_NUMBERS.items():
        configuration.require(name, as_number, number)
    for name, flag in NEUTRAL_FLAGS.items():
        configuration.require(name, as_flag, flag)
    for name, number in NEUTRAL_FOR_EACH_COLUMN.items():
        configuration.require(name, lambda value: set(as_numbers(value)), set(), {number})
    for name in NEUTRAL_IF_EMPTY:
        configuration.require(name, as_items, [])
    common.refuse_callbacks(configuration)
    configuration.ignore(*OTHERWISE_UNUSED, *LOGGING_BEFORE_4)


def from_lightgbm(configuration: Configuration, columns: Columns) -> dict[str, Any]:
    read = configuration.read
    name = common.objective_name(configuration)
    objective = read_objective(configuration, name)
    class_weight, units = read_class_weight(configuration, name, objective.units)
    parameters = {
        **objective.parameters,
        **class_weight,
        "n_estimators": read("num_iterations", as_integer, common.USUAL_ROUNDS),
        "learning_rate": read("learning_rate", as_positive, 0.1),
        "max_depth": read("max_depth", as_limit, None),
        "max_leaf_nodes": read("num_leaves", as_integer, 31),
        "min_samples_leaf": max(read("min_data_in_leaf", as_integer, 20), 1),
        "min_child_weight": read("min_sum_hessian_in_leaf", as_number, 1e-3),
        "min_split_gain": read("min_gain_to_split", as_number, 0.0),
        "l2_regularization": read("lambda_l2", as_number, 0.0),
        "l1_regularization": read("lambda_l1", as_number, 0.0),
        "max_delta_step": read("max_delta_step", as_bound, None),
        "max_bins": common.read_bins(configuration),
        **read_sampling(configuration, name, columns),
        **read_columns(configuration, columns),
        **common.NO_EXTRAS,
        "random_splits": float(read("extra_trees", as_flag, False)),
        **read_stopping(configuration, objective),
        "random_state": read("seed", common.as_seed, 0),
        **common.placement(configuration, "num_threads", "device_type", "gpu_device_id"),
    }
    if not read("boost_from_average", as_flag, True):
        parameters["init"] = "zero"
    if read("verbosity", as_integer, 1) <= 0:
        parameters["verbose"] = False
    refuse_the_rest(configuration)
    if read("boosting", as_word, "gbdt") in FOREST_WORDS:
        return as_forest(configuration, parameters)
    return units.convert(parameters)
