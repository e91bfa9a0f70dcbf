"""What "auto" stands for."""

from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from gpuboost.engine.plan import Parameters
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.losses import Loss


def default_grid(estimator: BoostingParameters, n_rows: int) -> dict[str, list[Any]]:
    return {"max_depth": [2, 4, 6]}


def resolve_parameters(estimator: BoostingParameters, loss: Loss, n_rows: int, stops: bool) -> Parameters:
    values = {each.name: getattr(estimator, each.name) for each in fields(Parameters)}
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    if values["max_delta_step"] == "auto":
        values["max_delta_step"] = loss.step_bound(values["learning_rate"])
    if not isinstance(values["random_state"], Integral):
        values["random_state"] = int(check_random_state(values["random_state"]).randint(2**31 - 1))
    return Parameters(**values)
