"""`offset_column`: a column of X gives the model and the results that the argument `offset` gives, wherever X goes."""

import json
import pickle

import cupy
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuboost
from gpuboost.kernels.arrays import to_host
from tests.support import KERNEL_SETS, PLAIN, classifier, fit_everywhere, make_data, on_each_kernel_set, regressor

N_ROWS = 400
NUMBERS, NOISY = make_data(N_ROWS, 5)
OFFSET = np.arange(N_ROWS) % 7 / 4 - 1
COUNTS = np.floor(np.abs(NOISY) * np.exp(OFFSET))

# The offset comes early, so that each later column's feature has another position than the column.
FEATURES = pd.DataFrame(NUMBERS, columns=list("abcde")).assign(
    few=[f"f{int(value)}" for value in NOISY], many=[f"m{row % 300}" for row in range(N_ROWS)]
)
TABLE = FEATURES.copy()
TABLE.insert(1, "exposure", OFFSET)
POISSON = {"loss": "poisson", "max_features": "auto"}


@pytest.fixture(scope="module")
def expected():
    return regressor(**POISSON).fit(FEATURES, COUNTS, offset=OFFSET)


@pytest.fixture(scope="module")
def model():
    return regressor(**POISSON, offset_column="exposure").fit(TABLE, COUNTS)


def test_the_column_does_what_the_argument_does(model, expected, tmp_path):
    model.save(tmp_path / "model")
    predictions = expected.predict(FEATURES, offset=OFFSET).tolist()
    for each in (model, gpuboost.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert each.fingerprint_ == expected.fingerprint_
        assert each.predict(TABLE.iloc[:, ::-1]).tolist() == predictions
        assert each.predict(TABLE.iloc[3].to_dict()).tolist() == [predictions[3]]
        assert list(each.staged_predict(TABLE))[-1].tolist() == predictions
        assert each.score(TABLE, COUNTS) == expected.score(FEATURES, COUNTS, offset=OFFSET)
        assert each.feature_names_in_.tolist() == list(TABLE)


def test_equal_on_every_kernel_set():
    X = np.insert(NUMBERS, 2, OFFSET, axis=1)
    fitted = fit_everywhere(classifier(offset_column=2, n_estimators=2, max_depth=2), X, COUNTS > 0, is_costly=True)
    on_gpu = clone(fitted).set_params(**KERNEL_SETS["cuda"]).fit(cupy.asarray(X), COUNTS > 0)
    assert to_host(on_gpu.predict_proba(cupy.asarray(X))).tobytes() == fitted.predict_proba(X).tobytes()


@pytest.mark.parametrize("position", [0, 2, 5])
@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array], ids=["dense", "sparse"])
def test_arrays_with_the_offset_anywhere(form, position):
    """The constraints count the offset among the positions."""
    X = form(np.insert(NUMBERS, position, OFFSET, axis=1))
    directions = [1, 0, -1, 0, 1]
    by_argument = regressor(monotonic_cst=directions).fit(NUMBERS, COUNTS, offset=OFFSET)
    by_column = regressor(monotonic_cst=np.insert(directions, position, 0), offset_column=position).fit(X, COUNTS)
    assert by_column.predict(X).tobytes() == by_argument.predict(NUMBERS, offset=OFFSET).tobytes()


def test_validation_rows_and_batches_may_have_their_columns_in_another_order():
    by_argument = regressor(**POISSON).fit(
        FEATURES, COUNTS, offset=OFFSET, X_val=FEATURES[:50], y_val=COUNTS[:50], offset_val=OFFSET[:50]
    )
    backwards = TABLE.iloc[:, ::-1]
    batches = [(TABLE[:100], COUNTS[:100]), (backwards[100:], COUNTS[100:])]
    by_column = regressor(**POISSON, offset_column=1).fit_batches(batches, validation=[(backwards[:50], COUNTS[:50])])
    assert by_column.fingerprint_ == by_argument.fingerprint_
    assert by_column.history_["validation"]["loss"].tolist() == by_argument.history_["validation"]["loss"].tolist()


def test_cross_validation():
    search = gpuboost.BoostingRegressorCV(**PLAIN | POISSON, cv=2, param_grid={})
    weight = np.arange(N_ROWS) % 3
    by_argument = clone(search).fit(FEATURES, COUNTS, weight, offset=OFFSET)
    search.set_params(offset_column="exposure").fit(TABLE, COUNTS, weight)
    assert search.oof_prediction_.tobytes() == by_argument.oof_prediction_.tobytes()
    assert search.predict(TABLE).tobytes() == by_argument.predict(FEATURES, offset=OFFSET).tobytes()


def test_scorers_pipelines_and_searches_keep_the_offset():
    scaler = make_column_transformer(
        (StandardScaler(), ["c"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), regressor(loss="poisson", offset_column="exposure"))
    first, second = np.split(np.arange(N_ROWS), 2)
    search = GridSearchCV(pipeline, {}, scoring="neg_mean_poisson_deviance", cv=[(first, second)]).fit(TABLE, COUNTS)

    by_argument = regressor(loss="poisson").fit(FEATURES.iloc[first], COUNTS[first], offset=OFFSET[first])
    predictions = by_argument.predict(FEATURES.iloc[second], offset=OFFSET[second])
    assert -search.best_score_ == pytest.approx(mean_poisson_deviance(COUNTS[second], predictions))


@on_each_kernel_set
def test_shap_values_sum_to_the_raw_score_with_its_offset(kernel_set):
    fitted = regressor(offset_column="exposure", n_estimators=1, max_depth=2).fit(TABLE, COUNTS)
    predictions = fitted.predict(TABLE[:9])
    values = fitted.set_params(**kernel_set).shap_values(TABLE[:9])
    assert values[:, 1].tolist() == OFFSET[:9].tolist()
    np.testing.assert_allclose(values.sum(axis=1) + fitted.expected_value_, predictions, atol=1e-9)


def test_explanations_are_by_the_columns_of_x(model, expected):
    assert model.feature_importances_.tolist() == np.insert(expected.feature_importances_, 1, 0).tolist()
    assert model.tree_table()["feature_name"].tolist() == expected.tree_table()["feature_name"].tolist()
    for name in ("a", "c", "few", "many"):
        found = model.partial_dependence(name, X=TABLE[:9])
        wanted = expected.partial_dependence(name, X=FEATURES[:9])
        assert found.grid.tolist() == wanted.grid.tolist()
        assert found.values.tolist() == wanted.values.tolist()
    assert model.explain(TABLE[:3]).display_data[:, :7].tolist() == TABLE.iloc[:3, :7].to_numpy().tolist()

    stumps = regressor(max_depth=1, offset_column=0).fit(np.column_stack([OFFSET, NUMBERS]), COUNTS)
    by_argument = regressor(max_depth=1).fit(NUMBERS, COUNTS, offset=OFFSET)
    steps = [function.values.tolist() for function in by_argument.coordinate_functions()]
    assert [function.values.tolist() for function in stumps.coordinate_functions()] == [[0], *steps]


def test_onnx_adds_the_offset(model):
    exported = model.to_onnx()
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    (predictions,) = session.run(["prediction"], {"X": model.encode(TABLE)})
    np.testing.assert_allclose(predictions[:, 0], model.predict(TABLE), rtol=1e-6)
    assert json.loads(exported.metadata_props[0].value)["features"][-1] == {"column": "exposure", "kind": "the offset"}


def test_the_baseline_hazard_allows_for_the_offset():
    """The offset is all that tells the rows apart. Their hazards are 1 and 5."""
    hazard = np.tile([1.0, 5.0], 1000)
    time = np.random.default_rng(0).exponential(1 / hazard)
    X = np.column_stack([np.log(hazard), np.zeros(len(time))])
    cox = gpuboost.BoostingSurvival(**PLAIN, offset_column=0).fit(X, time)
    np.testing.assert_allclose(cox.predict_survival_function(X[:2], [0.2])[:, 0], np.exp(-0.2 * hazard[:2]), atol=0.03)


def test_a_ranker_learns_what_the_offset_leaves():
    """An offset that orders all rows rightly, and widely, leaves nothing."""
    grades = np.digitize(NOISY, [1, 2])
    X = np.column_stack([100 * grades, NUMBERS])
    ranker = gpuboost.BoostingRanker(**PLAIN, offset_column=0).fit(X, grades, qid=np.arange(N_ROWS) // 10)
    np.testing.assert_allclose(ranker.predict(X), 100 * grades, atol=1e-6)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model.predict(TABLE, offset=OFFSET), "'exposure' holds the offset, so `offset` must not"),
        (lambda model: model.predict(FEATURES), r"lacks the columns \['exposure'\]"),
        (lambda model: model.predict(TABLE.assign(exposure=None)), "'exposure' must be finite"),
        (lambda model: model.predict(TABLE.assign(exposure="long")), "'exposure' must hold numbers"),
        (lambda model: model.partial_dependence("exposure"), "no feature"),
        (lambda model: model.to_treelite(), "Treelite cannot add"),
        (lambda model: clone(model).fit(NUMBERS, COUNTS), "In offset_column: There is no column 'exposure'"),
        (lambda model: clone(model).fit(TABLE[["exposure"]], COUNTS), "no column besides"),
        (lambda model: clone(model).set_params(categorical_features=[1]).fit(TABLE, COUNTS), "no feature"),
        (lambda model: clone(model).set_params(monotonic_cst={1: -1}).fit(TABLE, COUNTS), "cannot be -1"),
        (lambda model: classifier(offset_column=1).fit(TABLE, COUNTS % 3), "at most two classes"),
    ],
)
def test_misuse_is_named(action, message, model):
    with pytest.raises(ValueError, match=message):
        action(model)


def test_a_warm_start_keeps_the_column():
    warm = regressor(offset_column=0, warm_start=True, n_estimators=2).fit(NUMBERS, COUNTS)
    warm.set_params(n_estimators=5).fit(NUMBERS, COUNTS)
    assert warm.fingerprint_ == regressor(offset_column=0).fit(NUMBERS, COUNTS).fingerprint_
    with pytest.raises(ValueError, match="offset_column=0, which cannot become None"):
        warm.set_params(n_estimators=6, offset_column=None).fit(NUMBERS, COUNTS)


def test_a_warm_start_needs_the_offset_that_the_fit_had():
    warm = regressor(warm_start=True, n_estimators=2).fit(NUMBERS, COUNTS, offset=OFFSET)
    with pytest.raises(ValueError, match="warm start needs `offset`"):
        warm.set_params(n_estimators=5).fit(NUMBERS, COUNTS)


@pytest.mark.parametrize("make_model", [regressor, classifier])
def test_score_needs_the_offset_that_the_fit_had(make_model, tmp_path):
    y = COUNTS.clip(0, 1)
    fitted = make_model().fit(NUMBERS, y, offset=OFFSET)
    fitted.save(tmp_path / "model")
    for each in (fitted, gpuboost.load(tmp_path / "model")):
        with pytest.raises(ValueError, match="`score` needs `offset`"):
            each.score(NUMBERS, y)
