"""Coverage and interval score of default 90% intervals and quantile bands, beside LightGBM's two quantile models.

The folder is laid out as for benchmarks.accuracy, and its regression sets are used.
"""

import argparse
import statistics
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.accuracy import read_index
from benchmarks.report import markdown_row
from gpuboost import BoostingRegressor

COVERAGE = 0.9
LEVELS = [0.05, 0.95]
METHODS = ["predict_interval", "Quantile band", "LightGBM"]


def interval_score(intervals: np.ndarray, y: np.ndarray) -> float:
    """Winkler's score: the width, and a penalty on the distance of each target outside. Lower is better."""
    lower, upper = intervals.T
    distance_outside = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return float(np.mean(upper - lower + 2 / (1 - COVERAGE) * distance_outside))


def share_within(intervals: np.ndarray, y: np.ndarray) -> float:
    lower, upper = intervals.T
    return float(np.mean((lower <= y) & (y <= upper)))


def predict_all(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, n_threads: int) -> np.ndarray:
    """As [method, row, 2]."""
    ours = BoostingRegressor(n_jobs=n_threads, verbose=False)
    intervals = ours.fit(X, y).predict_interval(X_test, COVERAGE)
    band = ours.set_params(loss="quantile", quantile=LEVELS).fit(X, y).predict(X_test)
    peers = [
        lightgbm.LGBMRegressor(objective="quantile", alpha=level, n_jobs=n_threads, verbose=-1) for level in LEVELS
    ]
    their_band = np.column_stack([peer.fit(X, y).predict(X_test) for peer in peers])
    return np.array([intervals, band, np.sort(their_band)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    print(markdown_row(["Set", "Test rows", *(f"{method}: coverage, score" for method in METHODS)]))
    print("|---" * (2 + len(METHODS)) + "|")
    coverages, ratios = [], []  # [set][method]
    for name, entry in read_index(options.folder, options.sets).items():
        if entry["task"] != "regression":
            continue
        table = pd.read_parquet(options.folder / f"{name}.parquet")
        splits = [table["fold"] == fold for fold in entry["test_folds"]] if "fold" in table else [table["is_test"]]
        X, y = table.drop(columns=["target", "is_test", "fold"], errors="ignore"), table["target"]
        found = np.concatenate([predict_all(X[~test], y[~test], X[test], options.threads) for test in splits], axis=1)
        y_test = np.concatenate([y[test] for test in splits])

        coverages.append([share_within(intervals, y_test) for intervals in found])
        ratios.append([interval_score(intervals, y_test) / interval_score(found[-1], y_test) for intervals in found])
        print_row(name, f"{len(y_test):,}", coverages[-1], ratios[-1])
    print_row("Mean", "", np.mean(coverages, axis=0), list(map(statistics.geometric_mean, np.transpose(ratios))))


def print_row(name: str, n_rows: str, coverages: list[float], ratios: list[float]) -> None:
    cells = [f"{coverage:.1%}, {ratio:.3f}" for coverage, ratio in zip(coverages, ratios, strict=True)]
    print(markdown_row([name, n_rows, *cells]), flush=True)


if __name__ == "__main__":
    main()
