"""Reading the arguments that have a value for each row, such as targets and weights, into NumPy arrays."""

import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning

from gpuboost.array_types import HostArray
from gpuboost.data.columns import WIDE_INTEGERS
from gpuboost.data.integers import exact_array, may_be_rounded
from gpuboost.data.tables import as_array, in_usual_container
from gpuboost.kernels.arrays import to_host

TARGET_NAMES = ("y", "time")  # and the same with a suffix, for validation data


def as_host_array(values: Any) -> HostArray:
    """An array of any library, a series, a frame, a sparse matrix or a list."""
    if issparse(values):
        return values.toarray()
    array = as_array(values)
    if array is not None:
        return to_host(array)
    wrapped = nw.from_native(in_usual_container(values), allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return series_as_array(wrapped)
    if isinstance(wrapped, nw.DataFrame):
        return series_as_array(wrapped[:, 0])[:, None] if wrapped.shape[1] == 1 else wrapped.to_numpy()
    array = exact_array(values)
    became_text = array.dtype.kind == "U" and array.ndim == 1
    if became_text and not all(isinstance(value, str) for value in values):
        return np.asarray(values, object)  # NumPy has turned NaN beside text into "nan".
    return array


def series_as_array(series: nw.Series[Any]) -> HostArray:
    """Its values, which are Python objects if no NumPy type holds them all exactly."""
    if series.dtype not in WIDE_INTEGERS:
        array = series.to_numpy()
        if series.dtype.is_float() or not may_be_rounded(array):
            return array
    return np.array(series.to_list(), object)


def as_column(values: Any, name: str, n_rows: int, may_be_matrix: bool = False) -> HostArray:
    """The argument `name` as [row], or with `may_be_matrix` perhaps as [row, column]."""
    column = as_host_array(values)
    is_column_vector = column.ndim == 2 and column.shape[1] == 1
    if is_column_vector and name.startswith(TARGET_NAMES):
        message = "A column-vector y was passed when a 1d array was expected. Please change its shape to (n_samples,)."
        warnings.warn(message, DataConversionWarning, stacklevel=5)
        column = column[:, 0]
    is_allowed_matrix = may_be_matrix and column.ndim == 2 and column.shape[1] > 0
    if column.ndim != 1 and not is_allowed_matrix:
        raise ValueError(f"{name} should be a 1d array, with one value for each row, but it has shape {column.shape}.")
    if len(column) != n_rows:
        raise ValueError(f"{name} has {len(column)} values for {n_rows} rows: inconsistent numbers of samples.")
    return column


def refuse_unreal(values: HostArray, name: str) -> None:
    if values.dtype.kind in "cmM":
        raise ValueError(f"Complex data not supported, nor dates and durations: {name} has type {values.dtype}.")


def as_finite_floats(column: HostArray, name: str) -> HostArray:
    """The values as float64, unless they are float32 already."""
    refuse_unreal(column, name)
    try:
        floats = column if column.dtype == np.float32 else column.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, none of them missing: {error}") from error
    if not np.isfinite(floats).all():
        row = np.argwhere(~np.isfinite(floats))[0, 0]
        raise ValueError(f"{name} must be finite, without NaN or infinity, but row {row} is {floats[row]}.")
    return floats


def as_float_column(values: Any, name: str, n_rows: int) -> HostArray:
    return as_finite_floats(as_column(values, name, n_rows), name)


def check_weights(values: Any, name: str, n_rows: int) -> HostArray | None:
    if values is None:
        return None
    weight = as_float_column(values, name, n_rows).astype(np.float64, copy=False)
    if weight.min() < 0:
        raise ValueError(f"{name} must not be negative, but row {weight.argmin()} is {weight.min()}.")
    return weight


def check_offset(values: Any, name: str, n_rows: int) -> HostArray | None:
    if values is None:
        return None
    return as_float_column(values, name, n_rows).astype(np.float64)
