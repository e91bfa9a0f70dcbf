"""Reading the rows that a fitted model is asked about. There may be none, and often there are only a few.

`tables.py` reads a column at a time, at tens of microseconds a column however short it is. So a few rows on the host
become a `RowTable` of Python values here, which the schema encodes one by one. All that is unusual about them, and all
that is wrong, is left to `read_table` and to the columns' own readers.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import csr_array, csr_matrix

from gpuboost.array_types import HostArray
from gpuboost.data.columns import REAL_DTYPE_KINDS, from_numpy, from_objects, from_series
from gpuboost.data.matching import NUMBER_TYPES
from gpuboost.data.schema import Schema
from gpuboost.data.tables import RowTable, Table, as_record, holds_many_values, read_table, stack_rows

FEW_ROWS = 256  # With more, reading by columns is faster.
MOST_COPIED_CELLS = 1 << 21  # of a table that is read whole, as Python values or as one array
COMMON_SCALAR_TYPES = NUMBER_TYPES | {str, type(None)}
SPARSE_VALUE_TYPES = (np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int64))
SPARSE_INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


def read_request(X: Any, schema: Schema) -> Table:
    """The `X` of a prediction. Whatever this gives, the schema encodes it as it would `read_table`'s result."""
    table: Table | None
    if type(X) is np.ndarray:
        table = read_numpy(X, schema)
    elif type(X) is dict:
        table = read_dict(X, schema)
    elif isinstance(X, list | tuple):
        table = read_list(X, schema)
    elif nw.dependencies.is_pandas_dataframe(X):
        table = read_pandas(X, schema)
    elif nw.dependencies.is_polars_dataframe(X):
        table = read_polars(X, schema)
    elif type(X) in (csr_array, csr_matrix):
        table = read_sparse_row(X, schema)
    else:
        table = None
    return read_table(X, "X") if table is None else table


def no_rows(schema: Schema) -> Table:
    """What an empty list stands for, and so do the array and the data frame that are made of one."""
    shape = (0, len(schema.kinds))
    return Table(shape, array=np.empty(shape))


def is_few_rows(shape: tuple[int, ...], schema: Schema) -> bool:
    """Whether there are a few rows, with as many columns as the model has."""
    if len(shape) != 2 or shape[1] != len(schema.kinds):
        return False
    return 0 < shape[0] <= FEW_ROWS and shape[0] * shape[1] <= MOST_COPIED_CELLS


def read_numpy(array: HostArray, schema: Schema) -> Table | None:
    if array.shape == (0,) and array.dtype.names is None:
        return no_rows(schema)
    if not is_few_rows(array.shape, schema):
        return None
    shape = (array.shape[0], array.shape[1])
    if schema.is_numeric and array.dtype.kind in REAL_DTYPE_KINDS:
        return Table(shape, array=array)
    if array.dtype.kind in REAL_DTYPE_KINDS + "OU":
        return RowTable(
            shape,
            rows=array.tolist(),
            read_column=lambda index: from_numpy(index, array[:, index]),
            may_have_float32=array.dtype == np.float32,
        )
    return None


def read_dict(values_by_name: dict[Hashable, Any], schema: Schema) -> Table | None:
    """One row, or a short list for each column."""
    values = values_by_name.values()
    types = set(map(type, values))
    if types <= COMMON_SCALAR_TYPES or not any(map(holds_many_values, values)):
        return read_records([values_by_name], schema)
    if types == {list} and len(set(map(len, values))) == 1:
        shape = (len(next(iter(values))), len(values))
        if is_few_rows(shape, schema):
            names = names_in_order(values_by_name, schema)
            return table_of_rows(list(zip(*(values_by_name[name] for name in names), strict=True)), names)
    return None


def read_list(rows: Sequence[Any], schema: Schema) -> Table | None:
    if not rows:
        return no_rows(schema)
    if len(rows) > FEW_ROWS:
        return None
    if as_record(rows[0]) is None:
        return read_request(stack_rows(rows, "X"), schema)
    records = [record for record in map(as_record, rows) if record is not None]
    return read_records(records, schema) if len(records) == len(rows) else None


def read_records(records: Sequence[Mapping[Hashable, Any]], schema: Schema) -> Table | None:
    first = records[0]
    if len(first) != len(schema.kinds) or any(record.keys() != first.keys() for record in records[1:]):
        return None
    names = names_in_order(first, schema)
    return table_of_rows([list(map(record.__getitem__, names)) for record in records], names)


def names_in_order(values_by_name: Mapping[Hashable, Any], schema: Schema) -> list[Hashable]:
    """The keys. If they are just the model's names, then in the model's order, which saves matching them."""
    names = list(values_by_name)
    if schema.names is not None and names != schema.names and values_by_name.keys() == set(schema.names):
        return schema.names
    return names


def table_of_rows(rows: Sequence[Sequence[Any]], names: list[Hashable]) -> RowTable:
    return RowTable(
        (len(rows), len(names)),
        names,
        rows=rows,
        read_column=lambda index: from_objects(names[index], [row[index] for row in rows]),
    )


def read_pandas(frame: Any, schema: Schema) -> Table | None:
    shape = frame.shape
    if shape == (0, 0):
        return no_rows(schema)
    if not 0 < shape[0] * shape[1] <= MOST_COPIED_CELLS or not frame.columns.is_unique:
        return None
    names = frame.columns.tolist()
    dtypes = frame.dtypes.tolist()
    if schema.is_numeric and schema.names in (None, names) and is_one_real_type(dtypes):
        return Table(shape, names, array=frame.to_numpy())
    if not is_few_rows(shape, schema):
        return None

    pandas = nw.dependencies.get_pandas()
    extensions = {position: dtype for position, dtype in enumerate(dtypes) if not isinstance(dtype, np.dtype)}
    declared = [position for position, dtype in extensions.items() if isinstance(dtype, pandas.CategoricalDtype)]
    if not all(holds_plain_values(dtype, pandas) for dtype in extensions.values()):
        return None
    return RowTable(
        shape,
        names,
        rows=pandas_rows(frame, has_extensions=bool(extensions)),
        read_column=lambda index: from_series(nw.from_native(frame.iloc[:, index], series_only=True)),
        declared=declared,
        may_have_float32=True,
    )


def pandas_rows(frame: Any, has_extensions: bool) -> list[list[Any]]:
    """With extension types, one row comes much faster as a series. But its numbers may then get a common type."""
    if has_extensions and len(frame) == 1 and (row := frame.iloc[0]).dtype == object:
        return [row.tolist()]
    return frame.to_numpy(dtype=object).tolist()


def is_one_real_type(dtypes: list[Any]) -> bool:
    first = dtypes[0]
    return isinstance(first, np.dtype) and first.kind in REAL_DTYPE_KINDS and all(each is first for each in dtypes)


def holds_plain_values(dtype: Any, pandas: Any) -> bool:
    """Whether one of pandas' extension types is of numbers, text, dates or categories, and is dense."""
    if isinstance(dtype, pandas.CategoricalDtype | pandas.StringDtype | pandas.DatetimeTZDtype):
        return True
    return dtype.kind in REAL_DTYPE_KINDS and not isinstance(dtype, pandas.SparseDtype)


def read_polars(frame: Any, schema: Schema) -> Table | None:
    shape = frame.shape
    if shape == (0, 0):
        return no_rows(schema)
    if not is_few_rows(shape, schema):
        return None
    polars = nw.dependencies.get_polars()
    types: list[Any] = list(map(type, frame.dtypes))
    label_types = (polars.Categorical, polars.Enum)
    # Python's own dates would not hold all that those of Polars can.
    other_types = set(types) - {*label_types, polars.String, polars.Boolean}
    if not all(each.is_float() or each.is_integer() for each in other_types):
        return None
    return RowTable(
        shape,
        frame.columns,
        rows=frame.rows(),
        read_column=lambda index: from_series(nw.from_native(frame.to_series(index), series_only=True)),
        declared=[position for position, each in enumerate(types) if each in label_types],
        may_have_float32=polars.Float32 in other_types,
    )


def read_sparse_row(matrix: Any, schema: Schema) -> Table | None:
    """One CSR row that is plainly sound. SciPy's own checks, and even its constructor, take longer than predicting."""
    n_columns = len(schema.kinds)
    values, columns, starts = arrays = (matrix.data, matrix.indices, matrix.indptr)
    are_plain_arrays = all(type(each) is np.ndarray and each.ndim == 1 and each.flags.carray for each in arrays)
    if matrix.shape != (1, n_columns) or not are_plain_arrays:
        return None
    has_usual_types = values.dtype in SPARSE_VALUE_TYPES and starts.dtype == columns.dtype in SPARSE_INDEX_TYPES
    if not has_usual_types or starts.tolist() != [0, len(values)] or len(columns) != len(values):
        return None
    if len(columns) and not (columns[0] >= 0 and columns[-1] < n_columns and (columns[:-1] < columns[1:]).all()):
        return None
    row = copy.copy(empty_sparse_row(n_columns))
    row.data, row.indices, row.indptr = arrays
    return Table((1, n_columns), array=row)


@lru_cache
def empty_sparse_row(n_columns: int) -> csr_array:
    return csr_array((1, n_columns))
