"""The boosting loop: sampling, the textbook's algorithms, history, early stopping, warm starts and callbacks."""

import sys

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from gpuboost.engine import progress
from gpuboost.estimators.holdout import Groups, hold_out
from gpuboost.exact.interpreter import run
from gpuboost.exact.program import trace
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import Exponential
from tests.support import (
    KERNEL_SETS,
    classifier,
    fit_everywhere,
    has_statistics,
    make_data,
    model_for,
    on_each_kernel_set,
    regressor,
    telling_labels,
)

# Sampling


def draw_counts(**parameters):
    """How often each row is drawn in each round, as [round, row], read from trees that give each drawn row a leaf.

    A row's target is its number, and the learning rate is so small that the scores stay at the mean. So a leaf's
    value tells which row it holds.
    """
    n_rows = 200
    n_rounds = 150
    learning_rate = 1e-9
    y = np.arange(n_rows, dtype=float)
    model = regressor(
        n_estimators=n_rounds,
        learning_rate=learning_rate,
        max_depth=None,
        min_samples_leaf=1,
        l2_regularization=0,
        **parameters,
    )
    table = model.fit(y[:, None], y).tree_table()

    is_leaf = table["left"] < 0
    residuals = table["value"][is_leaf] / learning_rate
    rows = np.rint(residuals + y.mean()).astype(int)
    counts = np.zeros((n_rounds, n_rows), int)
    counts[table["round"][is_leaf], rows] = table["count"][is_leaf]
    return counts


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize(("subsample", "bootstrap"), [(0.3, False), (0.5, True), (1.0, True)])
def test_draws_have_the_right_distribution(subsample, bootstrap):
    counts = draw_counts(subsample=subsample, bootstrap=bootstrap)
    if bootstrap:
        assert counts.max() > 1
        distribution = stats.poisson(subsample)
        last_count = 4  # Higher counts are too rare for the test, and are pooled with this one.
    else:
        assert counts.max() == 1
        distribution = stats.bernoulli(subsample)
        last_count = 1

    observed = np.bincount(np.minimum(counts, last_count).ravel())
    probabilities = np.append(distribution.pmf(range(last_count)), distribution.sf(last_count - 1))
    assert stats.chisquare(observed, probabilities * counts.size).pvalue > 0.001

    between_rounds = correlation(counts[1:], counts[:-1])
    between_rows = correlation(counts[:, 1:], counts[:, :-1])
    assert abs(between_rounds) < 0.02
    assert abs(between_rows) < 0.02


def test_seed_decides_the_sample():
    def fingerprint(seed):
        return regressor(subsample=0.5, random_state=seed).fit(*make_data()).fingerprint_

    assert fingerprint(1) == fingerprint(1)
    assert len({fingerprint(1), fingerprint(2), fingerprint(None)}) == 3


@pytest.mark.parametrize(("parameter", "most_in_a_tree"), [("max_features_per_tree", 3), ("max_features", 10)])
def test_columns_are_drawn_in_the_right_share(parameter, most_in_a_tree):
    """One column matters so much that a root splits on it whenever it is drawn."""
    n_trees = 600
    share = 0.3
    strongest = 4
    X = np.random.default_rng(0).normal(size=(400, 10))
    y = 20 * X[:, strongest] + X.sum(axis=1)
    model = regressor(n_estimators=n_trees, learning_rate=1e-6, max_depth=6, **{parameter: share})
    table = model.fit(X, y).tree_table()

    root_features = table["feature"][table["node"] == 0]
    assert np.mean(root_features == strongest) == pytest.approx(share, abs=0.05)

    is_split = table["feature"] != -1
    features_by_tree = [set(table["feature"][is_split & (table["tree"] == tree)]) for tree in range(n_trees)]
    assert max(len(features) for features in features_by_tree) == most_in_a_tree


# The textbook's algorithms


@pytest.mark.parametrize("n_splits", [1, 2, 4])
def test_zero_start_is_the_textbook_loop(n_splits):
    """That loop fits a tree to the residuals, adds a part of it to the prediction, and takes that part off them."""
    n_rounds = 20
    learning_rate = 0.3
    X, y = make_data(200, 4, dtype=np.float32)
    expected = np.zeros(len(y))
    residuals = y.copy()
    for _ in range(n_rounds):
        tree = DecisionTreeRegressor(max_leaf_nodes=n_splits + 1, min_samples_leaf=5).fit(X, residuals)
        step = learning_rate * tree.predict(X)
        expected += step
        residuals -= step

    model = regressor(
        n_estimators=n_rounds,
        learning_rate=learning_rate,
        init="zero",
        max_leaf_nodes=n_splits + 1,
        max_depth=None,
        l2_regularization=0,
    )
    model = fit_everywhere(model, X, y, is_costly=n_splits > 1)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-6)

    # To the last bit, a prediction is its leaves' values added in order, which `cumsum` does and `sum` does not.
    table = model.tree_table()
    roots = np.flatnonzero(table["node"] == 0)
    leaf_values = table["value"][roots + model.apply(X)]
    assert model.predict(X).tolist() == np.cumsum(leaf_values, axis=1)[:, -1].tolist()


def test_exponential_gradients_are_the_weights_of_adaboost():
    X, y = make_data(300, 3, n_classes=2)
    model = fit_everywhere(classifier(loss="exponential", init="zero", max_depth=1, learning_rate=1), X, y)
    derivatives = trace(Exponential().row_derivatives(ROW))
    signs = 2 * y - 1
    weights = np.ones(len(y))
    scores = np.zeros(len(y))
    for n_done in range(1, 6):
        previous_scores = scores
        scores = model.decision_function(X, n_estimators=n_done)
        weights = weights * np.exp(-signs * (scores - previous_scores))  # This is AdaBoost's update.
        gradient, hessian = run(derivatives, {"score": scores, "target": y.astype(float)})
        np.testing.assert_allclose(-signs * gradient, weights, rtol=1e-6)
        np.testing.assert_allclose(hessian, weights, rtol=1e-6)

    is_right = model.predict(X) == y
    assert weights[~is_right].min() > weights[is_right].max()
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], 1 / (1 + np.exp(-2 * scores)))


# History and stages


def accuracy(y, probabilities, sample_weight):
    return metrics.accuracy_score(y, probabilities.argmax(axis=1), sample_weight=sample_weight)


def mean_auc_of_classes(y, probabilities, sample_weight):
    one_hot = np.eye(probabilities.shape[1])[y]
    return metrics.roc_auc_score(one_hot, probabilities, sample_weight=sample_weight)


REGRESSION_METRICS = {
    "loss": metrics.mean_squared_error,
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
}
CLASSIFICATION_METRICS = {"loss": metrics.log_loss, "accuracy": accuracy, "auc": mean_auc_of_classes}


def make_weighted_data(n_rows, n_classes, is_weighted):
    X, y = make_data(n_rows, 4, n_classes, seed=n_rows, missing=0.05)
    weight = np.arange(n_rows) % 4 / 7 if is_weighted else None
    return X, y, weight


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_history_holds_each_rounds_metrics(n_classes, is_weighted):
    references = CLASSIFICATION_METRICS if n_classes else REGRESSION_METRICS
    X, y, weight = make_weighted_data(700, n_classes, is_weighted)
    X_val, y_val, weight_val = make_weighted_data(150, n_classes, is_weighted)
    model = model_for(
        n_classes, n_estimators=3, max_depth=3, metrics=list(references), subsample=0.7, early_stopping=False
    )
    model = fit_everywhere(model, X, y, sample_weight=weight, X_val=X_val, y_val=y_val, sample_weight_val=weight_val)
    staged_predict = model.staged_predict_proba if n_classes else model.staged_predict

    parts = {"train": (X, y, weight), "validation": (X_val, y_val, weight_val)}
    assert list(model.history_) == list(parts)
    for part_name, (features, target, sample_weight) in parts.items():
        stages = list(staged_predict(features))
        for name, reference in references.items():
            expected = [reference(target, stage, sample_weight=sample_weight) for stage in stages]
            np.testing.assert_allclose(model.history_[part_name][name], expected, rtol=1e-6)


def worst_error(y, prediction):
    return np.abs(y - prediction).max()


def test_function_as_metric():
    X, y = make_data()
    model = fit_everywhere(regressor(metrics=[worst_error, "rmse"]), X, y)
    expected = [worst_error(y, stage) for stage in model.staged_predict(X)]
    assert model.history_["train"]["worst_error"].tolist() == expected


@on_each_kernel_set
def test_stages_are_the_shorter_models(kernel_set):
    X, y = make_data(n_classes=3)
    model = classifier(**kernel_set).fit(X, y)
    stages = list(zip(model.staged_predict(X), model.staged_predict_proba(X), strict=True))
    assert len(stages) == 5
    for n_done, (labels, probabilities) in enumerate(stages, start=1):
        expected = classifier(n_estimators=n_done).fit(X, y).predict_proba(X)
        assert probabilities.tobytes() == expected.tobytes()
        assert model.predict_proba(X, n_estimators=n_done).tobytes() == expected.tobytes()
        assert labels.tolist() == expected.argmax(axis=1).tolist()

    np.testing.assert_allclose(model.predict_proba(X, n_estimators=0), 1 / 3)  # The classes are equally common.
    with pytest.raises(ValueError, match="n_estimators must be an integer from 0 to 5"):
        model.predict(X, n_estimators=6)


# Early stopping


@pytest.mark.parametrize(
    ("n_classes", "metric", "find_best"), [(0, "loss", np.argmin), (2, "auc", np.argmax), (3, "accuracy", np.argmax)]
)
def test_early_stopping_keeps_the_best_round(n_classes, metric, find_best):
    patience = 6
    X, y = make_data(150, 4, n_classes)
    X_val, y_val = make_data(100, 4, n_classes, seed=1)
    model = model_for(
        n_classes, n_estimators=500, learning_rate=0.8, n_iter_no_change=patience, metrics=[metric, "loss"]
    )
    model = fit_everywhere(model, X, y, X_val=X_val, y_val=y_val, is_costly=n_classes > 2)

    curve = model.history_["validation"][metric]
    best_round = find_best(curve) + 1
    assert model.n_estimators_ == best_round
    assert len(curve) == best_round + patience
    shorter = model_for(n_classes, n_estimators=model.n_estimators_, learning_rate=0.8).fit(X, y)
    assert model.fingerprint_ == shorter.fingerprint_


def test_rows_are_held_out_only_when_asked_and_by_class():
    X, y = make_data(600, n_classes=3)
    assert list(classifier().fit(X, y).history_) == ["train"]

    y[0] = 3  # This class has a single row, which must stay for training.
    model = fit_everywhere(classifier(n_estimators=2, early_stopping=True, validation_fraction=0.2), X, y)
    assert list(model.history_) == ["train", "validation"]
    n_rows_in_root = model.tree_table()["count"][0]
    assert n_rows_in_root == 480

    is_held = hold_out(Groups(np.arange(len(y)), y, y[:, None]), fraction=0.2, seed=0)
    n_held_by_class = np.bincount(y[is_held])
    assert np.abs(n_held_by_class - 40).max() <= 1

    lone_middle_row = np.array([0.0, 0.0, 1.0, 2.0, 2.0])
    is_held = hold_out(Groups(np.arange(5), lone_middle_row, lone_middle_row[:, None]), fraction=0.6, seed=0)
    assert not is_held[2]


def test_early_stopping_in_a_pipeline_and_a_grid_search():
    X, y = make_data(300)
    pipeline = make_pipeline(StandardScaler(), regressor(n_estimators=900, early_stopping=True, n_iter_no_change=5))
    search = GridSearchCV(pipeline, {"boostingregressor__max_depth": [1, 3]}, cv=2).fit(X, y)
    assert search.best_params_ == {"boostingregressor__max_depth": 3}
    assert search.best_estimator_[-1].n_estimators_ < 800


def test_early_stopping_refuses_an_undefined_metric():
    X, _ = make_data()
    y = np.arange(len(X)) < 2  # So few rows are positive that none is held out.
    with pytest.raises(ValueError, match="'auc': it is undefined"):
        classifier(early_stopping=True, metrics=["auc"]).fit(X, y)


# Warm starts


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize(("first", "second"), [("numba", "numba"), ("cuda", "portable"), ("portable", "cuda")])
def test_warm_start_gives_the_unbroken_fit(first, second, n_classes):
    X, y = make_data(600, 4, n_classes)
    X[:, 3] = telling_labels(y, 290)  # The second fit must take over their statistics.
    parameters = {"max_depth": 2, "subsample": 0.6, "max_features": 0.7, "categorical_features": [3]}
    unbroken = model_for(n_classes, **parameters, n_estimators=50).fit(X, y)
    assert has_statistics(unbroken)

    model = model_for(n_classes, **parameters, warm_start=True)
    model.set_params(**KERNEL_SETS[first], n_estimators=20).fit(X, y)
    model.set_params(**KERNEL_SETS[second], n_estimators=50).fit(X, y)
    assert model.fingerprint_ == unbroken.fingerprint_
    assert model.history_["train"]["loss"].tobytes() == unbroken.history_["train"]["loss"].tobytes()
    with pytest.raises(ValueError, match="above the 50 rounds"):
        model.set_params(n_estimators=49).fit(X, y)


def test_warm_start_with_early_stopping():
    X, y = make_data(200)
    parameters = {"learning_rate": 0.8, "early_stopping": True, "n_iter_no_change": 5}
    unbroken = regressor(**parameters, n_estimators=200).fit(X, y)
    model = regressor(**parameters, warm_start=True)
    for n_estimators in (2, 200, 300):
        model.set_params(n_estimators=n_estimators).fit(X, y)
    assert model.fingerprint_ == unbroken.fingerprint_


# Callbacks and the progress bar


@on_each_kernel_set
def test_callback_sees_each_round_and_can_stop(kernel_set):
    """The second callback sees the last round too, though the first has asked to stop by then."""
    X, y = make_data()
    seen = []

    def stop_after_four(n_done, _):
        return n_done == 4

    def note_loss(n_done, values):
        seen.append((n_done, values["train"]["loss"]))

    model = regressor(**kernel_set, n_estimators=50, callbacks=[stop_after_four, note_loss]).fit(X, y)
    assert seen == list(enumerate(model.history_["train"]["loss"], start=1))
    assert model.fingerprint_ == regressor(n_estimators=4).fit(X, y).fingerprint_


def test_progress_bar_shows_only_to_people_and_on_long_fits(capsys, monkeypatch):
    def shown(**parameters):
        regressor(**parameters).fit(*make_data())
        return capsys.readouterr().err

    assert "train loss" in shown(verbose=True)

    # Every fit now counts as long, but nobody is watching.
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert shown() == ""

    # In a notebook
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    assert "5/5" in shown()
    monkeypatch.delitem(sys.modules, "ipykernel")

    # On a terminal
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "5/5" in shown()
    assert shown(verbose=False) == ""

    # Every fit now counts as short.
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    assert shown() == ""
