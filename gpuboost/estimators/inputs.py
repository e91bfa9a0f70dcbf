"""Checks on targets and weights, and the choice of held-out rows."""

import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.exceptions import DataConversionWarning

from gpuboost.array_types import HostArray
from gpuboost.data.tables import as_array
from gpuboost.exact.hashing import HOLD_OUT, combine, derive_key
from gpuboost.kernels.arrays import to_host


def as_host_array(values: Any) -> HostArray:
    array, wrapped = as_array(values), nw.from_native(values, allow_series=True, pass_through=True)
    if array is not None:
        return to_host(array)
    if isinstance(wrapped, nw.Series | nw.DataFrame):
        return wrapped.to_numpy()
    array = np.asarray(values)
    is_mixed = array.dtype.kind == "U" and array.ndim == 1 and not all(isinstance(each, str) for each in values)
    return np.asarray(values, object) if is_mixed else array  # NumPy turns NaN beside text into "nan"


def as_column(values: Any, name: str, n_rows: int, may_be_matrix: bool = False) -> HostArray:
    column = as_host_array(values)
    if column.ndim == 2 and column.shape[1] == 1 and name.startswith(("y", "time")):
        message = "A column-vector y was passed when a 1d array was expected. Please change its shape to (n_samples,)."
        warnings.warn(message, DataConversionWarning, stacklevel=5)
        column = column[:, 0]
    if column.ndim != 1 and not (may_be_matrix and column.ndim == 2 and column.shape[1] > 0):
        raise ValueError(f"{name} should be a 1d array, with one value for each row, but it has shape {column.shape}.")
    if len(column) != n_rows:
        raise ValueError(f"{name} has {len(column)} values for {n_rows} rows: inconsistent numbers of samples.")
    return column


def as_finite_floats(column: HostArray, name: str) -> HostArray:
    if column.dtype.kind in "cmM":
        raise ValueError(f"Complex data not supported, nor dates and durations: {name} has type {column.dtype}.")
    try:
        floats = column if column.dtype == np.float32 else column.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, none of them missing: {error}") from error
    if not np.isfinite(floats).all():
        row = np.argwhere(~np.isfinite(floats))[0, 0]
        raise ValueError(f"{name} must be finite, without NaN or infinity, but row {row} is {floats[row]}.")
    return floats


def check_weights(values: Any, name: str, n_rows: int) -> HostArray | None:
    if values is None:
        return None
    weight = as_finite_floats(as_column(values, name, n_rows), name).astype(np.float64, copy=False)
    if weight.min() < 0:
        raise ValueError(f"{name} must not be negative, but row {weight.argmin()} is {weight.min()}.")
    return weight


def check_offset(values: Any, name: str, n_rows: int) -> HostArray | None:
    return None if values is None else as_finite_floats(as_column(values, name, n_rows), name).astype(np.float64)


def stratified_order(target: HostArray, seed: int) -> HostArray:
    """The rows by target, ties by hash. Evenly spaced ones make a stratified sample."""
    return np.lexsort((combine(derive_key(seed, HOLD_OUT, 0), np.arange(len(target))), np.atleast_2d(target.T)[0]))


def hold_out(target: HostArray, fraction: float, seed: int, keep_each_value: bool) -> HostArray:
    """Mark the rows to hold out."""
    order = stratified_order(target, seed)
    n_held = max(round(fraction * len(target)), 1)
    is_held = np.zeros(len(target), bool)
    is_held[order[(2 * np.arange(n_held) + 1) * len(target) // (2 * n_held)]] = True
    if keep_each_value:
        values, firsts = np.unique(target, return_index=True)
        is_held[firsts[~np.isin(values, target[~is_held])]] = False
    if is_held.all() or not is_held.any():
        raise ValueError(f"early_stopping=True cannot hold out {fraction:.0%} of {len(target)} samples: too few rows.")
    return is_held
