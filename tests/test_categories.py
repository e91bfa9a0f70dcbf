"""Native category splits, and target statistics for columns with many labels."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost.communicator import ALONE
from gpuboost.data.matrix import ArrayMatrix
from gpuboost.data.statistics import fold_of, learn_statistics, with_statistics
from tests.support import KERNEL_SETS, classifier, fit_everywhere, model_for, on_each_kernel_set, outcome, regressor
from tests.test_agreement import PARAMETERS

STUMP = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "l2_regularization": 0, "min_samples_leaf": 1}


@settings(max_examples=40)
@given(
    parameters=PARAMETERS,
    levels=st.lists(st.sampled_from([1, 2, 9, 255, 400]), min_size=1, max_size=3),
    numbers=st.sampled_from([0, 2, 33]),
    n_classes=st.sampled_from([0, 2, 3]),
    smoothing=st.sampled_from([0.0, 10.0]),
    missing=st.sampled_from([0, 0.2]),
    seed=st.integers(0, 1000),
)
def test_same_bytes_on_every_kernel_set(parameters, levels, numbers, n_classes, smoothing, missing, seed):
    rng = np.random.default_rng(seed)
    codes = np.column_stack([rng.permutation(600) % each for each in levels])
    X = np.c_[rng.integers(0, 5, (600, numbers)), np.where(rng.random(codes.shape) < missing, np.nan, codes)]
    y = (codes.sum(axis=1) * 7 + rng.integers(0, 2, 600)) % (n_classes or 5)
    parameters = parameters | {"max_depth": parameters["max_depth"] or 7, "category_smoothing": smoothing}
    model = model_for(n_classes, **parameters, categorical_features=range(numbers, X.shape[1]))
    fit_everywhere(model, X[:500], y[:500], X_val=X[500:], y_val=y[500:])


@on_each_kernel_set
@pytest.mark.parametrize("seed", range(4))
def test_stump_finds_the_best_of_all_subsets(seed, kernel_set):
    rng = np.random.default_rng(seed)
    codes = rng.choice(7, 200, p=rng.dirichlet(np.full(7, 3)))
    y = rng.normal(size=7)[codes] + rng.normal(size=200)
    sides = [np.isin(codes, subset) for size in range(1, 4) for subset in itertools.combinations(range(7), size)]
    least = min(sum(((y[part] - y[part].mean()) ** 2).sum() for part in (side, ~side)) for side in sides)
    X = np.where(codes == 6, np.nan, codes)[:, None]
    model = regressor(**STUMP, **kernel_set, categorical_features=[0], category_smoothing=0).fit(X, y)
    assert ((model.predict(X) - y) ** 2).sum() == pytest.approx(least)


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "c"],
        [30, 10, 20],
        [0.5, "x", (1, 2)],
        pd.interval_range(0, 3),
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
    ],
    ids=str,
)
def test_labels_of_any_type_match_by_value(labels):
    labels = list(labels)
    column = pd.Series(labels * 20, dtype=object).astype("category")
    model = regressor(**STUMP).fit(column.to_frame("kind"), [0, 1, 0] * 20)
    recoded = pd.Categorical.from_codes([0, 1], pd.Index([labels[1], labels[2]], dtype=object, tupleize_cols=False))
    assert model.predict(pd.DataFrame({"kind": recoded})) == pytest.approx([1, 0], abs=1e-6)
    assert model.predict([{"kind": labels[1]}]) == pytest.approx([1], abs=1e-6)


@pytest.mark.parametrize("n_levels", [4, 300])
def test_unseen_label_counts_as_missing(n_levels):
    codes = np.arange(6000) % n_levels
    X, y = {"shop": [None] * 500 + [f"s{code}" for code in codes[500:]]}, np.r_[np.full(500, 9), codes[500:] % 2]
    model = regressor(n_estimators=40).fit(X, y)
    assert model.predict({"shop": ["new", None, "s0", "s1"]}) == pytest.approx([9, 9, 0, 1], abs=0.05)


def test_many_labels_are_learnt_for_each_class():
    codes = np.arange(9000) % 600
    model = classifier(n_estimators=10).fit({"shop": [f"s{code}" for code in codes]}, codes % 4)
    assert model.predict({"shop": [f"s{code}" for code in range(600)]}).tolist() == (np.arange(600) % 4).tolist()
    assert model.feature_importances_.tolist() == [1]


def test_own_target_does_not_reach_a_rows_statistic():
    rng = np.random.default_rng(0)
    codes, y, folds = rng.integers(0, 30, 400), rng.integers(0, 2, 400).astype(float), fold_of(np.arange(400), seed=0)

    def encoded(target):
        table = learn_statistics(codes, folds, 30, target, np.ones(400), 10.0, ALONE)
        return with_statistics(ArrayMatrix(codes[:, None]), {0: table}, folds).read(slice(0, 400))[:, 0]

    for row in range(20):
        flipped = np.where(np.arange(400) == row, 1 - y, y)
        assert encoded(flipped)[row] == encoded(y)[row]
        assert (encoded(flipped) != encoded(y)).any()


def test_identifiers_teach_nothing():
    y = np.random.default_rng(0).normal(size=4000)
    X = {"id": [f"id{row // 2}" for row in range(4000)]}
    assert regressor(n_estimators=20).fit(X, y).history_["train"]["loss"][-1] > 0.9 * y.var()


def test_warm_start_on_other_rows_keeps_what_the_old_trees_predict():
    codes = np.random.default_rng(0).integers(350, size=(2000, 1))
    y, model = codes[:, 0] * 1.0, regressor(categorical_features=[0], warm_start=True, n_estimators=10)
    before = model.fit(codes, y).predict(codes)
    model.set_params(n_estimators=12).fit(codes[:200], y[:200])
    assert model.predict(codes, n_estimators=10).tobytes() == before.tobytes()
    assert model.score(codes[:200], y[:200]) > 1 - np.var(before[:200] - y[:200]) / np.var(y[:200])


@pytest.mark.parametrize(("fitted", "served"), [("float32", "float64"), ("float64", "float32")])
def test_fractional_labels_match_in_either_precision(fitted, served):
    X = (np.arange(600)[:, None] % 6 + 1) / 10
    model = regressor(categorical_features=[0]).fit(X.astype(fitted), np.arange(600) % 6)
    assert model.predict(X.astype(served)).tobytes() == model.predict(X.astype(fitted)).tobytes()


def test_warm_start_on_other_rows_is_equal_everywhere():
    codes = np.random.default_rng(0).integers(350, size=(2000, 1))
    y, outcomes = codes[:, 0] * 1.0, []
    for choice in KERNEL_SETS.values():
        model = regressor(categorical_features=[0], warm_start=True, n_estimators=3, **choice).fit(codes, y)
        outcomes.append(outcome(model.set_params(n_estimators=5).fit(codes[:200], y[:200]), codes))
    assert outcomes[0] == outcomes[1] == outcomes[2]
