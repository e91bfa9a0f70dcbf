"""What a model knows of its columns, and how a table becomes the matrix that it expects."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, NUMBER, Column, Label, from_levels, in_user_units
from gpuboost.data.matrix import ArrayMatrix, ColumnMatrix, SparseMatrix
from gpuboost.data.tables import Table
from gpuboost.exact.reductions import any_true
from gpuboost.kernels.arrays import device_of, to_host
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.kernels.records import MISSING_BIN

MOST_NATIVE_LEVELS = MISSING_BIN  # a bin for each; columns with more get target statistics
MOST_STATISTICS = 16  # of one column: one for each of the heaviest classes


def as_categories(column: Column) -> Column:
    """Let each distinct value be a label."""
    if column.kind in (CATEGORY, EMPTY):
        return column._replace(declared=True)
    levels, codes = np.unique(to_host(column.values), return_inverse=True)
    return from_levels(codes, in_user_units(column.kind, levels).tolist(), declared=True)


def has_values(column: Column) -> bool:
    if column.kind == CATEGORY:
        return bool((column.values >= 0).any())
    with device_of(column.values):
        return any_true(column.values == column.values)


def as_float32(label: Label) -> Label:
    return float(np.float32(label)) if isinstance(label, float) and abs(label) < 2**23 else label


def find_column(key: Any, names: Sequence[Hashable] | None, n_columns: int) -> int:
    """The position of a column that is given by its position or its name."""
    if isinstance(key, Integral) and not isinstance(key, bool):
        if 0 <= int(key) < n_columns:
            return int(key)
    elif names is not None and isinstance(key, Hashable) and key in names:
        return names.index(key)
    known = f" or a name such as {names[0]!r}" if names else ""
    raise ValueError(f"There is no column {key!r}: give a position from 0 to {n_columns - 1}{known}.")


@dataclass(frozen=True)
class Schema:
    """The matrix has a feature for each column, and after them further copies of many-level columns."""

    names: list[Hashable] | None
    kinds: list[str]
    labels: dict[int, list[Label]]  # of each categorical column, sorted; a label's code is its position
    n_statistics: int  # features for each many-level column

    @cached_property
    def sources(self) -> HostArray:
        """Each feature's column."""
        many = [index for index, labels in self.labels.items() if len(labels) > MOST_NATIVE_LEVELS]
        return np.array([*range(len(self.kinds)), *many * (self.n_statistics - 1)], np.intp)

    @cached_property
    def level_counts(self) -> HostArray:
        """Each feature's number of labels; 0 for numbers."""
        return np.array([len(self.labels.get(index, ())) for index in self.sources.tolist()], np.int64)

    @cached_property
    def categorical(self) -> HostArray:
        """For each feature: whether its labels have a bin each."""
        return (self.level_counts > 0) & (self.level_counts <= MOST_NATIVE_LEVELS)

    @cached_property
    def statistic_features(self) -> list[int]:
        return np.flatnonzero(self.level_counts > MOST_NATIVE_LEVELS).tolist()

    @property
    def titles(self) -> list[str]:
        """Each column's name as text."""
        return [f"x{index}" if self.names is None else str(self.names[index]) for index in range(len(self.kinds))]

    @cached_property
    def codes(self) -> dict[int, dict[Label, int]]:
        return {index: {label: code for code, label in enumerate(labels)} for index, labels in self.labels.items()}

    @cached_property
    def narrow_codes(self) -> dict[int, dict[Label, int]]:
        return {index: {as_float32(label): code for label, code in own.items()} for index, own in self.codes.items()}

    def code_of(self, index: int, label: Label) -> float:
        """NaN if unseen. A fraction also matches its float32 form, whichever of the two training had."""
        codes = self.codes[index]
        if label in codes or not isinstance(label, float):
            return codes.get(label, np.nan)
        return codes.get(as_float32(label), self.narrow_codes[index].get(label, np.nan))

    @cached_property
    def is_numeric(self) -> bool:
        return set(self.kinds) <= {NUMBER}

    def name_of(self, index: int) -> Hashable:
        return index if self.names is None else self.names[index]

    def find(self, key: Any) -> int:
        return find_column(key, self.names, len(self.kinds))

    def align(self, table: Table, owner: str) -> Sequence[int]:
        """Where each of the model's columns is in the table: by name if both have names, else in order."""
        if self.names is not None and table.names is not None and table.names != self.names:
            places: dict[Hashable, int] = {
                name if isinstance(name, str | int) else str(name): index for index, name in enumerate(table.names)
            }
            absent, known = [name for name in self.names if name not in places], set(self.names)
            surplus = [name for name in places if name not in known]
            if not absent and not surplus:
                return [places[name] for name in self.names]
            if list(range(len(self.names))) not in (self.names, table.names):  # those are positions, not names
                faults = [f"lacks the columns {absent[:10]}"] * bool(absent)
                faults += [f"has the unknown columns {surplus[:10]}"] * bool(surplus)
                raise ValueError(
                    f"The feature names should match those that were passed during fit: X {' and '.join(faults)}."
                )
        if table.shape[1] != len(self.kinds):
            expected = f" The columns are {self.names[:20]}." if self.names else ""
            raise ValueError(
                f"X has {table.shape[1]} features, but {owner} is expecting {len(self.kinds)} features "
                f"as input.{expected}"
            )
        return range(len(self.kinds))

    def has_dated_labels(self, index: int) -> bool:
        return any(re.search(r"\d:\d\d:\d\d", str(label)) for label in self.labels[index][-1:])

    def encode(self, index: int, column: Column) -> Array:
        """A column as numbers. A label that training did not see is missing."""
        kind, name, n_rows = self.kinds[index], self.name_of(index), column.values.shape[0]
        if kind == column.kind and kind != CATEGORY:
            return column.values
        if kind == EMPTY or not has_values(column):
            return np.full(n_rows, np.nan, np.float32)
        if kind == CATEGORY and (column.kind in (CATEGORY, NUMBER) or self.has_dated_labels(index)):
            column, known = as_categories(column), self.labels[index]
            types = {isinstance(label, str) for label in column.labels}
            if not known or types & {isinstance(known[0], str), isinstance(known[-1], str)}:
                codes = [self.code_of(index, label) for label in column.labels]
                return np.array([*codes, np.nan], np.float32 if len(known) < 2**24 else np.float64)[column.values]
            raise ValueError(
                f"Column {name!r} had labels like {known[0]!r} in training, but now has {column.labels[0]!r}."
            )
        example = f" such as {column.labels[0]!r}" if column.labels else ""
        raise ValueError(f"Column {name!r} held {kind} in training, but now holds {column.kind}{example}.")

    def matrix(self, table: Table, kernels: Kernels, owner: str) -> Matrix:
        places = self.align(table, owner)
        if table.array is not None and (
            self.is_numeric or (issparse(table.array) and set(self.kinds) <= {NUMBER, EMPTY})
        ):
            if issparse(table.array):
                return SparseMatrix(table.array)
            return ArrayMatrix(kernels.adopt(table.array), kernels.take_rows)
        columns = [kernels.adopt(self.encode(index, table.column(place))) for index, place in enumerate(places)]
        return ColumnMatrix([columns[index] for index in self.sources])
