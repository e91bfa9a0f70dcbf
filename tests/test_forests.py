"""Forests: their trees, their samples, their out-of-bag predictions, and all that they share with boosting."""

import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import gpuboost
from benchmarks.shards import fit_on_threads
from gpuboost import ForestClassifier, ForestRegressor
from gpuboost.engine import averaging, forest_plan, forest_size, plan
from gpuboost.exact.hashing import ROW_SAMPLE, combine, derive_key
from gpuboost.kernels.cuda.kernels import CudaKernels
from tests.support import (
    CPU,
    KERNEL_SETS,
    assert_same_outcome,
    fit_everywhere,
    has_statistics,
    make_data,
    outcome,
    telling_labels,
)
from tests.test_batches import cut

pytestmark = pytest.mark.usefixtures("no_self_check")

ONE_TREE = {"n_estimators": 1, "bootstrap": False, "max_features": None}


def forest_for(n_classes, **parameters):
    return (ForestClassifier if n_classes else ForestRegressor)(**CPU | {"n_estimators": 5} | parameters)


def predictions_of(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


def bootstrap_draws(n_trees, n_rows, seed=0):
    """As [tree, row]."""
    hashes = combine(derive_key(seed, ROW_SAMPLE, np.arange(n_trees))[:, None], np.arange(n_rows))
    return np.searchsorted(plan.draw_limits(1.0, bootstrap=True), hashes, side="right")


def predict_by_tree(model, X):
    """As [tree, row], for a model with one output."""
    forest = model.model_.forest
    values = forest.nodes["value"][forest.starts[:-1] + model.apply(X)]
    return forest.intercept + values.T * forest.n_trees


# The trees


@pytest.mark.parametrize("n_classes", [0, 2])
def test_each_tree_is_the_exact_tree_of_its_bootstrap_sample(n_classes):
    X, y = make_data(200, 4, n_classes)
    weight = 1.0 + np.arange(len(y)) % 7 / 3
    model = forest_for(n_classes, n_estimators=3, max_depth=3, max_features=None).fit(X, y, weight)
    for draws, found in zip(bootstrap_draws(3, len(y)), predict_by_tree(model, X), strict=True):
        tree = (DecisionTreeClassifier if n_classes else DecisionTreeRegressor)(max_depth=3).fit(X, y, weight * draws)
        expected = tree.predict_proba(X)[:, 1] if n_classes else tree.predict(X)
        np.testing.assert_allclose(found[draws > 0], expected[draws > 0], atol=1e-5)
    expected_covers = bootstrap_draws(3, len(y)) @ weight
    np.testing.assert_allclose(model.model_.forest.covers[model.model_.forest.starts[:-1]], expected_covers, rtol=1e-6)


@pytest.mark.parametrize("level", [0.0, 1e12])
def test_full_tree_gives_its_targets_back_however_far_they_are_from_zero(level):
    X, y = make_data(200, 4)
    model = forest_for(0, **ONE_TREE).fit(X, level + y)
    np.testing.assert_allclose(model.predict(X) - level, y, atol=2e-4)


def test_full_tree_tells_apart_close_targets_beside_a_group_at_zero():
    X = np.arange(40.0)[:, None]
    y = np.where(X[:, 0] < 20, 0, 2.0**21 + X[:, 0])
    np.testing.assert_allclose(forest_for(0, **ONE_TREE).fit(X, y).predict(X), y, atol=0.25, rtol=0)


def test_targets_of_zero_give_exactly_zero():
    X, y = make_data(200, 4)
    y = np.where(X[:, 0] > 0, np.abs(y), 0)
    predicted = forest_for(0).fit(X, y).predict(X)
    assert (predicted >= 0).all()
    assert (predicted[X[:, 0] < -0.5] == 0).all()


@pytest.mark.parametrize("options", [{}, {"monotonic_cst": {0: 1}}])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_pure_nodes_stop_whatever_their_weights(n_classes, options):
    X, _ = make_data(240, 4)
    steps = np.digitize(X[:, 0], [-1, 1])
    y = steps if n_classes else np.array([0.1, 0.7, 2.3])[steps]
    if n_classes and options:
        y = y > 0
    model = forest_for(n_classes, **ONE_TREE, **options).fit(X, y, sample_weight=2.1 + X[:, 1])
    assert model.model_.forest.sizes.max() <= 5


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_node_whose_columns_are_constant_tries_the_others(form):
    """Each row has a flag of its own, so a node with few rows draws nothing but constants."""
    X = np.eye(60)
    y = np.arange(60.0)
    model = forest_for(0, **ONE_TREE | {"max_features": 1}).fit(form(X), y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-4)


@pytest.mark.parametrize(
    ("max_features", "count"), [(0.5, 4), (1.0, 9), (1, 1), (np.int64(20), 9), ("sqrt", 3), ("log2", 3), (None, 9)]
)
def test_max_features_counts_as_in_scikit_learn(max_features, count):
    X, _ = make_data(60, 9)
    model = forest_for(0, n_estimators=200, max_depth=1, max_features=max_features).fit(X, X[:, 0])
    assert model.parameters_["max_features"] == count
    roots = model.model_.forest.nodes[model.model_.forest.starts[:-1]]
    assert np.mean(roots["feature"] == 0) == pytest.approx(count / 9, abs=0.1)


@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize("max_samples", [0.25, 100])
def test_max_samples_is_the_mean_size_of_a_sample(max_samples, bootstrap):
    X, y = make_data(400, 3)
    forest = forest_for(0, n_estimators=50, max_samples=max_samples, bootstrap=bootstrap).fit(X, y).model_.forest
    assert forest.nodes["count"][forest.starts[:-1]].mean() == pytest.approx(100, abs=5)


def test_leaves_have_their_fraction_of_the_weight():
    X, y = make_data(200, 3)
    weight = 1e-3 * (2.1 + X[:, 1])
    forest = forest_for(0, **ONE_TREE, min_weight_fraction_leaf=0.1).fit(X, y, weight).model_.forest
    assert 0.0999 < forest.covers.min() / forest.covers[0] < 0.2


def test_threshold_lies_in_the_middle_of_a_gap():
    """The first column parts the rows at 0 and 10 of the second from all those between."""
    X = np.column_stack([np.arange(11) % 10 == 0, np.arange(11.0)])
    model = forest_for(0, **ONE_TREE).fit(X, [100] + [0] * 9 + [101])
    np.testing.assert_allclose(model.predict([[1, 4], [1, 6]]), [100, 101])


@pytest.mark.parametrize("categorical_features", [[], [0, 1, 2]])
def test_equal_columns_share_the_splits(categorical_features):
    column = np.where(np.arange(400) < 24, np.arange(400) % 12, 0.0)
    X = np.column_stack([column] * 3)
    model = forest_for(0, n_estimators=100, categorical_features=categorical_features).fit(X, column)
    features = model.model_.forest.nodes["feature"]
    np.testing.assert_allclose(np.bincount(features[features >= 0]) / np.sum(features >= 0), 1 / 3, atol=0.06)


def test_tree_without_rows_predicts_the_mean(tmp_path):
    X, weight = np.zeros((3, 1)), [1.0, 2.0, 3.0]
    classifier = forest_for(2, n_estimators=20, max_samples=1).fit(X, [0, 1, 1], weight)
    forest = classifier.model_.forest
    is_empty = forest.nodes["count"] == 0
    assert is_empty.any()
    np.testing.assert_allclose(forest.nodes["value"][is_empty] * 20, 5 / 6)
    classifier.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").fingerprint_ == classifier.fingerprint_


def test_tree_is_the_same_in_a_forest_of_any_size():
    X, y = make_data(100, 5, n_classes=3)
    few, many = (forest_for(3, n_estimators=n).fit(X, y).model_.forest for n in (2, 8))
    assert many.rounds(0, 2).scaled(4).nodes.tobytes() == few.nodes.tobytes()


def test_probabilities_sum_to_one_and_agree_with_the_classes():
    X, y = make_data(300, 5, n_classes=6)
    model = forest_for(6, n_estimators=2).fit(X[:100], np.array(list("abcdef"))[y[:100]])
    probabilities = model.predict_proba(X)
    assert (probabilities == 1 / 6).all(axis=1).any()  # All trees deny those rows their class.
    assert probabilities.min() == 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-15)
    assert (model.predict(X) == model.classes_[probabilities.argmax(axis=1)]).all()


def test_class_weight_is_a_weight_for_each_row():
    X, y = make_data(100, 4, n_classes=2)
    by_class = forest_for(2, max_depth=2, class_weight={1: 3.0}).fit(X, y)
    assert by_class.fingerprint_ == forest_for(2, max_depth=2).fit(X, y, 1.0 + 2 * y).fingerprint_


def test_each_target_is_learnt_from_the_rows_that_have_it():
    X, y = make_data(120, 4)
    Y = np.column_stack([y, np.where(X[:, 3] > 0, np.nan, -y)])
    model = forest_for(0, **ONE_TREE).fit(X, Y)
    for column, target in enumerate(Y.T):
        rows = ~np.isnan(target)
        np.testing.assert_allclose(model.predict(X)[rows, column], target[rows], atol=1e-5)


def test_label_matrix_gives_each_label_its_own_probability():
    X, _ = make_data(120, 4)
    Y = (X[:, :3] > 0).astype(int)
    model = forest_for(2, **ONE_TREE).fit(X, Y)
    assert (model.predict(X) == Y).all()
    assert (model.predict_proba(X) == np.clip(Y, 2.0**-53, 1 - 2.0**-53)).all()


# Out of bag


@pytest.mark.parametrize("n_classes", [0, 2])
def test_out_of_bag_prediction_is_the_mean_of_the_trees_that_lack_the_row(n_classes):
    X, y = make_data(150, 4, n_classes, missing=0.1)
    weight = np.arange(len(y)) % 4.0
    model = forest_for(n_classes).fit(X, y, weight)

    is_left_out = np.zeros((5, len(y)), bool)
    is_left_out[:, weight > 0] = bootstrap_draws(5, np.count_nonzero(weight)) == 0
    expected = np.ma.array(predict_by_tree(model, X), mask=~is_left_out).mean(axis=0).filled(np.nan)
    found = model.oob_prediction_[:, 1] if n_classes else model.oob_prediction_
    np.testing.assert_allclose(found, expected, atol=1e-12)

    rows = is_left_out.any(axis=0)
    score, predicted = (accuracy_score, found > 0.5) if n_classes else (r2_score, found)
    assert model.oob_score_ == pytest.approx(score(y[rows], predicted[rows], sample_weight=weight[rows]))


def test_without_samples_there_is_nothing_out_of_bag():
    model = forest_for(0, bootstrap=False).fit(*make_data(30, 3))
    for name in ("oob_score_", "oob_prediction_"):
        with pytest.raises(AttributeError, match="bootstrap=True or max_samples"):
            getattr(model, name)
    with pytest.raises(ValueError, match="bootstrap=True or max_samples"):
        model.predict_interval([[0, 0, 0]])


def test_statistics_of_many_labels_do_not_leak_into_the_out_of_bag_score():
    """A label has four rows, and explains half of their variance. With a row's own target it would explain more."""
    random = np.random.default_rng(0)
    labels = np.arange(8000) % 1000
    y = random.normal(size=1000)[labels] + random.normal(size=len(labels))
    X = np.column_stack([labels, random.normal(size=len(labels))])
    model = forest_for(0, n_estimators=30, min_samples_leaf=3, categorical_features=[0]).fit(X[:4000], y[:4000])
    assert has_statistics(model)
    assert -0.1 < model.oob_score_ < model.score(X[4000:], y[4000:])


def test_copies_of_a_row_are_left_out_together():
    X, y = make_data(150, 4)
    rows = np.repeat(np.arange(len(y)), 1 + np.arange(len(y)) % 3)
    with_copies = forest_for(0).fit(X[rows], y[rows])
    weighted = forest_for(0).fit(X, y, np.bincount(rows))
    assert with_copies.fingerprint_ == weighted.fingerprint_
    assert with_copies.oob_prediction_.tobytes() == weighted.oob_prediction_[rows].tobytes()


def test_intervals_from_the_out_of_bag_errors_cover_new_rows():
    X, y = make_data(2000, 4)
    lower, upper = forest_for(0, n_estimators=40).fit(X[:600], y[:600]).predict_interval(X[600:], 0.8).T
    assert np.mean((lower <= y[600:]) & (y[600:] <= upper)) == pytest.approx(0.81, abs=0.04)


# The promise


@pytest.mark.parametrize("tree_slots", [2, 7])
def test_classes_are_the_same_however_many_trees_grow_side_by_side(tree_slots, monkeypatch):
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(tree_slots=tree_slots))
    X, y = make_data(40, 4, n_classes=3, missing=0.1)
    fit_everywhere(forest_for(3, n_estimators=3, max_features=1, max_bins=8), X, y, is_costly=True)


@pytest.mark.parametrize(("n_jobs", "most_bytes"), [(2, 1 << 29), (3, 1 << 29), (9, 1 << 29), (4, 100_000)])
def test_threads_that_grow_their_own_trees_give_the_same_forest(n_jobs, most_bytes, monkeypatch):
    X, y = make_data(300, 60, n_classes=3)
    expected = forest_for(3, n_estimators=7, n_jobs=1).fit(X, y)
    monkeypatch.setattr(forest_plan, "GROWING_BYTES_PER_THREAD", most_bytes)  # With few, the threads form teams.
    model = forest_for(3, n_estimators=7, n_jobs=n_jobs).fit(X, y)
    assert model.fingerprint_ == expected.fingerprint_
    assert model.oob_prediction_.tobytes() == expected.oob_prediction_.tobytes()


def test_weighted_targets_with_gaps_are_the_same_everywhere():
    X, y = make_data(40, 4)
    X[:, 2] = X[:, 2] > 1.5
    Y = np.column_stack([y, np.where(X[:, 3] > 1, np.nan, -y)])
    model = forest_for(0, n_estimators=2, max_depth=3, max_features=1, max_bins=8)
    fit_everywhere(model, X, Y, sample_weight=2.1 + X[:, 1])


def test_ties_and_gaps_of_sparse_and_categorical_features_are_the_same_everywhere():
    X, y = make_data(200, 10, missing=0.02)
    X[12:, :8] = 0
    X[:, 6:] = np.rint(X[:, 6:])
    y[12:] = 0
    model = forest_for(0, n_estimators=3, max_features=0.7, random_splits=0.2, categorical_features=[6, 7, 8, 9])
    fit_everywhere(model, X, y, is_costly=True)


def test_batches_and_shards_give_the_local_fit():
    X, y = make_data(90, 3)
    X[:, 2] = telling_labels(y, 30)
    X[80:], y[80:] = X[:10], y[:10]  # Another worker has the originals of these copies.
    weight = np.arange(len(y)) % 5.0
    model = forest_for(0, n_estimators=2, max_features=1, max_bins=8, categorical_features=[2])
    expected = outcome(clone(model).fit(X, y, weight), X)
    batches = cut((X, y, weight), [7, 50])
    assert_same_outcome(expected, outcome(clone(model).fit_batches(batches), X))
    workers = [KERNEL_SETS[name] for name in ("numba", "cuda", "portable")]
    for fitted in fit_on_threads(model, batches, [], [2, 0, 1], workers):
        assert_same_outcome(expected, outcome(fitted.set_params(**CPU), X))


def test_ctrl_c_leaves_the_mean_of_the_finished_trees(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    X, y = make_data(50, 3)
    expected = forest_for(0, n_estimators=1).fit(X, y)
    model = forest_for(0, n_estimators=50, n_jobs=1)
    monkeypatch.setattr(averaging.RoundCounter, "review", interrupt)  # The first burst has one round.
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert model.fingerprint_ == expected.fingerprint_
    assert not hasattr(model, "oob_score_")
    with pytest.raises(KeyboardInterrupt):
        model.set_params(n_jobs=3).fit(X, y)
    assert model.n_estimators_ == 3


# Forests that are too large. Each of these trees has 99 nodes.


def fit_full_trees(n_estimators):
    return forest_for(0, **ONE_TREE | {"n_estimators": n_estimators}).fit(np.arange(50.0)[:, None], np.arange(50.0))


def test_forest_that_would_fill_the_memory_is_refused_after_its_first_trees(monkeypatch):
    model = fit_full_trees(1).model_.forest
    packed = model.packed("float32")
    tree_bytes = model.nodes.nbytes + packed.branches.nbytes + packed.values.nbytes
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * tree_bytes))
    assert fit_full_trees(99).n_estimators_ == 99
    with pytest.raises(MemoryError, match=r"n_estimators to at most 1\d\d, or .* min_samples_leaf"):
        fit_full_trees(10**7)


def test_forest_with_more_nodes_than_kernels_can_number_is_refused(monkeypatch):
    monkeypatch.setattr(forest_size, "NODE_LIMIT", 990)
    assert fit_full_trees(9).n_estimators_ == 9
    with pytest.raises(ValueError, match=r"about 990 nodes.* at most 9,"):
        fit_full_trees(10)


# What a forest shares with boosting


def test_trees_that_are_read_in_parts_give_the_same(monkeypatch):
    X, y = make_data(100, 4, n_classes=3)
    X[:, 0] = np.rint(2 * X[:, 0])
    model = forest_for(3, categorical_features=[0])
    expected = model.fit(X, y).predict_proba(X)
    importances = model.feature_importances_
    summary = str(model.summary())  # It has the fingerprint and the depth.
    monkeypatch.setattr("gpuboost.model.forest.NODES_AT_ONCE", 7)
    assert model.fit(X, y).predict_proba(X).tobytes() == expected.tobytes()
    assert model.feature_importances_.tobytes() == importances.tobytes()
    assert str(model.summary()) == summary


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_file_keeps_the_score_and_no_rows(n_classes, tmp_path):
    X, y = make_data(80, 4, n_classes)
    model = forest_for(n_classes, max_features="log2", max_samples=0.9).fit(X, y)
    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert (loaded.get_params(), loaded.parameters_) == (model.get_params(), model.parameters_)
    assert predictions_of(loaded, X).tobytes() == predictions_of(model, X).tobytes()
    assert loaded.oob_score_ == model.oob_score_
    with pytest.raises(AttributeError, match="keeps no rows"):
        loaded.oob_prediction_  # noqa: B018
    assert_same_outcome(outcome(model, X), outcome(pickle.loads(pickle.dumps(model)), X))


def test_saving_does_not_copy_the_trees(tmp_path):
    model = forest_for(0, n_estimators=20).fit(*make_data(2000, 2))
    model.save(tmp_path / "model")  # This imports what saving needs.
    tracemalloc.start()
    model.save(tmp_path / "model")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < model.model_.forest.nodes.nbytes / 2


@pytest.mark.parametrize("n_classes", [0, 2])
def test_shap_values_sum_to_the_prediction(n_classes):
    X, y = make_data(150, 4, n_classes)
    model = forest_for(n_classes).fit(X, y, sample_weight=2.1 + X[:, 1])
    expected = model.predict_proba(X)[:, 1] if n_classes else model.predict(X)
    np.testing.assert_allclose(model.expected_value_ + model.shap_values(X).sum(axis=1), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_features": 1.5}, "max_features must be"),
        ({"max_features": "auto"}, "max_features must be"),
        ({"n_estimators": "auto"}, "n_estimators must be"),
        ({"max_samples": 31}, "more than the 30 rows"),
    ],
)
def test_wrong_parameters_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        forest_for(0, **parameters).fit(*make_data(30, 3))


def test_offset_is_refused():
    X, y = make_data(30, 3)
    with pytest.raises(ValueError, match="takes no offset"):
        forest_for(0).fit_batches([{"X": X, "y": y, "offset": y}])
