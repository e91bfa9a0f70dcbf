"""The step that fits real data on all four kernel sets, and compares fingerprints and predictions."""

from typing import Any

import cupy

from benchmarks.hardware import fits, real_data
from benchmarks.hardware.real_data import DataSet
from benchmarks.hardware.recorder import Outcome, Recorder, Result
from gpuboost import BoostingClassifier, BoostingRegressor

# The first set is the definition. The last spends longest on compiling, so it is the one that time may cut short.
KERNEL_SETS = [fits.CPU_PORTABLE, fits.CUDA_TUNED, fits.CPU_TUNED, fits.CUDA_PORTABLE]
SETTINGS = {"n_estimators": 10}
TINY_SETTINGS = {"n_estimators": 1, "max_depth": 2}
TINY_ROWS = 150
TINY_DATA_SETS = ["titanic", "diabetes"]
FIT_SECONDS = 8


def run(recorder: Recorder) -> None:
    data_sets = load_data_sets(recorder)
    settings = TINY_SETTINGS if recorder.tiny else SETTINGS
    expected: dict[str, fits.Digests] = {}
    with fits.always_on_the_gpu():
        for kernel_set in KERNEL_SETS:
            label = "{device}/{kernels}".format(**kernel_set)
            for name, data in data_sets.items():
                if not recorder.has_time_for(label, FIT_SECONDS, table=name):
                    continue
                with recorder.attempt(label, table=name) as result:
                    found = fit_and_predict(data, settings | kernel_set, result)
                    expected.setdefault(name, found)
                    fits.compare(result, found, expected[name])


def load_data_sets(recorder: Recorder) -> dict[str, DataSet]:
    names = TINY_DATA_SETS if recorder.tiny else real_data.LOADERS
    data_sets = {}
    for name in names:
        try:
            data = real_data.LOADERS[name]()
        except real_data.NotInstalledError as error:
            recorder.record(Result("every kernel set", name, Outcome.SKIPPED, note=str(error)))
            continue
        data_sets[name] = data.thinned(TINY_ROWS) if recorder.tiny else data
    return data_sets


def fit_and_predict(data: DataSet, settings: dict[str, Any], result: Result) -> fits.Digests:
    estimator = BoostingClassifier if data.has_classes else BoostingRegressor
    model = estimator(**settings, verbose=False)
    seconds = fits.timed_fit(model, data.features, data.target)
    result.values["Ran on"] = f"{model.device_}, {model.kernels_}"
    result.values["Fit with compiling, s"] = seconds
    if not model.device_.startswith(settings["device"]):
        result.fail("The fit ran on another device.")

    # The portable kernels predict wherever their input is.
    features = data.features
    if settings["device"] == "cuda" and not isinstance(features, dict):
        features = cupy.asarray(features)
    return fits.digests_of(model, fits.predict(model, features))
