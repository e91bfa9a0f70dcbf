"""`predict_interval`, for any estimator whose model is calibrated."""

import warnings
from functools import partial
from numbers import Real
from typing import Any

from gpuboost.array_types import Array
from gpuboost.estimators.base import BaseEnsemble
from gpuboost.estimators.rules import Rule

COVERAGE = Rule("a number between 0 and 1", lambda value: isinstance(value, Real) and 0 < float(value) < 1)


def predict_interval(estimator: BaseEnsemble, features: Any, coverage: float, offset: Any, remedy: str) -> Array:
    """`remedy` tells the user how this kind of estimator gets held-out predictions."""
    model = estimator.model_
    COVERAGE.check("coverage", coverage)
    if model.calibration is None or not model.is_calibrated:
        raise ValueError(f"predict_interval needs held-out predictions, and this model has none. {remedy}")
    highest = model.calibration.highest_coverage
    if coverage > highest:
        warnings.warn(
            f"The held-out rows are too few for a coverage of {coverage}, so the intervals are unbounded. "
            f"They can bound one of up to {highest:.6g}.",
            UserWarning,
            stacklevel=4,  # past the method, and the wrapper that explains wrong names
        )
    return estimator._predict(features, partial(model.intervals, coverage=float(coverage)), offset)
