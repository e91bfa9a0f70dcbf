"""Predicting for a Dask collection. Each partition goes through the fitted estimator's own method."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import dask.array
import numpy as np
from dask.delayed import Delayed

from gpuboost.array_types import HostArray
from gpuboost.dask.partitions import DaskCollection, check_collection, has_known_length, is_array, row_partitions
from gpuboost.data.batches import has_no_rows
from gpuboost.estimators.base import BaseEnsemble
from gpuboost.estimators.rules import one_of
from gpuboost.estimators.search import BaseSearch
from gpuboost.kernels.arrays import to_host

AnyEstimator: TypeAlias = BaseEnsemble | BaseSearch[Any]

METHODS = (
    "predict",
    "predict_interval",
    "predict_proba",
    "decision_function",
    "apply",
    "shap_values",
    "shap_interaction_values",
)


def as_one_array(result: Any) -> HostArray:
    """The means and the standard deviations travel as the two columns of one block."""
    return np.column_stack(list(map(to_host, result))) if isinstance(result, tuple) else to_host(result)


def predict_partition(
    features: Any, offset: Any, estimator: AnyEstimator, method: str, options: dict[str, Any], empty_result: HostArray
) -> HostArray:
    if has_no_rows(features):  # An empty partition may lack its columns.
        return empty_result
    function = partial(getattr(estimator, method), **options)
    if offset is None:  # Not every method takes one.
        return as_one_array(function(features))
    return as_one_array(function(features, offset=offset))


def predict(
    estimator: AnyEstimator,
    X: DaskCollection,
    *,
    method: str = "predict",
    offset: "DaskCollection | None" = None,
    coverage: float | None = None,
    return_std: bool = False,
) -> Any:
    """Apply a fitted estimator to each partition of a Dask collection.

    Parameters
    ----------
    estimator : fitted gpuboost estimator
        It may have been fitted locally or on a cluster.
    X : Dask array or data frame of shape (n_rows, n_columns)
        The features, with the columns of the fit. Partitions may be empty.
    method : str, default="predict"
        The estimator's method to apply: "predict", "predict_interval", "predict_proba", "decision_function", "apply",
        "shap_values" or "shap_interaction_values".
    offset : Dask array or series of shape (n_rows,), optional
        Added to each row's raw score, if the method takes an offset. With a data frame it must be partitioned alike.
    coverage : float, optional
        That of "predict_interval".
    return_std : bool, default=False
        That of a regressor's "predict".

    Returns
    -------
    dask.array.Array, or with `return_std` a pair of them
        What the method would give for all rows, in NumPy blocks. Nothing is computed until it is asked for. If `X` is
        a data frame, the lengths of the blocks are unknown.
    """
    one_of(*METHODS).check("method", method)
    check_collection(X, "X")
    options = {} if coverage is None else {"coverage": coverage}
    if options and method != "predict_interval":
        raise ValueError(f"coverage needs method='predict_interval', not {method!r}.")
    if return_std:
        if method != "predict":
            raise ValueError(f"return_std needs method='predict', not {method!r}.")
        options = {"return_std": return_std}

    # Dask needs the result's type and further axes in advance. A row of missing values suits any model's columns.
    missing_row = np.full((1, estimator.n_features_in_), np.nan)
    offset_column = estimator.model_.schema.offset_column
    if offset_column is not None:  # Only this one cannot be missing.
        missing_row[0, offset_column] = 0
    empty_result = as_one_array(getattr(estimator, method)(missing_row, **options))[:0]

    # The graph holds the estimator once, and as it is now, whatever becomes of it before the result is computed.
    in_graph = dask.delayed(copy.copy(estimator), traverse=False, pure=False)
    feature_blocks, offset_blocks = pair_partitions(X, offset)
    lengths = X.chunks[0] if is_array(X) else [np.nan] * len(feature_blocks)
    blocks = []
    for features, offsets, length in zip(feature_blocks, offset_blocks, lengths, strict=True):
        block = dask.delayed(predict_partition, pure=False)(features, offsets, in_graph, method, options, empty_result)
        blocks.append(dask.array.from_delayed(block, (length, *empty_result.shape[1:]), meta=empty_result))
    result = dask.array.concatenate(blocks)
    return (result[:, 0], result[:, 1]) if return_std else result


def pair_partitions(
    features: DaskCollection, offset: "DaskCollection | None"
) -> tuple[Sequence[Delayed], Sequence[Delayed | None]]:
    """The partitions of the features, and for each its offsets or None."""
    if offset is not None and has_known_length(features):
        offset = dask.array.asarray(offset)
    partitions = row_partitions({"X": features, "offset": offset})
    if offset is None:
        return partitions["X"], [None] * len(partitions["X"])
    if len(partitions["offset"]) != len(partitions["X"]):
        raise ValueError(
            f"offset has {len(partitions['offset'])} partitions and X has {len(partitions['X'])}, whose lengths are "
            "not known yet. Take both from one data frame, or fit with offset_column."
        )
    return partitions["X"], partitions["offset"]
