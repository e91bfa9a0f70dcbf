"""Small fits that together reach every CUDA kernel and each of its paths, and a way to break a kernel on purpose.

Some paths are otherwise taken only by large data or on other cards. A case reaches those with little data, by changing
the kernel set's limits or its launch shapes. No result depends on either.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpuboost import (
    BoostingClassifier,
    BoostingRanker,
    BoostingRegressor,
    BoostingSurvival,
    ForestClassifier,
    ForestRegressor,
)
from gpuboost.estimators import defaults
from gpuboost.kernels.cuda import kernels, launch, source
from tests.support import CPU, PLAIN, make_data

SMALL_MODEL = PLAIN | {"n_estimators": 2, "max_depth": 3}
OUTLIER_SPACING = 400
N_VALIDATION_ROWS = 133
ROWS_PER_QUERY = 40
RARE_SHARE = 1 / 16


@dataclass(kw_only=True)
class Case:
    """An estimator, a description of its data, and the limits under which it is fitted."""

    estimator: type = BoostingRegressor
    parameters: dict = field(default_factory=dict)  # changes to `SMALL_MODEL`, or to a forest's defaults
    n_rows: int = 600
    n_features: int = 5
    n_classes: int = 0  # 0 gives a continuous target.
    dtype: type = np.float32
    n_rare_columns: int = 0  # These last columns are mostly one value, so they become sparse features.
    n_flags: int = 0  # So many columns from the sixth on have two or three bins, and share packs.
    is_sparse_input: bool = False
    has_outliers: bool = False
    has_weights_and_validation: bool = False
    shapes: dict = field(default_factory=dict)  # changes to the launch shapes
    limits: dict = field(default_factory=dict)  # changes to the CUDA kernels' `Limits`

    def data(self):
        """The features, the target and the other arguments of `fit`."""
        X, y = make_data(self.n_rows, self.n_features, self.n_classes, missing=0.05, dtype=self.dtype)
        # These two columns have few values, so that a case can declare them categorical.
        X[:, 3] = np.rint(2 * X[:, 0])
        X[:, 4] = X[:, 4] > 1
        X[:, 5 : 5 + self.n_flags] = np.sign(X[:, 5 : 5 + self.n_flags])
        if self.n_rare_columns:
            y = self.make_rare(X[:, -self.n_rare_columns :], y)
        if self.is_sparse_input:
            X = csr_array(X)
        if self.has_outliers:
            y[::OUTLIER_SPACING] *= 1e6

        if self.estimator is BoostingSurvival:
            y = np.rint(2 * y + 10)  # Times are not negative, and these have ties.

        row_numbers = np.arange(self.n_rows)
        fit_arguments = {}
        if self.estimator is BoostingRanker:
            fit_arguments["qid"] = row_numbers // ROWS_PER_QUERY
        elif self.has_weights_and_validation:
            fit_arguments["sample_weight"] = 1.0 + row_numbers % 5
            fit_arguments["X_val"] = X[:N_VALIDATION_ROWS]
            fit_arguments["y_val"] = y[:N_VALIDATION_ROWS]
        return X, y, fit_arguments

    def make_rare(self, columns, y):
        """Change the columns in place, and return a target that depends on them."""
        is_rare = make_data(*columns.shape, seed=1)[0] > 2 - 4 * RARE_SHARE
        columns[~is_rare] = 0
        columns[:, 0] += 1  # Its common value is not zero.
        columns[~is_rare[:, 1], 1] = np.nan
        columns[:, 2] = columns[:, 2] > 0
        columns[:, 3] = np.rint(3 * columns[:, 3])
        if self.n_classes:
            return np.where(is_rare[:, :5].any(axis=1), 0, y)
        return y + is_rare[:, :5] @ np.arange(4.0, 9.0)

    def fit(self, **kernel_set):
        X, y, fit_arguments = self.data()
        is_forest = self.estimator in (ForestRegressor, ForestClassifier)
        parameters = (CPU if is_forest else SMALL_MODEL) | self.parameters | kernel_set
        with mock.patch.object(defaults, "MOST_CHOSEN_ROUNDS", 1):  # One round of a trial reaches all its kernels.
            return self.estimator(**parameters).fit(X, y, **fit_arguments)

    def apply_limits(self, monkeypatch):
        """Give the CUDA kernels this case's launch shapes and limits, until the test ends."""
        shapes = kernels.device_shapes(0)._replace(**self.shapes)
        limits = kernels.CudaKernels.limits._replace(**self.limits)
        monkeypatch.setattr(kernels, "device_shapes", lambda _: shapes)
        monkeypatch.setattr(kernels.CudaKernels, "limits", limits)


BEST_FIRST = {"max_depth": None, "max_leaf_nodes": 12, "n_estimators": 1}

# Of five features, three have 256 bins and two have a few. A bin has at most three 8-byte sums.
HISTOGRAM_BYTES = 800 * 3 * 8
# So few histograms fit that some parents lose theirs, and have both children built from rows.
SHORT_POOL_BYTES = 8 * HISTOGRAM_BYTES

CASES = {
    "outliers, in several blocks": Case(n_rows=5001, has_outliers=True, limits={"block_cells": 9000}),
    "two tiles on a 64 KB card": Case(
        estimator=BoostingClassifier,
        parameters={"n_estimators": 1},
        n_features=37,
        n_classes=2,
        shapes={"shared_bytes": 65_536},
    ),
    "best first": Case(estimator=BoostingClassifier, parameters=BEST_FIRST, n_classes=2),
    "classes in two turns": Case(
        estimator=BoostingClassifier,
        parameters={"max_depth": 2},
        n_classes=3,
        has_weights_and_validation=True,
        limits={"tree_slots": 2},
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
            "max_features": 0.6,
            "l1_regularization": 0.1,
            "monotonic_cst": {0: 1},
            "interaction_cst": [[0, 1], [2, 3, 4]],
            "categorical_features": [3],
        },
        dtype=np.float64,
    ),
    "random splits and depths": Case(
        estimator=BoostingClassifier,
        parameters={"random_splits": 0.6, "depth_spread": 2, "categorical_features": [3]},
        n_rows=300,
        n_classes=2,
    ),
    "folds of a trial": Case(parameters={"n_estimators": "auto", "max_depth": 1}, n_rows=70),
    "ranking": Case(estimator=BoostingRanker, parameters={"max_depth": 2, "metrics": ["ndcg@10", "map"]}, n_classes=4),
    "survival": Case(
        estimator=BoostingSurvival, parameters={"max_depth": 2, "metrics": ["loss", "concordance"]}, n_rows=2500
    ),
    "AUC of several classes": Case(
        estimator=BoostingClassifier,
        parameters={"max_depth": 1, "metrics": ["auc", "average_precision", "f1"]},
        n_rows=1100,
        n_classes=3,
    ),
    "more nodes than threads": Case(
        parameters=BEST_FIRST | {"max_leaf_nodes": 100, "min_samples_leaf": 1},
        n_rows=200,
        shapes={"choose_threads": 32},
    ),
    "packs with outliers": Case(
        parameters={"max_features_per_tree": 0.7}, n_features=45, n_flags=39, has_outliers=True
    ),
    "sparse features": Case(
        parameters={
            "loss": "huber",
            "max_depth": 5,
            "n_estimators": 1,
            "random_splits": 0.5,
            "categorical_features": [10],
        },
        n_rows=400,
        n_features=19,
        n_rare_columns=12,
        has_weights_and_validation=True,
        shapes={"hot_cells": 40},
        limits={"block_cells": 3000},
    ),
    "sparse features alone, with outliers": Case(
        parameters={"bootstrap": True, "max_features": 0.6, "max_features_per_tree": 0.8},
        n_features=12,
        n_rare_columns=12,
        has_outliers=True,
        shapes={"search_blocks": 1, "min_share": 128},
    ),
    "sparse input, in folds": Case(
        parameters={"n_estimators": "auto", "max_depth": 2},
        n_rows=300,
        n_features=19,
        n_rare_columns=12,
        is_sparse_input=True,
    ),
    "a forest whose last round is not full": Case(
        estimator=ForestRegressor,
        parameters={"n_estimators": 3, "max_features": 1, "categorical_features": [3], "min_samples_group": 8},
        n_rows=40,
        limits={"tree_slots": 2},
    ),
    "many processors": Case(
        estimator=BoostingClassifier,
        parameters={"n_estimators": 1},
        n_rows=4500,
        n_classes=2,
        shapes={"processors": 16, "min_share": 128},
    ),
}


@contextmanager
def changed_kernel(file, old, new):
    """Within this context, the one occurrence of the text `old` in a CUDA file is replaced by `new`."""
    read_original = source.read_file
    assert read_original(file).count(old) == 1

    def read_changed(name):
        text = read_original(name)
        if name == file:
            return text.replace(old, new)
        return text

    # A cache of its own keeps the changed kernels from other tests, and the sound ones from this context.
    compile_afresh = cache(launch._compile.__wrapped__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "read_file", read_changed)
        patch.setattr(launch, "_compile", compile_afresh)
        yield
