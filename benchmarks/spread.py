"""The normal loss beside CatBoost's RMSEWithUncertainty and our squared error, all with their defaults.

The folder is laid out as for benchmarks.accuracy, with folds. The first line is about generated data.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.accuracy import categorical_columns, read_index
from benchmarks.report import markdown_row
from gpuboost import BoostingRegressor
from gpuboost.array_types import HostArray

# From the training rows, their targets and the test rows, to means and any standard deviations, as [1 or 2, row].
Method = Callable[[pd.DataFrame, pd.Series, pd.DataFrame], HostArray]

GENERATED_ROWS = 5000  # to train on, and as many to test
COLUMNS = ["Set", "Negative log-likelihood", "CatBoost's", "RMSE over the squared error's", "RMS of z", "CatBoost's"]


def normal(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> HostArray:
    return np.array(BoostingRegressor(loss="normal", verbose=False).fit(X, y).predict(X_test, return_std=True))


def squared_error(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> HostArray:
    return BoostingRegressor(verbose=False).fit(X, y).predict(X_test)[None]


def catboost(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> HostArray:
    from catboost import CatBoostRegressor

    labelled = categorical_columns(X)
    # CatBoost refuses a missing category. Among the codes it is -1, a category like any other.
    X, X_test = (rows.assign(**{name: rows[name].cat.codes for name in labelled}) for rows in (X, X_test))
    model = CatBoostRegressor(loss_function="RMSEWithUncertainty", cat_features=labelled, allow_writing_files=False)
    mean, variance = model.fit(X, y, verbose=0).predict(X_test).T
    return np.array([mean, np.sqrt(variance)])


def root_mean_square(values: HostArray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def measure(table: pd.DataFrame, test_folds: list[int]) -> list[float]:
    """The figures of COLUMNS, on the pooled test rows."""
    features, target = table.drop(columns=["target", "fold"]), table["target"]
    splits = [table["fold"] == fold for fold in test_folds]
    y = np.concatenate([target[is_test] for is_test in splits])

    def pooled(method: Method) -> HostArray:
        return np.hstack([method(features[~is_test], target[~is_test], features[is_test]) for is_test in splits])

    ours, theirs, (plain_mean,) = pooled(normal), pooled(catboost), pooled(squared_error)
    likelihoods = [-stats.norm.logpdf(y, mean, std).mean() for mean, std in (ours, theirs)]
    deviates = [root_mean_square((y - mean) / std) for mean, std in (ours, theirs)]
    return [*likelihoods, root_mean_square(y - ours[0]) / root_mean_square(y - plain_mean), *deviates]


def correlation_with_true_spread() -> float:
    """On Friedman's first function, with a noise that varies ninefold with two further columns."""
    rng = np.random.default_rng(0)
    X = rng.random((2 * GENERATED_ROWS, 10))
    mean = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
    true_std = (0.5 + X[:, 5]) * np.where(X[:, 6] > 0.5, 3, 1)
    y = pd.Series(rng.normal(mean, true_std))
    table = pd.DataFrame(X)
    _, std = normal(table[:GENERATED_ROWS], y[:GENERATED_ROWS], table[GENERATED_ROWS:])
    return float(np.corrcoef(std, true_std[GENERATED_ROWS:])[0, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="*", help="only these data sets")
    arguments = parser.parse_args()

    print(f"Correlation of the predicted spread with the true one: {correlation_with_true_spread():.3f}\n")
    print(markdown_row(COLUMNS))
    rows = []
    for name, entry in read_index(arguments.folder, arguments.sets).items():
        if entry["task"] == "regression":
            rows.append(measure(pd.read_parquet(arguments.folder / f"{name}.parquet"), entry["test_folds"]))
            print(markdown_row([name, *(f"{figure:.3f}" for figure in rows[-1])]), flush=True)
    for summary in (statistics.mean, statistics.median):
        print(markdown_row([summary.__name__, *(f"{summary(column):.3f}" for column in zip(*rows, strict=True))]))


if __name__ == "__main__":
    main()
