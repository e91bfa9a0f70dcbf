"""Categorical columns: splits on sets of labels, and how labels match. test_many_labels.py has more."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import (
    KERNEL_SETS,
    classifier,
    fit_everywhere,
    is_spared,
    model_for,
    on_each_kernel_set,
    outcome,
    regressor,
)
from tests.test_agreement import PARAMETERS

# One split, whose two leaves predict their rows' mean targets.
STUMP = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "l2_regularization": 0, "min_samples_leaf": 1}


def shop_names(codes):
    return [f"s{code}" for code in codes]


def sum_of_squared_deviations(values):
    return ((values - values.mean()) ** 2).sum()


def data_with_many_labels():
    """One column of 350 labels, which is too many for a bin each. The target is the label."""
    X = np.random.default_rng(0).integers(350, size=(2000, 1))
    y = X[:, 0].astype(float)
    return X, y


@settings(max_examples=40)
@given(
    parameters=PARAMETERS,
    label_counts=st.lists(st.sampled_from([1, 2, 9, 255, 400]), min_size=1, max_size=3),
    n_numeric=st.sampled_from([0, 2, 33]),
    n_classes=st.sampled_from([0, 2, 3]),
    smoothing=st.sampled_from([0.0, 10.0]),
    missing_share=st.sampled_from([0, 0.2]),
    seed=st.integers(0, 1000),
)
def test_same_bytes_on_every_kernel_set(parameters, label_counts, n_numeric, n_classes, smoothing, missing_share, seed):
    n_rows = 600
    n_train = 500
    rng = np.random.default_rng(seed)
    codes = np.column_stack([rng.permutation(n_rows) % n_labels for n_labels in label_counts])
    numbers = rng.integers(0, 5, (n_rows, n_numeric))
    is_missing = rng.random(codes.shape) < missing_share
    X = np.column_stack([numbers, np.where(is_missing, np.nan, codes)])

    is_regression = n_classes == 0
    n_target_values = 5 if is_regression else n_classes
    noise = rng.integers(0, 2, n_rows)
    y = (codes.sum(axis=1) * 7 + noise) % n_target_values

    model = model_for(n_classes, **parameters)
    model.set_params(category_smoothing=smoothing, categorical_features=range(n_numeric, X.shape[1]))
    if model.max_depth is None:
        model.set_params(max_depth=7)
    is_costly = is_spared(parameters)
    fit_everywhere(model, X[:n_train], y[:n_train], X_val=X[n_train:], y_val=y[n_train:], is_costly=is_costly)


@on_each_kernel_set
@pytest.mark.parametrize("seed", range(4))
def test_stump_finds_the_best_of_all_subsets(seed, kernel_set):
    """The search tries only the cuts of one order of the labels. For squared error, the best subset is among them."""
    n_labels = 7
    n_rows = 200
    rng = np.random.default_rng(seed)
    label_shares = rng.dirichlet(np.full(n_labels, 3))
    codes = rng.choice(n_labels, n_rows, p=label_shares)
    label_effects = rng.normal(size=n_labels)
    y = label_effects[codes] + rng.normal(size=n_rows)

    errors_of_subsets = []
    for size in range(1, n_labels // 2 + 1):  # Any larger subset is the other side of one of these.
        for subset in itertools.combinations(range(n_labels), size):
            goes_left = np.isin(codes, subset)
            errors_of_subsets.append(sum_of_squared_deviations(y[goes_left]) + sum_of_squared_deviations(y[~goes_left]))

    # The last label is given as missing values, which must be as free to take a side as any label.
    X = np.where(codes == n_labels - 1, np.nan, codes)[:, None]
    model = regressor(**STUMP, **kernel_set, categorical_features=[0], category_smoothing=0).fit(X, y)
    squared_error = ((model.predict(X) - y) ** 2).sum()
    assert squared_error == pytest.approx(min(errors_of_subsets))


@pytest.mark.parametrize(
    ("label_rows", "min_samples_group", "n_set_apart"),
    [
        ([5, 10, 20, 40], 5, 5),
        ([5, 10, 20, 40], 6, 15),
        ([5, 10, 20, 40], 16, 35),
        ([5, 10, 20, 40], 36, 75),  # No split is left.
        ([5, 10, 20, 40], 2**31 - 1, 75),
        ([5, 30, 40], 36, 5),  # The rule spares three labels.
    ],
)
@pytest.mark.parametrize("sign", [1, -1], ids=["first in the order", "last in the order"])
def test_each_side_of_a_split_of_labels_has_the_rows_of_a_group(label_rows, min_samples_group, n_set_apart, sign):
    """The first label is far from the others, so the best split sets it apart with as few others as are allowed."""
    codes = np.repeat(np.arange(len(label_rows)), label_rows)
    y = sign * np.where(codes == 0, -100.0, codes)
    X = np.where(codes == 1, np.nan, codes)[:, None]  # Missing values count as a label.
    model = regressor(**STUMP, categorical_features=[0], category_smoothing=0, min_samples_group=min_samples_group)
    predicted = fit_everywhere(model, X, y).predict(X)
    np.testing.assert_array_equal(predicted == predicted[0], np.arange(len(y)) < n_set_apart)


def test_thresholds_need_no_groups():
    X = np.arange(20.0)[:, None]
    y = (X[:, 0] < 2).astype(float)
    model = regressor(**STUMP, **KERNEL_SETS["portable"], min_samples_group=100).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-6)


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

    without_the_first = pd.Index(labels[1:], dtype=object, tupleize_cols=False)
    with_other_codes = pd.Categorical.from_codes([0, 1], without_the_first)
    assert model.predict(pd.DataFrame({"kind": with_other_codes})) == pytest.approx([1, 0], abs=1e-6)
    assert model.predict([{"kind": labels[1]}]) == pytest.approx([1], abs=1e-6)


@pytest.mark.parametrize("n_labels", [4, 300])
def test_unseen_label_counts_as_missing(n_labels):
    n_missing = 500
    codes = np.arange(n_missing, 6000) % n_labels
    X = {"shop": [None] * n_missing + shop_names(codes)}
    y = np.concatenate([np.full(n_missing, 9), codes % 2])
    model = regressor(n_estimators=40).fit(X, y)
    assert model.predict({"shop": ["new", None, "s0", "s1"]}) == pytest.approx([9, 9, 0, 1], abs=0.05)


def test_many_labels_are_learnt_for_each_class():
    """The column gives a feature for each class, but is still one column to the user."""
    all_codes = np.arange(600)
    codes = np.tile(all_codes, 15)
    model = classifier(n_estimators=10).fit({"shop": shop_names(codes)}, codes % 4)
    assert model.predict({"shop": shop_names(all_codes)}).tolist() == (all_codes % 4).tolist()
    assert model.feature_importances_.tolist() == [1]


def test_identifiers_teach_nothing():
    """With two rows to a label, a statistic that leaked a row's own target would fit half of this noise."""
    n_rows = 4000
    X = {"id": [f"id{row // 2}" for row in range(n_rows)]}
    y = np.random.default_rng(0).normal(size=n_rows)
    model = regressor(n_estimators=20).fit(X, y)
    assert model.history_["train"]["loss"][-1] > 0.9 * y.var()


@pytest.mark.parametrize(("fitted_dtype", "served_dtype"), [("float32", "float64"), ("float64", "float32")])
def test_fractional_labels_match_in_either_precision(fitted_dtype, served_dtype):
    y = np.arange(600) % 6
    tenths = (y[:, None] + 1) / 10
    model = regressor(categorical_features=[0]).fit(tenths.astype(fitted_dtype), y)
    expected = model.predict(tenths.astype(fitted_dtype))
    assert model.predict(tenths.astype(served_dtype)).tobytes() == expected.tobytes()


def test_warm_start_on_other_rows_keeps_what_the_old_trees_predict():
    """The old trees' thresholds refer to the old statistics, so the new rows must not change those."""
    X, y = data_with_many_labels()
    model = regressor(categorical_features=[0], warm_start=True, n_estimators=10).fit(X, y)
    old_predictions = model.predict(X)

    new_rows = slice(200)
    model.set_params(n_estimators=12).fit(X[new_rows], y[new_rows])
    assert model.predict(X, n_estimators=10).tobytes() == old_predictions.tobytes()
    old_score = 1 - np.var(old_predictions[new_rows] - y[new_rows]) / np.var(y[new_rows])
    assert model.score(X[new_rows], y[new_rows]) > old_score


def test_warm_start_on_other_rows_is_equal_everywhere():
    X, y = data_with_many_labels()
    outcomes = {}
    for name, kernel_set in KERNEL_SETS.items():
        model = regressor(categorical_features=[0], warm_start=True, n_estimators=3, **kernel_set).fit(X, y)
        model.set_params(n_estimators=5).fit(X[:200], y[:200])
        outcomes[name] = outcome(model, X)
    for name in KERNEL_SETS:
        assert outcomes[name] == outcomes["portable"], name
