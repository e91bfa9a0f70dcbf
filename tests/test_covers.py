"""Sample weights in explanations: each node's cover is the exact weight of its rows, however the model was fitted."""

import pickle
from dataclasses import replace

import cupy
import numpy as np
import pytest
from sklearn.base import clone

import gpuboost
from gpuboost.kernels import cpu
from gpuboost.kernels.portable import covers as portable_covers
from tests.support import CPU, PLAIN, classifier, fit_everywhere, make_data, regressor

X, Y = make_data(400, 4, missing=0.1)
X[:, 3] = np.floor(X[:, 3] * 2)  # a few labels
GRADES = np.digitize(Y, [1, 2])
COPIES = np.where(X[:, 0] > 0.5, 5, 1 + np.arange(len(X)) % 2)
WEIGHT = COPIES.astype(float)


def assert_covers_are_weights(model, weight, features=X):
    """Each leaf has the weight of the rows that reach it, and each split has that of its children."""
    table = model.tree_table()
    roots = np.flatnonzero(table["node"] == 0)
    leaves = model.apply(features) + roots
    expected = np.bincount(leaves.ravel(), np.repeat(weight, len(roots)), len(table["node"]))
    for node in np.flatnonzero(table["left"] >= 0)[::-1]:
        left = roots[table["tree"][node]] + table["left"][node]
        expected[node] = expected[left] + expected[left + 1]
    assert table["cover"].tolist() == expected.tolist()


def test_covers_on_every_kernel_set(monkeypatch):
    """The columns fill two of the CPU's tiles, the rows are taken in parts, and validation rows must not count."""
    monkeypatch.setattr(cpu, "SUMMED_ROWS_PER_CALL", 300)
    monkeypatch.setattr(portable_covers, "PAIRS_AT_ONCE", 300)
    wide = np.column_stack([np.zeros((len(X), 31)), X])
    model = classifier(n_estimators=1, max_depth=3, subsample=0.7, categorical_features=[34], early_stopping=False)
    fitted = fit_everywhere(model, wide, GRADES, sample_weight=WEIGHT, X_val=wide[:50], y_val=GRADES[:50])
    assert fitted.model_.forest.nodes["categorical"].any()
    assert_covers_are_weights(fitted, WEIGHT, wide)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson"])
def test_expected_value_is_the_weighted_mean(loss):
    weight = WEIGHT / 7
    model = regressor(loss=loss, subsample=0.5, kernels="portable").fit(X, Y + 5, weight)
    scores = np.log(model.predict(X)) if loss == "poisson" else model.predict(X)
    assert model.expected_value_ == pytest.approx(np.average(scores, weights=weight), rel=1e-12)
    np.testing.assert_allclose(model.shap_values(X).sum(axis=1) + model.expected_value_, scores, rtol=1e-12)


def test_class_weights_count():
    model = classifier(class_weight={1: 8}).fit(X, GRADES, WEIGHT)
    assert_covers_are_weights(model, WEIGHT * np.where(GRADES == 1, 8, 1))


def test_weight_of_three_explains_as_three_copies():
    model = regressor(min_samples_leaf=1, max_depth=2)
    features = np.nan_to_num(X)  # Where a node has no missing values, they would follow the larger count of rows.
    copied_features = np.repeat(features, COPIES, axis=0)
    weighted = clone(model).fit(features, Y, WEIGHT)
    copied = clone(model).fit(copied_features, np.repeat(Y, COPIES))
    assert weighted.tree_table()["cover"].tolist() == copied.tree_table()["count"].tolist()
    np.testing.assert_allclose(weighted.shap_values(features), copied.shap_values(features), atol=1e-6)

    for first, second in [
        (weighted.partial_dependence(1), copied.partial_dependence(1)),
        (
            weighted.partial_dependence(1, X=features, sample_weight=WEIGHT),
            copied.partial_dependence(1, X=copied_features),
        ),
    ]:
        assert first.grid.tolist() == second.grid.tolist()
        np.testing.assert_allclose(first.values, second.values, atol=1e-6)


def test_coordinate_functions_have_a_weighted_mean_of_zero():
    functions = regressor(max_depth=1, n_estimators=10).fit(X, Y, WEIGHT).coordinate_functions()
    assert np.ptp(functions[0].values) > 0
    for column, function in enumerate(functions):
        assert np.average(function(X[:, column]), weights=WEIGHT) == pytest.approx(0, abs=1e-12)


def test_weighted_mean_over_rows_is_the_same_on_a_gpu():
    model = regressor().fit(X, Y)
    expected = model.partial_dependence(1, [0.0], X, sample_weight=WEIGHT).values
    changed = np.where(np.arange(4) == 1, 0, X)
    assert expected[0] == pytest.approx(np.average(model.predict(changed), weights=WEIGHT), rel=1e-12)
    found = model.partial_dependence(1, [0.0], cupy.asarray(X), sample_weight=WEIGHT).values
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("rows", "weight"), [(None, WEIGHT), (X, 0 * WEIGHT), (X, -WEIGHT), (X, WEIGHT[1:])])
def test_bad_weights_of_partial_dependence(rows, weight):
    with pytest.raises(ValueError, match="sample_weight"):
        regressor().fit(X, Y).partial_dependence(0, X=rows, sample_weight=weight)


@pytest.mark.parametrize("weight", [1.0, 1e-320, 1e307])
def test_equal_weights_explain_as_none(weight):
    model = regressor(subsample=0.7, l2_regularization=0).fit(X, Y, np.full(len(X), weight))
    table = model.tree_table()
    assert (table["cover"] / table["cover"][0]).tolist() == (table["count"] / table["count"][0]).tolist()


def test_covers_after_batches_a_warm_start_a_checkpoint_and_saving(tmp_path):
    batches = [(X[rows], Y[rows], WEIGHT[rows]) for rows in (slice(150), slice(150, None))]
    warm = regressor(n_estimators=2, warm_start=True).fit(X, Y, WEIGHT)
    checkpoint = tmp_path / "checkpoint"
    regressor(checkpoint=checkpoint, callbacks=[lambda n_done, metrics: n_done == 2]).fit(X, Y, WEIGHT)
    regressor().fit(X, Y, WEIGHT).save(tmp_path / "model")
    for model in [
        regressor().fit_batches(batches),
        warm.set_params(n_estimators=5).fit(X, Y, WEIGHT),
        regressor(checkpoint=checkpoint).fit(X, Y, WEIGHT),
        pickle.loads(pickle.dumps(gpuboost.load(tmp_path / "model"))),
    ]:
        assert model.n_estimators_ == 5
        assert_covers_are_weights(model, WEIGHT)


def test_earlier_trees_keep_their_covers():
    model = regressor(n_estimators=1, warm_start=True).fit(X, Y)
    model.set_params(n_estimators=2).fit(X[:100], Y[:100], WEIGHT[:100])
    model.set_params(n_estimators=3).fit(X[:50], Y[:50])
    table = model.tree_table()
    assert table["cover"][table["node"] == 0].tolist() == [len(X), WEIGHT[:100].sum(), 50]


def test_covers_of_folds_rankers_and_survival_models():
    first_half, second_half = np.split(np.arange(len(X)), 2)
    search = gpuboost.BoostingRegressorCV(n_estimators=2, param_grid={}, cv=[(first_half, second_half)], **CPU)
    search.fit(X, Y, sample_weight=WEIGHT)
    assert_covers_are_weights(search.best_estimator_, WEIGHT)
    assert_covers_are_weights(search.fold_estimators_[0], WEIGHT[first_half], X[first_half])

    portable = PLAIN | {"kernels": "portable", "n_estimators": 2}
    query = np.arange(len(X)) % 20
    ranker = gpuboost.BoostingRanker(**portable).fit(X, GRADES, qid=query, sample_weight=query + 1)
    assert_covers_are_weights(ranker, query + 1)
    survival = gpuboost.BoostingSurvival(**portable).fit(X, Y + 5, event=GRADES > 0, sample_weight=WEIGHT)
    assert_covers_are_weights(survival, WEIGHT)


@pytest.mark.parametrize(("unit", "root_count"), [(1, COPIES.sum()), (1e-3, len(X))])
def test_treelite_has_the_covers(unit, root_count):
    model = regressor(n_estimators=1).fit(X, Y, unit * WEIGHT)
    covers = model.tree_table()["cover"]
    tree = model.to_treelite().get_tree_accessor(0)
    assert tree.get_field("sum_hess").tolist() == covers.tolist()
    np.testing.assert_allclose(tree.get_field("data_count"), covers / covers[0] * root_count, atol=0.5)


@pytest.mark.parametrize("damage", [lambda sums: sums[1:], lambda sums: -sums, lambda sums: sums + 1])
def test_damaged_covers_are_refused(damage):
    model = regressor().fit(X, Y, WEIGHT).model_
    with pytest.raises(ValueError, match="sums of weights"):
        replace(model.forest, weight_sums=damage(model.forest.weight_sums)).check(model.schema.categorical)
