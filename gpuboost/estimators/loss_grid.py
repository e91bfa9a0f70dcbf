"""A search whose grid varies the loss, by `loss` itself or by a name such as `loss__power`.

Values of different losses cannot be compared: the focal loss, for one, is always lower at a larger gamma. So another
metric has to decide between such candidates.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuboost.engine.training_data import Objective
from gpuboost.estimators.fitting import Fit
from gpuboost.estimators.parameters import LOSS_PREFIX
from gpuboost.estimators.rules import as_list
from gpuboost.estimators.task import Task
from gpuboost.losses import AbsoluteError, Quantile


def is_of_loss(name: str) -> bool:
    return name == "loss" or name.startswith(LOSS_PREFIX)


def without_loss(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if not is_of_loss(name)}


def fit_with_loss(fit: Fit, changes: Mapping[str, Any]) -> Fit:
    """The same rows under another loss. `changes` are a candidate's, and only those of the loss count."""
    estimator = copy.copy(fit.estimator).set_params(**{name: changes[name] for name in changes if is_of_loss(name)})
    fit.task.loss_rule.check("loss", estimator.loss)
    task: Task = replace(fit.task, loss=estimator.loss)  # type: ignore[type-var]
    (targets,) = fit.targets
    # The targets are encoded already, so a classifier's classes are numbers here.
    objective = task.choose_objective(targets.target, targets.communicator)
    task.encode_target(targets.target, objective, "y")  # The loss may refuse them.

    changed = copy.copy(fit)
    changed.estimator = estimator
    changed.task = task
    changed.objective = replace(fit.objective, loss=objective.loss)
    return changed


def fits_by_candidate(fit: Fit, grid: Sequence[Mapping[str, Any]]) -> list[Fit]:
    """Candidates of one loss share a `Fit`. If there are several losses, a metric that suits them all comes first."""
    # A grid repeats the very objects that it was given, and those need not be comparable in any other way.
    keys = [tuple((name, id(value)) for name, value in changes.items() if is_of_loss(name)) for changes in grid]
    changes_by_key = dict(zip(keys, grid, strict=True))
    fits = {key: fit_with_loss(fit, changes) if key else copy.copy(fit) for key, changes in changes_by_key.items()}

    metrics = as_list(fit.estimator.metrics)
    if len(fits) > 1 and metrics[0] == "loss":
        deciding_metric = common_metric([each.objective for each in fits.values()])
        for each in fits.values():
            each.estimator = replace(each.estimator, metrics=[deciding_metric, *metrics])
    return [fits[key] for key in keys]


def common_metric(objectives: Sequence[Objective]) -> str:
    """The name of a metric that is fair to all these losses."""
    losses = [objective.loss for objective in objectives]
    if objectives[0].task != "regression":
        return "auc"  # It alone does not favour the loss whose probabilities are calibrated.
    if any(isinstance(loss, Quantile) and not isinstance(loss, AbsoluteError) for loss in losses):
        raise ValueError(
            "param_grid varies the loss, and a quantile is not the same prediction as another one, or as a mean. "
            "Say what the candidates are to be compared by, as the first of `metrics`."
        )
    return "mae" if all(loss.refits for loss in losses) else "rmse"
