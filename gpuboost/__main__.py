"""`python -m gpuboost`: train with every kernel set that works here, and compare their fingerprints.

It fits one small real classification problem and one generated regression problem, and prints a line for each kernel
set. The exit status is 0 if all give the same models and predictions, bit for bit.
"""

import argparse
import sys
import time
from typing import NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from gpuboost import BoostingClassifier, BoostingRegressor
from gpuboost.array_types import HostArray
from gpuboost.engine.devices import find_gpu
from gpuboost.kernels.loading import has_numba

Estimator = BoostingClassifier | BoostingRegressor


class KernelSet(NamedTuple):
    """The two parameters of an estimator that choose its kernels."""

    device: str
    kernels: str


def available_kernel_sets() -> list[KernelSet]:
    """Those that work on this machine. If no GPU does, print why."""
    kernel_sets = [KernelSet("cpu", "portable")]
    if has_numba():
        kernel_sets.append(KernelSet("cpu", "tuned"))
    _, fault = find_gpu(None)
    if fault:
        print(f"No GPU is used: {fault}")
    else:
        kernel_sets.append(KernelSet("cuda", "portable"))
        kernel_sets.append(KernelSet("cuda", "tuned"))
    return kernel_sets


def timed_fit(estimator: Estimator, kernel_set: KernelSet, X: HostArray, y: HostArray) -> tuple[Estimator, float]:
    """A fitted copy of the estimator, and the seconds that its fit took once the kernels were compiled."""
    estimator = clone(estimator).set_params(device=kernel_set.device, kernels=kernel_set.kernels)
    warm_up = clone(estimator).set_params(n_estimators=1)
    warm_up.fit(X, y)

    start_time = time.perf_counter()
    estimator.fit(X, y)
    return estimator, time.perf_counter() - start_time


def evaluate(estimator: Estimator, X: HostArray, y: HostArray) -> tuple[HostArray, float]:
    """The predictions, and their log loss or root mean squared error."""
    if isinstance(estimator, BoostingClassifier):
        probabilities = estimator.predict_proba(X)
        return probabilities, log_loss(y, probabilities)
    predictions = estimator.predict(X)
    return predictions, root_mean_squared_error(y, predictions)


def compare(title: str, estimator: Estimator, X: HostArray, y: HostArray, kernel_sets: list[KernelSet]) -> bool:
    """Print a line for each kernel set, and return whether all their models and predictions are equal."""
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
    metric = "test log loss" if isinstance(estimator, BoostingClassifier) else "test RMSE"
    print(f"\n{title}: {len(y_train):,} rows, {X.shape[1]} features, {estimator.n_estimators} trees")
    print(f"{'device':8}{'kernels':10}{metric:>14}{'rows a second':>16}  fingerprint")

    distinct_results = set()
    for kernel_set in kernel_sets:
        fitted, seconds = timed_fit(estimator, kernel_set, X_train, y_train)
        predictions, loss = evaluate(fitted, X_test, y_test)
        speed = len(y_train) / seconds
        print(f"{fitted.device_:8}{fitted.kernels_:10}{loss:14.5f}{speed:16,.0f}  {fitted.fingerprint_}", flush=True)
        distinct_results.add((fitted.fingerprint_, predictions.tobytes()))
    return len(distinct_results) == 1


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpuboost", description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="of the generated data (default: %(default)s)")
    parser.add_argument("--trees", type=int, default=50, help="of each model (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.rows < 2 or options.trees < 1:
        parser.error("--rows must be at least 2, and --trees at least 1")
    return options


def main(arguments: list[str] | None = None) -> int:
    """Run the comparison with these command-line arguments, or the process's own, and return the exit status."""
    options = parse_options(arguments)
    kernel_sets = available_kernel_sets()
    print("The first run on a machine compiles the kernels, which is not timed.")

    classifier = BoostingClassifier(n_estimators=options.trees, learning_rate=0.2, max_depth=6, verbose=False)
    X, y = load_breast_cancer(return_X_y=True)
    classifiers_agree = compare("Breast cancer (Wisconsin)", classifier, X, y, kernel_sets)

    regressor = BoostingRegressor(n_estimators=options.trees, learning_rate=0.2, max_depth=6, verbose=False)
    X, y = make_friedman1(options.rows, n_features=20, noise=1.0, random_state=0)
    regressors_agree = compare("Friedman's problem", regressor, X.astype(np.float32), y, kernel_sets)

    if classifiers_agree and regressors_agree:
        print("\nAll kernel sets agree, bit for bit.")
        return 0
    print("\nThe kernel sets DIFFER. Please report this.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
