"""The scikit-learn face: its checks, errors, labels, weights and array libraries."""

import copy
import pickle
from fractions import Fraction

import array_api_strict
import cupy
import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuboost import (
    BoostingClassifier,
    BoostingClassifierCV,
    BoostingRanker,
    BoostingRegressor,
    BoostingRegressorCV,
    BoostingSurvival,
)
from gpuboost.data.checks import as_float_column
from gpuboost.engine import devices, plan
from gpuboost.estimators.ranker import Ranking
from gpuboost.kernels.arrays import to_host
from tests.support import classifier, fit_everywhere, make_data, model_for, on_each_kernel_set, regressor

QUICK = {"device": "cpu", "kernels": "tuned", "n_estimators": 15, "learning_rate": 0.3}
WEIGHT_REASON = "min_samples_leaf, row sampling and bin edges count rows, so a weight of k is not k copies of a row"


class OneQuery(Ranking):
    """scikit-learn's checks know nothing of queries or grades."""

    def read_target(self, batch, n_rows, suffix):
        grades = np.minimum(np.abs(as_float_column(batch.target, "y", n_rows)) // 1, 31)
        return super().read_target(batch._replace(target=grades, qid=np.zeros(n_rows)), n_rows, suffix)

    def weigh(self, parts, objective):
        return parts


class RankerOfOneQuery(BoostingRanker):
    def _make_task(self):
        return OneQuery()


def expected_failures(estimator):
    reasons = {f"check_sample_weight_equivalence_on_{kind}_data": WEIGHT_REASON for kind in ("dense", "sparse")}
    if isinstance(estimator, BoostingSurvival):
        for check in ("check_fit_score_takes_y", "check_n_features_in_after_fitting"):
            reasons[check] = "it passes y by name, but a survival model's second argument is named time"
    return reasons


@parametrize_with_checks(
    [
        BoostingRegressor(**QUICK),
        BoostingClassifier(**QUICK),
        BoostingRegressorCV(**QUICK, cv=2),
        BoostingClassifierCV(**QUICK, cv=2),
        BoostingSurvival(**QUICK),
        RankerOfOneQuery(**QUICK),
    ],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(devices, "training_kernels", lambda *_: pytest.fail("the fit began"))


BAD_PARAMETERS = {
    "loss": ["hinge", None],
    "n_estimators": [0, 2.5, True],
    "learning_rate": [0, -1, np.nan, np.inf, "fast"],
    "init": ["mean", 0],
    "max_depth": [0, -1, 2.0],
    "max_leaf_nodes": [1, 10**6],
    "min_samples_leaf": [0, 0.1],
    "max_bins": [1, 256],
    "l2_regularization": [-1, np.nan],
    "min_split_gain": [-1],
    "min_child_weight": [-1],
    "max_delta_step": [0, "none"],
    "subsample": [0, 1.5],
    "bootstrap": ["yes"],
    "max_features": [1, 3, 0.0, "sqrt"],
    "max_features_per_tree": [1, 1.1],
    "categorical_features": ["auto", 3, [6], ["x"], [True]],
    "category_smoothing": [-1],
    "early_stopping": ["auto"],
    "n_iter_no_change": [0],
    "validation_fraction": [0, 1],
    "metrics": ["rmse", [], ["auc"]],
    "callbacks": [print, [3]],
    "device": ["gpu", "cuda:", 0],
    "kernels": ["fast"],
    "n_jobs": [0, 1.5],
    "random_state": [-1, 2**32, "seed"],
    "verbose": ["loud"],
}


@pytest.mark.parametrize("name", BAD_PARAMETERS)
def test_bad_parameter_is_named_before_any_work(name, no_work):
    for value in BAD_PARAMETERS[name]:
        with pytest.raises(ValueError, match=name):
            regressor(**{name: value}).fit(*make_data())


X, y = make_data(50, 3)
ONES = np.ones(50)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, 0]}, r"2D array.*\(50,\)"),
        ({"X": X[None]}, "2D array"),
        ({"X": X[:0], "y": y[:0]}, "0 sample"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": np.broadcast_to(0.0, (2**31, 1))}, "limit is 2,000,000,000"),
        ({"X": np.broadcast_to(0.0, (50, 2**20))}, "limit is 1,000,000"),
        ({"y": y[1:]}, "49 values for 50 rows"),
        ({"y": np.r_[y[1:], np.nan]}, "y must be finite.*row 49"),
        ({"y": np.r_[np.inf, y[1:]]}, "y must be finite"),
        ({"y": [None, *y[1:]]}, "y must be finite"),
        ({"y": np.ma.masked_greater(y, 2)}, "y must be finite"),
        ({"y": ["a"] * 50}, "y must hold numbers"),
        ({"sample_weight": ONES[1:]}, "sample_weight has 49"),
        ({"sample_weight": -ONES}, "sample_weight must not be negative"),
        ({"sample_weight": ONES * np.inf}, "sample_weight must be finite"),
        ({"sample_weight": 0 * ONES}, "zero for every row"),
        ({"X_val": X}, "both X_val and y_val"),
        ({"X_val": X, "y_val": y * np.nan}, "y_val must be finite"),
    ],
)
def test_bad_input_is_named_before_any_work(changes, message, no_work):
    model = regressor()
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y} | changes)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (y, "continuous"),
        (ONES, "one class"),
        (["a", "b"] * 24 + ["a", None], "missing"),
        (["a", "b"] * 24 + ["a", np.nan], "missing"),
        (["a", 1] * 25, "mixed"),
    ],
)
def test_bad_labels(labels, message, no_work):
    with pytest.raises(ValueError, match=message):
        classifier().fit(X, labels)


def test_too_many_classes(no_work):
    with pytest.raises(ValueError, match="limit is 10,000"):
        classifier().fit(np.zeros((20_000, 1)), np.arange(20_000))


def test_failed_fit_leaves_the_old_model():
    model = classifier().fit(X, y > 2)
    before = model.fingerprint_
    with pytest.raises(ValueError, match="two classes"):
        model.set_params(loss="exponential").fit(X, np.arange(50) % 3)
    assert (model.fingerprint_, model.classes_.tolist()) == (before, [False, True])


def test_outliers_that_would_erase_the_rest_are_refused():
    with pytest.raises(ValueError, match="y has outliers"):
        regressor().fit(X, np.r_[1e15, -1e15, y[2:]])
    with pytest.raises(ValueError, match="sample_weight has outliers"):
        regressor().fit(X, y, sample_weight=np.r_[1e15, ONES[1:]])


def test_outliers_of_1e10_leave_the_rest_learnable():
    X, y = make_data(1500, 3)
    X[1], y[:2] = X[0], (1e10, -1e10)
    assert regressor(n_estimators=60).fit(X, y).score(X[2:], y[2:]) > 0.9


@on_each_kernel_set
def test_divergence_is_an_error(kernel_set):
    with pytest.raises(ValueError, match=r"diverged.*round 5 .*learning_rate"):
        regressor(**kernel_set, learning_rate=1e9, n_estimators=20).fit(X, y)


@pytest.mark.parametrize(
    "labels",
    [["stay", "churn"], [False, True], [-1, 1], [2.0, 7.0, 5.0], [b"x", b"y"], np.array(["2020", "2021"], "M8[D]")],
    ids=str,
)
def test_labels_come_back_as_given(labels):
    X, codes = make_data(300, 3, len(labels))
    given = np.array(labels)[codes]
    model = classifier(n_estimators=40, min_samples_leaf=1, max_depth=6).fit(X, given)
    assert model.predict(X).dtype == given.dtype
    assert model.predict(X).tolist() == given.tolist() == model.classes_[model.predict_proba(X).argmax(axis=1)].tolist()


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.parametrize("library", ["cupy", "strict"])
def test_results_come_in_the_library_and_on_the_device_of_the_input(library, kernels, n_classes):
    def place(array):
        return (
            cupy.asarray(array)
            if library == "cupy"
            else array_api_strict.asarray(array, device=array_api_strict.Device("device1"))
        )

    X, y = make_data(200, 3, n_classes)
    expected = model_for(n_classes).fit(X, y, 1 + y * y)
    model = model_for(n_classes, device="auto", kernels=kernels).fit(place(X), place(y), place(1 + y * y))
    assert model.score(place(X), place(y)) == expected.score(X, y)
    for method in ["predict", "apply"] + ["predict_proba", "decision_function"] * bool(n_classes):
        result = getattr(model, method)(place(X))
        assert (type(result), result.device) == (type(place(X)), place(X).device)
        assert to_host(result).tobytes() == getattr(expected, method)(X).tobytes()


def test_copies_predict_the_same_bits():
    model = classifier(device="cuda").fit(*make_data(n_classes=3))
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (other.fingerprint_, other.device_) == (model.fingerprint_, "cuda:0")
        assert other.predict_proba(make_data()[0]).tobytes() == model.predict_proba(make_data()[0]).tobytes()


def test_fingerprint_covers_labels_and_leaves():
    X, y = make_data(n_classes=2)
    fits = [
        classifier().fit(X, y),
        classifier().fit(X, y + 1),
        classifier(learning_rate=np.nextafter(0.3, 1)).fit(X, y),
    ]
    assert len({each.fingerprint_ for each in fits}) == 3


def test_missing_values_learn_their_side():
    x = np.tile([0.0, 1, np.nan], 30)[:, None]
    for like in (0, 1):
        y = np.where(np.isnan(x[:, 0]), like, x[:, 0])
        stump = fit_everywhere(regressor(n_estimators=1, max_depth=1, learning_rate=1, l2_regularization=0), x, y)
        assert stump.predict(x) == pytest.approx(y, abs=1e-6)


def test_values_that_training_never_saw():
    stump = regressor(n_estimators=1, max_depth=1, learning_rate=1, l2_regularization=0)
    for sizes, larger in [([60, 20], 0), ([20, 60], 1)]:
        x = np.repeat([0.0, 1], sizes)
        assert stump.fit(x[:, None], x).predict([[np.nan]]) == pytest.approx(larger, abs=1e-6)
    x = np.repeat([0.0, 1, np.nan], 20)
    assert stump.fit(x[:, None], np.isnan(x)).predict([[99], [np.nan]]) == pytest.approx([0, 1], abs=1e-6)


def test_rows_of_weight_zero_change_nothing():
    X, y = make_data(n_classes=3)
    weight = np.arange(600) % 3.0
    spoilt_X, spoilt_y = np.where(weight[:, None], X, 1e9), np.where(weight, y, 7)
    model = classifier(subsample=0.5)
    expected = model.fit(X[weight > 0], y[weight > 0], weight[weight > 0]).fingerprint_
    assert model.fit(spoilt_X, spoilt_y, weight).fingerprint_ == expected


def test_weight_acts_as_copies():
    X, y = make_data(200, 3)
    copies = np.arange(200) % 3 + 1
    weighted = regressor(min_samples_leaf=1, max_depth=2).fit(X, y, copies)
    repeated = regressor(min_samples_leaf=1, max_depth=2).fit(X.repeat(copies, axis=0), y.repeat(copies))
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-50, 0), (1e20, 0), (1e-290, 0), (1e290, 0), (1, 1e9)])
def test_scale_does_not_matter(scale, offset):
    X, y = make_data()
    X, weight = np.rint(X * 8), 1 + np.arange(600) % 2.0
    model = regressor(l2_regularization=0, min_child_weight=0)
    expected = model.fit(X, y, weight).predict(X)
    fitted = fit_everywhere(
        model, X * scale + offset, y * scale + offset, sample_weight=weight * scale ** (0.1 if scale > 1e99 else 1)
    )
    np.testing.assert_allclose((fitted.predict(X * scale + offset) - offset) / scale, expected, atol=1e-5)


def test_weights_that_sum_to_one_learn_as_none():
    X, y = make_data()
    np.testing.assert_allclose(
        regressor().fit(X, y, np.full(600, 1 / 600)).predict(X), regressor().fit(X, y).predict(X)
    )


def test_constant_target_and_one_row():
    assert regressor().fit(X, np.full(50, 0.1)).predict(X).tolist() == [0.1] * 50
    assert fit_everywhere(regressor(subsample=0.01), X[:1], y[:1]).predict(X[:2]).tolist() == [y[0]] * 2


@pytest.mark.parametrize("n_classes", [2, 30])
def test_rare_classes_do_not_diverge(n_classes):
    X, _ = make_data(5000, 3)
    y = np.r_[np.repeat(np.arange(1, n_classes), 3), np.zeros(5003 - 3 * n_classes, int)]
    model = BoostingClassifier(device="cpu", n_estimators=30, learning_rate=0.5, l2_regularization=0).fit(X, y)
    prior = -np.log(np.bincount(y) / len(y))[y].mean()
    assert model.history_["train"]["loss"][5:].max() < prior


def test_class_weight():
    X, y = make_data(n_classes=4)
    y = np.where(y == 3, "rare", "common")
    balanced = classifier().fit(X, y, np.where(y == "rare", 2, 2 / 3))
    assert classifier(class_weight="balanced").fit(X, y).fingerprint_ == balanced.fingerprint_
    by_label = classifier().fit(X, y, np.where(y == "rare", 15, 3))
    assert classifier(class_weight={"rare": 5}).fit(X, y, np.full(600, 3)).fingerprint_ == by_label.fingerprint_
    with pytest.raises(ValueError, match=r"class_weight.*Rare"):
        classifier(class_weight={"Rare": 5}).fit(X, y)


@pytest.mark.parametrize("limits", [{}, {"max_leaf_nodes": 255}])
def test_spare_steps_after_a_full_log_do_nothing(limits, monkeypatch):
    monkeypatch.setattr(plan, "MOST_LOGGED_ROUNDS", 2)
    model = regressor(n_estimators=9, max_depth=None, min_samples_leaf=1, subsample=0.8, **limits)
    expected = model.fit(*make_data(400, 3)).fingerprint_
    assert model.set_params(kernels="portable").fit(*make_data(400, 3)).fingerprint_ == expected


def test_score_takes_labels_that_are_objects():
    X, y = make_data(n_classes=2)
    expected = classifier().fit(X, y).score(X, y)
    for labels in ((y > 0).astype(object), np.array([Fraction(1, 3), Fraction(2, 3)])[y.astype(int)]):
        assert classifier().fit(X, labels).score(X, labels) == expected
