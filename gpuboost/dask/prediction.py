"""Prediction, a partition at a time."""

from functools import partial
from typing import Any

import dask.array
import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.dask.partitions import check_collection
from gpuboost.data.batches import has_no_rows
from gpuboost.estimators.rules import one_of
from gpuboost.kernels.arrays import to_host

METHODS = ("predict", "predict_proba", "decision_function", "apply", "shap_values")


def predict_part(features: Any, offset: Any, estimator: Any, method: str, nothing: HostArray) -> HostArray:
    if has_no_rows(features):
        return nothing
    return to_host(getattr(estimator, method)(features, **{} if offset is None else {"offset": offset}))


def predict(estimator: Any, X: Any, *, method: str = "predict", offset: Any = None) -> Any:
    """A lazy Dask array of a fitted estimator's `method` on each partition of `X`, with NumPy blocks."""
    one_of(*METHODS).check("method", method)
    check_collection(X, "X")
    nothing = getattr(estimator, method)(np.full((1, estimator.n_features_in_), np.nan))[:0]
    function = partial(predict_part, estimator=estimator, method=method, nothing=nothing)
    if hasattr(X, "map_partitions"):
        return X.map_partitions(function, offset, meta=nothing, enforce_metadata=False)
    axes = "ikl"[: nothing.ndim]
    offsets = (None, None) if offset is None else (dask.array.asarray(offset), "i")
    new_axes = dict(zip(axes[1:], nothing.shape[1:], strict=True))
    return dask.array.blockwise(function, axes, X, "ij", *offsets, new_axes=new_axes, concatenate=True, meta=nothing)
