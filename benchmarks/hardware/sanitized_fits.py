"""The program that compute-sanitizer runs: small fits that between them launch every CUDA kernel."""

from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple
from unittest import mock

import cupy
import numpy as np
from scipy.sparse import csr_array
from sklearn.base import clone

from benchmarks.hardware import fits, sanitizer
from benchmarks.hardware.recorder import Recorder
from benchmarks.shards import fit_on_threads
from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival, ForestRegressor
from gpuboost.estimators import defaults
from gpuboost.kernels.cuda import launch
from gpuboost.kernels.cuda.declarations import SPAN_PLACES
from gpuboost.kernels.cuda.hazards import MOST_EVENTS_FOR_ONE_BLOCK

FIT_SECONDS = 12
SHAP_ROWS = 20
N_RARE_COLUMNS = 60
RARE_SHARE = 0.03


class Case(NamedTuple):
    name: str
    model: Any
    features: np.ndarray | csr_array
    target: np.ndarray
    fit_options: dict[str, Any]
    is_sharded: bool = False


def add_rare_columns(features: np.ndarray, random: np.random.Generator) -> csr_array:
    """The new columns are nearly all zeros, and so become sparse features."""
    shape = (len(features), N_RARE_COLUMNS)
    rare_columns = np.where(random.random(shape) < RARE_SHARE, random.normal(size=shape), 0)
    return csr_array(np.column_stack([features, rare_columns]).astype(features.dtype))


def list_cases(tiny: bool) -> Iterator[Case]:
    # Neither size is a multiple of a warp, so that the kernels' last, partial blocks and tiles are checked.
    n_rows = 101 if tiny else 1501
    n_features = 5 if tiny else 37
    size = {"n_estimators": 1, "max_depth": 2} if tiny else {"n_estimators": 2, "max_depth": 4}

    random = np.random.default_rng(0)
    features = random.normal(size=(n_rows, n_features)).astype(np.float32)
    features[:, 1] = random.integers(0, 9, n_rows)
    target = features[:, 0] + features[:, 1] % 3 + random.normal(size=n_rows)
    grades = np.digitize(target, [0, 2])
    features[random.random(features.shape) < 0.05] = np.nan

    sampling = {"subsample": 0.7, "bootstrap": True, "max_features_per_tree": 0.9}
    model = BoostingClassifier(**size, **sampling, categorical_features=[1], max_leaf_nodes=7)
    yield Case("three classes, categories, sampling, best first", model, features, grades, {})
    constraints = {"interaction_cst": [[0, 1], [2, 3, 4]], "max_features": 0.6}
    model = BoostingRegressor(**size, **constraints, loss="huber", max_bins=31)
    weights = {"sample_weight": 1.0 + grades}
    by_column = np.asfortranarray(features)
    yield Case("Huber, which refits its leaves, with weights and constraints", model, by_column, target, weights)
    model = BoostingRegressor(learning_rate=0.3, max_depth=1, max_bins=31, min_samples_leaf=2)
    yield Case("the folds of a trial, on sparse input", model, add_rare_columns(features, random), target, {})
    # With fewer bins than values, even the tiny table's columns are sorted to find their edges.
    model = BoostingRanker(**size, max_bins=7, metrics=["ndcg@10", "map"])
    yield Case("ranking", model, features, grades, {"qid": np.arange(n_rows) // 25})
    # Sorts and running sums take further kernels once the rows fill more than one block.
    n_long_rows = 2 * max(SPAN_PLACES, MOST_EVENTS_FOR_ONE_BLOCK) + n_rows
    long_features = random.normal(size=(n_long_rows, 2)).astype(np.float32)
    long_grades = np.digitize(long_features[:, 0] + random.normal(size=n_long_rows), [-1, 1])
    model = BoostingClassifier(**size, metrics=["auc", "average_precision", "f1"])
    yield Case("AUC, average precision and F1 of three classes", model, long_features, long_grades, {})
    model = BoostingSurvival(**size, metrics=["loss", "concordance"])
    yield Case("survival with ties", model, long_features, 1.0 + long_grades, {})
    model = BoostingRegressor(**size, loss="huber", max_bins=31)
    yield Case("Huber on two workers", model, features, target, {}, is_sharded=True)
    model = ForestRegressor(n_estimators=3, max_depth=size["max_depth"] + 1, max_features=2, max_bins=31)
    yield Case("a forest, side by side", model, features, target, {})
    if not tiny:
        model = BoostingRegressor(**size, subsample=1.0, monotonic_cst={0: 1})
        yield Case("squared error, monotone, float64", model, features.astype(np.float64), target, {})


def run_case(case: Case, kernel_set: dict[str, str]) -> list[Any]:
    model = clone(case.model).set_params(**kernel_set, verbose=False)
    if case.is_sharded:
        batches = list(zip(np.array_split(case.features, 2), np.array_split(case.target, 2), strict=True))
        model, _ = fit_on_threads(model, batches, [], owners=[0, 1], workers=[kernel_set, kernel_set])
    else:
        model.fit(case.features, case.target, **case.fit_options)
    features = case.features.toarray() if isinstance(case.features, csr_array) else case.features
    if kernel_set["device"] == "cuda":
        features = cupy.asarray(features)
    shap_values = cupy.asnumpy(model.shap_values(features[:SHAP_ROWS]))
    interactions = cupy.asnumpy(model.shap_interaction_values(features[:SHAP_ROWS]))
    return [fits.digests_of(model, fits.predict(model, features)), shap_values.tobytes(), interactions.tobytes()]


def declared_kernels() -> set[str]:
    names = set()
    for path in files("gpuboost.kernels.cuda").iterdir():
        if path.name.endswith(".cu"):
            declarations = launch.DECLARATION.findall(path.read_text(encoding="utf-8"))
            names.update(name for name, _parameters in declarations)
    return names


def main() -> None:
    recorder = Recorder.from_environment()
    # In a pool, an access beyond one array lands in another. Without one, memcheck knows each array's bounds.
    cupy.cuda.set_allocator(None)
    launched = set()
    real_launch = launch.Kernel.launch

    def noting_launch(kernel: launch.Kernel, *arguments: Any, **options: Any) -> None:
        launched.add(kernel.name)
        real_launch(kernel, *arguments, **options)

    short_trials = mock.patch.object(defaults, "MOST_CHOSEN_ROUNDS", 1)
    with fits.always_on_the_gpu(), short_trials, mock.patch.object(launch.Kernel, "launch", noting_launch):
        for position, case in enumerate(list_cases(recorder.tiny)):
            if position > 0 and recorder.seconds_left() < FIT_SECONDS:
                print(sanitizer.CUT_SHORT)
                return
            print(f"Fitting: {case.name}")
            if run_case(case, fits.CUDA_TUNED) != run_case(case, fits.CPU_PORTABLE):
                raise SystemExit("The results differ from the CPU's.")

    if missed := declared_kernels() - launched:
        raise SystemExit(f"No fit launched {', '.join(sorted(missed))}. Add a case that does.")
    print(sanitizer.COMPLETE)


if __name__ == "__main__":
    main()
