"""Reductions written with `sum`, `min` and `max` alone.

CuPy ships those three compiled. For `any`, `count_nonzero` and `argmax` it compiles a kernel for each new size of
input, which takes well over a second each time. So array code that may run on a GPU calls these functions instead.
"""

from array_api_compat import array_namespace, device, is_cupy_array

from gpuboost.array_types import Array


def count_true(mask: Array, axis: int | None = None) -> Array:
    """The number of true entries as int64, in all or along an axis."""
    xp = array_namespace(mask)
    if is_cupy_array(mask):
        return xp.sum(xp.astype(mask, xp.int64), axis=axis)
    return xp.count_nonzero(mask, axis=axis)


def any_true(mask: Array) -> bool:
    return int(count_true(mask)) > 0


def first_largest(values: Array) -> Array:
    """The argmax of each row of values as [row, column], without NaN. Ties go to the first column."""
    xp = array_namespace(values)
    if not is_cupy_array(values):
        return xp.argmax(values, axis=1)
    n_columns = values.shape[1]
    columns = xp.arange(n_columns, dtype=xp.int64, device=device(values))
    is_largest = values == xp.max(values, axis=1, keepdims=True)
    return xp.min(xp.where(is_largest, columns, n_columns), axis=1)
