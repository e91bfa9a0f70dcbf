"""Noting in a fit's record what its estimator asked for, since the estimator's parameters may change afterwards."""

from collections.abc import Collection
from dataclasses import fields, replace

from gpuboost.engine.result import AUTOMATIC, DEFAULT, GIVEN, SEARCHED, FitRecord, FitResult
from gpuboost.estimators.parameters import EnsembleParameters
from gpuboost.estimators.saving import from_json, to_json


def origin_of(value: object, default: object) -> str:
    if isinstance(value, str) and value == "auto":
        return AUTOMATIC
    is_plain = value is None or isinstance(value, str | int | float)  # An array has no plain `==`.
    return DEFAULT if is_plain and value == default else GIVEN


def record_of(result: FitResult, estimator: EnsembleParameters, searched: Collection[str] = ()) -> FitRecord:
    """The result's record with the estimator's part. `searched` are the parameters that its candidates vary."""
    defaults = {field.name: field.default for field in fields(estimator)}
    names = [name for name in result.parameters if name in defaults]
    origins = {name: origin_of(getattr(estimator, name), defaults[name]) for name in names}
    origins |= dict.fromkeys(searched, SEARCHED)
    class_weight = from_json(to_json(getattr(estimator, "class_weight", None)))  # It is a copy, as a file holds it.
    return (result.record or FitRecord())._replace(origins=origins, class_weight=class_weight)


def recorded(result: FitResult, estimator: EnsembleParameters, searched: Collection[str] = ()) -> FitResult:
    return replace(result, record=record_of(result, estimator, searched))
