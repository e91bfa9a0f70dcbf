"""The estimators as a scikit-learn user meets them: its checks, errors, labels, weights and array libraries."""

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
    ForestClassifier,
    ForestRegressor,
)
from gpuboost.data.checks import as_float_column
from gpuboost.engine import devices, plan
from gpuboost.estimators.ranker import Ranking
from gpuboost.kernels.arrays import to_host
from gpuboost.losses.ranking import HIGHEST_RELEVANCE
from tests.support import CPU, classifier, fit_everywhere, make_data, model_for, on_each_kernel_set, regressor

SMALL_X, SMALL_Y = make_data(n_rows=50, n_features=3)
UNIT_WEIGHTS = np.ones(50)


# scikit-learn's own checks


QUICK_FIT = {"device": "cpu", "kernels": "tuned", "n_estimators": 15, "learning_rate": 0.3}
WEIGHT_REASON = "min_samples_leaf, row sampling and bin edges count rows, so a weight of k is not k copies of a row"
TIME_REASON = "it passes y by name, but a survival model's second argument is named time"


class OneQuery(Ranking):
    """scikit-learn's checks know nothing of queries or grades, so this makes any target the grades of one query."""

    def read_target(self, batch, n_rows, suffix):
        target = as_float_column(batch.target, "y", n_rows)
        grades = np.minimum(np.abs(target) // 1, HIGHEST_RELEVANCE)
        one_query = batch._replace(target=grades, qid=np.zeros(n_rows))
        return super().read_target(one_query, n_rows, suffix)

    def weigh(self, parts, objective):
        """The checks give each row its own weight, which `Ranking` refuses within a query."""
        return parts


class RankerOfOneQuery(BoostingRanker):
    def _make_task(self):
        return OneQuery()


def expected_failures(estimator):
    reasons = {
        "check_sample_weight_equivalence_on_dense_data": WEIGHT_REASON,
        "check_sample_weight_equivalence_on_sparse_data": WEIGHT_REASON,
    }
    if isinstance(estimator, BoostingSurvival):
        reasons["check_fit_score_takes_y"] = TIME_REASON
        reasons["check_n_features_in_after_fitting"] = TIME_REASON
    return reasons


@parametrize_with_checks(
    [
        BoostingRegressor(**QUICK_FIT),
        BoostingClassifier(**QUICK_FIT),
        BoostingRegressorCV(**QUICK_FIT, cv=2, max_depth=3, l2_regularization=1.0),
        BoostingClassifierCV(**QUICK_FIT, cv=2, param_grid={"max_depth": [2, 4]}),
        BoostingSurvival(**QUICK_FIT),
        RankerOfOneQuery(**QUICK_FIT),
        ForestRegressor(**CPU, n_estimators=5),
        ForestClassifier(**CPU, n_estimators=5),
    ],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


# Errors


@pytest.fixture
def no_work(monkeypatch):
    """Fail the test if a fit gets as far as choosing its kernels."""
    monkeypatch.setattr(devices, "training_kernels", lambda *_: pytest.fail("the fit began"))


BAD_PARAMETERS = {
    "loss": ["hinge", None],
    "n_estimators": [0, 2.5, True],
    "learning_rate": [0, -1, np.nan, np.inf, "fast"],
    "init": ["mean", 0],
    "max_depth": [0, -1, 2.0],
    "depth_spread": [-1, 1.0, None],
    "random_splits": [-0.1, 1.5, np.nan, True],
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
    "min_samples_group": [0, 0.5],
    "early_stopping": ["auto"],
    "n_iter_no_change": [0],
    "validation_fraction": [0, 1],
    "tol": [-1e-9, np.nan, None],
    "metrics": ["auc", [], ["auc"], None, {"rmse"}, [["rmse"]]],
    "callbacks": ["print", [3], None],
    "device": ["gpu", "cuda:", 0],
    "kernels": ["fast"],
    "n_jobs": [0, 1.5],
    "random_state": [-1, 2**32, "seed"],
    "verbose": ["loud"],
}


@pytest.mark.parametrize("name", BAD_PARAMETERS)
def test_bad_parameter_is_named_before_any_work(name, no_work):
    X, y = make_data()
    for value in BAD_PARAMETERS[name]:
        with pytest.raises(ValueError, match=name):
            regressor(**{name: value}).fit(X, y)


@pytest.mark.parametrize(
    ("bad_arguments", "message"),
    [
        ({"X": SMALL_X[:, 0]}, r"2D array.*\(50,\)"),
        ({"X": SMALL_X[None]}, "2D array"),
        ({"X": SMALL_X[:0], "y": SMALL_Y[:0]}, "0 sample"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": np.broadcast_to(0.0, (2**31, 1))}, "limit is 2,000,000,000"),
        ({"X": np.broadcast_to(0.0, (50, 2**20))}, "limit is 1,000,000"),
        ({"y": SMALL_Y[1:]}, "49 values for 50 rows"),
        ({"y": np.r_[SMALL_Y[1:], np.nan]}, "y must be finite.*row 49"),
        ({"y": np.r_[np.inf, SMALL_Y[1:]]}, "y must be finite"),
        ({"y": [None, *SMALL_Y[1:]]}, "y must be finite"),
        ({"y": np.ma.masked_greater(SMALL_Y, 2)}, "y must be finite"),
        ({"y": ["a"] * 50}, "y must hold numbers"),
        ({"sample_weight": UNIT_WEIGHTS[1:]}, "sample_weight has 49"),
        ({"sample_weight": -UNIT_WEIGHTS}, "sample_weight must not be negative"),
        ({"sample_weight": UNIT_WEIGHTS * np.inf}, "sample_weight must be finite"),
        ({"sample_weight": 0 * UNIT_WEIGHTS}, "zero for every row"),
        ({"X_val": SMALL_X}, "both X_val and y_val"),
        ({"X_val": SMALL_X, "y_val": SMALL_Y * np.nan}, "y_val must be finite"),
    ],
)
def test_bad_input_is_named_before_any_work(bad_arguments, message, no_work):
    model = regressor()
    arguments = {"X": SMALL_X, "y": SMALL_Y} | bad_arguments
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments)
    with pytest.raises(NotFittedError):
        model.predict(SMALL_X)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (SMALL_Y, "continuous"),
        (np.ones(50), "one class"),
        (["a", "b"] * 24 + ["a", None], "missing"),
        (["a", "b"] * 24 + ["a", np.nan], "missing"),
        (["a", 1] * 25, "mixed"),
    ],
)
def test_bad_labels_are_refused_before_any_work(labels, message, no_work):
    with pytest.raises(ValueError, match=message):
        classifier().fit(SMALL_X, labels)


def test_too_many_classes_are_refused_before_any_work(no_work):
    n_rows = 20_000
    distinct_labels = np.arange(n_rows)
    with pytest.raises(ValueError, match="limit is 10,000"):
        classifier().fit(np.zeros((n_rows, 1)), distinct_labels)


def test_failed_fit_leaves_the_old_model():
    model = classifier().fit(SMALL_X, SMALL_Y > 2)
    old_fingerprint = model.fingerprint_

    three_classes = np.arange(len(SMALL_X)) % 3
    model.set_params(loss="exponential")
    with pytest.raises(ValueError, match="two classes"):
        model.fit(SMALL_X, three_classes)
    assert model.fingerprint_ == old_fingerprint
    assert model.classes_.tolist() == [False, True]


def test_outliers_that_would_erase_the_rest_are_refused():
    """Gradients are summed as integers, on a scale at which the other rows' would round to zero."""
    with pytest.raises(ValueError, match="y has outliers"):
        regressor().fit(SMALL_X, np.r_[1e15, -1e15, SMALL_Y[2:]])
    with pytest.raises(ValueError, match="sample_weight has outliers"):
        regressor().fit(SMALL_X, SMALL_Y, sample_weight=np.r_[1e15, UNIT_WEIGHTS[1:]])


def test_outliers_of_1e10_leave_the_rest_learnable():
    X, y = make_data(n_rows=1500, n_features=3)
    # No split can part two equal rows, so their gradients stay large in every round.
    X[1] = X[0]
    y[0] = 1e10
    y[1] = -1e10
    model = regressor(n_estimators=60).fit(X, y)
    assert model.score(X[2:], y[2:]) > 0.9


@on_each_kernel_set
def test_divergence_is_an_error(kernel_set):
    model = regressor(**kernel_set, learning_rate=1e9, n_estimators=20)
    with pytest.raises(ValueError, match=r"diverged.*round 5 .*learning_rate"):
        model.fit(SMALL_X, SMALL_Y)


# Labels, array libraries and copies


@pytest.mark.parametrize(
    "classes",
    [["stay", "churn"], [False, True], [-1, 1], [2.0, 7.0, 5.0], [b"x", b"y"], np.array(["2020", "2021"], "M8[D]")],
    ids=str,
)
def test_labels_come_back_as_given(classes):
    X, class_numbers = make_data(n_rows=300, n_features=3, n_classes=len(classes))
    labels = np.array(classes)[class_numbers]
    model = classifier(n_estimators=40, min_samples_leaf=1, max_depth=6).fit(X, labels)

    predicted = model.predict(X)
    assert predicted.dtype == labels.dtype
    assert predicted.tolist() == labels.tolist()
    most_probable = model.predict_proba(X).argmax(axis=1)
    assert model.classes_[most_probable].tolist() == labels.tolist()


def test_score_takes_labels_that_are_objects():
    X, y = make_data(n_classes=2)
    expected = classifier().fit(X, y).score(X, y)
    booleans = (y > 0).astype(object)
    fractions = np.array([Fraction(1, 3), Fraction(2, 3)])[y]
    for labels in (booleans, fractions):
        model = classifier().fit(X, labels)
        assert model.score(X, labels) == expected


def move_to(library, array):
    """A copy in CuPy, or on a device of array-api-strict that NumPy cannot read."""
    if library == "cupy":
        return cupy.asarray(array)
    return array_api_strict.asarray(array, device=array_api_strict.Device("device1"))


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.parametrize("library", ["cupy", "strict"])
def test_results_come_in_the_library_and_on_the_device_of_the_input(library, kernels, n_classes):
    X, y = make_data(n_rows=200, n_features=3, n_classes=n_classes)
    weight = 1 + y * y
    numpy_model = model_for(n_classes).fit(X, y, weight)

    moved_X = move_to(library, X)
    moved_y = move_to(library, y)
    model = model_for(n_classes, device="auto", kernels=kernels)
    model.fit(moved_X, moved_y, move_to(library, weight))
    assert model.score(moved_X, moved_y) == numpy_model.score(X, y)

    methods = ["predict", "apply"]
    if n_classes:
        methods += ["predict_proba", "decision_function"]
    for method in methods:
        result = getattr(model, method)(moved_X)
        expected = getattr(numpy_model, method)(X)
        assert type(result) is type(moved_X)
        assert result.device == moved_X.device
        assert to_host(result).tobytes() == expected.tobytes()


def test_copies_of_a_cuda_model_predict_the_same_bits():
    X, y = make_data(n_classes=3)
    model = classifier(device="cuda").fit(X, y)
    unpickled = pickle.loads(pickle.dumps(model))
    for duplicate in (unpickled, copy.deepcopy(model)):
        assert duplicate.fingerprint_ == model.fingerprint_
        assert duplicate.device_ == "cuda:0"
        assert duplicate.predict_proba(X).tobytes() == model.predict_proba(X).tobytes()


def test_fingerprint_covers_labels_and_leaves():
    X, y = make_data(n_classes=2)
    model = classifier().fit(X, y)
    other_labels = classifier().fit(X, y + 1)
    next_larger_rate = np.nextafter(model.learning_rate, 1)
    other_leaves = classifier(learning_rate=next_larger_rate).fit(X, y)
    assert len({model.fingerprint_, other_labels.fingerprint_, other_leaves.fingerprint_}) == 3


# Missing and unseen values


def make_stump():
    """A regressor of one split, whose leaves predict the means of their rows."""
    return regressor(n_estimators=1, max_depth=1, learning_rate=1, l2_regularization=0)


def test_missing_values_learn_their_side():
    column = np.tile([0.0, 1, np.nan], 30)
    X = column[:, None]
    for target_of_missing in (0, 1):
        y = np.where(np.isnan(column), target_of_missing, column)
        stump = fit_everywhere(make_stump(), X, y)
        assert stump.predict(X) == pytest.approx(y, abs=1e-6)


@pytest.mark.parametrize(("counts", "commoner_value"), [([60, 20], 0), ([20, 60], 1)])
def test_missing_value_goes_to_the_larger_child_if_training_had_none(counts, commoner_value):
    column = np.repeat([0.0, 1], counts)
    stump = make_stump().fit(column[:, None], column)
    assert stump.predict([[np.nan]]) == pytest.approx(commoner_value, abs=1e-6)


def test_split_on_missingness_keeps_an_unseen_number_with_the_numbers():
    column = np.repeat([0.0, 1, np.nan], 20)
    stump = make_stump().fit(column[:, None], np.isnan(column))
    assert stump.predict([[99], [np.nan]]) == pytest.approx([0, 1], abs=1e-6)


# Weights


def test_rows_of_weight_zero_change_nothing():
    X, y = make_data(n_classes=3)
    weight = np.arange(len(y)) % 3.0
    has_weight = weight > 0
    without_those_rows = classifier(subsample=0.5).fit(X[has_weight], y[has_weight], weight[has_weight])

    # If these rows counted, they would move the bin edges and add a class.
    spoilt_X = np.where(has_weight[:, None], X, 1e9)
    spoilt_y = np.where(has_weight, y, 7)
    with_those_rows = classifier(subsample=0.5).fit(spoilt_X, spoilt_y, weight)
    assert with_those_rows.fingerprint_ == without_those_rows.fingerprint_


def test_weight_acts_as_copies():
    X, y = make_data(n_rows=200, n_features=3)
    copies = np.arange(len(y)) % 3 + 1
    weighted = regressor(min_samples_leaf=1, max_depth=2).fit(X, y, sample_weight=copies)
    repeated = regressor(min_samples_leaf=1, max_depth=2).fit(X.repeat(copies, axis=0), y.repeat(copies))
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-6)


def test_weights_that_sum_to_one_learn_as_none():
    X, y = make_data()
    weighted = regressor().fit(X, y, sample_weight=np.full(len(y), 1 / len(y)))
    unweighted = regressor().fit(X, y)
    np.testing.assert_allclose(weighted.predict(X), unweighted.predict(X))


def make_data_with_a_rare_class():
    """A quarter of the labels are "rare", and the others "common"."""
    X, quarter = make_data(n_classes=4)
    return X, np.where(quarter == 3, "rare", "common")


def test_balanced_class_weight_gives_each_class_the_same_total():
    X, y = make_data_with_a_rare_class()
    by_class = classifier(class_weight="balanced").fit(X, y)
    by_row = classifier().fit(X, y, sample_weight=np.where(y == "rare", 2, 2 / 3))
    assert by_class.fingerprint_ == by_row.fingerprint_


def test_class_weight_multiplies_sample_weight():
    X, y = make_data_with_a_rare_class()
    by_class = classifier(class_weight={"rare": 5}).fit(X, y, sample_weight=np.full(len(y), 3))
    by_row = classifier().fit(X, y, sample_weight=np.where(y == "rare", 5 * 3, 3))
    assert by_class.fingerprint_ == by_row.fingerprint_


def test_class_weight_of_an_unknown_label_is_refused():
    X, y = make_data_with_a_rare_class()
    with pytest.raises(ValueError, match=r"class_weight.*Rare"):
        classifier(class_weight={"Rare": 5}).fit(X, y)


# Extreme data and limits


@pytest.mark.parametrize(
    ("scale", "shift", "weight_scale"),
    [(1e-50, 0, 1e-50), (1e20, 0, 1e20), (1e-290, 0, 1e-290), (1e290, 0, 1e290**0.1), (1, 1e9, 1)],
)
def test_scale_does_not_matter(scale, shift, weight_scale):
    X, y = make_data()
    X = np.rint(X * 8)  # Whole numbers keep their order and their ties in any units.
    weight = 1 + np.arange(len(y)) % 2.0
    # These two parameters are in the weights' units, so only zero means the same at every scale.
    model = regressor(l2_regularization=0, min_child_weight=0)
    expected = model.fit(X, y, weight).predict(X)

    scaled_X = X * scale + shift
    scaled_y = y * scale + shift
    scaled_model = fit_everywhere(model, scaled_X, scaled_y, sample_weight=weight * weight_scale)
    in_original_units = (scaled_model.predict(scaled_X) - shift) / scale
    np.testing.assert_allclose(in_original_units, expected, atol=1e-5)


def test_constant_target_is_predicted_exactly():
    y = np.full(len(SMALL_X), 0.1)
    model = regressor().fit(SMALL_X, y)
    assert model.predict(SMALL_X).tolist() == y.tolist()


def test_one_row_is_enough_even_if_it_is_seldom_sampled():
    model = fit_everywhere(regressor(subsample=0.01), SMALL_X[:1], SMALL_Y[:1])
    assert model.predict(SMALL_X[:2]).tolist() == [SMALL_Y[0], SMALL_Y[0]]


@pytest.mark.parametrize("n_classes", [2, 30])
def test_rare_classes_do_not_diverge(n_classes):
    """A rare class has tiny hessians, so without a penalty its Newton steps are huge unless they are bounded."""
    X, _ = make_data(n_rows=5000, n_features=3)
    rare_labels = np.repeat(np.arange(1, n_classes), 3)
    y = np.zeros(len(X), int)
    y[: len(rare_labels)] = rare_labels
    model = BoostingClassifier(device="cpu", n_estimators=30, learning_rate=0.5, l2_regularization=0).fit(X, y)

    class_shares = np.bincount(y) / len(y)
    loss_without_trees = -np.log(class_shares)[y].mean()
    later_losses = model.history_["train"]["loss"][5:]
    assert later_losses.max() < loss_without_trees


@pytest.mark.parametrize("limits", [{}, {"max_leaf_nodes": 255}])
def test_spare_steps_after_a_full_log_do_nothing(limits, monkeypatch):
    """Without a depth limit the grower can only estimate its steps, so some run after the log's last tree is done."""
    monkeypatch.setattr(plan, "MOST_LOGGED_ROUNDS", 2)
    X, y = make_data(n_rows=400, n_features=3)
    parameters = {"n_estimators": 9, "max_depth": None, "min_samples_leaf": 1, "subsample": 0.8} | limits
    tuned = regressor(**parameters).fit(X, y)
    portable = regressor(**parameters, kernels="portable").fit(X, y)
    assert portable.fingerprint_ == tuned.fingerprint_
