"""A user's metric functions, and scikit-learn's scorers."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from gpuboost import BoostingRanker, BoostingRegressorCV, BoostingSurvival
from gpuboost.data.targets import Targets
from gpuboost.engine.metric_functions import MetricFunction
from gpuboost.engine.training_data import Objective
from gpuboost.losses import SquaredError
from gpuboost.losses.classification import Logistic, Softmax
from tests.support import PLAIN, classifier, make_data, model_for, regressor

X, Y = make_data(200, 3)
WEIGHT = 1.0 + 7 * (X[:, 0] > 0)
COUNTS = np.maximum(np.rint(Y), 0)
TARGETS = {
    "counts": (Objective("regression", SquaredError()), COUNTS),
    "one row": (Objective("regression", SquaredError()), np.array([3.0])),
    "rare class": (Objective("classification", Logistic(), np.array([0, 1])), (Y > 4).astype(int)),
    "classes": (Objective("classification", Softmax(3), np.array(["a", "b", "c"])), np.arange(200) % 3),
}


def correlation(y, prediction):
    return np.corrcoef(y, prediction)[0, 1]


def shortfall(y, prediction):
    return np.maximum(y - prediction, 0).mean()


def recall_at_half(y, probability):
    return metrics.recall_score(y, probability > 0.5)


def bias(y, prediction):
    return (prediction - y).mean()


@pytest.mark.parametrize(
    ("target", "function", "higher_is_better"),
    [
        ("counts", metrics.r2_score, True),
        ("counts", correlation, True),
        ("counts", metrics.mean_poisson_deviance, False),
        ("counts", metrics.mean_absolute_percentage_error, False),
        ("counts", metrics.median_absolute_error, False),
        ("counts", partial(metrics.mean_pinball_loss, alpha=0.999), False),
        ("counts", shortfall, False),
        ("one row", metrics.mean_squared_error, False),
        ("rare class", metrics.average_precision_score, True),
        ("rare class", metrics.roc_auc_score, True),
        ("rare class", recall_at_half, True),
        ("rare class", metrics.brier_score_loss, False),
        ("classes", metrics.log_loss, False),
        ("classes", partial(metrics.roc_auc_score, multi_class="ovo"), True),
    ],
)
def test_direction_is_found(target, function, higher_is_better):
    objective, y = TARGETS[target]
    assert MetricFunction(function).prefers_higher(objective, Targets(y, None)) == higher_is_better


@pytest.mark.parametrize("function", [bias, lambda y, prediction: 1.0, lambda y, prediction: np.nan])
def test_function_without_a_direction_is_refused_only_where_it_decides(function):
    with pytest.raises(ValueError, match=r"higher or lower.*greater_is_better"):
        regressor(metrics=[function], early_stopping=True).fit(X, Y)
    regressor(metrics=[function]).fit(X, Y)
    regressor(metrics=["loss", function], early_stopping=True).fit(X, Y)


@pytest.mark.parametrize(
    "metric",
    [metrics.r2_score, "neg_mean_squared_error", metrics.make_scorer(metrics.r2_score)],
    ids=["function", "name", "scorer"],
)
def test_scores_stop_where_the_loss_does(metric):
    X_val, y_val = make_data(100, 3, seed=1)
    validation = {"X_val": X_val, "y_val": y_val, "sample_weight_val": WEIGHT[:100]}
    model = regressor(n_estimators=50, learning_rate=0.9, n_iter_no_change=3)
    expected = model.fit(X, Y, **validation).n_estimators_
    assert 1 < expected < 50
    assert model.set_params(metrics=[metric]).fit(X, Y, **validation).n_estimators_ == expected


def test_search_maximises_a_score_function():
    parameters = PLAIN | {"cv": 2, "param_grid": {"max_depth": [1, 3]}, "early_stopping": False}
    search = BoostingRegressorCV(**parameters, metrics=[metrics.r2_score]).fit(X, Y)
    assert search.best_params_["max_depth"] == 3
    assert search.n_estimators_ == PLAIN["n_estimators"]


@pytest.mark.parametrize(("estimator", "sign"), [(BoostingRanker, 1), (BoostingSurvival, -1)])
def test_listwise_functions_have_a_direction_too(estimator, sign):
    def agreement(y, prediction):
        return sign * correlation(y[:, 0], prediction)

    arguments = {"qid": np.arange(200) // 20} if estimator is BoostingRanker else {}
    model = estimator(**PLAIN, metrics=[agreement], early_stopping=True).fit(X, COUNTS, **arguments)
    assert model.n_estimators_ == 1 + model.history_["validation"]["agreement"].argmax() > 1


@pytest.mark.parametrize(
    ("n_classes", "name"),
    [(0, "neg_median_absolute_error"), (2, "roc_auc_ovo"), (2, "neg_brier_score"), (2, "recall"), (3, "recall_macro")],
)
def test_scorer_gives_what_it_gives_for_the_fitted_model(n_classes, name):
    X, y = make_data(200, 3, n_classes)
    scorer = metrics.get_scorer(name)
    model = model_for(n_classes, metrics=[name, scorer], n_estimators=2).fit(X, y, WEIGHT)
    by_name, by_object = model.history_["train"].values()
    assert by_name[-1] == by_object[-1] == pytest.approx(scorer(model, X, y, sample_weight=WEIGHT))


def test_function_gets_each_parts_weights_in_their_own_unit():
    def total_weight(y, prediction, sample_weight):
        return sample_weight.sum()

    model = regressor(metrics=["loss", total_weight], n_estimators=1)
    history = model.fit(X, Y, WEIGHT, X_val=X[:9], y_val=Y[:9]).history_
    assert history["train"]["total_weight"] == WEIGHT.sum()
    assert history["validation"]["total_weight"] == 9


def test_function_that_cannot_take_weights_is_refused():
    with pytest.raises(ValueError, match="'shortfall' cannot take them"):
        regressor(metrics=[shortfall]).fit(X, Y, WEIGHT)
    with pytest.raises(ValueError, match="class_weight"):
        classifier(metrics=[metrics.make_scorer(shortfall)], class_weight="balanced").fit(X, Y > 3)
    regressor(metrics=[shortfall]).fit(X, Y, np.full(len(Y), 3))


@pytest.mark.parametrize("function", [metrics.f1_score, lambda estimator, X, y: 0.0, lambda y, p: ("name", 0.0, True)])
def test_error_in_a_function_says_how_it_is_called(function):
    with pytest.raises((ValueError, TypeError), match=r"function\(y, prediction\).*make_scorer"):
        classifier(metrics=[function]).fit(X, Y > 3)
