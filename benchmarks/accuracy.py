"""Test losses of gpuboost and whichever peers are installed, on a folder of data sets.

A data set is a Parquet file with a `target` column, and either a boolean `is_test` or a numbered `fold` column. The
folder's `index.json` has {"sets": {name: {"task": "regression" | "binary" | "multiclass"}}}, and for a set with folds
its "test_folds", whose rows are pooled. A set's "default" (or "loss") and "matched" entries, as {library: loss}, stand
in for peers that are not run.
"""

import argparse
import json
import math
import statistics
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from benchmarks.report import markdown_row
from benchmarks.timing import seconds_of
from gpuboost import BoostingClassifier, BoostingClassifierCV, BoostingRegressor, BoostingRegressorCV

PEERS = ["xgboost", "lightgbm", "sklearn", "catboost"]
TASKS = ("regression", "binary", "multiclass")
SKLEARN_MOST_CATEGORIES = 255

# In each library's own words: 200 rounds of depth 6 at a rate of 0.1, 255 bins, L2 1, 20 rows a leaf, no sampling.
COMMON = {"learning_rate": 0.1, "max_depth": 6}
UNSAMPLED = {"subsample": 1.0, "max_features": 1.0}
MATCHED = {
    "gpuboost": COMMON | UNSAMPLED | {"n_estimators": 200, "min_samples_leaf": 20, "l2_regularization": 1},
    "xgboost": COMMON | {"n_estimators": 200, "max_bin": 255, "reg_lambda": 1},
    "lightgbm": COMMON | {"n_estimators": 200, "num_leaves": 64, "reg_lambda": 1},
    "sklearn": COMMON | {"max_iter": 200, "max_leaf_nodes": 64, "l2_regularization": 1, "early_stopping": False},
}


class Outcome(NamedTuple):
    """One library on one data set."""

    loss: float  # the test RMSE or log loss
    fit_seconds: float | None = None  # None if the loss comes from `index.json`.

    def __str__(self) -> str:
        if self.fit_seconds is None:
            return f"{self.loss:.4f}"
        return f"{self.loss:.4f} ({self.fit_seconds:.1f} s)"


def categorical_columns(features: pd.DataFrame) -> list[str]:
    return list(features.select_dtypes("category"))


def make_sklearn_model(is_regression: bool, parameters: dict[str, Any], features: pd.DataFrame) -> BaseEstimator:
    """The histogram booster, after a target encoder for the columns that have more categories than it takes."""
    encoded = [name for name in categorical_columns(features) if features[name].nunique() > SKLEARN_MOST_CATEGORIES]
    encoder = make_column_transformer((TargetEncoder(), encoded), remainder="passthrough")
    encoder.set_output(transform="pandas")
    estimator = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    return make_pipeline(encoder, estimator(**parameters, random_state=0))


def make_model(library: str, is_regression: bool, settings: str, features: pd.DataFrame) -> BaseEstimator:
    """An unfitted model. `settings` is "default", "matched", or for gpuboost "cv"."""
    parameters = MATCHED[library] if settings == "matched" else {}
    if library == "gpuboost" and settings == "cv":
        estimator = BoostingRegressorCV if is_regression else BoostingClassifierCV
        return estimator(verbose=False)
    if library == "gpuboost":
        estimator = BoostingRegressor if is_regression else BoostingClassifier
        return estimator(**parameters, verbose=False)
    if library == "xgboost":
        from xgboost import XGBClassifier, XGBRegressor

        estimator = XGBRegressor if is_regression else XGBClassifier
        return estimator(**parameters, enable_categorical=True)
    if library == "lightgbm":
        from lightgbm import LGBMClassifier, LGBMRegressor

        estimator = LGBMRegressor if is_regression else LGBMClassifier
        return estimator(**parameters, verbose=-1)
    if library == "catboost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        estimator = CatBoostRegressor if is_regression else CatBoostClassifier
        return estimator(cat_features=categorical_columns(features), verbose=0, allow_writing_files=False)
    return make_sklearn_model(is_regression, parameters, features)


def evaluate(library: str, settings: str, entry: dict[str, Any], table: pd.DataFrame) -> Outcome:
    """Fit to the training rows of each split, and measure the loss on all their test rows."""
    is_regression = entry["task"] == "regression"
    splits = [table["fold"] == fold for fold in entry["test_folds"]] if "test_folds" in entry else [table["is_test"]]
    features = table.drop(columns=["target", "is_test", "fold"], errors="ignore")
    if library == "catboost":
        # CatBoost refuses a missing category. Among the codes it is -1, a category like any other.
        for name in categorical_columns(features):
            features[name] = features[name].cat.codes.astype("category")
    target = table["target"]
    if not is_regression:
        target = target.astype("category").cat.codes

    fit_seconds = 0.0
    predictions = []
    for is_test in splits:
        model = make_model(library, is_regression, settings, features)
        fit_seconds += seconds_of(partial(model.fit, features[~is_test], target[~is_test]))
        predict = model.predict if is_regression else model.predict_proba
        predictions.append(predict(features[is_test]))
    measure = root_mean_squared_error if is_regression else log_loss
    test_target = pd.concat([target[is_test] for is_test in splits])
    return Outcome(measure(test_target, np.concatenate(predictions)), fit_seconds / len(splits))


def read_index(folder: Path, chosen_names: list[str] | None) -> dict[str, dict[str, Any]]:
    """The entries of the chosen sets, or of all, without those for tasks such as ranking."""
    index = json.loads((folder / "index.json").read_text(encoding="utf-8"))
    entries = {}
    for name, entry in index["sets"].items():
        is_chosen = chosen_names is None or name in chosen_names
        if is_chosen and entry["task"] in TASKS:
            entries[name] = entry
    return entries


def evaluate_peers(
    peers: list[str], peers_to_run: list[str], settings: str, entry: dict[str, Any], table: pd.DataFrame
) -> dict[str, Outcome]:
    """The outcomes of those peers that are run, or else have a loss in the set's entry of the index."""
    default_losses = entry.get("default", entry.get("loss", {}))
    stored_losses = default_losses if settings == "default" else entry.get(settings, {})
    outcomes = {}
    for peer in peers:
        if peer in peers_to_run:
            outcomes[peer] = evaluate(peer, settings, entry, table)
        elif peer in stored_losses:
            outcomes[peer] = Outcome(stored_losses[peer])
    return outcomes


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    installed_peers = [peer for peer in PEERS if find_spec(peer)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--settings", choices=["default", "matched", "cv"], default="default", help="cv: ours only")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=installed_peers)
    parser.add_argument("--sets", nargs="+")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    if options.settings == "matched":
        peer_settings = "matched"
        peers = [peer for peer in PEERS if peer in MATCHED]
    else:
        peer_settings = "default"
        peers = PEERS

    headings = ["Set", "gpuboost", *peers, "Over the best peer"]
    print(markdown_row(headings))
    print("|---" * len(headings) + "|")
    ratios = []
    for name, entry in read_index(options.folder, options.sets).items():
        table = pd.read_parquet(options.folder / f"{name}.parquet")
        ours = evaluate("gpuboost", options.settings, entry, table)
        theirs = evaluate_peers(peers, options.peers, peer_settings, entry, table)
        best_peer_loss = min((outcome.loss for outcome in theirs.values()), default=math.nan)
        ratio = ours.loss / best_peer_loss
        ratios.append(ratio)
        peer_cells = [str(theirs.get(peer, "-")) for peer in peers]
        print(markdown_row([name, str(ours), *peer_cells, f"{ratio:.3f}"]), flush=True)
    print(f"\nGeometric mean over the best peer: {statistics.geometric_mean(ratios):.4f}")


if __name__ == "__main__":
    main()
