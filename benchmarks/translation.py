"""Test losses of XGBoost and LightGBM configurations, in their own library and after `gpuboost.translate`.

The folder is as for `benchmarks.accuracy`. Without --random, ten fixed configurations run on the sets that they name.
With it, so many are drawn from the ranges that tuners search, each for a set that is drawn too. The loss is the
objective's own on the pooled test rows, or the RMSE for the squared error.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import metrics

import gpuboost
from benchmarks.accuracy import read_index
from benchmarks.report import markdown_row

MOST_ROWS = 15_000  # of a set that is drawn
MOST_BINS = 255  # `translate` refuses more, so ours has these where the library has more.


class Case(NamedTuple):
    data: str
    library: str
    params: dict[str, Any]


def xgboost_case(data: str, objective: str, **params: Any) -> Case:
    return Case(data, "xgboost", {"objective": objective, **params})


def lightgbm_case(data: str, objective: str, **params: Any) -> Case:
    return Case(data, "lightgbm", {"objective": objective, **params})


FIXED_CASES = [
    xgboost_case("kc_housing", "reg:squarederror", n_estimators=300, eta=0.05, subsample=0.8, colsample_bytree=0.8),
    xgboost_case("magic", "binary:logistic", n_estimators=200, eta=0.1, max_depth=8, gamma=1, alpha=1, reg_lambda=5),
    xgboost_case("satimage", "multi:softprob", n_estimators=100, eta=0.2, max_depth=4, colsample_bylevel=0.5),
    xgboost_case("abalone", "count:poisson", n_estimators=200, eta=0.1, max_depth=4, min_child_weight=50),
    xgboost_case("heloc", "binary:logistic", eta=0.05, grow_policy="lossguide", max_leaves=16, scale_pos_weight=2),
    lightgbm_case("protein", "regression", n_estimators=200, num_leaves=127, bagging_fraction=0.7, bagging_freq=1),
    lightgbm_case("online_shoppers", "binary", n_estimators=150, learning_rate=0.03, is_unbalance=True, lambda_l2=10),
    lightgbm_case("dry_bean", "multiclass", learning_rate=0.05, num_leaves=15, feature_fraction=0.6, lambda_l1=0.5),
    lightgbm_case("miami_housing", "quantile", n_estimators=200, alpha=0.8, max_depth=6, min_data_in_leaf=40),
    lightgbm_case("cpu_act", "tweedie", n_estimators=300, tweedie_variance_power=1.2, extra_trees=True, max_bin=63),
]


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.2g}")


def draw_objective(rng: np.random.Generator, library: str, task: str, target: pd.Series) -> dict[str, Any]:
    is_xgboost = library == "xgboost"
    if task == "multiclass":
        return {"objective": "multi:softprob" if is_xgboost else "multiclass"}
    if task == "binary":
        weight = float(rng.choice([1, 1, 0.5, 3]))
        return {"objective": "binary:logistic" if is_xgboost else "binary", "scale_pos_weight": weight}
    choices = [("reg:squarederror", "regression"), ("reg:squarederror", "huber"), ("reg:absoluteerror", "l1")]
    choices.append(("reg:quantileerror", "quantile"))
    if target.min() > 0:
        choices += [("count:poisson", "poisson"), ("reg:gamma", "gamma"), ("reg:tweedie", "tweedie")]
    objective = choices[rng.integers(len(choices))][0 if is_xgboost else 1]
    if "quantile" in objective:
        return {"objective": objective, "quantile_alpha" if is_xgboost else "alpha": float(rng.choice([0.2, 0.9]))}
    return {"objective": objective}


def draw_options(rng: np.random.Generator, library: str) -> dict[str, Any]:
    """The rounds and the rate, and each further option in half of the cases."""
    options: dict[str, Any] = {
        "reg_lambda": log_uniform(rng, 0.01, 30),
        "reg_alpha": log_uniform(rng, 0.01, 3),
        "subsample": log_uniform(rng, 0.5, 1),
        "colsample_bytree": log_uniform(rng, 0.5, 1),
        "colsample_bynode": log_uniform(rng, 0.5, 1),
        "max_depth": int(rng.integers(3, 9)),
        "max_bin": int(rng.choice([63, 127, 511])),
    }
    if library == "xgboost":
        options["min_child_weight"] = log_uniform(rng, 0.5, 20)
        options["gamma"] = log_uniform(rng, 0.001, 1)
        options["colsample_bylevel"] = log_uniform(rng, 0.6, 1)
        options["grow_policy"] = "lossguide"
        options["max_leaves"] = int(rng.integers(8, 64))
    else:
        options["min_child_samples"] = int(log_uniform(rng, 5, 80))
        options["min_split_gain"] = log_uniform(rng, 0.001, 1)
        options["subsample_freq"] = int(rng.integers(1, 6))
        options["num_leaves"] = int(rng.integers(8, 64))
    chosen = {name: value for name, value in options.items() if rng.random() < 0.5}
    return {"n_estimators": int(rng.integers(60, 200)), "learning_rate": log_uniform(rng, 0.03, 0.15)} | chosen


def draw_cases(folder: Path, n_cases: int, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    entries = {name: entry for name, entry in read_index(folder, None).items() if entry["rows"] <= MOST_ROWS}
    for _ in range(n_cases):
        data = str(rng.choice(list(entries)))
        library = str(rng.choice(["xgboost", "lightgbm"]))
        target = pd.read_parquet(folder / f"{data}.parquet", columns=["target"])["target"]
        objective = draw_objective(rng, library, entries[data]["task"], target)
        yield Case(data, library, objective | draw_options(rng, library))


def make_models(case: Case, is_regression: bool, columns: pd.Index | None) -> tuple[Any, Any]:
    """The library's own estimator, and ours from its `get_params()`."""
    if case.library == "xgboost":
        their_class = xgboost.XGBRegressor if is_regression else xgboost.XGBClassifier
        theirs = their_class(**case.params, enable_categorical=True, n_jobs=1)
    else:
        their_class = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
        theirs = their_class(**case.params, verbose=-1, n_jobs=1)
    our_class = gpuboost.BoostingRegressor if is_regression else gpuboost.BoostingClassifier
    params = theirs.get_params()
    params["max_bin"] = min(params.get("max_bin") or MOST_BINS, MOST_BINS)
    return theirs, our_class(**gpuboost.translate(params, case.library, columns=columns))


def measure_loss(params: dict[str, Any], y: np.ndarray, predicted: np.ndarray) -> float:
    objective = params["objective"]
    powers = {"poisson": 1, "gamma": 2, "tweedie": params.get("tweedie_variance_power", 1.5)}
    family = objective.rpartition(":")[2]
    if predicted.ndim == 2:
        return metrics.log_loss(y, predicted / predicted.sum(axis=1, keepdims=True))
    if family in powers:
        return metrics.mean_tweedie_deviance(y, predicted, power=powers[family])
    if "quantile" in objective:
        return metrics.mean_pinball_loss(y, predicted, alpha=params.get("quantile_alpha", params.get("alpha")))
    if objective in ("reg:absoluteerror", "l1", "huber"):
        return metrics.mean_absolute_error(y, predicted)
    return metrics.root_mean_squared_error(y, predicted)


def compare(folder: Path, case: Case, gives_columns: bool) -> list[float]:
    """Their test loss and ours."""
    entry = read_index(folder, [case.data])[case.data]
    is_regression = entry["task"] == "regression"
    table = pd.read_parquet(folder / f"{case.data}.parquet")
    splits = [table["fold"] == fold for fold in entry["test_folds"]] if "test_folds" in entry else [table["is_test"]]
    X = table.drop(columns=["target", "is_test", "fold"], errors="ignore")
    X.columns = [f"x{position}" for position in range(X.shape[1])]  # Both libraries refuse some characters in names.
    y = table["target"] if is_regression else table["target"].astype("category").cat.codes
    losses = []
    for model in make_models(case, is_regression, X.columns if gives_columns else None):
        predictions = []
        for is_test in splits:
            model.fit(X[~is_test], y[~is_test])
            predictions.append(model.predict(X[is_test]) if is_regression else model.predict_proba(X[is_test]))
        test_y = np.concatenate([y[is_test] for is_test in splits])
        losses.append(measure_loss(case.params, test_y, np.concatenate(predictions, dtype=np.float64)))
    return losses


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--random", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--columns", action="store_true", help="tell translate the columns")
    options = parser.parse_args(arguments)
    cases = FIXED_CASES if options.random is None else draw_cases(options.folder, options.random, options.seed)

    print(markdown_row(["Set", "Library", "Theirs", "Ours", "Ratio", "Parameters"]))
    print("|---" * 6 + "|")
    ratios = []
    for case in cases:
        theirs, ours = compare(options.folder, case, options.columns)
        ratios.append(ours / theirs)
        figures = [f"{theirs:.4g}", f"{ours:.4g}", f"{ours / theirs:.3f}"]
        print(markdown_row([case.data, case.library, *figures, str(case.params)]), flush=True)
    gaps = [abs(ratio - 1) for ratio in ratios]
    print(f"\nRatio: geometric mean {statistics.geometric_mean(ratios):.4f}, {min(ratios):.3f} to {max(ratios):.3f}")
    print(f"Distance from 1: mean {statistics.mean(gaps):.4f}, median {statistics.median(gaps):.4f}")


if __name__ == "__main__":
    main()
