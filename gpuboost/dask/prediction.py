"""Predicting for a Dask collection. Each partition goes through the fitted estimator's own method."""

from functools import partial
from typing import Any, TypeAlias

import dask.array
import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.dask.partitions import DaskCollection, check_collection, is_array
from gpuboost.data.batches import has_no_rows
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.rules import one_of
from gpuboost.estimators.search import BaseSearch
from gpuboost.kernels.arrays import to_host

AnyEstimator: TypeAlias = BaseBoosting | BaseSearch[Any]

METHODS = ("predict", "predict_proba", "decision_function", "apply", "shap_values")


def predict_partition(
    features: Any, offset: Any, estimator: AnyEstimator, method: str, empty_result: HostArray
) -> HostArray:
    if has_no_rows(features):  # Estimators refuse these.
        return empty_result
    function = getattr(estimator, method)
    if offset is None:  # Not every method takes one.
        return to_host(function(features))
    return to_host(function(features, offset=offset))


def predict(
    estimator: AnyEstimator, X: DaskCollection, *, method: str = "predict", offset: "DaskCollection | None" = None
) -> dask.array.Array:
    """Apply a fitted estimator to each partition of a Dask collection.

    Parameters
    ----------
    estimator : fitted gpuboost estimator
        It may have been fitted locally or on a cluster.
    X : Dask array or data frame of shape (n_rows, n_columns)
        The features, with the columns of the fit. Partitions may be empty.
    method : {"predict", "predict_proba", "decision_function", "apply", "shap_values"}, default="predict"
        The estimator's method to apply.
    offset : Dask array or series of shape (n_rows,), optional
        Added to each row's raw score, if the method takes an offset. With a data frame it must be partitioned alike.

    Returns
    -------
    dask.array.Array
        What the method would give for all rows, in NumPy blocks. Nothing is computed until it is asked for. If `X` is
        a data frame, the lengths of the blocks are unknown.
    """
    one_of(*METHODS).check("method", method)
    check_collection(X, "X")

    # Dask needs the result's type and further axes in advance. A row of missing values suits any model's columns.
    missing_row = np.full((1, estimator.n_features_in_), np.nan)
    offset_column = estimator.model_.schema.offset_column
    if offset_column is not None:  # Only this one cannot be missing.
        missing_row[0, offset_column] = 0
    empty_result = getattr(estimator, method)(missing_row)[:0]
    function = partial(predict_partition, estimator=estimator, method=method, empty_result=empty_result)
    if is_array(X):
        return map_row_blocks(function, X, offset, empty_result)
    return X.map_partitions(function, offset, meta=empty_result, enforce_metadata=False)


def map_row_blocks(
    function: partial[HostArray], features: dask.array.Array, offset: "DaskCollection | None", empty_result: HostArray
) -> dask.array.Array:
    """Call `function(features, offset)` on each block of whole rows of an array.

    Dask names axes by letters: "i" is the rows, "j" the columns, and "k" and "l" are any further axes of the result.
    The result has no "j", so Dask joins the blocks along it before each call.
    """
    result_axes = "ikl"[: empty_result.ndim]
    new_axes = dict(zip(result_axes[1:], empty_result.shape[1:], strict=True))
    offset_axes = None  # Dask passes an argument without axes as it is.
    if offset is not None:
        offset = dask.array.asarray(offset)
        offset_axes = "i"
    return dask.array.blockwise(
        function,
        result_axes,
        features,
        "ij",
        offset,
        offset_axes,
        new_axes=new_axes,
        concatenate=True,
        meta=empty_result,
    )
