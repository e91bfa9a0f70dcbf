"""Whatever users pass as features, checked and seen as one array or as columns."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_numpy_array, is_torch_array
from scipy.sparse import issparse

from gpuboost.array_types import Array
from gpuboost.data.columns import NUMBER, Column, from_numpy, from_objects, from_series
from gpuboost.kernels.arrays import cuda_index, device_of, from_dlpack

MAX_ROWS = 2_000_000_000  # row numbers and counts are int32, with room for rows drawn twice
MAX_COLUMNS = 1_000_000
HOST = np.empty(0)


@dataclass(frozen=True)
class Table:
    shape: tuple[int, int]
    names: list[Hashable] | None = None
    array: Array | None = None  # dense or sparse, of real numbers; or else:
    columns: Sequence[Column] = ()

    def column(self, index: int) -> Column:
        if self.array is None:
            return self.columns[index]
        if issparse(self.array):
            raise TypeError("A sparse matrix cannot have categorical columns: pass a data frame or a dense array.")
        return Column(NUMBER, self.array[:, index])

    @property
    def result_like(self) -> Array:
        """An array of the library and device that results belong in."""
        return HOST if self.array is None or issparse(self.array) else self.array

    @property
    def data_like(self) -> Array:
        """An array of the library and device that hold the data."""
        return next((each.values for each in self.columns if cuda_index(each.values) is not None), self.result_like)


def as_array(values: Any) -> Array | None:
    """Values that are an array of any library, ready to be read; else None."""
    if isinstance(values, np.ma.MaskedArray):
        missing: Any = np.nan if values.dtype.kind in "biuf" else None
        return np.where(values.mask, missing, values.data)
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if not is_array_api_obj(values) or isinstance(values, np.generic):
        return from_dlpack(values) if hasattr(values, "__dlpack__") and not hasattr(values, "__array__") else None
    values, xp = values.detach() if is_torch_array(values) else values, array_namespace(values)
    is_half = xp.isdtype(values.dtype, "real floating") and xp.finfo(values.dtype).bits < 32
    if not is_half:
        return values
    with device_of(values):
        return xp.astype(values, xp.float32)  # NumPy has no bfloat16.


def check_shape(shape: tuple[int, ...], name: str) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D array of rows by columns, but {name} has shape {shape}. Reshape your data: "
            "reshape(-1, 1) makes one feature, and reshape(1, -1) one row."
        )
    for length, what, limit in [(shape[0], "sample", MAX_ROWS), (shape[1], "feature", MAX_COLUMNS)]:
        if length == 0:
            raise ValueError(f"{name} has 0 {what}(s) (shape={shape}) while a minimum of 1 is required.")
        if length > limit:
            raise ValueError(f"{name} has {length:,} {what}s, and the limit is {limit:,}.")
    return shape[0], shape[1]


def read_array(array: Array, name: str) -> Table:
    if is_numpy_array(array) and array.dtype.names and array.ndim == 1:
        return read_mapping({field: array[field] for field in array.dtype.names}, name)
    shape = check_shape(tuple(array.shape), name)
    if is_numpy_array(array) or issparse(array):
        if array.dtype.kind in "biuf":
            return Table(shape, array=array)
        if not issparse(array):
            return Table(shape, columns=[from_numpy(index, array[:, index]) for index in range(shape[1])])
    elif array_namespace(array).isdtype(array.dtype, ("real floating", "integral", "bool")):
        return Table(shape, array=array)
    raise ValueError(f"Complex data not supported: {name} must hold real numbers, not {array.dtype}.")


def read_mapping(columns: Mapping[Hashable, Any], name: str) -> Table:
    """Either one row of scalars, or whole columns."""
    is_row = not any(hasattr(each, "__len__") and not isinstance(each, str | bytes) for each in columns.values())
    read = {key: read_column(key, [values] if is_row else values) for key, values in columns.items()}
    lengths = {key: column.values.shape[0] for key, column in read.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of {name} differ in length: {lengths}.")
    shape = check_shape((next(iter(lengths.values()), 1), len(read)), name)
    return Table(shape, list(read), columns=list(read.values()))


def read_column(key: Hashable, values: Any) -> Column:
    if isinstance(values, list | tuple | range):
        return from_objects(key, values)
    series, array = nw.from_native(values, series_only=True, pass_through=True), as_array(values)
    if isinstance(series, nw.Series):
        return from_series(series.alias(str(key)))
    array = np.asarray(values) if array is None else array
    if array.ndim != 1:
        raise ValueError(f"Column {key!r} must be a list of one value for each row, like the others.")
    return from_numpy(key, array) if is_numpy_array(array) else Column(NUMBER, array)


def read_records(rows: Sequence[Mapping[Hashable, Any]], name: str) -> Table:
    for number, row in enumerate(rows):
        odd = row.keys() ^ rows[0].keys() if isinstance(row, Mapping) else rows[0].keys()
        if odd:
            raise ValueError(
                f"Rows 0 and {number} of {name} differ in the columns {sorted(map(str, odd))}. "
                "Give None for a missing value."
            )
    return read_mapping({key: [row[key] for row in rows] for key in rows[0]}, name)


def read_frame(frame: Any, name: str) -> Table:
    shape = check_shape(frame.shape, name)
    return Table(shape, list(frame.columns), columns=[from_series(series) for series in frame.iter_columns()])


def read_table(features: Any, name: str) -> Table:
    if issparse(features):  # first, since one of its formats is a dict
        return read_array(features, name)
    if isinstance(features, Mapping):
        return read_mapping(features, name)
    if isinstance(features, list | tuple):
        if features and isinstance(features[0], Mapping):
            return read_records(features, name)
        return read_array(read_rows(features, name), name)
    array = as_array(features)
    if array is not None:
        return read_array(array, name)
    frame = nw.from_native(features, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame: collect or compute it first.")
    return read_frame(frame, name) if isinstance(frame, nw.DataFrame) else read_array(np.asarray(features), name)


def read_rows(rows: Sequence[Any], name: str) -> Array:
    try:
        array = np.asarray(rows)
    except ValueError as error:
        lengths = Counter(len(row) if hasattr(row, "__len__") else 1 for row in rows)
        raise ValueError(f"The rows of {name} differ in length: {sorted(lengths)}.") from error
    return np.asarray(rows, object) if array.dtype.kind in "US" else array  # NumPy turns numbers beside text to text
