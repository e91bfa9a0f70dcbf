"""Reading a target that has a column for each output. NaN stands for an entry that is missing."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse

from gpuboost.array_types import HostArray
from gpuboost.data.checks import as_column, refuse_unreal
from gpuboost.data.tables import in_usual_container

MAX_OUTPUTS = 10_000


def refuse_too_many(n_outputs: int) -> None:
    if n_outputs > MAX_OUTPUTS:
        raise ValueError(f"The model would have {n_outputs:,} outputs, and the limit is {MAX_OUTPUTS:,}.")


def as_target(values: Any, name: str, n_rows: int) -> HostArray:
    """The argument `name` as [row], of any type, or if it has several columns as floats of [row, column]."""
    if issparse(values) and values.ndim == 2:
        refuse_too_many(values.shape[1])  # It may not fit in memory once it is dense.
    target = as_column(without_repeated_names(values), name, n_rows, may_be_matrix=True)
    if target.ndim == 1:
        return target
    refuse_too_many(target.shape[1])
    return as_floats_with_gaps(target, name)


def without_repeated_names(values: Any) -> Any:
    """A pandas frame may repeat a name, as shifted copies of one series do. Its columns then go by position."""
    if nw.dependencies.is_pandas_dataframe(values) and not values.columns.is_unique:
        return values.set_axis(range(values.shape[1]), axis=1)
    return values


def as_floats_with_gaps(matrix: HostArray, name: str) -> HostArray:
    """The values as float64, unless they are float32 already."""
    refuse_unreal(matrix, name)
    if matrix.dtype == np.float32:
        return matrix
    pandas = nw.dependencies.get_pandas()
    if matrix.dtype == object and pandas is not None:
        matrix = np.where(pandas.isna(matrix), np.nan, matrix)  # NumPy knows None as a gap, but not pandas's NA.
    try:
        return matrix.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} has several columns, so it must hold numbers: {error}") from error


def column_names(values: Any) -> tuple[str, ...]:
    """Those of a data frame with several columns, if all are text and distinct. Any other target has none."""
    frame = nw.from_native(in_usual_container(without_repeated_names(values)), pass_through=True)
    if not isinstance(frame, nw.DataFrame) or frame.shape[1] < 2:
        return ()
    return tuple(map(str, frame.columns)) if all(isinstance(name, str) for name in frame.columns) else ()


def in_order(target: HostArray, names: Sequence[str], wanted_names: Sequence[str]) -> HostArray:
    """The target with its columns in the order of `wanted_names`, if it has just those. Others go by position."""
    if names == wanted_names or len(names) != len(wanted_names):
        return target
    position_of_name = {name: position for position, name in enumerate(names)}
    if set(wanted_names) == set(names):
        return target[:, [position_of_name[name] for name in wanted_names]]
    for position, name in enumerate(wanted_names):
        if position_of_name.get(name, position) != position:
            raise ValueError(
                f"The target's columns are not those of the fit, and {name!r} has moved from position {position} to "
                f"{position_of_name[name]}. Give them the fit's names, or pass an array to go by position."
            )
    return target


def describe_column(column: int, names: Sequence[str]) -> str:
    return f"column {names[column]!r}" if names else f"column {column}"


def refuse_entries(target: HostArray, is_wrong: HostArray, requirement: str, names: Sequence[str]) -> None:
    """Raise an error that names the first wrong entry, if there is one."""
    if is_wrong.any():
        row, column = np.unravel_index(np.argmax(is_wrong), is_wrong.shape)
        raise ValueError(f"{requirement}, but its {describe_column(int(column), names)} has {target[row, column]}.")


def require_columns(target: HostArray, name: str, n_columns: int) -> None:
    """A single column is [row]."""
    expected_shape = (len(target), n_columns) if n_columns > 1 else (len(target),)
    if target.shape != expected_shape:
        raise ValueError(f"{name} has shape {target.shape}, but the model needs {expected_shape}.")


def has_gaps(target: HostArray) -> bool:
    """Whether any entry is missing, which only one of a matrix can be."""
    return target.ndim == 2 and bool(np.isnan(target).any())


def has_any_target(target: HostArray) -> HostArray:
    """[row]: whether some entry of a matrix is there."""
    return ~np.all(np.isnan(target), axis=1)
