"""What "auto" stands for. docs/parameters.md states these rules.

They decide the model, so they use only operations that give the same result on every machine.
"""

import math
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from gpuboost.engine.parameters import Parameters
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.losses import Loss, Tweedie
from gpuboost.losses.classification import Logistic
from gpuboost.losses.listwise import ListwiseLoss

USUAL_RATE = 0.1  # This goes with a given n_estimators. A rate that depended on that number would break warm starts.
LOWEST_STOPPING_RATE = 0.04
MOST_ROUNDS = 10_000
LARGE_ROWS = 100_000  # from which trees are deeper
CHEAP_ROWS = 10_000  # below which a search tries more candidates
FEWEST_NODE_COLUMNS = 4


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def cube_root(number: int) -> int:
    """Rounded down, whatever the last bit of the library's root."""
    nearest = round(math.cbrt(number))
    return nearest - 1 if nearest**3 > number else nearest


def total_learning(loss: Loss, n_rows: int) -> float:
    """The aim for the learning rate times the rounds. The more the rows show, the further a model may follow them."""
    total = min(max(cube_root(n_rows), 16), 100)
    # A yes or no, a count or a place in an order says less about its row than a measured number does.
    has_noisy_target = isinstance(loss, Logistic | Tweedie | ListwiseLoss)
    return total * (0.5 if has_noisy_target else 1.0)


def choose_rate(loss: Loss, n_rows: int, has_given_rounds: bool, stops_early: bool) -> float:
    if has_given_rounds:
        return USUAL_RATE
    planned_rounds = 1000 if loss.n_outputs == 1 else 500
    rate = total_learning(loss, n_rows) / planned_rounds
    return max(rate, LOWEST_STOPPING_RATE) if stops_early else rate


def choose_rounds(loss: Loss, n_rows: int, rate: float, stops_early: bool) -> int:
    if stops_early:
        return MOST_ROUNDS
    rounds = min(total_learning(loss, n_rows) / rate, MOST_ROUNDS)
    return max(round(rounds), 1)


def choose_depth(n_rows: int, max_leaf_nodes: int | None) -> int | None:
    if max_leaf_nodes is not None:
        return None
    return 6 if n_rows < LARGE_ROWS else 8


def resolve_parameters(
    estimator: BoostingParameters, loss: Loss, n_rows: int, n_columns: int, stops_early: bool
) -> Parameters:
    """The estimator's parameters with a value in place of each "auto", and with a seed."""
    values = {}
    for field in fields(Parameters):
        value = getattr(estimator, field.name)
        values[field.name] = value.item() if isinstance(value, np.generic) else value

    if values["learning_rate"] == "auto":
        values["learning_rate"] = choose_rate(loss, n_rows, values["n_estimators"] != "auto", stops_early)
    tree_columns = n_columns * values["max_features_per_tree"]
    automatic = {
        "n_estimators": choose_rounds(loss, n_rows, values["learning_rate"], stops_early),
        "max_depth": choose_depth(n_rows, values["max_leaf_nodes"]),
        "min_samples_leaf": min(max(n_rows // 20, 1), 5),
        "l2_regularization": 1.0,
        "subsample": 1.0 if values["bootstrap"] else 0.8,
        "max_features": min(max(0.4, FEWEST_NODE_COLUMNS / tree_columns), 1.0),
        "max_delta_step": loss.step_bound(values["learning_rate"]),
    }
    for name, value in automatic.items():
        if values[name] == "auto":
            values[name] = value
    values["random_state"] = draw_seed(values["random_state"])
    return Parameters(**values)


def default_grid(estimator: BoostingParameters, n_rows: int) -> dict[str, list[Any]]:
    """Three depths and, where fits are cheap, three penalties. A value that the user gave is not searched."""
    grid: dict[str, list[Any]] = {}
    if estimator.max_depth == "auto" and estimator.max_leaf_nodes is None:
        grid["max_depth"] = [3, 6, 9]
    are_leaves_automatic = estimator.min_samples_leaf == "auto" and estimator.l2_regularization == "auto"
    if are_leaves_automatic and n_rows < CHEAP_ROWS:
        grid["l2_regularization"] = [0.1, 3.0, 20.0]
        grid["min_samples_leaf"] = [1]
    return grid
