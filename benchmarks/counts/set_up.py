"""What a fit sends to the card and how often it waits for it before its first round, and the same for prediction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import gpuboost
from benchmarks.counts import Count, counting
from benchmarks.hardware.fits import always_on_the_gpu
from benchmarks.workloads import WORKLOADS, generate
from tests.standin import api, machine

SCALED_ROWS = {"tall": 400_000, "wide": 10_000, "big": 100_000}
ROWS_OF_FORMS = 20_000
MOST_UPLOADED = 1.1  # times the input's bytes
MOST_WAITS = 20

FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "float64": lambda features: features.astype(np.float64),
    "column-major": np.asfortranarray,
    "int16": lambda features: (features * 1000).astype(np.int16),
    "a frame of mixed types": lambda features: pd.DataFrame(features).astype({0: "float64", 3: "bool", 5: "int8"}),
}


class SetUpDone(BaseException):
    """The fit has come to its rounds."""


@contextmanager
def until_call(driver_function: Callable[..., Any]) -> Iterator[None]:
    """End a fit when it calls this. The self-check of a process's first fit would call it too, so warm up before."""
    call_alone = machine.call_alone

    def call_or_stop(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if function is driver_function:
            raise SetUpDone
        return call_alone(function, *arguments, **options)

    with mock.patch.object(machine, "call_alone", call_or_stop), suppress(SetUpDone):
        yield


def make_estimator(workload_name: str, **parameters: Any) -> Any:
    workload = WORKLOADS[workload_name]
    kind = gpuboost.BoostingClassifier if workload.classes else gpuboost.BoostingRegressor
    plain = {"n_estimators": workload.trees, "max_depth": workload.depth, "subsample": 1.0, "max_features": 1.0}
    return kind(device="cuda", **plain | parameters)


def warm_up(workload_name: str) -> None:
    """Check and compile the kernels."""
    make_estimator(workload_name, n_estimators=1, max_depth=1).fit(*generate(WORKLOADS[workload_name], 300))


def bytes_of(*inputs: Any) -> int:
    """Those of arrays, frames and sparse matrices."""
    total = 0
    for each in inputs:
        if isinstance(each, pd.DataFrame):
            total += int(each.memory_usage(index=False).sum())
        elif isinstance(each, np.ndarray):
            total += each.nbytes
        else:
            total += bytes_of(each.data, each.indices, each.indptr)
    return total


def count_set_up(estimator: Any, features: Any, target: np.ndarray, **validation: Any) -> tuple[float, int]:
    """The bytes that are uploaded, over those of the input, and the waits."""
    with counting() as counts, until_call(api.graphLaunch):
        estimator.fit(features, target, **validation)
    return counts["bytes_to_device"] / bytes_of(features, target, *validation.values()), counts["waits"]


def describe_set_up(title: str, uploaded: float, n_waits: int) -> Iterator[Count]:
    yield Count(f"Set-up of {title}: bytes uploaded over the input's", uploaded, f"at most {MOST_UPLOADED}")
    yield Count(f"Set-up of {title}: waits for the device", n_waits, f"at most {MOST_WAITS}")


def count_inputs() -> Iterator[Count]:
    """The most over the forms of input, and over the ways to validate."""
    features, target = generate(WORKLOADS["big"], ROWS_OF_FORMS)
    found = [count_set_up(make_estimator("big"), convert(features), target) for convert in FORMS.values()]
    validation = {"X_val": features[::4].copy(), "y_val": target[::4].copy()}
    found.append(count_set_up(make_estimator("big"), features, target, **validation))
    found.append(count_set_up(make_estimator("big", early_stopping=True), features, target))
    title = f"`big` at {ROWS_OF_FORMS:,} rows, in the worst of {len(found)} forms"
    yield from describe_set_up(title, *map(max, zip(*found, strict=True)))

    default = gpuboost.BoostingRegressor(device="cuda")
    yield from describe_set_up("the same as a default fit, with its trial", *count_set_up(default, features, target))
    search = gpuboost.BoostingRegressorCV(device="cuda", param_grid={}, n_estimators=1, max_depth=1)
    with counting() as counts:
        search.fit(features, target)
    uploaded = counts["bytes_to_device"] / bytes_of(features, target)
    yield Count("The same in a whole search with five folds: bytes uploaded over the input's", uploaded)

    warm_up("text")
    features, target = generate(WORKLOADS["text"], ROWS_OF_FORMS)
    yield from describe_set_up(
        f"`text` at {ROWS_OF_FORMS:,} rows", *count_set_up(make_estimator("text"), features, target)
    )


def count_explaining() -> Iterator[Count]:
    features, target = generate(WORKLOADS["wide"], SCALED_ROWS["wide"])
    model = make_estimator("wide", n_estimators=2, max_depth=10, min_samples_leaf=1)
    model.set_params(device="cpu").fit(features[:300], target[:300]).set_params(device="cuda")
    for method, kernel in ((model.decision_function, "add_trees"), (model.shap_values, "add_credits")):
        n_before = machine.launched[kernel]
        with counting() as counts, always_on_the_gpu():
            method(features)
        title = f"`{method.__name__}` for `wide` at {len(features):,} rows"
        yield Count(f"{title}: bytes uploaded over the input's", counts["bytes_to_device"] / features.nbytes, "once")
        yield Count(f"{title}: launches of its kernel", machine.launched[kernel] - n_before)


def count() -> Iterator[Count]:
    for name, n_rows in SCALED_ROWS.items():
        warm_up(name)
        features, target = generate(WORKLOADS[name], n_rows)
        yield from describe_set_up(
            f"`{name}` at {n_rows:,} rows", *count_set_up(make_estimator(name), features, target)
        )
    yield from count_inputs()
    yield from count_explaining()
