"""The parameters that all estimators have, and those of boosting, with their defaults."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.engine.devices import Placement
from gpuboost.engine.monitor import Callback
from gpuboost.estimators.wrong_names import ExplainsWrongNames

GivenMetric = str | Callable[..., float]


@dataclass(kw_only=True, eq=False, repr=False)
class EnsembleParameters(ExplainsWrongNames):
    """parameter_text.py says what each means, and rules.py which values it may have."""

    max_bins: int = 255
    categorical_features: Any = "from_dtype"
    category_smoothing: float = 10.0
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


def placement_of(estimator: EnsembleParameters) -> Placement:
    return Placement(estimator.device, estimator.kernels, estimator.n_jobs)
