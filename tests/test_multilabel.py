"""A 0/1 matrix as a classifier's target."""

import pickle
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_predict, cross_validate

import gpuboost
from benchmarks.shards import fit_on_threads
from gpuboost import BoostingClassifier, BoostingClassifierCV, ForestClassifier
from tests import support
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

pd = pytest.importorskip("pandas")

# The portable kernels compile nothing for each loss and metric. `test_kernel_sets_agree` has the others.
classifier = partial(support.classifier, kernels="portable", n_estimators=3, max_depth=3)


def make_labels(n_rows=300, seed=0):
    """Features with few distinct values, so that any of the rows give the same bins, and three labels."""
    X, y = make_data(n_rows, n_features=4, seed=seed)
    noise = make_data(n_rows, seed=seed + 1)[0]
    return np.round(X), np.column_stack([y > 1.5, X[:, 1] + noise[:, 0] > 0, X[:, 3] + noise[:, 1] > 2]).astype(int)


def with_gaps(Y, seed=2):
    return np.where(make_data(len(Y), seed=seed)[0][:, : Y.shape[1]] > 0.8, np.nan, Y)


X, Y = make_labels()
WEIGHT = 1.0 + np.arange(len(X)) % 3
NAMES = ["cat", "dog", "eel"]


@pytest.mark.parametrize(
    ("target", "parameters", "options"),
    [
        (Y, {}, {}),
        (with_gaps(Y), {"loss": "exponential"}, {}),
        (with_gaps(Y), {"monotonic_cst": [1, 0, 0, -1], "categorical_features": [2]}, {"sample_weight": WEIGHT}),
        (with_gaps(Y), {}, {"offset": X[:, 0] / 2}),
        (Y, {"class_weight": {0: 0.5, 1: 4.0}}, {}),
        (with_gaps(Y), {"class_weight": {0: 0.5, 1: 4.0}}, {"sample_weight": WEIGHT}),
    ],
)
def test_each_label_gets_the_model_of_its_own_rows(target, parameters, options):
    model = classifier(**parameters).fit(X, target, **options)
    for label, column in enumerate(target.T):
        rows = ~np.isnan(column)
        own_options = {name: values[rows] for name, values in options.items()}
        alone = classifier(**parameters).fit(X[rows], column[rows], **own_options)
        np.testing.assert_allclose(model.predict_proba(X)[:, label], alone.predict_proba(X)[:, 1], rtol=1e-5)
        np.testing.assert_allclose(model.shap_values(X)[..., label], alone.shap_values(X), atol=1e-5)


def test_kernel_sets_agree():
    names = ["loss", "auc", "average_precision"]
    model = classifier(n_estimators=2, subsample=0.7, class_weight={0: 0.5, 1: 3.0}, metrics=names)
    X_val, Y_val = make_labels(80, seed=5)
    fit_everywhere(model, X, with_gaps(Y), X_val=X_val, y_val=with_gaps(Y_val) * [1, 0, 1], is_costly=True)


def test_shards_give_the_local_fit():
    """The first worker has no entry for one label. The last column has enough labels to earn statistics."""
    features = np.column_stack([X, telling_labels(Y[:, 0] - 0.1 * (np.arange(len(Y)) % 2), 60)])
    target = with_gaps(Y)
    target[:100, 2] = np.nan
    parameters = {"class_weight": {0: 0.5, 1: 4.0}, "categorical_features": [4], "metrics": ["loss", "accuracy"]}
    model = classifier(n_estimators=2, **parameters)
    expected = clone(model).fit(features, target, WEIGHT)
    assert has_statistics(expected)
    workers = [KERNEL_SETS["portable"]] * 2
    for fitted in fit_on_threads(model, cut([features, target, WEIGHT], [100]), [], range(2), workers):
        assert_same_outcome(outcome(expected, features), outcome(fitted, features))


def test_balanced_weights_balance_each_label():
    model = classifier(class_weight="balanced").fit(X, with_gaps(Y))
    np.testing.assert_allclose(model.model_.forest.intercept, 0, atol=1e-6)
    listed = classifier(class_weight=[{1: 1.0}, {1: 4.0}, {0: 2.0}]).fit(X, Y)
    odds = Y.mean(axis=0) / (1 - Y.mean(axis=0))
    np.testing.assert_allclose(listed.model_.forest.intercept, np.log(odds * [1, 4, 0.5]))


def test_results_follow_scikit_learn():
    model = classifier().fit(X, Y)
    predicted = model.predict(X)
    assert model.classes_.tolist() == [0, 1, 2]
    assert predicted.dtype == np.int64
    assert np.array_equal(predicted, model.predict_proba(X) > 0.5)
    assert np.array_equal(list(model.staged_predict(X))[-1], predicted)
    assert model.score(X, Y, WEIGHT) == pytest.approx(metrics.accuracy_score(Y, predicted, sample_weight=WEIGHT))


@pytest.mark.parametrize(
    ("model", "n_labels"),
    [(classifier(), 2), (classifier(), 3), (ForestClassifier(n_estimators=3, max_depth=3, kernels="portable"), 2)],
)
def test_model_selection(model, n_labels):
    target = Y[:, :n_labels]
    folds = list(KFold(2).split(X))
    probabilities = cross_val_predict(model, X, target, cv=folds, method="predict_proba")
    scoring = {name: name for name in ("roc_auc", "f1_micro", "average_precision")}
    scoring["brier"] = metrics.make_scorer(metrics.mean_squared_error, response_method="predict_proba")
    found = cross_validate(model, X, target, cv=folds, scoring=scoring)
    held = folds[0][1]
    truth, predicted = target[held], probabilities[held]
    assert found["test_brier"][0] == pytest.approx(np.mean((truth - predicted) ** 2))
    assert found["test_roc_auc"][0] == pytest.approx(metrics.roc_auc_score(truth, predicted))
    assert found["test_average_precision"][0] == pytest.approx(metrics.average_precision_score(truth, predicted))
    assert found["test_f1_micro"][0] == pytest.approx(metrics.f1_score(truth, predicted > 0.5, average="micro"))


def test_every_container_gives_the_same_model():
    pl = pytest.importorskip("polars")
    model = classifier(n_estimators=1)
    expected = model.fit(X, Y).fingerprint_
    frame = pd.DataFrame(Y, columns=NAMES)
    frames = [frame, frame.astype("Sparse[int]"), frame.set_axis(["cat", "cat", "eel"], axis=1)]
    for target in (Y.astype(bool), Y.tolist(), sparse.coo_array(Y), *frames):
        assert model.fit(X, target).fingerprint_ == expected

    gaps = with_gaps(Y)
    expected = model.fit(X, gaps).fingerprint_
    nullable = pd.DataFrame(gaps, columns=NAMES).astype({"cat": "boolean", "dog": "Int8", "eel": "Float64"})
    with_nulls = pl.DataFrame(gaps, NAMES).fill_nan(None).cast(pl.Boolean)
    masked = np.ma.masked_array(Y, np.isnan(gaps))
    for target in (nullable, with_nulls, with_nulls.to_arrow(), masked, np.where(np.isnan(gaps), None, Y).tolist()):
        assert model.fit(X, target).fingerprint_ == expected


def test_frames_of_labels_are_matched_by_name():
    frame = pd.DataFrame(Y, columns=NAMES)
    turned = frame[NAMES[::-1]]
    model = classifier().fit(X, frame, X_val=X, y_val=turned)
    assert np.array_equal(model.history_["validation"]["loss"], model.history_["train"]["loss"])
    assert model.score(X, turned) == model.score(X, frame)
    with pytest.raises(ValueError, match="'cat' has moved"):
        model.score(X, turned.rename(columns={"dog": "ape"}))
    batches = [(X[:100], frame[:100]), (X[100:200], turned[100:200]), (X[200:], sparse.coo_array(Y[200:]))]
    assert classifier().fit_batches(batches).fingerprint_ == classifier().fit(X, Y).fingerprint_


@pytest.mark.parametrize(
    ("target", "parameters", "message"),
    [
        (
            pd.DataFrame(Y * [1, 2, 1], columns=NAMES),
            {},
            "must hold 0, 1 or missing values, but its column 'dog' has 2",
        ),
        (np.where(Y, "yes", "no"), {}, "must hold numbers"),
        (pd.Series([["cat"], ["cat", "dog"]] * 150), {}, "MultiLabelBinarizer"),
        (Y * [1, 1, np.nan], {"class_weight": "balanced"}, "column 2 is missing in all training rows"),
        (Y * np.nan, {}, "all of y is missing"),
        (sparse.csr_array((len(Y), 10**8)), {}, "the limit is 10,000"),
        (Y, {"class_weight": {2: 3.0}}, "a list with a dict for each"),
        (Y, {"class_weight": [{1: 3.0}]}, "1 entries for 3 labels"),
        (Y, {"class_weight": {1: 1e30}}, "times as heavy"),
        (with_gaps(Y), {"metrics": ["f1_samples"]}, "where labels are missing"),
    ],
)
def test_refusals(target, parameters, message):
    with pytest.raises(ValueError, match=message):
        classifier(**parameters).fit(X, target)


def test_validation_rows_need_the_same_labels():
    for training, validation in [(Y, Y[:, :2]), (Y, Y[:, 0]), (Y[:, 0], Y)]:
        with pytest.raises(ValueError, match="y_val has shape"):
            classifier().fit(X, training, X_val=X, y_val=validation)


@pytest.mark.parametrize("target", [Y, with_gaps(Y)], ids=["whole", "gaps"])
def test_metrics(target):
    names = ["loss", "auc", "average_precision", "accuracy", "f1_micro", "f1_macro", "recall_micro", "recall_macro"]
    if target is not Y:
        names += [metrics.brier_score_loss, "neg_brier_score"]  # These take no matrix.
    model = classifier(n_estimators=2, learning_rate=1.0, metrics=names).fit(X, target, WEIGHT)
    last = {name: values[-1] for name, values in model.history_["train"].items()}
    probabilities = model.predict_proba(X)
    is_known = ~np.isnan(target)

    def over_entries(function, predicted):
        weight = np.broadcast_to(WEIGHT[:, None], Y.shape)
        return function(Y[is_known], predicted[is_known], sample_weight=weight[is_known])

    def over_labels(function, predicted):
        pairs = enumerate(is_known.T)
        return np.mean([function(Y[rows, k], predicted[rows, k], sample_weight=WEIGHT[rows]) for k, rows in pairs])

    expected = {
        "loss": over_entries(metrics.log_loss, probabilities),
        "auc": over_labels(metrics.roc_auc_score, probabilities),
        "accuracy": model.score(X, target, WEIGHT),
        "f1_micro": over_entries(metrics.f1_score, probabilities > 0.5),
        "f1_macro": over_labels(metrics.f1_score, probabilities > 0.5),
        "average_precision": over_labels(metrics.average_precision_score, probabilities),
        "recall_micro": over_entries(metrics.recall_score, probabilities > 0.5),
        "recall_macro": over_labels(metrics.recall_score, probabilities > 0.5),
        "neg_brier_score": -over_labels(metrics.brier_score_loss, probabilities),
        "brier_score_loss": over_labels(metrics.brier_score_loss, probabilities),
    }
    assert last == pytest.approx({name: expected[name] for name in last}, rel=1e-5)


@pytest.mark.parametrize("offset", [None, X[:, 0] / 4])
def test_default_fit_bears_constant_and_rare_labels(offset):
    target = np.column_stack([Y[:, 0], np.zeros(len(Y)), np.ones(len(Y)), np.arange(len(Y)) == 7])
    model = BoostingClassifier(learning_rate=0.3, max_depth=2, **CPU).fit(X, target, offset=offset)
    probabilities = model.predict_proba(X, offset=offset)
    assert metrics.roc_auc_score(target[:, 0], probabilities[:, 0]) > 0.9
    # No number of rows rules a label out, so a new row that has it must not cost an absurd loss.
    assert ((probabilities[:, 1] > 1e-5) & (probabilities[:, 1] < 0.01)).all()
    assert ((1 - probabilities[:, 2] > 1e-5) & (1 - probabilities[:, 2] < 0.01)).all()


def test_search_spreads_rare_labels_over_its_folds():
    is_rare = np.arange(len(Y)) % 100 == 7
    target = np.column_stack([with_gaps(Y), is_rare])
    search = BoostingClassifierCV(cv=3, n_estimators=2, class_weight={1: 2.0}, max_depth=2, kernels="portable")
    search.fit(X, target)
    assert search.oof_prediction_.shape == target.shape
    assert np.isfinite(search.oof_prediction_).all()
    rare_odds = [np.exp(fold.model_.forest.intercept[-1]) for fold in search.fold_estimators_]
    np.testing.assert_allclose(rare_odds, 2 * 2 / 198, rtol=0.02)


def test_warm_start_saving_and_pickling(tmp_path):
    frame = pd.DataFrame(with_gaps(Y), columns=NAMES)
    parameters = {"class_weight": [{1: 2.0}, {1: 1.0}, {0: 3.0}], "subsample": 0.8}
    expected = outcome(classifier(**parameters).fit(X, frame), X)
    classifier(**parameters, n_estimators=2).fit(X, frame).save(tmp_path / "model")
    model = pickle.loads(pickle.dumps(gpuboost.load(tmp_path / "model")))
    model.set_params(warm_start=True, n_estimators=3).fit(X, frame[NAMES[::-1]])
    assert_same_outcome(expected, outcome(model, X))
    with pytest.raises(ValueError, match="y has shape"):
        model.set_params(n_estimators=6).fit(X, Y[:, 0])
