"""The parameters that all estimators have, and those of boosting, with their defaults."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from gpuboost.engine.devices import Placement
from gpuboost.engine.monitor import Callback
from gpuboost.estimators.wrong_names import ExplainsWrongNames, refuse_unknown_parameters
from gpuboost.losses import Loss, Quantile
from gpuboost.losses.regression import NAMED_LOSSES

LOSS_PREFIX = "loss__"
GivenMetric = str | Callable[..., float]
Class = TypeVar("Class", bound=type[Any])


@dataclass(kw_only=True, eq=False, repr=False)
class EnsembleParameters(ExplainsWrongNames):
    """parameter_text.py says what each means, and rules.py which values it may have."""

    max_bins: int = 255
    categorical_features: Any = "from_dtype"
    category_smoothing: float = 10.0
    min_samples_group: int = 1
    monotonic_cst: Any = None
    interaction_cst: Any = None
    device: str = "auto"
    kernels: str = "auto"
    n_jobs: int | None = None
    random_state: int | np.random.RandomState | None = 0
    verbose: bool | str = "auto"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingParameters(EnsembleParameters):
    """Those that boosting adds."""

    loss: Any = ""
    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    init: str | None = None
    max_depth: int | str | None = "auto"
    depth_spread: int | str = "auto"
    max_leaf_nodes: int | None = None
    min_samples_leaf: int | str = "auto"
    l2_regularization: float | str = "auto"
    l1_regularization: float = 0.0
    min_split_gain: float = 0.0
    min_child_weight: float = 1e-3
    max_delta_step: float | str | None = "auto"
    subsample: float | str = "auto"
    bootstrap: bool = False
    random_splits: float | str = "auto"
    max_features: float | str = "auto"
    max_features_per_tree: float = 1.0
    max_label_pairs: int | str = "auto"
    summed_columns: Any = "auto"
    offset_column: str | int | None = None
    early_stopping: bool | None = None
    n_iter_no_change: int = 50
    tol: float = 0.0
    validation_fraction: float = 0.1
    metrics: GivenMetric | Sequence[GivenMetric] = ("loss",)
    warm_start: bool = False
    callbacks: Callback | Sequence[Callback] = ()
    checkpoint: str | os.PathLike[str] | None = None

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as scikit-learn does. If any name is wrong, none is set.

        Parameters
        ----------
        **params : dict
            The new values, by name. One such as `loss__power` gives the estimator a changed copy of its loss.

        Returns
        -------
        self
            The estimator.
        """
        return super().set_params(**fold_into_loss(params, self.loss))


def takes_loss_parameters(estimator: Class) -> Class:
    """Let a constructor take names such as `loss__power`, which `get_params` and a search's `best_params_` give."""
    constructor = estimator.__init__

    @functools.wraps(constructor)
    def construct(self: Any, /, *arguments: Any, **params: Any) -> None:
        own = fold_into_loss(params, estimator.loss)
        refuse_unknown_parameters(type(self), constructor, own)
        constructor(self, *arguments, **own)

    estimator.__init__ = construct
    return estimator


def fold_into_loss(params: Mapping[str, Any], present_loss: Any) -> dict[str, Any]:
    """The parameters with a changed `loss` in place of any names such as `loss__power`."""
    own = {name: value for name, value in params.items() if not name.startswith(LOSS_PREFIX)}
    of_loss = {name.removeprefix(LOSS_PREFIX): value for name, value in params.items() if name not in own}
    if of_loss:
        own["loss"] = changed_loss(params.get("loss", present_loss), of_loss)
    return own


def changed_loss(loss: Any, changes: Mapping[str, Any]) -> Loss:
    """The value of `loss` with other parameters. A name becomes an object, and an object is left as it is."""
    if isinstance(loss, str) and loss == Quantile.name:
        raise ValueError("With loss='quantile', set the estimator's own `quantile`, or write loss=losses.Quantile().")
    if isinstance(loss, str) and loss in NAMED_LOSSES:
        loss = NAMED_LOSSES[loss]()
    if not isinstance(loss, Loss):
        raise ValueError(
            f"loss={loss!r} has no parameter {next(iter(changes))!r}, nor any other. "
            "Losses such as a regressor's 'tweedie' and a classifier's losses.Focal() have some."
        )
    present = loss.get_params()
    if all(name in present and present[name] is value for name, value in changes.items()):
        return loss
    return copy.copy(loss).set_params(**changes)


def placement_of(estimator: EnsembleParameters) -> Placement:
    return Placement(estimator.device, estimator.kernels, estimator.n_jobs)
