"""Test losses of gpuboost and whichever peers are installed, on a folder of data sets.

A data set is a Parquet file with a `target` and a boolean `is_test` column. The folder's `index.json` has
{"sets": {name: {"task": "regression" | "binary" | "multiclass"}}}. A set's "default" and "matched" entries,
as {library: loss}, stand in for peers that are not run.
"""

import argparse
import json
import statistics
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

import gpuboost

# 200 rounds of depth 6 at a rate of 0.1, 255 bins, L2 1, 20 rows a leaf, no sampling.
SHARED = {"learning_rate": 0.1, "max_depth": 6}
UNSAMPLED = {"subsample": 1.0, "max_features": 1.0}
MATCHED = {
    "gpuboost": {"n_estimators": 200, "min_samples_leaf": 20, "l2_regularization": 1} | UNSAMPLED,
    "xgboost": {"n_estimators": 200, "max_bin": 255, "reg_lambda": 1},
    "lightgbm": {"n_estimators": 200, "num_leaves": 64, "reg_lambda": 1},
    "sklearn": {"max_iter": 200, "max_leaf_nodes": 64, "l2_regularization": 1, "early_stopping": False},
}
PEERS = ["xgboost", "lightgbm", "sklearn", "catboost"]


def make_model(library: str, kind: str, settings: str, features: pd.DataFrame) -> Any:
    """`kind` is "Regressor" or "Classifier"."""
    options = SHARED | MATCHED[library] if settings == "matched" else {}
    categories = list(features.select_dtypes("category"))
    if library == "gpuboost":
        return getattr(gpuboost, f"Boosting{kind}{'CV' * (settings == 'cv')}")(**options, verbose=False)
    if library == "xgboost":
        return getattr(__import__(library), f"XGB{kind}")(**options, enable_categorical=True)
    if library == "lightgbm":
        return getattr(__import__(library), f"LGBM{kind}")(**options, verbose=-1)
    if library == "catboost":
        return getattr(__import__(library), f"CatBoost{kind}")(
            cat_features=categories, verbose=0, allow_writing_files=False
        )
    many = [name for name in categories if features[name].nunique() > 255]
    encoder = make_column_transformer((TargetEncoder(), many), remainder="passthrough").set_output(transform="pandas")
    ensemble = __import__("sklearn.ensemble").ensemble
    return make_pipeline(encoder, getattr(ensemble, f"HistGradientBoosting{kind}")(**options, random_state=0))


def evaluate(library: str, settings: str, task: str, table: pd.DataFrame) -> tuple[float, float]:
    """The test RMSE or log loss, and the seconds that the fit took."""
    features, target, is_test = table.drop(columns=["target", "is_test"]), table["target"], table["is_test"]
    if library == "catboost":  # it refuses missing labels
        labels = features.select_dtypes("category")
        features = features.assign(**{name: labels[name].cat.codes.astype("category") for name in labels})
    if task != "regression":
        target = target.astype("category").cat.codes
    model = make_model(library, "Regressor" if task == "regression" else "Classifier", settings, features)
    began = time.perf_counter()
    model.fit(features[~is_test], target[~is_test])
    seconds = time.perf_counter() - began
    if task == "regression":
        return root_mean_squared_error(target[is_test], model.predict(features[is_test])), seconds
    return log_loss(target[is_test], model.predict_proba(features[is_test])), seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--settings", choices=["default", "matched", "cv"], default="default", help="cv: ours only")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[each for each in PEERS if find_spec(each)])
    parser.add_argument("--sets", nargs="+")
    options = parser.parse_args(arguments)
    peer_settings = "matched" if options.settings == "matched" else "default"
    peers = [each for each in PEERS if each in MATCHED or peer_settings == "default"]

    print(f"| Set | gpuboost | {' | '.join(peers)} | Over the best peer |\n{'|---' * (len(peers) + 3)}|")
    ratios = []
    for name, entry in json.loads((options.folder / "index.json").read_text(encoding="utf-8"))["sets"].items():
        if entry["task"] not in ("regression", "binary", "multiclass") or name not in (options.sets or [name]):
            continue
        table = pd.read_parquet(options.folder / f"{name}.parquet")
        losses = {peer: loss for peer, loss in entry.get(peer_settings, {}).items() if peer in peers}
        cells = {peer: f"{loss:.4f}" for peer, loss in losses.items()}
        for library in ["gpuboost", *(each for each in peers if each in options.peers)]:
            settings = options.settings if library == "gpuboost" else peer_settings
            losses[library], seconds = evaluate(library, settings, entry["task"], table)
            cells[library] = f"{losses[library]:.4f} ({seconds:.1f} s)"
        ours = losses.pop("gpuboost")
        ratios.append(ours / min(losses.values(), default=float("nan")))
        row = [name, *(cells.get(each, "-") for each in ["gpuboost", *peers]), f"{ratios[-1]:.3f}"]
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nGeometric mean over the best peer: {statistics.geometric_mean(ratios):.4f}")


if __name__ == "__main__":
    main()
