"""Small fits that together reach every CUDA kernel and each of its paths, and a way to break a kernel on purpose."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pytest

from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival
from gpuboost.kernels.cuda import kernels, launch, source
from tests.support import PLAIN, make_data

SHORT_POOL_BYTES = 8 * 32 * 256 * 24  # eight histograms of one tile


@dataclass
class Case:
    estimator: Any = BoostingRegressor
    parameters: dict = field(default_factory=dict)
    n_rows: int = 600
    n_features: int = 5
    n_classes: int = 0
    dtype: Any = np.float32
    has_outliers: bool = False
    has_weights_and_validation: bool = False
    shapes: dict = field(default_factory=dict)  # changes to the launch shapes
    limits: dict = field(default_factory=dict)  # changes to the CUDA kernels' limits

    def data(self):
        """The features, the target and the other arguments of `fit`. Columns 3 and 4 have few values."""
        X, y = make_data(self.n_rows, self.n_features, self.n_classes, missing=0.05, dtype=self.dtype)
        X[:, 3] = np.rint(2 * X[:, 0])
        X[:, 4] = X[:, 4] > 1
        options = {}
        if self.has_outliers:
            y[::400] *= 1e6
        if self.has_weights_and_validation:
            options = {"sample_weight": 1.0 + np.arange(self.n_rows) % 5, "X_val": X[:133], "y_val": y[:133]}
        if self.estimator is BoostingRanker:
            options = {"qid": np.arange(self.n_rows) // 40}
        return X, y, options

    def fit(self, **kernel_set):
        X, y, options = self.data()
        parameters = PLAIN | {"n_estimators": 2, "max_depth": 3} | self.parameters | kernel_set
        return self.estimator(**parameters).fit(X, y, **options)

    def apply_limits(self, monkeypatch):
        shapes = kernels.device_shapes(0)._replace(**self.shapes)
        monkeypatch.setattr(kernels, "device_shapes", lambda _: shapes)
        monkeypatch.setattr(kernels.CudaKernels, "limits", kernels.CudaKernels.limits._replace(**self.limits))


BEST_FIRST = {"max_depth": None, "max_leaf_nodes": 12, "n_estimators": 1}
CASES = {
    "outliers, in several blocks": Case(n_rows=5001, has_outliers=True, limits={"block_cells": 9000}),
    "two tiles on a 64 KB card": Case(
        BoostingClassifier, {"n_estimators": 1}, n_features=37, n_classes=2, shapes={"shared_bytes": 65_536}
    ),
    "best first": Case(BoostingClassifier, BEST_FIRST, n_classes=2),
    "classes in two turns": Case(
        BoostingClassifier, {"max_depth": 2}, n_classes=3, has_weights_and_validation=True, limits={"tree_slots": 2}
    ),
    "samples and categories": Case(
        parameters={
            "bootstrap": True,
            "max_features": 0.6,
            "max_features_per_tree": 0.8,
            "categorical_features": [3, 4],
        },
        n_rows=4500,
        n_features=9,
    ),
    "short pool": Case(
        parameters={"max_depth": None, "min_samples_leaf": 30, "n_estimators": 1},
        limits={"pool_bytes": SHORT_POOL_BYTES},
    ),
    "short pool, best first": Case(
        parameters=BEST_FIRST | {"categorical_features": [3]}, limits={"pool_bytes": SHORT_POOL_BYTES}
    ),
    "refitted and constrained": Case(
        parameters={
            "loss": "huber",
            "n_estimators": 1,
            "subsample": 0.7,
            "l1_regularization": 0.1,
            "monotonic_cst": {0: 1},
            "interaction_cst": [[0, 1], [2, 3, 4]],
            "categorical_features": [3],
        },
        dtype=np.float64,
    ),
    "ranking": Case(BoostingRanker, {"max_depth": 2}, n_classes=4),
    "survival": Case(BoostingSurvival, {"max_depth": 2}),
    "more nodes than threads": Case(
        parameters=BEST_FIRST | {"max_leaf_nodes": 100, "min_samples_leaf": 1},
        n_rows=200,
        shapes={"choose_threads": 32},
    ),
    "many processors": Case(
        BoostingClassifier, {"n_estimators": 1}, n_rows=4500, n_classes=2, shapes={"processors": 16, "min_share": 128}
    ),
}


@contextmanager
def changed_kernel(file, old, new):
    """Within this context, one piece of a CUDA file is replaced."""
    original = source.read_file
    assert original(file).count(old) == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "read_file", lambda name: original(name).replace(old, new if name == file else old))
        patch.setattr(launch, "_compile", cache(launch._compile.__wrapped__))
        yield
