"""A batch of rows as the user gives it, and a digest by which to know it again."""

import pickle
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuboost.data.checks import as_host_array
from gpuboost.data.columns import CATEGORY, Column
from gpuboost.data.sparse_input import SparseColumn
from gpuboost.data.tables import Table
from gpuboost.kernels.arrays import to_host

BATCH_KEYS = ("X", "y", "sample_weight", "offset")


class Batch(NamedTuple):
    """The arguments of `fit` for some rows, not yet checked. An ordinary fit has one batch."""

    features: Any
    target: Any
    weight: Any = None
    offset: Any = None
    qid: Any = None  # for ranking
    event: Any = None  # for survival


def as_batch(given: Any) -> Batch:
    """From the forms that `fit_batches` takes."""
    if isinstance(given, Mapping) and {"X", "y"} <= set(given) <= set(BATCH_KEYS):
        return Batch(*(given.get(key) for key in BATCH_KEYS))
    if isinstance(given, tuple) and 2 <= len(given) <= len(BATCH_KEYS):
        return Batch(*given)
    raise TypeError(
        f"A batch must be (X, y), (X, y, sample_weight), or a dict with keys among {BATCH_KEYS}, not {type(given)}."
    )


def open_batches(source: Any) -> Iterable[Any]:
    """A source is an iterable, or a function that returns one."""
    return source() if callable(source) else source


def has_no_rows(features: Any) -> bool:
    if isinstance(features, list):
        return not features
    if isinstance(features, dict) and not issparse(features):  # One of SciPy's sparse formats is a dict.
        return bool(features) and all(map(has_no_rows, features.values()))
    shape: tuple[int, ...] = getattr(features, "shape", ())
    return len(shape) > 0 and shape[0] == 0


def is_validation_given(validation: Batch) -> bool:
    has_any = any(argument is not None for argument in validation)
    if has_any and (validation.features is None or validation.target is None):
        raise ValueError("Validation data needs both X_val and y_val (for survival, time_val).")
    return has_any


class BatchDigest(NamedTuple):
    """What must not change from one pass over a source to the next."""

    shape: tuple[int, int]
    names: list[Hashable] | None
    checksums: list[int]


def checksum(values: Any, running: int = 0) -> int:
    if issparse(values) and values.format in ("csr", "csc"):
        for part in (values.indptr, values.indices, values.data):
            running = checksum(part, running)
        return running
    array = as_host_array(values)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return zlib.crc32(content, running)


def checksum_of_column(column: Column | SparseColumn) -> int:
    if isinstance(column, SparseColumn):
        return checksum(column.values, checksum(column.rows))
    values = to_host(column.values)
    if column.kind != CATEGORY:
        return checksum(values)
    # Some libraries number the labels in any order, so the labels themselves count. The last entry is for code −1.
    label_checksums = [zlib.crc32(pickle.dumps(label)) for label in column.labels]
    return checksum(np.array([*label_checksums, 0])[values])


def digest_batch(batch: Batch, table: Table) -> BatchDigest:
    arrays = (table.array, batch.target, batch.weight, batch.offset)
    checksums = [checksum(array) for array in arrays if array is not None]
    checksums += [checksum_of_column(column) for column in table.columns]
    return BatchDigest(table.shape, table.names, checksums)
