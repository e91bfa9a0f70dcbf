"""Sampling, the textbook's loop, history, early stopping, warm starts, callbacks and progress."""

import sys

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from gpuboost.engine import loop
from gpuboost.estimators.holdout import hold_out
from gpuboost.exact.expression import run, trace
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import Exponential
from tests.support import KERNEL_SETS, classifier, fit_everywhere, make_data, model_for, on_each_kernel_set, regressor


def draw_counts(**parameters):
    """Each round's draws of each row, read from trees that give every drawn row its own leaf."""
    X, y = np.arange(200.0)[:, None], np.arange(200.0)
    model = regressor(
        n_estimators=150, learning_rate=1e-9, max_depth=None, min_samples_leaf=1, l2_regularization=0, **parameters
    )
    table = model.fit(X, y).tree_table()
    leaves, counts = table["left"] < 0, np.zeros((150, 200), int)
    rows = np.rint(table["value"][leaves] * 1e9 + y.mean()).astype(int)
    counts[table["round"][leaves], rows] = table["count"][leaves]
    return counts


@pytest.mark.parametrize(("subsample", "bootstrap"), [(0.3, False), (0.5, True), (1.0, True)])
def test_draws_have_the_right_distribution(subsample, bootstrap):
    counts = draw_counts(subsample=subsample, bootstrap=bootstrap)
    law = stats.poisson(subsample) if bootstrap else stats.bernoulli(subsample)
    top = 4 if bootstrap else 1
    expected = np.append(law.pmf(range(top)), law.sf(top - 1)) * counts.size
    assert stats.chisquare(np.bincount(np.minimum(counts, top).ravel()), expected).pvalue > 0.001
    assert counts.max() > 1 if bootstrap else counts.max() == 1
    for one, next_one in [(counts[1:], counts[:-1]), (counts[:, 1:], counts[:, :-1])]:
        assert abs(np.corrcoef(one.ravel(), next_one.ravel())[0, 1]) < 0.02


def test_seed_decides_the_sample():
    fingerprints = [
        regressor(subsample=0.5, random_state=seed).fit(*make_data()).fingerprint_ for seed in (1, 1, 2, None)
    ]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


@pytest.mark.parametrize(("name", "most_in_a_tree"), [("max_features_per_tree", 3), ("max_features", 10)])
def test_columns_are_drawn_in_the_right_share(name, most_in_a_tree):
    X = np.random.default_rng(0).normal(size=(400, 10))
    y = 20 * X[:, 4] + X.sum(axis=1)
    table = regressor(n_estimators=600, learning_rate=1e-6, max_depth=6, **{name: 0.3}).fit(X, y).tree_table()
    assert (table["feature"][table["node"] == 0] == 4).mean() == pytest.approx(0.3, abs=0.05)
    assert max(len(set(table["feature"][table["tree"] == tree]) - {-1}) for tree in range(600)) == most_in_a_tree


@pytest.mark.parametrize("n_splits", [1, 2, 4])
def test_zero_start_is_the_textbook_loop(n_splits):
    X, y = make_data(200, 4, dtype=np.float32)
    f, r = np.zeros(200), y.copy()
    for _ in range(20):
        tree = DecisionTreeRegressor(max_leaf_nodes=n_splits + 1, min_samples_leaf=5).fit(X, r)
        f, r = f + 0.3 * tree.predict(X), r - 0.3 * tree.predict(X)
    model = regressor(n_estimators=20, init="zero", max_leaf_nodes=n_splits + 1, max_depth=None, l2_regularization=0)
    model = fit_everywhere(model, X, y)
    np.testing.assert_allclose(model.predict(X), f, atol=1e-6)
    table = model.tree_table()
    leaves = table["value"][np.flatnonzero(table["node"] == 0) + model.apply(X)]
    assert model.predict(X).tolist() == np.cumsum(leaves, axis=1)[:, -1].tolist()


def test_exponential_gradients_are_the_weights_of_adaboost():
    X, y = make_data(300, 3, n_classes=2)
    model = fit_everywhere(classifier(loss="exponential", init="zero", max_depth=1, learning_rate=1), X, y)
    weights, before, signs = np.ones(300), np.zeros(300), 2 * y - 1
    for done in range(1, 6):
        scores = model.decision_function(X, n_estimators=done)
        weights, before = weights * np.exp(-signs * (scores - before)), scores  # AdaBoost's update
        gradient, hessian = run(trace(Exponential().row_derivatives(ROW)), {"score": scores, "target": y.astype(float)})
        np.testing.assert_allclose([-signs * gradient, hessian], [weights, weights], rtol=1e-6)
    assert weights[model.predict(X) != y].min() > weights[model.predict(X) == y].max()
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], 1 / (1 + np.exp(-2 * before)))


def worst_error(y, prediction):
    return np.abs(y - prediction).max()


REFERENCES = {
    0: {
        "loss": metrics.mean_squared_error,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    },
    2: {
        "loss": metrics.log_loss,
        "accuracy": lambda y, p, **weights: metrics.accuracy_score(y, p.argmax(axis=1), **weights),
        "auc": lambda y, p, **weights: metrics.roc_auc_score(np.eye(p.shape[1])[y], p, **weights),
    },
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_history_holds_each_rounds_metrics(n_classes, weighted):
    references = REFERENCES[min(n_classes, 2)]
    parts = [make_data(n_rows, 4, n_classes, seed=n_rows, missing=0.05) for n_rows in (700, 150)]
    weights = [np.arange(len(y)) % 4 / 7 if weighted else None for _, y in parts]
    model = model_for(n_classes, metrics=list(references), subsample=0.7, early_stopping=False)
    model = fit_everywhere(
        model, *parts[0], sample_weight=weights[0], X_val=parts[1][0], y_val=parts[1][1], sample_weight_val=weights[1]
    )
    for curves, (X, y), weight in zip(model.history_.values(), parts, weights, strict=True):
        stages = list(model.staged_predict_proba(X) if n_classes else model.staged_predict(X))
        for name, reference in references.items():
            np.testing.assert_allclose(
                curves[name], [reference(y, each, sample_weight=weight) for each in stages], rtol=1e-6
            )


def test_function_as_metric():
    X, y = make_data()
    model = fit_everywhere(regressor(metrics=[worst_error, "rmse"]), X, y)
    assert model.history_["train"]["worst_error"].tolist() == [worst_error(y, each) for each in model.staged_predict(X)]


@on_each_kernel_set
def test_stages_are_the_shorter_models(kernel_set):
    X, y = make_data(n_classes=3)
    model = classifier(**kernel_set).fit(X, y)
    for done, (labels, probabilities) in enumerate(
        zip(model.staged_predict(X), model.staged_predict_proba(X), strict=True), 1
    ):
        expected = classifier(n_estimators=done).fit(X, y).predict_proba(X)
        assert probabilities.tobytes() == model.predict_proba(X, n_estimators=done).tobytes() == expected.tobytes()
        assert labels.tolist() == expected.argmax(axis=1).tolist()
    assert done == 5
    np.testing.assert_allclose(model.predict_proba(X, n_estimators=0), 1 / 3)
    with pytest.raises(ValueError, match="n_estimators must be an integer from 0 to 5"):
        model.predict(X, n_estimators=6)


@pytest.mark.parametrize(
    ("n_classes", "metric", "best"), [(0, "loss", np.argmin), (2, "auc", np.argmax), (3, "accuracy", np.argmax)]
)
def test_early_stopping_keeps_the_best_round(n_classes, metric, best):
    (X, y), (X_val, y_val) = make_data(150, 4, n_classes), make_data(100, 4, n_classes, seed=1)
    model = model_for(n_classes, n_estimators=500, learning_rate=0.8, n_iter_no_change=6, metrics=[metric, "loss"])
    model = fit_everywhere(model, X, y, X_val=X_val, y_val=y_val)
    curve = model.history_["validation"][metric]
    assert model.n_estimators_ == best(curve) + 1 == len(curve) - 6
    assert (
        model.fingerprint_
        == model_for(n_classes, n_estimators=model.n_estimators_, learning_rate=0.8).fit(X, y).fingerprint_
    )


def test_rows_are_held_out_only_when_asked_and_by_class():
    X, y = make_data(n_classes=3)
    assert list(classifier().fit(X, y).history_) == ["train"]
    y[0] = 3
    model = fit_everywhere(classifier(early_stopping=True, validation_fraction=0.2), X, y)
    assert list(model.history_) == ["train", "validation"]
    assert model.tree_table()["count"][0] == 480
    assert np.abs(np.bincount(y[hold_out(y, 0.2, 0, True)]) - 40).max() <= 1
    assert not hold_out(np.array([0, 0, 1, 2, 2.0]), 0.6, 0, True)[2]


def test_early_stopping_in_a_pipeline_and_a_grid_search():
    X, y = make_data(300)
    pipeline = make_pipeline(StandardScaler(), regressor(n_estimators=900, early_stopping=True, n_iter_no_change=5))
    search = GridSearchCV(pipeline, {"boostingregressor__max_depth": [1, 3]}, cv=2).fit(X, y)
    assert search.best_params_ == {"boostingregressor__max_depth": 3}
    assert search.best_estimator_[-1].n_estimators_ < 800


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize(("first", "second"), [("numba", "numba"), ("cuda", "portable"), ("portable", "cuda")])
def test_warm_start_gives_the_unbroken_fit(first, second, n_classes):
    X, y = make_data(600, 4, n_classes)
    X[:, 3] = np.arange(600) % 290
    parameters = {"max_depth": 2, "subsample": 0.6, "max_features": 0.7, "categorical_features": [3]}
    model = model_for(n_classes, **parameters, **KERNEL_SETS[first], n_estimators=20, warm_start=True).fit(X, y)
    model.set_params(**KERNEL_SETS[second], n_estimators=50).fit(X, y)
    unbroken = model_for(n_classes, **parameters, n_estimators=50).fit(X, y)
    assert model.fingerprint_ == unbroken.fingerprint_
    assert model.history_["train"]["loss"].tobytes() == unbroken.history_["train"]["loss"].tobytes()
    with pytest.raises(ValueError, match="at least the 50 rounds"):
        model.set_params(n_estimators=49).fit(X, y)


def test_warm_start_with_early_stopping():
    X, y = make_data(200)
    parameters = {"learning_rate": 0.8, "early_stopping": True, "n_iter_no_change": 5}
    unbroken, model = regressor(**parameters, n_estimators=200).fit(X, y), regressor(**parameters, warm_start=True)
    for total in (2, 200, 300):
        model.set_params(n_estimators=total).fit(X, y)
    assert model.fingerprint_ == unbroken.fingerprint_


@on_each_kernel_set
def test_callback_sees_each_round_and_can_stop(kernel_set):
    seen = []
    callbacks = [lambda done, _: done == 4, lambda done, values: seen.append((done, values["train"]["loss"]))]
    model = regressor(**kernel_set, n_estimators=50, callbacks=callbacks).fit(*make_data())
    assert seen == list(enumerate(model.history_["train"]["loss"], 1))
    assert model.fingerprint_ == regressor(n_estimators=4).fit(*make_data()).fingerprint_


def test_progress_bar_shows_only_to_people_and_on_long_fits(capsys, monkeypatch):
    def shown(**parameters):
        regressor(**parameters).fit(*make_data())
        return capsys.readouterr().err

    assert "train loss" in shown(verbose=True)
    monkeypatch.setattr(loop, "QUIET_SECONDS", 0)
    assert shown() == ""
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    assert "5/5" in shown()
    monkeypatch.delitem(sys.modules, "ipykernel")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "5/5" in shown()
    assert shown(verbose=False) == ""
    monkeypatch.setattr(loop, "QUIET_SECONDS", 1e9)
    assert shown() == ""


def test_early_stopping_refuses_an_undefined_metric():
    X, _ = make_data()
    with pytest.raises(ValueError, match="'auc': it is undefined"):
        classifier(early_stopping=True, metrics=["auc"]).fit(X, np.arange(600) < 2)
