"""Reading whatever users pass as `X`.

`read_table` checks the input's form and returns a `Table`, which holds either one array of numbers, dense or sparse,
or each column on its own. It knows nothing of any model: `schema.py` turns a table into the matrix that a model reads.

Throughout, `argument` is the name by which an error message calls the input, such as "X" or "X_val".
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_numpy_array, is_torch_array
from scipy.sparse import csr_array, issparse

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import NUMBER, REAL_DTYPE_KINDS, Column, from_numpy, from_objects, from_series
from gpuboost.data.integers import exact_array, may_be_rounded
from gpuboost.data.sparse_input import SparseColumn, as_sparse_column, is_sparse, read_entries
from gpuboost.kernels.arrays import cuda_index, device_of, from_dlpack

MAX_ROWS = 2_000_000_000  # Row numbers and counts are int32, and this leaves room for rows that are drawn twice.
MAX_COLUMNS = 1_000_000
ANY_NUMPY_ARRAY = np.empty(0)


@dataclass(frozen=True)
class Table:
    """The user's rows and columns. It has either `array` or `columns`."""

    shape: tuple[int, int]
    names: list[Hashable] | None = None
    array: Array | None = None  # [row, column]: real numbers, dense or as `sparse_input.py` gives them
    columns: Sequence[Column | SparseColumn] = ()
    sparse_like: Array = field(default_factory=lambda: ANY_NUMPY_ARRAY)  # of the device that a sparse `array` came from

    @property
    def is_sparse(self) -> bool:
        """Whether `array` is."""
        return type(self.array) is csr_array

    def column(self, index: int) -> Column:
        if self.array is None:
            column = self.columns[index]
            return column.to_dense() if isinstance(column, SparseColumn) else column
        if self.is_sparse:
            return Column(NUMBER, self.array[:, index : index + 1].toarray()[:, 0])
        return Column(NUMBER, self.array[:, index])

    def sparse_column(self, index: int) -> SparseColumn | None:
        """The column's entries, if it is a sparse column of a data frame."""
        column = self.columns[index] if self.columns else None
        return column if isinstance(column, SparseColumn) else None

    @property
    def has_mostly_absent_cells(self) -> bool:
        """Whether it is a data frame that would more than double its cells if its sparse columns were made dense."""
        n_rows, n_columns = self.shape
        n_absent = sum(n_rows - len(column.rows) for column in self.columns if isinstance(column, SparseColumn))
        return 2 * n_absent > n_rows * n_columns

    @property
    def result_like(self) -> Array:
        """An array of the library and device in which predictions for this table are returned."""
        if self.array is None or self.is_sparse:
            return self.sparse_like
        return self.array

    @property
    def data_like(self) -> Array:
        """An array of the library and device that hold the data. If any column is on a GPU, it is the first such."""
        for column in self.columns:
            if cuda_index(column.values) is not None:
                return column.values
        return self.result_like


@dataclass(frozen=True, kw_only=True)
class RowTable(Table):
    """A few rows as Python values, in place of `array` or `columns`. A column is read only if it is asked for."""

    rows: Sequence[Sequence[Any]]  # [row][column]
    read_column: Callable[[int], Column]
    declared: Collection[int] = ()  # the columns whose type says that they are categorical
    may_have_float32: bool = False  # Some of the values may come from a column of that type.

    def column(self, index: int) -> Column:
        return self.read_column(index)


def refuse_sparse_labels(table: Table) -> None:
    if table.is_sparse:
        raise TypeError("A sparse matrix cannot have categorical columns: pass a data frame or a dense array.")


def read_table(X: Any, argument: str) -> Table:
    """Read any of the inputs that docs/data.md lists."""
    if is_sparse(X):  # This comes first, because one of SciPy's sparse formats is a dict.
        return read_sparse(X, argument)
    if isinstance(X, Mapping):
        return read_mapping(X, argument)
    if isinstance(X, list | tuple):
        if X and as_record(X[0]) is not None:
            return read_records([as_record(row) for row in X], argument)
        return read_table(stack_rows(X, argument), argument)

    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        return read_mapping({name: X[name] for name in X.dtype.names}, argument)

    array = as_array(X)
    if array is not None:
        return read_array(array, argument)

    frame = nw.from_native(in_usual_container(X), pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy frame: collect or compute it first.")
    if isinstance(frame, nw.DataFrame):
        return read_frame(frame, argument)
    return read_table(np.asarray(X), argument)


def in_usual_container(values: Any) -> Any:
    """Put the lesser containers of pandas and Arrow into those that narwhals reads, and leave all else as it is.

    Read as NumPy arrays, they would lose their names, their types, and the last digits of integers beside a gap.
    """
    arrow = nw.dependencies.get_pyarrow()
    if arrow is not None and isinstance(values, arrow.RecordBatch):
        return arrow.Table.from_batches([values])
    if arrow is not None and isinstance(values, arrow.Array):
        return arrow.chunked_array([values])
    pandas = nw.dependencies.get_pandas()
    if pandas is not None and isinstance(values, pandas.Index | pandas.api.extensions.ExtensionArray):
        return pandas.Series(values)
    return values


def as_record(row: Any) -> Mapping[Hashable, Any] | None:
    """A row's values by name, if it is a dict, a pandas series, a database's row or a named tuple, and else None."""
    if isinstance(row, Mapping):
        return row
    if nw.dependencies.is_pandas_series(row):
        return row.to_dict()
    if hasattr(row, "_fields"):
        return dict(zip(row._fields, row, strict=True))
    return dict(row) if hasattr(row, "keys") else None


def read_array(array: Array, argument: str) -> Table:
    """Read a dense array of any library."""
    is_numpy = is_numpy_array(array)
    shape = check_shape(tuple(array.shape), argument)
    if is_numpy:
        holds_real_numbers = array.dtype.kind in REAL_DTYPE_KINDS
    else:
        holds_real_numbers = array_namespace(array).isdtype(array.dtype, ("real floating", "integral", "bool"))
    if holds_real_numbers:
        return Table(shape, array=array)
    if is_numpy:  # It holds objects, text or dates, so its columns may differ in kind.
        columns = [from_numpy(index, array[:, index]) for index in range(shape[1])]
        return Table(shape, columns=columns)
    raise not_real(argument, array.dtype)


def read_sparse(matrix: Any, argument: str) -> Table:
    """Read a sparse matrix of SciPy or CuPy."""
    shape = check_shape(matrix.shape, argument)
    if matrix.dtype.kind not in REAL_DTYPE_KINDS:
        raise not_real(argument, matrix.dtype)
    like = ANY_NUMPY_ARRAY if issparse(matrix) else matrix.data
    return Table(shape, array=read_entries(matrix, argument), sparse_like=like)


def not_real(argument: str, dtype: object) -> ValueError:
    return ValueError(f"Complex data not supported: {argument} must hold real numbers, not {dtype}.")


def read_frame(frame: Any, argument: str) -> Table:
    """Read a narwhals data frame, which wraps one of pandas, Polars, Arrow or cuDF."""
    shape = check_shape(frame.shape, argument)
    columns = [as_sparse_column(series) or from_series(series) for series in frame.iter_columns()]
    return Table(shape, list(frame.columns), columns=columns)


def read_mapping(values_by_name: Mapping[Hashable, Any], argument: str) -> Table:
    """Read a dict of columns, or a dict of scalars, which is one row."""
    is_one_row = not any(map(holds_many_values, values_by_name.values()))
    if is_one_row:
        columns = {name: from_objects(name, [value]) for name, value in values_by_name.items()}
        n_rows = 1
    else:
        columns = {name: read_column(name, values) for name, values in values_by_name.items()}
        n_rows = common_length(columns, argument)
    shape = check_shape((n_rows, len(columns)), argument)
    return Table(shape, list(columns), columns=list(columns.values()))


def holds_many_values(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes)


def common_length(columns: Mapping[Hashable, Column], argument: str) -> int:
    length_by_name = {name: column.values.shape[0] for name, column in columns.items()}
    lengths = set(length_by_name.values())
    if len(lengths) > 1:
        raise ValueError(f"The columns of {argument} differ in length: {length_by_name}.")
    return lengths.pop()


def read_column(name: Hashable, values: Any) -> Column:
    """Read a list, a series or a 1-D array."""
    if isinstance(values, list | tuple | range):
        return from_objects(name, values)
    series = nw.from_native(in_usual_container(values), series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return from_series(series.alias(str(name)))

    array = as_array(values)
    if array is None:
        array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"Column {name!r} must be a list of one value for each row, like the others.")
    if is_numpy_array(array):
        return from_numpy(name, array)
    return Column(NUMBER, array)


def read_records(rows: Sequence[Any], argument: str) -> Table:
    """Read a list of dicts, each of which is a row."""
    names = rows[0].keys()
    for row_number, row in enumerate(rows):
        unshared_names = row.keys() ^ names if isinstance(row, Mapping) else names
        if unshared_names:
            raise ValueError(
                f"Rows 0 and {row_number} of {argument} differ in the columns {sorted(map(str, unshared_names))}. "
                "Give None for a missing value."
            )
    values_by_name = {name: [row[name] for row in rows] for name in names}
    return read_mapping(values_by_name, argument)


def stack_rows(rows: Sequence[Any], argument: str) -> HostArray:
    """Make one array of a list of rows."""
    try:
        array = exact_array(rows)
    except ValueError as error:
        lengths = {len(row) if hasattr(row, "__len__") else 1 for row in rows}
        raise ValueError(f"The rows of {argument} differ in length: {sorted(lengths)}.") from error
    is_text = array.dtype.kind in "US"
    if is_text:  # NumPy has made text of any numbers too. As objects, all values keep their types.
        return np.asarray(rows, object)
    return array


def as_array(values: Any) -> Array | None:
    """An array of any library in a form that kernels can read, or None if `values` is not an array."""
    if isinstance(values, np.ma.MaskedArray):
        return fill_masked(values)
    if isinstance(values, np.ndarray):
        return np.asarray(values)  # This drops a subclass, such as np.matrix.
    if is_array_api_obj(values) and not isinstance(values, np.generic):
        if is_torch_array(values):
            values = values.detach()
        return widen_half_precision(values)
    speaks_only_dlpack = hasattr(values, "__dlpack__") and not hasattr(values, "__array__")
    if speaks_only_dlpack:
        return from_dlpack(values)
    return None


def fill_masked(values: np.ma.MaskedArray[Any, Any]) -> HostArray:
    """A plain array with missing values in place of the masked ones."""
    kind = values.dtype.kind
    if kind in "Mm":
        return np.where(values.mask, np.array("NaT", values.dtype), values.data)
    if kind in REAL_DTYPE_KINDS:
        floats = np.where(values.mask, np.nan, values.data)
        if kind == "f" or not may_be_rounded(floats):
            return floats
    return np.where(values.mask, np.array(None), values.data)


def widen_half_precision(array: Array) -> Array:
    """Make float32 of narrower floats, because NumPy has no bfloat16."""
    xp = array_namespace(array)
    is_narrow_float = xp.isdtype(array.dtype, "real floating") and xp.finfo(array.dtype).bits < 32
    if not is_narrow_float:
        return array
    with device_of(array):
        return xp.astype(array, xp.float32)


def check_shape(shape: tuple[int, ...], argument: str) -> tuple[int, int]:
    """Return the numbers of rows and columns, or raise in the words that scikit-learn's checks expect."""
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D array of rows by columns, but {argument} has shape {shape}. Reshape your data: "
            "reshape(-1, 1) makes one feature, and reshape(1, -1) one row."
        )
    n_rows, n_columns = shape
    if n_columns == 0:
        raise too_small(argument, "feature", shape)
    for length, noun, limit in [(n_rows, "sample", MAX_ROWS), (n_columns, "feature", MAX_COLUMNS)]:
        if length > limit:
            raise ValueError(f"{argument} has {length:,} {noun}s, and the limit is {limit:,}.")
    return n_rows, n_columns


def require_rows(shape: tuple[int, ...], argument: str) -> None:
    """A model can be applied to no rows. But nothing can be learned from them, and they have no mean."""
    if shape[0] == 0:
        raise too_small(argument, "sample", shape)


def too_small(argument: str, noun: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"{argument} has 0 {noun}(s) (shape={shape}) while a minimum of 1 is required.")
