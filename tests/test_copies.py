"""Which equal rows are copies of each other, and that copies are held out together."""

import numpy as np
import pytest

from gpuboost import BoostingRegressorCV
from gpuboost.data.batches import Batch
from gpuboost.data.copies import CopyFinder
from gpuboost.data.sources import Source
from gpuboost.estimators.fitting import Fit
from gpuboost.kernels.loading import numpy_kernels
from tests.support import PLAIN, make_data, regressor

N_ROWS = 600
RANDOM = np.random.default_rng(0)
MEASURED, _ = make_data(N_ROWS, 4, missing=0.05)
FLAGS = RANDOM.integers(0, 2, (N_ROWS, 30))
LABELS = np.arange(N_ROWS)[:, None]
NOISE = RANDOM.normal(size=N_ROWS)
COINS = RANDOM.integers(0, 2, N_ROWS)
PAIRS = np.column_stack([RANDOM.integers(0, 40, N_ROWS), RANDOM.integers(0, 80, N_ROWS)])


def find_originals(features, target, offset=None, **parameters):
    model = regressor(**parameters)
    fit = Fit(model, model._make_task(), [Source([Batch(features, target, offset=offset)])])
    (dataset,) = fit.datasets(numpy_kernels())
    return CopyFinder(dataset, fit.schema).find_originals(dataset.targets.target).tolist()


def twice(values):
    return np.concatenate([values, values])


@pytest.mark.parametrize(
    ("features", "target"),
    [(MEASURED, COINS), (NOISE[:, None], COINS), (FLAGS, COINS), (LABELS % 50, NOISE)],
    ids=["measurements", "one measurement", "many flags", "few labels and a measured target"],
)
def test_repeated_rows_are_copies(features, target):
    assert find_originals(twice(features), twice(target)) == twice(np.arange(N_ROWS)).tolist()


@pytest.mark.parametrize(
    ("features", "target", "parameters"),
    [
        (twice(LABELS), twice(NOISE), {"categorical_features": [0]}),
        (twice(np.hstack([LABELS, LABELS // 3])), twice(NOISE), {"categorical_features": [0, 1]}),
        (LABELS % 200, NOISE[LABELS[:, 0] % 200], {}),
        (FLAGS[:, :8], FLAGS[:, :8] @ NOISE[:8], {}),
        (np.eye(100)[LABELS[:, 0] % 100], NOISE[LABELS[:, 0] % 100], {}),
        (MEASURED[LABELS[:, 0] % 20], COINS, {}),
        (twice(MEASURED), twice(COINS), {"offset": np.arange(2.0 * N_ROWS)}),
    ],
    ids=["one label", "town and county", "one code", "few flags", "one-hot", "features of groups", "other offsets"],
)
def test_rows_that_agree_by_chance_are_separate(features, target, parameters):
    assert find_originals(features, target, **parameters) == list(range(len(target)))


def test_copies_are_found_where_chance_gives_a_few_twins_too():
    originals = find_originals(twice(PAIRS), twice(COINS), categorical_features=[0, 1])
    assert originals[N_ROWS:] == originals[:N_ROWS]


@pytest.mark.parametrize("n_observations", [1, 3])
def test_pairs_of_labels_that_are_observed_anew_are_separate(n_observations):
    features = np.tile(PAIRS, (n_observations, 1))
    coins = np.random.default_rng(1).integers(0, 2, len(features))
    assert find_originals(features, coins, categorical_features=[0, 1]) == list(range(len(features)))


def test_an_id_beside_a_measurement_does_not_hide_copies():
    features = twice(np.column_stack([LABELS, NOISE])[:200])
    assert find_originals(features, twice(COINS[:200]), categorical_features=[0]) == twice(np.arange(200)).tolist()


def test_signs_of_zero_and_of_nan_do_not_tell_copies_apart():
    features = np.column_stack([twice(MEASURED), np.repeat([[0.0, np.nan], [-0.0, -np.nan]], N_ROWS, axis=0)])
    assert find_originals(features, twice(COINS)) == twice(np.arange(N_ROWS)).tolist()


def test_early_stopping_is_not_fooled_by_copies():
    model = regressor(n_estimators=60, early_stopping=True, n_iter_no_change=10).fit(twice(MEASURED), twice(NOISE))
    assert model.n_estimators_ < 5


def test_cross_validation_keeps_copies_in_one_fold():
    search = BoostingRegressorCV(**PLAIN, param_grid={}, cv=3).fit(twice(MEASURED), twice(NOISE))
    assert search.oof_prediction_[:N_ROWS].tolist() == search.oof_prediction_[N_ROWS:].tolist()
