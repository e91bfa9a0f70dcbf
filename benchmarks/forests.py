"""Our forests beside scikit-learn's, both with their defaults and the same number of trees.

`accuracy` compares the test losses on a folder of data sets, which `accuracy.py` describes. scikit-learn gets a column
of labels as its codes. `speed` times both libraries' fits and predictions on dense numbers, in one run.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.accuracy import categorical_columns, read_index
from benchmarks.dense import make_dense
from benchmarks.report import markdown_row
from benchmarks.shapes import Size
from benchmarks.timing import WARM_UP_ROWS, WARM_UP_TREES, seconds_of
from gpuboost import ForestClassifier, ForestRegressor

LIBRARIES = ("gpuboost", "sklearn")
N_COLUMNS = 28
N_TEST_ROWS = 50_000


def make_forest(library: str, is_regression: bool, **parameters: Any) -> Any:
    if library == "gpuboost":
        return (ForestRegressor if is_regression else ForestClassifier)(**parameters, verbose=False)
    return (RandomForestRegressor if is_regression else RandomForestClassifier)(**parameters, random_state=0)


def prediction_method(model: Any) -> Callable[[Any], np.ndarray]:
    return model.predict_proba if hasattr(model, "predict_proba") else model.predict


def loss_of(target: Any, predicted: np.ndarray) -> float:
    return root_mean_squared_error(target, predicted) if predicted.ndim == 1 else log_loss(target, predicted)


def predict_folds(library: str, entry: dict[str, Any], table: pd.DataFrame, **parameters: Any) -> tuple[Any, Any]:
    """The targets of all of a set's test rows, and their predictions."""
    features = table.drop(columns=["target", "is_test", "fold"], errors="ignore")
    if library == "sklearn":
        features = features.assign(**{name: features[name].cat.codes for name in categorical_columns(features)})
    target = table["target"]
    splits = [table["fold"] == fold for fold in entry["test_folds"]] if "test_folds" in entry else [table["is_test"]]
    predictions = []
    for is_test in splits:
        model = make_forest(library, entry["task"] == "regression", **parameters)
        model.fit(features[~is_test], target[~is_test])
        predictions.append(prediction_method(model)(features[is_test]))
    return pd.concat([target[is_test] for is_test in splits]), np.concatenate(predictions)


def compare_accuracy(options: argparse.Namespace) -> None:
    print(markdown_row(["Set", "Task", *LIBRARIES, "Ratio"]))
    print("|---" * 5 + "|")
    ratios = []
    for name, entry in read_index(options.folder, options.sets).items():
        table = pd.read_parquet(options.folder / f"{name}.parquet")
        ours, theirs = (loss_of(*predict_folds(each, entry, table, n_estimators=options.trees)) for each in LIBRARIES)
        ratios.append(ours / theirs)
        print(markdown_row([name, entry["task"], f"{ours:.4f}", f"{theirs:.4f}", f"{ratios[-1]:.3f}"]), flush=True)
    print(f"\nMean ratio: {statistics.fmean(ratios):.4f}; geometric: {statistics.geometric_mean(ratios):.4f}")


def compare_speed(options: argparse.Namespace) -> None:
    print(markdown_row(["Task", "Library", "Fit (s)", "Prediction (s)", "Test loss", "Times as fast"]))
    print("|---" * 6 + "|")
    for task in options.tasks:
        is_regression = task == "regression"
        size = Size(options.rows + N_TEST_ROWS, N_COLUMNS, 0 if is_regression else 2)
        X, y = make_dense(size, 0)
        train, test = slice(N_TEST_ROWS, None), slice(N_TEST_ROWS)
        fit_seconds = {}
        for library in reversed(LIBRARIES):
            placement = {"device": options.device, "kernels": "tuned"} if library == "gpuboost" else {}
            model = make_forest(library, is_regression, n_estimators=WARM_UP_TREES, n_jobs=options.jobs, **placement)
            prediction_method(model.fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS]))(X[:WARM_UP_ROWS])
            model.set_params(n_estimators=options.trees)
            fit_seconds[library] = seconds_of(partial(model.fit, X[train], y[train]))
            predict = partial(prediction_method(model), X[test])
            times = [f"{fit_seconds[library]:.2f}", f"{seconds_of(predict):.2f}"]
            speed_up = fit_seconds["sklearn"] / fit_seconds[library]
            print(markdown_row([task, library, *times, f"{loss_of(y[test], predict()):.4f}", f"{speed_up:.1f}"]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    accuracy = commands.add_parser("accuracy")
    accuracy.add_argument("folder", type=Path)
    accuracy.add_argument("--sets", nargs="+")
    accuracy.add_argument("--trees", type=int, default=100)
    accuracy.set_defaults(run=compare_accuracy)
    speed = commands.add_parser("speed")
    tasks = ["regression", "classification"]
    speed.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    speed.add_argument("--rows", type=int, default=1_000_000)
    speed.add_argument("--trees", type=int, default=4)
    speed.add_argument("--jobs", type=int, default=-1)
    speed.add_argument("--device", default="cpu")
    speed.set_defaults(run=compare_speed)
    options = parser.parse_args(arguments)
    options.run(options)


if __name__ == "__main__":
    main()
