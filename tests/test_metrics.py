"""F1, R², average precision and MAP, and scikit-learn's spellings, against the libraries that define them."""

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import metrics
from sklearn.base import clone

from benchmarks.shards import fit_on_threads
from gpuboost import BoostingClassifierCV, BoostingRanker, BoostingRegressorCV
from gpuboost.engine.metric_functions import MetricFunction
from gpuboost.estimators.sharding import check_shardable
from gpuboost.kernels.cuda.declarations import SPAN_PLACES
from tests.support import KERNEL_SETS, PLAIN, classifier, fit_everywhere, make_data, model_for, regressor

pytestmark = pytest.mark.usefixtures("no_self_check")

STUMPS = {"n_estimators": 2, "max_depth": 2, "learning_rate": 0.8}  # Their few leaves give many tied scores.
PORTABLE = STUMPS | KERNEL_SETS["portable"]
N_ROWS = SPAN_PLACES + 77  # Their sort on a GPU takes a merge.
X, Y = make_data(N_ROWS, 3)
TWO_TARGETS = np.column_stack([Y, 1000 * X[:, 2] + 1e6])
WEIGHT = 1 / (1.0 + np.arange(N_ROWS) % 7)
F1_NAMES = ["f1_macro", "f1_micro", "f1_weighted"]
ERROR_NAMES = ["mean_squared_error", "root_mean_squared_error", "mean_absolute_error"]
REGRESSION_NAMES = ["r2", *(f"neg_{name}" for name in ERROR_NAMES)]


@pytest.fixture(autouse=True)
def no_calls_into_scikit_learn(request, monkeypatch):
    if "we_lack" not in request.node.name:
        monkeypatch.delattr(MetricFunction, "call")


def classes_of(n_classes):
    return make_data(N_ROWS, 3, n_classes)[1]


def with_validation(y, weight=WEIGHT):
    """The arguments of `fit` after `y`. The validation rows have other weights than in training."""
    weight_val = None if weight is None else weight[3:303]
    return {"sample_weight": weight, "X_val": X[:300], "y_val": y[:300], "sample_weight_val": weight_val}


def last_values(model, part="train"):
    return {name: values[-1] for name, values in model.history_[part].items()}


def assert_scorers_agree(model, names, y, weight=WEIGHT):
    weight_val = with_validation(y, weight)["sample_weight_val"]
    for part, n_rows, own_weight in [("train", N_ROWS, weight), ("validation", 300, weight_val)]:
        for name in names:
            expected = metrics.get_scorer(name)(model, X[:n_rows], y[:n_rows], sample_weight=own_weight)
            assert last_values(model, part)[name] == pytest.approx(expected, rel=1e-6), (part, name)


def test_regression_metrics_of_several_targets_everywhere():
    model = regressor(**STUMPS, metrics=REGRESSION_NAMES, early_stopping=False)
    model = fit_everywhere(model, X, TWO_TARGETS, is_costly=True, **with_validation(TWO_TARGETS))
    assert_scorers_agree(model, REGRESSION_NAMES, TWO_TARGETS)


def test_all_metrics_of_several_classes_at_once_everywhere():
    y = classes_of(3)
    names = ["accuracy", "neg_log_loss", "roc_auc_ovr", *F1_NAMES]
    model = classifier(**STUMPS, metrics=["loss", "f1", "average_precision", *names], early_stopping=False)
    model = fit_everywhere(model, X, y, is_costly=True, **with_validation(y))
    assert_scorers_agree(model, names, y)
    found = last_values(model)
    assert found["f1"] == found["f1_macro"]
    expected = metrics.average_precision_score(y, model.predict_proba(X), sample_weight=WEIGHT)
    assert found["average_precision"] == pytest.approx(expected)


@pytest.mark.parametrize(("labels", "weight"), [([0, 1], None), ([1, 2], WEIGHT)])
def test_average_precision_of_two_classes_everywhere(labels, weight):
    y = np.array(labels)[classes_of(2)]
    model = classifier(**STUMPS, metrics="average_precision", early_stopping=False)
    model = fit_everywhere(model, X, y, is_costly=weight is None, **with_validation(y, weight))
    assert_scorers_agree(model, ["average_precision"], y, weight)


@pytest.mark.parametrize(
    ("labels", "loss", "weight"),
    [([0, 1], "log_loss", None), ([1, 2], "log_loss", WEIGHT), ([-1, 1], "exponential", WEIGHT)],
)
def test_metrics_of_two_classes(labels, loss, weight):
    y = np.array(labels)[(Y > 2).astype(int)]
    names = ["f1", *F1_NAMES, "neg_log_loss", "roc_auc", "average_precision"]
    model = classifier(**PORTABLE, loss=loss, metrics=names, early_stopping=False)
    assert_scorers_agree(model.fit(X, y, **with_validation(y, weight)), names, y, weight)


def test_second_class_is_positive_if_no_label_is_one():
    model = classifier(**PORTABLE, metrics=["f1", "average_precision"])
    assert last_values(model.fit(X, np.where(Y > 2, "yes", "no"))) == last_values(model.fit(X, Y > 2))


def test_macro_f1_passes_over_a_class_that_is_neither_present_nor_predicted():
    y = classes_of(3)
    model = classifier(**PORTABLE, metrics="f1_macro", early_stopping=False).fit(X, y)
    rows = (y < 2) & (model.predict(X) < 2)
    model.fit(X, y, X_val=X[rows], y_val=y[rows])
    assert model.best_score_ == pytest.approx(metrics.f1_score(y[rows], model.predict(X[rows]), average="macro"))


@pytest.mark.filterwarnings("ignore:No positive class", "ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_label_without_positive_validation_rows_counts_as_in_scikit_learn():
    y = np.column_stack([Y > 2, X[:, 0] > 1, np.arange(N_ROWS) > N_ROWS - 9]).astype(int)
    names = ["average_precision", *F1_NAMES]
    model = classifier(**PORTABLE, metrics=["f1", *names], early_stopping=False).fit(X, y, **with_validation(y))
    assert_scorers_agree(model, names, y)
    assert model.best_score_ == last_values(model, "validation")["f1_macro"]


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_metrics_under_a_log_link(loss):
    names = [*REGRESSION_NAMES, f"neg_mean_{loss}_deviance"]
    model = regressor(**PORTABLE, loss=loss, metrics=names, early_stopping=False)
    assert_scorers_agree(model.fit(X, Y + 5, **with_validation(Y + 5)), names, Y + 5)


@pytest.mark.parametrize(
    ("n_classes", "names"),
    [(0, [*ERROR_NAMES, "r2_score"]), (2, ["log_loss", "roc_auc_score", "accuracy_score", "f1_score"])],
)
def test_functions_names_have_the_functions_signs(n_classes, names):
    y = classes_of(n_classes)
    model = model_for(n_classes, **PORTABLE, metrics=names).fit(X, y)
    for name in names:
        predicted = model.predict_proba(X)[:, 1] if name in ("log_loss", "roc_auc_score") else model.predict(X)
        assert last_values(model)[name] == pytest.approx(getattr(metrics, name)(y, predicted))


def test_error_that_we_lack_is_scikit_learns_and_is_minimised():
    model = regressor(**PORTABLE, metrics="median_absolute_error").fit(X, Y, X_val=X, y_val=Y)
    expected = metrics.median_absolute_error(Y, model.predict(X))
    assert model.n_estimators_ == 2
    assert last_values(model)["median_absolute_error"] == -model.best_score_ == expected


@pytest.mark.parametrize(
    ("n_classes", "name", "sign"),
    [(0, "r2", 1), (0, "neg_mean_absolute_error", 1), (2, "f1", 1), (2, "average_precision", 1), (3, "log_loss", -1)],
)
def test_metric_decides_early_stopping(n_classes, name, sign):
    y = classes_of(n_classes)
    model = model_for(n_classes, **PORTABLE | {"n_estimators": 99, "learning_rate": 1.0}, metrics=name)
    model.set_params(n_iter_no_change=3).fit(X[:100], y[:100], X_val=X[100:], y_val=y[100:])
    scores = sign * model.history_["validation"][name]
    assert 1 < model.n_estimators_ == 1 + scores.argmax() == len(scores) - 3
    assert model.best_score_ == scores.max()


@pytest.mark.parametrize(
    ("n_classes", "name", "param_grid"),
    [(0, "r2", None), (2, "f1_weighted", None), (2, "average_precision", {"max_depth": [1, 2]})],
)
def test_metric_decides_a_search(n_classes, name, param_grid):
    features, y, weight = X[:200], classes_of(n_classes)[:200], WEIGHT[:200]
    halves = [np.arange(100), np.arange(100, 200)]
    search = (BoostingClassifierCV if n_classes else BoostingRegressorCV)(
        **KERNEL_SETS["portable"], n_estimators=3, learning_rate=0.5, cv=[halves, halves[::-1]], param_grid=param_grid
    )
    search.set_params(metrics=name).fit(features, y, weight)
    folds = zip(search.fold_estimators_, halves[::-1], strict=True)
    expected = [
        metrics.get_scorer(name)(fold, features[rows], y[rows], sample_weight=weight[rows]) for fold, rows in folds
    ]
    assert [fold.best_score_ for fold in search.fold_estimators_] == pytest.approx(expected)
    assert search.best_score_ == pytest.approx(np.mean(expected))
    assert search.best_score_ >= search.cv_results_["mean_test_score"].max()


@pytest.mark.parametrize(("n_classes", "name"), [(0, "r2"), (2, "f1"), (2, "average_precision")])
def test_undefined_metric_is_nan_and_cannot_decide(n_classes, name):
    validation = {"X_val": X[:30], "y_val": np.full(30, 0 if n_classes else 0.1)}
    model = model_for(n_classes, **PORTABLE, metrics=["loss", name]).fit(X, classes_of(n_classes), **validation)
    assert np.isnan(model.history_["validation"][name]).all()
    with pytest.raises(ValueError, match=f"'{name}': it is undefined"):
        model.set_params(metrics=name).fit(X, classes_of(n_classes), **validation)


def test_r2_of_a_constant_target_beside_another():
    y = np.column_stack([Y, np.full(N_ROWS, 2.0), np.full(N_ROWS, 3.0)])
    model = regressor(**PORTABLE, metrics="r2").fit(X, y, X_val=X, y_val=y + np.array([0, 0, 1]))
    assert model.best_score_ == pytest.approx(model.score(X, y + np.array([0, 0, 1])))


@pytest.mark.parametrize(
    ("y", "names"), [(TWO_TARGETS, REGRESSION_NAMES), (classes_of(3), ["neg_log_loss", *F1_NAMES])]
)
def test_sums_are_shared_among_workers(y, names):
    """The third worker has no validation rows."""
    model = model_for(y.ndim == 1, **PORTABLE, metrics=names)
    check_shardable(model)
    batches = [(X[rows], y[rows], WEIGHT[rows]) for rows in np.array_split(np.arange(N_ROWS), 3)]
    fitted = fit_on_threads(model, batches, batches[:2], [0, 1, 2], [KERNEL_SETS["portable"]] * 3)
    local = clone(model).fit_batches(batches, validation=batches[:2])
    for each in fitted:
        np.testing.assert_equal(each.history_, local.history_)
        assert each.best_score_ == local.best_score_


QUERY_SIZES = [1, 2, 3, 30, SPAN_PLACES + 10, 31]
QUERIES = np.repeat(np.arange(len(QUERY_SIZES)), QUERY_SIZES)
GRADES = np.where(QUERIES == 2, 0, np.digitize(Y, [2, 3]))
QUERY_WEIGHT = 1.0 + np.arange(len(QUERY_SIZES)) % 3


def test_map_everywhere_is_that_of_lightgbm_and_xgboost():
    # The queries are interleaved, which keeps the order within each.
    order = np.argsort(np.arange(N_ROWS) - np.searchsorted(QUERIES, QUERIES), kind="stable")
    model = BoostingRanker(**PLAIN | STUMPS, metrics=["map", "map@5", "ndcg@5"])
    options = {"qid": QUERIES[order], "sample_weight": QUERY_WEIGHT[QUERIES[order]]}
    model = fit_everywhere(model, X[order], GRADES[order], is_costly=True, **options)
    found = [last_values(model)["map@5"], last_values(model)["map"]]
    scores = model.predict(X)

    rows = lightgbm.Dataset(X, GRADES, group=QUERY_SIZES, weight=QUERY_WEIGHT[QUERIES], init_score=scores)
    peer = lightgbm.Booster({"objective": "lambdarank", "metric": "map", "eval_at": [5, N_ROWS], "verbose": -1}, rows)
    assert found == pytest.approx([result[2] for result in peer.eval_train()])

    matrix = xgboost.DMatrix(X, GRADES > 0, group=QUERY_SIZES, weight=QUERY_WEIGHT, base_margin=scores)
    peer = xgboost.train(
        {"objective": "rank:map", "eval_metric": ["map@5", f"map@{N_ROWS}"]}, matrix, num_boost_round=0
    )
    assert found == pytest.approx([float(field.split(":")[1]) for field in peer.eval(matrix).split("\t")[1:]])
