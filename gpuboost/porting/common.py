"""What XGBoost's and LightGBM's configurations have in common: objectives, metrics, class weights, columns, devices."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuboost.exact.functions import exp
from gpuboost.losses import Poisson, Tweedie
from gpuboost.losses.links import apply
from gpuboost.porting import advice, table
from gpuboost.porting.configuration import Configuration, as_integer, as_items, as_number, as_numbers, as_word, look_up
from gpuboost.porting.objectives import CrossEntropy, Pinball
from gpuboost.porting.units import Units

Columns = Sequence[Any] | None  # the names of the columns of X, or their positions, if the user has said

MOST_BINS = 255
USUAL_ROUNDS = 100  # of both libraries' scikit-learn estimators
N_SEEDS = 2**32
POISSON_DAMPING = 0.7  # the default in both libraries

# These turn off what we would otherwise choose, and those libraries do not do.
NO_EXTRAS = {"depth_spread": 0, "random_splits": 0.0, "max_label_pairs": 0, "summed_columns": ()}

REGRESSION, CLASSIFICATION, RANKING, SURVIVAL = "regression", "classification", "ranking", "survival"
METRICS_OF_TASK = {
    REGRESSION: (
        *("rmse", "mean_squared_error", "mae", "r2"),
        *("neg_mean_absolute_percentage_error", "neg_root_mean_squared_log_error"),
    ),
    CLASSIFICATION: ("accuracy", "auc", "average_precision"),
    RANKING: ("ndcg", "map"),
    SURVIVAL: (),
}
LOG_LOSS_METRICS = ("logloss", "mlogloss", "binary_logloss", "multi_logloss", "cross_entropy", "kullback_leibler")
# Scorers that order models as these metrics do, for a fit that minimises something else.
DEVIANCE_SCORERS = {"poisson": "neg_mean_poisson_deviance", "gamma": "neg_mean_gamma_deviance"}


@dataclass(frozen=True)
class Objective:
    """Another library's objective in our terms. Without a task, that is left to the estimator."""

    task: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)  # `loss`, and what goes with it
    own_metrics: Collection[str] = LOG_LOSS_METRICS  # the library's names for what our metric "loss" measures
    units: Units = field(default_factory=Units)


def regression(loss: Any, *own_metrics: str) -> Objective:
    return Objective(REGRESSION, {"loss": loss}, own_metrics)


def quantile(loss: Pinball) -> Objective:
    return Objective(REGRESSION, {"loss": loss, "calibrate_quantiles": False}, ["quantile"])


def cross_entropy() -> Objective:
    """It serves a regressor of shares as well as a classifier, and so either's metrics."""
    return Objective(parameters={"loss": CrossEntropy()})


def classification(loss: str, units: Units) -> Objective:
    return Objective(CLASSIFICATION, {"loss": loss}, LOG_LOSS_METRICS, units)


def poisson(damping: float, own_metric: str) -> Objective:
    """Both libraries add a constant to the score in Poisson's hessian, and so multiply that by a constant."""
    factor = float(apply(exp, np.array([damping]))[0])  # A library's exp could differ between machines.
    return Objective(REGRESSION, {"loss": "poisson"}, [own_metric], Units(hessian=factor))


def as_positive(value: Any) -> float:
    if as_number(value) <= 0:
        raise ValueError
    return as_number(value)


def as_share(value: Any) -> float:
    if as_positive(value) > 1:
        raise ValueError
    return as_number(value)


def as_limit(value: Any) -> int | None:
    """Both libraries write 0, or less, for no limit."""
    return as_integer(value) if as_integer(value) > 0 else None


def as_bound(value: Any) -> float | None:
    return as_number(value) if as_number(value) > 0 else None


def as_tweedie(value: Any) -> Tweedie:
    """The loss with this power. At 1 it is Poisson's, here without any damping."""
    return Poisson() if as_number(value) == 1 else Tweedie(as_number(value))


def as_pinball(value: Any) -> Pinball:
    levels = as_numbers(value)
    return Pinball(levels[0] if len(levels) == 1 else levels)


def as_seed(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return value
    if isinstance(value, np.random.Generator):
        return int(value.integers(N_SEEDS))
    return as_integer(value) % N_SEEDS


def objective_name(configuration: Configuration) -> str | None:
    """The main name of the objective, if there is one that we can follow."""
    given = configuration.given("objective")
    if given is None:
        return None
    if callable(given):
        configuration.refuse("objective", advice.OWN_LOSS_ADVICE)
        return None
    found = look_up(str(given).strip().lower(), table.LOSSES, configuration.library)
    if found is None:
        configuration.refuse("objective", "gpuboost does not know this objective.")
        return None
    aliases, row = found
    if not row.ours:
        configuration.refuse("objective", advice.what_to_write(row))
        return None
    return aliases[0]


def weigh_positives(weight: float, units: Units) -> tuple[dict[str, Any], Units]:
    """`class_weight` for a `scale_pos_weight`, and the units with it.

    We would scale weights up if their median were below 1, by a factor that only the data tells. So the lighter class
    gets the weight 1, and the penalties make up for it.
    """
    if weight == 1:
        return {}, units
    lighter = min(weight, 1.0)
    return {"class_weight": {0: 1 / lighter, 1: weight / lighter}}, units.weighted(lighter)


def translate_metric(metric: Any, objective: Objective, library: str) -> Any:
    """Our metric that orders models as this one does, or None."""
    if callable(metric):
        return metric
    # A final minus changes only what a query without relevant rows scores, which no model can change.
    name, _, argument = str(metric).strip().lower().removesuffix("-").partition("@")
    found = look_up(name, table.METRICS, library)
    if found is None:
        return None
    (name, *_), row = found
    if name in objective.own_metrics:
        return "loss"
    ours = row.ours.strip('"')
    if ours == "loss":
        is_regression = objective.task in (REGRESSION, None)
        return DEVIANCE_SCORERS.get(re.split("[-_]", name)[0]) if is_regression else None
    if ours in ("rmse", "mean_squared_error") and objective.task == CLASSIFICATION:
        return "neg_brier_score"
    if not ours or (objective.task is not None and ours not in METRICS_OF_TASK[objective.task]):
        return None
    if argument and ours in METRICS_OF_TASK[RANKING]:
        return f"{ours}@{argument}"
    has_other_threshold = argument not in ("", "0.5")
    return None if has_other_threshold else ours


def stopping(
    configuration: Configuration, name: str, metrics: Sequence[Any], objective: Objective, patience: int | None
) -> dict[str, Any]:
    """Metrics and early stopping. `metrics` are those of the parameter `name`, with the deciding one first.

    A metric without an equivalent is refused if it decides when to stop. Any other cannot change the model.
    """
    translated = [translate_metric(metric, objective, configuration.library) for metric in metrics]
    if patience is not None and translated and translated[0] is None:
        reason = f"Early stopping goes by {metrics[0]!r}, which has no equivalent with this objective."
        configuration.refuse(name, f"{reason} A metric may also be a function `(y, prediction)`.")
    parameters: dict[str, Any] = {}
    if kept := [metric for metric in dict.fromkeys(translated) if metric is not None]:
        parameters["metrics"] = kept
    if patience is None:
        return parameters | {"early_stopping": False}
    return parameters | {"n_iter_no_change": patience}


def refuse_callbacks(configuration: Configuration) -> None:
    if configuration.read("callbacks", as_items, []):
        configuration.refuse("callbacks", "Leave them out. For one that stops early, give `early_stopping_rounds`.")


def read_bins(configuration: Configuration) -> int:
    """One bin more than we have passes, since that is XGBoost's default."""
    n_bins = configuration.read("max_bin", as_integer, MOST_BINS)
    if n_bins > MOST_BINS + 1:
        configuration.refuse("max_bin", f"gpuboost has at most {MOST_BINS} bins. Give that many.")
    return min(n_bins, MOST_BINS)


def unlisted_columns(column_sets: Sequence[Sequence[Any]], columns: Columns) -> list[int]:
    """The positions of the columns that no interaction set has. Without `columns`, only gaps show any."""
    listed = {column for column_set in column_sets for column in column_set}
    has_names = any(isinstance(column, str) for column in listed)
    if columns is None:
        columns = range(0 if has_names else max(listed, default=0))
    elif has_names and isinstance(columns, range):
        return []
    return [position for position, name in enumerate(columns) if position not in listed and name not in listed]


def placement(configuration: Configuration, threads: str, device: str, gpu_number: str) -> dict[str, Any]:
    """`n_jobs` and `device`, from the parameters with these names, where they are given."""
    parameters: dict[str, Any] = {}
    if n_jobs := configuration.read(threads, as_integer, 0):
        parameters["n_jobs"] = n_jobs
    kind, _, own_number = configuration.read(device, as_word, "").partition(":")
    number = configuration.read(gpu_number, as_integer, -1)
    if own_number.isdecimal():
        number = int(own_number)
    if kind == "cpu":
        parameters["device"] = "cpu"
    elif kind in ("cuda", "gpu"):
        parameters["device"] = "cuda" if number < 0 else f"cuda:{number}"
    return parameters
