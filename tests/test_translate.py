"""`translate` gives the libraries' own trees where trees can be the same, and refuses by name what it cannot give.

Each column has few values, so all libraries have the same bins. LightGBM drops a column for a node's whole subtree once
it gains nothing there, which only penalties can cause. So with penalties its trees are stumps here.
"""

import pickle
import re

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.base import clone

import gpuboost
from gpuboost import translate
from tests.peer_releases import follows_the_peers
from tests.support import fit_everywhere
from tests.test_porting_table import saved_xgboost_parameters

N_ROWS = 400
rng = np.random.default_rng(0)
X = rng.integers(0, 12, (N_ROWS, 4)).astype(float)
SIGNAL = (X[:, 0] - 5) / 4 + np.sin(X[:, 1]) * (X[:, 2] > 5) + 0.3 * rng.normal(size=N_ROWS)
TARGETS = {
    "number": SIGNAL,
    "count": rng.poisson(np.exp(SIGNAL / 1.5)),
    "amount": np.exp(SIGNAL / 2),
    "share": 1 / (1 + np.exp(-SIGNAL)),
    "two classes": (SIGNAL + rng.logistic(size=N_ROWS) > 0.8).astype(int),
    "four classes": np.digitize(SIGNAL + rng.normal(size=N_ROWS), [-1, 0, 1]),
}
QUERY = np.arange(N_ROWS) // 20

XGBOOST_BASE = {"n_estimators": 4, "eta": 0.4, "max_depth": 3, "lambda": 3, "alpha": 0.5, "gamma": 0.3, "nthread": 1}
LIGHTGBM_BASE = {"n_estimators": 4, "learning_rate": 0.4, "min_data": 0, "verbose": -1, "num_threads": 1}
PENALISED = {"max_depth": 1, "lambda_l2": 3, "lambda_l1": 0.5, "min_hessian": 2}
DEEP = {"num_leaves": 6, "min_hessian": 2}


def our_model(parameters, target):
    estimator = gpuboost.BoostingClassifier if "classes" in target else gpuboost.BoostingRegressor
    return estimator(**parameters, kernels="portable")


def assert_same_predictions(parameters, target, theirs, tolerance=2e-6):
    model = our_model(parameters, target).fit(X, TARGETS[target])
    ours = model.predict_proba(X) if "classes" in target else model.predict(X)
    assert theirs.std() > 0.02
    np.testing.assert_allclose(ours[:, 1] if ours.ndim > theirs.ndim else ours, theirs, atol=tolerance, rtol=0)


def train_xgboost(params, data):
    return xgboost.train(
        {name: params[name] for name in params if name != "n_estimators"}, data, params["n_estimators"]
    )


@follows_the_peers
@pytest.mark.parametrize(
    ("target", "params"),
    [
        ("number", {"min_child_weight": 30, "gamma": 8}),
        ("number", {"learning_rate": 0.2, "reg_lambda": 30, "reg_alpha": 9, "min_split_loss": 2, "base_score": 0}),
        ("number", {"grow_policy": "lossguide", "max_leaves": 5, "max_depth": 0}),
        ("number", {"monotone_constraints": "(1,-1)", "alpha": 0}),
        ("number", {"interaction_constraints": "[[0],[3]]"}),
        ("number", {"objective": "reg:pseudohubererror", "huber_slope": 2, "base_score": 0}),
        ("count", {"objective": "count:poisson", "max_depth": 1, "min_child_weight": 300}),
        ("count", {"objective": "count:poisson", "max_depth": 1, "max_delta_step": 1.5, "lambda": 50}),
        ("count", {"objective": "reg:tweedie", "tweedie_variance_power": 1.3, "base_score": 1}),
        ("amount", {"objective": "reg:gamma"}),
        ("share", {"objective": "reg:logistic", "gamma": 0}),
        ("two classes", {"objective": "binary:logistic"}),
        ("two classes", {"objective": "reg:logistic", "eval_metric": "auc"}),
        ("two classes", {"objective": "binary:logistic", "scale_pos_weight": 3, "base_score": 0.5}),
        ("two classes", {"objective": "binary:logistic", "scale_pos_weight": 0.3, "base_score": 0.5}),
        ("two classes", {"objective": "multi:softprob", "num_class": 2, "min_child_weight": 8}),
        ("four classes", {"objective": "multi:softprob", "num_class": 4}),
    ],
)
def test_same_trees_as_xgboost(target, params):
    params = XGBOOST_BASE | params
    data = xgboost.DMatrix(X, TARGETS[target])
    assert_same_predictions(translate(params, "xgboost"), target, train_xgboost(params, data).predict(data))


@follows_the_peers
@pytest.mark.parametrize(
    ("target", "params"),
    [
        ("number", {"min_child_samples": 1, "min_data": 30, "bagging_fraction": 0.5}),
        ("number", PENALISED | {"min_gain_to_split": 3, "boost_from_average": "false"}),
        ("number", DEEP | {"mc": "1,-1,0,0", "interaction_constraints": "[0,1],[2,3]"}),
        ("number", PENALISED | {"objective": "huber", "alpha": 0.5}),
        ("number", DEEP | {"objective": "fair", "fair_c": 2}),
        ("count", PENALISED | {"objective": "poisson", "max_delta_step": 0.3, "n_estimators": 1}),
        ("count", DEEP | {"objective": "poisson", "poisson_max_delta_step": 0.2}),
        ("count", DEEP | {"objective": "tweedie", "tweedie_variance_power": 1}),
        ("amount", PENALISED | {"objective": "gamma"}),
        ("share", PENALISED | {"objective": "xentropy"}),
        ("two classes", PENALISED | {"objective": "binary", "sigmoid": 2}),
        ("two classes", PENALISED | {"objective": "binary", "is_unbalance": True, "boost_from_average": False}),
        ("two classes", PENALISED | {"objective": "binary", "scale_pos_weight": 0.3, "boost_from_average": False}),
        ("two classes", PENALISED | {"objective": "multiclass", "num_class": 2}),
        ("four classes", PENALISED | {"objective": "softmax", "num_class": 4}),
    ],
)
def test_same_trees_as_lightgbm(target, params):
    params = LIGHTGBM_BASE | params
    theirs = lightgbm.train(params, lightgbm.Dataset(X, TARGETS[target])).predict(X)
    assert_same_predictions(translate(params, "lightgbm"), target, theirs)


@follows_the_peers
@pytest.mark.parametrize("is_fitted", [False, True])
def test_xgbclassifier_need_not_say_how_many_classes_there_are(is_fitted):
    estimator = xgboost.XGBClassifier(n_estimators=3, max_depth=2, n_jobs=1)
    fitted = clone(estimator).fit(X, TARGETS["four classes"])
    params = (fitted if is_fitted else estimator).get_params()
    assert_same_predictions(translate(params, "xgboost"), "four classes", fitted.predict_proba(X))


@follows_the_peers
def test_quantile_stumps_are_xgboosts_but_for_interpolation():
    params = XGBOOST_BASE | {"objective": "reg:quantileerror", "quantile_alpha": 0.8, "max_depth": 1, "n_estimators": 1}
    data = xgboost.DMatrix(X, SIGNAL)
    assert_same_predictions(translate(params, "xgboost"), "number", train_xgboost(params, data).predict(data), 0.02)


def test_validation_rows_do_not_shift_a_translated_quantile():
    parameters = translate({"objective": "quantile", "n_estimators": 3, "num_leaves": 4}, "lightgbm")
    alone = our_model(parameters, "number").fit(X[:200], SIGNAL[:200])
    watched = clone(alone).fit(X[:200], SIGNAL[:200], X_val=X[200:], y_val=SIGNAL[200:] + 1)
    assert watched.predict(X).tobytes() == alone.predict(X).tobytes()


@follows_the_peers
def test_cox_stumps_are_nearly_xgboosts():
    own_rng = np.random.default_rng(1)
    time, event = own_rng.exponential(np.exp(-SIGNAL)), own_rng.random(N_ROWS) < 0.7
    params = XGBOOST_BASE | {"objective": "survival:cox", "max_depth": 1, "n_estimators": 1}
    data = xgboost.DMatrix(X, np.where(event, time, -time))
    theirs = train_xgboost(params, data).predict(data, output_margin=True)
    ours = gpuboost.BoostingSurvival(**translate(params, "xgboost"), kernels="portable").fit(X, time, event=event)
    assert np.ptp(ours.predict(X)) == pytest.approx(np.ptp(theirs), rel=0.03)


@follows_the_peers
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_ranking_stumps_are_theirs_without_normalisation(library):
    order = np.lexsort((TARGETS["four classes"], QUERY))  # We rank the least relevant of tied rows first.
    features, grade = X[order], TARGETS["four classes"][order]
    shared = {"n_estimators": 1, "max_depth": 1, "reg_lambda": 2, "n_jobs": 1}
    if library == "xgboost":
        theirs = xgboost.XGBRanker(**shared, lambdarank_normalization=False, lambdarank_score_normalization=False)
    else:
        theirs = lightgbm.LGBMRanker(**shared, lambdarank_norm=False, verbose=-1)
    ours = gpuboost.BoostingRanker(**translate(theirs.get_params(), library), kernels="portable")
    expected = theirs.fit(features, grade, group=np.bincount(QUERY)).predict(features)
    scores = ours.fit(features, grade, qid=QUERY).predict(features)
    np.testing.assert_allclose(scores - scores.mean(), expected - expected.mean(), atol=1e-4)


@follows_the_peers
def test_early_stopping_keeps_xgboosts_round():
    estimator = xgboost.XGBRegressor(max_depth=2, early_stopping_rounds=2, eval_metric=["rmse", "mae"], n_jobs=1)
    estimator.set_params(learning_rate=0.9).fit(X[:300], SIGNAL[:300], eval_set=[(X[300:], SIGNAL[300:])], verbose=0)
    model = our_model(translate(estimator.get_params(), "xgboost"), "number")
    model.fit(X[:300], SIGNAL[:300], X_val=X[300:], y_val=SIGNAL[300:])
    assert model.n_estimators_ == estimator.best_iteration + 1 < 100
    assert model.best_score_ == pytest.approx(-estimator.best_score, rel=1e-5)


@follows_the_peers
@pytest.mark.parametrize("share", [0.1, 0.5, 0.7])
def test_with_columns_a_tree_draws_as_many_as_theirs(share):
    features = np.random.default_rng(0).normal(size=(500, 5))
    y = features.sum(axis=1)
    shared = {"n_estimators": 1, "colsample_bytree": share, "n_jobs": 1}
    estimators = {"xgboost": xgboost.XGBRegressor(**shared), "lightgbm": lightgbm.LGBMRegressor(**shared, verbose=-1)}
    for library, theirs in estimators.items():
        ours = our_model(translate(theirs.get_params(), library, columns=5), "number").fit(features, y)
        expected = np.count_nonzero(theirs.fit(features, y).feature_importances_)
        assert np.count_nonzero(ours.feature_importances_) == expected


@follows_the_peers
def test_all_defaults_spelt_out_are_the_same_as_none():
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, SIGNAL), 1)
    saved = dict(re.findall(r"^\[(\w+): (.*)\]$", booster.model_to_string(), re.MULTILINE))
    given = {"objective": "l2", "metric": "l2", "n_iter": 1, "verbose": -1, "n_jobs": 1, "device": "cpu"}
    assert len(saved) > 100
    assert translate(saved, "lightgbm") == translate(given, "lightgbm")
    assert translate(lightgbm.LGBMRegressor().get_params(), "lightgbm") == translate({}, "lightgbm")

    expected = translate({"objective": "reg:squarederror", "nthread": 1, "device": "cpu"}, "xgboost")
    assert translate(saved_xgboost_parameters(), "xgboost") == expected | {"learning_rate": pytest.approx(0.3)}
    assert translate(xgboost.XGBRegressor(n_jobs=1, device="cpu").get_params(), "xgboost") == expected


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_nothing_that_decides_the_model_is_left_automatic(library):
    parameters = gpuboost.BoostingRegressor(**translate({}, library)).get_params()
    assert {name for name, value in parameters.items() if value == "auto"} == {"device", "kernels", "verbose"}
    assert parameters["early_stopping"] is False


@pytest.mark.parametrize(
    ("library", "params", "expected"),
    [
        ("xgboost", {"colsample_bylevel": 0.5, "colsample_bynode": 0.5}, {"max_features": 0.25}),
        ("xgboost", {"max_depth": np.float64(9), "max_leaves": "20"}, {"max_depth": 5, "max_leaf_nodes": 20}),
        ("xgboost", {"max_bin": 256, "tree_method": "exact", "seed": -1}, {"max_bins": 255, "random_state": 2**32 - 1}),
        ("xgboost", {"device": "cuda:1", "n_jobs": -1, "verbosity": 0}, {"device": "cuda:1", "verbose": False}),
        ("xgboost", {"feature_types": ["q", "c"]}, {"categorical_features": [1]}),
        ("xgboost", {"monotone_constraints": {"age": 1, "size": 0}}, {"monotonic_cst": {"age": 1}}),
        ("xgboost", {"eval_metric": ["error", "ams@0.1", "aucpr"]}, {"metrics": ["average_precision", "accuracy"]}),
        ("xgboost", {"objective": "rank:ndcg", "eval_metric": ["map", "ndcg@5-"]}, {"metrics": ["ndcg@5", "map@32"]}),
        ("xgboost", {"objective": "binary:logistic", "eval_metric": "rmse"}, {"metrics": ["neg_brier_score"]}),
        ("xgboost", {"eval_metric": "poisson-nloglik"}, {"metrics": ["neg_mean_poisson_deviance"]}),
        ("xgboost", {"booster": "dart", "skip_drop": 0.5, "huber_slope": 3}, {"learning_rate": 0.3}),
        ("lightgbm", {"n_estimators": 100, "num_boost_round": 7}, {"n_estimators": 7}),
        ("lightgbm", {"subsample": 0.5, "subsample_freq": 5, "extra_tree": 1}, {"subsample": 0.5, "random_splits": 1}),
        ("lightgbm", {"objective": "lambdarank", "ndcg_at": "10,3"}, {"metrics": ["ndcg@3", "ndcg@10"]}),
        ("lightgbm", {"objective": "binary", "metric": "auc, binary_logloss"}, {"metrics": ["auc", "loss"]}),
        ("lightgbm", {"early_stopping": 9, "early_stopping_min_delta": 0.1}, {"n_iter_no_change": 9, "tol": 0.1}),
        ("lightgbm", {}, {"min_samples_group": 100}),
        ("lightgbm", {"min_data_per_group": "20"}, {"min_samples_group": 20}),
        ("lightgbm", {"boosting": "rf", "min_data_per_group": 20}, {"min_samples_group": 20}),
        ("lightgbm", {"cat_feature": "name:a,b", "device": "gpu"}, {"categorical_features": ["a", "b"]}),
        ("lightgbm", {"silent": "warn", "verbose_eval": 10, "verbose": -1}, {"verbose": False}),
        ("lightgbm", {"drop_rate": 0.3, "neg_bagging": 0.1, "monotone_penalty": 2}, {"subsample": 1}),
    ],
)
def test_values(library, params, expected):
    before = dict(params)
    parameters = translate(params, library)
    assert {name: parameters[name] for name in expected} == expected
    assert params == before


def test_columns_show_which_ones_no_interaction_set_lists():
    params = {"interaction_constraints": [["a", "c"]]}
    assert translate(params, "xgboost", columns=["a", "b", "c", "d"])["interaction_cst"] == [["a", "c"], [1], [3]]
    with pytest.raises(ValueError, match=re.escape("Drop the columns [2]")):
        translate({"interaction_constraints": [[0, 1]]}, "lightgbm", columns=3)


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("xgboost", {"booster": "gblinear", "missing": -999, "base_score": 7, "max_cat_to_onehot": 1, "eta": "fast"}),
        ("xgboost", {"objective": "survival:aft", "multi_strategy": "multi_output_tree", "num_parallel_tree": 3}),
        ("xgboost", {"objective": abs, "feature_weights": [1, 2], "num_leaves": 31, "max_depth": 2.5}),
        (
            "xgboost",
            {"callbacks": [xgboost.callback.EarlyStopping(rounds=3)], "eval_set": [], "feval": abs, "obj": abs},
        ),
        ("lightgbm", {"boosting_type": "dart", "linear_trees": True, "path_smooth": 1, "cat_l2": 1, "num_leafs": 3}),
        (
            "lightgbm",
            {"objective": "mape", "data_sample_strategy": "goss", "feature_contri": [1, 0.5], "subsample": 0.5},
        ),
    ],
)
def test_all_that_has_no_equivalent_is_refused_by_name(library, params):
    with pytest.raises(ValueError, match="cannot be translated") as caught:
        translate(params | {"reg_lambda": 2}, library)
    refused = re.findall(r"^- `(\w+)", str(caught.value), re.MULTILINE)
    assert sorted(refused) == sorted(set(params) - {"subsample"})


@pytest.mark.parametrize(
    ("library", "params", "refused"),
    [
        ("xgboost", {"eval_metric": ["auc", "error@0.7"], "early_stopping_rounds": 5}, "eval_metric"),
        ("xgboost", {"sampling_method": "gradient_based", "subsample": 0.5}, "sampling_method"),
        ("xgboost", {"booster": "dart", "rate_drop": 0.1}, "booster"),
        ("xgboost", {"objective": "rank:ndcg", "lambdarank_unbiased": True}, "lambdarank_unbiased"),
        ("xgboost", xgboost.XGBRFRegressor(reg_lambda=5).get_params(), "reg_lambda"),
        ("lightgbm", {"max_bin": 511}, "max_bin"),
        ("lightgbm", {"pos_bagging_fraction": 0.5, "bagging_freq": 1}, "pos_bagging_fraction"),
        ("lightgbm", {"boosting": "rf", "objective": "poisson"}, "objective"),
        ("lightgbm", {"mc": [1], "mc_method": "advanced"}, "mc_method"),
        ("lightgbm", {"is_unbalance": True, "scale_pos_weight": 2}, "scale_pos_weight"),
        ("lightgbm", {"objective": "lambdarank", "label_gain": [0, 1, 2]}, "label_gain"),
    ],
)
def test_some_are_refused_only_where_they_take_effect(library, params, refused):
    with pytest.raises(ValueError, match=f"translated. `{refused}="):
        translate(params, library)


@follows_the_peers
@pytest.mark.parametrize("form", ["estimator", "native", "lightgbm"])
def test_a_forest_without_sampling_is_theirs(form):
    shared = {"n_estimators": 3, "max_depth": 3, "n_jobs": 1}
    if form == "lightgbm":
        # LightGBM insists on some sampling, and this share rounds to all columns.
        theirs = lightgbm.LGBMRegressor(**shared, boosting_type="rf", colsample_bytree=0.99, verbose=-1)
        parameters = translate(theirs.get_params(), "lightgbm", columns=4)
    else:
        theirs = xgboost.XGBRFRegressor(**shared, subsample=1, colsample_bynode=1, min_child_weight=30, reg_lambda=0)
        parameters = translate(theirs.get_params() if form == "estimator" else theirs.get_xgb_params(), "xgboost")
    ours = gpuboost.ForestRegressor(**parameters, kernels="portable").fit(X, SIGNAL)
    assert ours.n_estimators_ == 3
    np.testing.assert_allclose(ours.predict(X), theirs.fit(X, SIGNAL).predict(X), atol=1e-5)
    with pytest.raises(TypeError, match="It belongs to the forests"):
        gpuboost.BoostingRegressor(**parameters)


def test_the_advice_for_a_callback_that_stops_can_be_followed():
    with pytest.raises(ValueError, match="give `early_stopping_rounds`"):
        translate({"callbacks": [lightgbm.early_stopping(5)]}, "lightgbm")
    assert translate({"early_stopping_rounds": 5}, "lightgbm")["n_iter_no_change"] == 5


def test_wrong_arguments():
    with pytest.raises(ValueError, match="library must be"):
        translate({}, "catboost")
    with pytest.raises(TypeError, match="get_params"):
        translate(xgboost.XGBRegressor(), "xgboost")
    with pytest.raises(ValueError, match="columns must be"):
        translate({}, "xgboost", columns=0)


@pytest.mark.parametrize("objective", ["huber", "fair", "cross_entropy", "quantile"])
def test_their_losses_save_and_pickle(objective, tmp_path):
    parameters = translate({"objective": objective, "n_estimators": 2, "num_leaves": 3}, "lightgbm")
    model = our_model(parameters, "share").fit(X, TARGETS["share"])
    model.save(tmp_path / "model")
    for twin in (gpuboost.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert twin.predict(X).tobytes() == model.predict(X).tobytes()


def test_a_translated_model_has_equal_bytes_everywhere():
    parameters = translate({"objective": "multi:softprob", "n_estimators": 2, "max_depth": 2}, "xgboost")
    model = fit_everywhere(gpuboost.BoostingClassifier(**parameters), X, TARGETS["four classes"])
    assert model.n_estimators_ == 2
