"""What "auto" stands for. docs/parameters.md states these rules; they use only exact operations."""

import math
from dataclasses import fields
from typing import Any

import numpy as np

from gpuboost.engine.plan import Parameters
from gpuboost.estimators.parameters import BoostingParameters, draw_seed
from gpuboost.losses import Loss, Tweedie
from gpuboost.losses.classification import Logistic
from gpuboost.losses.listwise import ListLoss

USUAL_RATE = 0.1  # beside a given n_estimators: any rule that used it would break warm starts
LOWEST_STOPPING_RATE = 0.04
MOST_ROUNDS = 10_000


def cube_root(number: int) -> int:
    """Rounded down, whatever the last bit of the library's root."""
    nearest = round(math.cbrt(number))
    return nearest - (nearest**3 > number)


def schedule(loss: Loss, n_rows: int, rate: Any, rounds: Any, stops: bool) -> tuple[float, int]:
    """The learning rate and the rounds. Their best product grows with the rows."""
    if rounds != "auto":
        return USUAL_RATE if rate == "auto" else rate, rounds
    is_noisy = isinstance(loss, Logistic | Tweedie | ListLoss)  # a row tells little
    product = min(max(cube_root(n_rows), 16), 100) * (0.5 if is_noisy else 1.0)
    if rate == "auto":
        rate = product / (1000 if loss.n_outputs == 1 else 500)
        rate = max(rate, LOWEST_STOPPING_RATE) if stops else rate
    return rate, MOST_ROUNDS if stops else max(round(min(product / rate, MOST_ROUNDS)), 1)


def resolve_parameters(estimator: BoostingParameters, loss: Loss, shape: tuple[int, int], stops: bool) -> Parameters:
    n_rows, n_columns = shape
    values = {each.name: getattr(estimator, each.name) for each in fields(Parameters)}
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    rate, rounds = schedule(loss, n_rows, values["learning_rate"], values["n_estimators"], stops)
    automatic = {
        "learning_rate": rate,
        "n_estimators": rounds,
        "max_depth": None if values["max_leaf_nodes"] else 6 if n_rows < 100_000 else 8,
        "min_samples_leaf": min(max(n_rows // 20, 1), 5),
        "l2_regularization": 1.0,
        "subsample": 1.0 if values["bootstrap"] else 0.8,
        "max_features": min(max(0.4, 4 / (n_columns * values["max_features_per_tree"])), 1.0),
        "max_delta_step": loss.step_bound(rate),
    }
    values |= {name: value for name, value in automatic.items() if isinstance(values[name], str)}
    values["random_state"] = draw_seed(values["random_state"])
    return Parameters(**values)


def default_grid(estimator: BoostingParameters, n_rows: int) -> dict[str, list[Any]]:
    """Three depths and, where fits are cheap, three penalties. A value that the user gave is not searched."""
    grid: dict[str, list[Any]] = {}
    if estimator.max_depth == "auto" and estimator.max_leaf_nodes is None:
        grid["max_depth"] = [3, 6, 9]
    if estimator.min_samples_leaf == estimator.l2_regularization == "auto" and n_rows < 10_000:
        grid |= {"l2_regularization": [0.1, 3.0, 20.0], "min_samples_leaf": [1]}
    return grid
