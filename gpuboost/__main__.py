"""`python -m gpuboost`: train with every kernel set that works here, and compare their fingerprints."""

import argparse
import sys
import time
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_breast_cancer, make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from gpuboost import BoostingClassifier, BoostingRegressor
from gpuboost.array_types import HostArray
from gpuboost.engine.devices import find_gpu
from gpuboost.kernels.loading import has_numba


def available_kernels() -> list[dict[str, str]]:
    choices = [{"device": "cpu", "kernels": "portable"}]
    if has_numba():
        choices.append({"device": "cpu", "kernels": "tuned"})
    _, fault = find_gpu(None)
    if fault:
        print(f"No GPU is used: {fault}")
        return choices
    return [*choices, {"device": "cuda", "kernels": "portable"}, {"device": "cuda", "kernels": "tuned"}]


def compare(title: str, model: Any, features: HostArray, target: HostArray, choices: list[dict[str, str]]) -> bool:
    """Print a line for each kernel set. True if their models and predictions are equal."""
    train_features, test_features, train_target, test_target = train_test_split(features, target, random_state=0)
    metric = "log loss" if is_classifier(model) else "RMSE"
    print(f"\n{title}: {len(train_target):,} rows, {features.shape[1]} features, {model.n_estimators} trees")
    print(f"{'device':8}{'kernels':10}{'test ' + metric:>14}{'rows a second':>16}  fingerprint")
    results = set()
    for choice in choices:
        clone(model).set_params(**choice, n_estimators=1).fit(train_features, train_target)  # compiles
        began = time.perf_counter()
        fitted = clone(model).set_params(**choice).fit(train_features, train_target)
        speed = len(train_target) / (time.perf_counter() - began)
        predicted = (fitted.predict_proba if is_classifier(model) else fitted.predict)(test_features)
        loss = (log_loss if is_classifier(model) else root_mean_squared_error)(test_target, predicted)
        print(f"{fitted.device_:8}{fitted.kernels_:10}{loss:14.5f}{speed:16,.0f}  {fitted.fingerprint_}", flush=True)
        results.add((fitted.fingerprint_, predicted.tobytes()))
    return len(results) == 1


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gpuboost", description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="of the generated data (default: %(default)s)")
    parser.add_argument("--trees", type=int, default=50, help="of each model (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.rows < 2 or options.trees < 1:
        parser.error("--rows must be at least 2, and --trees at least 1")

    choices = available_kernels()
    print("The first run on a machine compiles the kernels, which is not timed.")
    settings = {"n_estimators": options.trees, "learning_rate": 0.2, "max_depth": 6, "verbose": False}
    features, target = make_friedman1(options.rows, n_features=20, noise=1.0, random_state=0)
    real_features, real_target = load_breast_cancer(return_X_y=True)
    agreements = [
        compare("Breast cancer (Wisconsin)", BoostingClassifier(**settings), real_features, real_target, choices),
        compare("Friedman's problem", BoostingRegressor(**settings), features.astype(np.float32), target, choices),
    ]
    print(
        "\nAll kernel sets agree, bit for bit." if all(agreements) else "\nThe kernel sets DIFFER. Please report this."
    )
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
