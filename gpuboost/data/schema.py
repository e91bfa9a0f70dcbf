"""What a model knows of its columns, and how a table becomes the matrix that its trees read.

A "column" is the user's, and a "feature" is a column of that matrix. Each column gives the feature at its own position,
which holds its numbers or the codes of its labels. But an offset column gives none, and the later ones move up.

A column with more labels than there are bins cannot be split by label. `statistics.py` replaces its codes with target
statistics, and a model with several outputs wants several of those. So further copies of such columns follow the
others. With three statistics, and with many labels in the columns b and d:

    feature      0  1  2  3  4  5  6  7
    column       a  b  c  d  b  d  b  d
    statistic       0     0  1  1  2  2
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import issparse

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import EMPTY, NUMBER, OFFSET, Column, Label
from gpuboost.data.matching import FittedColumn
from gpuboost.data.matrix import ArrayMatrix, ColumnMatrix, SparseMatrix, without_column
from gpuboost.data.names import align_columns, column_name, find_column
from gpuboost.data.tables import Table
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.records import MISSING_BIN

MAX_NATIVE_LABELS = MISSING_BIN  # Up to this many labels get a bin each. A column with more gets target statistics.
MAX_STATISTICS = 16  # A column has one for each output, up to this number.


@dataclass(frozen=True)
class Schema:
    """The columns that a model was fitted with."""

    names: list[Hashable] | None  # [column], or None if the columns have only positions
    kinds: list[str]  # [column]: each is one of `columns.KINDS`
    labels: dict[int, list[Label]]  # by categorical column, sorted with numbers before text; a position is a code
    n_statistics: int  # the features that each column with more than MAX_NATIVE_LABELS labels gives

    def name_of(self, column: int) -> Hashable:
        """What the user calls a column: its name, or else its position."""
        return column_name(self.names, column)

    def find(self, key: object) -> int:
        """The position of a column that the user gives by its position or its name."""
        return find_column(key, self.names, len(self.kinds))

    @property
    def titles(self) -> list[str]:
        """Each column's name as text. Columns without names are x0, x1 and so on."""
        if self.names is None:
            return [f"x{column}" for column in range(len(self.kinds))]
        return [str(name) for name in self.names]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether all columns hold plain numbers, so that an array needs no encoding."""
        return all(kind in (NUMBER, OFFSET) for kind in self.kinds)

    @cached_property
    def offset_column(self) -> int | None:
        """The position of the column that is the offset and no feature, if there is one."""
        return self.kinds.index(OFFSET) if OFFSET in self.kinds else None

    @cached_property
    def feature_columns(self) -> list[int]:
        """The columns that give features, which are all but the offset's. They give the first features, in order."""
        return [column for column, kind in enumerate(self.kinds) if kind != OFFSET]

    def first_feature(self, column: int) -> int:
        """The first of the features that come from a column, which must not be the offset's."""
        follows_offset = self.offset_column is not None and column > self.offset_column
        return column - 1 if follows_offset else column

    @cached_property
    def column_of_feature(self) -> HostArray:
        """[feature]: the column that it comes from."""
        with_statistics = [column for column, labels in self.labels.items() if len(labels) > MAX_NATIVE_LABELS]
        columns = list(self.feature_columns)
        for _ in range(1, self.n_statistics):
            columns.extend(with_statistics)
        return np.array(columns, np.intp)

    @cached_property
    def label_counts(self) -> HostArray:
        """[feature]: the number of its column's labels, which is 0 unless that is categorical."""
        counts = [len(self.labels.get(column, ())) for column in self.column_of_feature.tolist()]
        return np.array(counts, np.int64)

    @cached_property
    def categorical(self) -> HostArray:
        """[feature]: whether its labels have a bin each, so that its splits are sets of labels."""
        return (self.label_counts > 0) & (self.label_counts <= MAX_NATIVE_LABELS)

    @cached_property
    def statistic_features(self) -> list[int]:
        """The features whose codes are replaced with target statistics."""
        return np.flatnonzero(self.label_counts > MAX_NATIVE_LABELS).tolist()

    def matrix(self, table: Table, kernels: Kernels, owner: str) -> Matrix:
        """Check a table's columns, and give its features as [row, feature], with codes where statistics will be.

        An error message names `owner` as the one who expects other columns.
        """
        positions = align_columns(self.names, len(self.kinds), table.names, table.shape[1], owner)
        if table.array is not None:
            if issparse(table.array) and self._accepts_sparse:
                return without_column(SparseMatrix(table.array), self.offset_column)
            if self.is_numeric:
                return without_column(ArrayMatrix(kernels.adopt(table.array), kernels.take_rows), self.offset_column)

        encoded_columns = []
        for column, position in enumerate(positions):
            numbers = self.encode(column, table.column(position))
            encoded_columns.append(kernels.adopt(numbers))
        return ColumnMatrix([encoded_columns[column] for column in self.column_of_feature])

    @cached_property
    def _accepts_sparse(self) -> bool:
        # No tree splits on a column that was empty in training, so its values need not be hidden.
        return all(kind in (NUMBER, EMPTY, OFFSET) for kind in self.kinds)

    def encode(self, column: int, given: Column) -> Array:
        """The numbers or codes, as [row], of what is given for a column. Missing values and unseen labels are NaN."""
        return self.fitted_columns[column].encode(given)

    @cached_property
    def fitted_columns(self) -> list[FittedColumn]:
        """[column]: what matches given values with those of training. Each keeps the indexes that it builds."""
        return [
            FittedColumn(self.name_of(column), kind, self.labels.get(column, ()))
            for column, kind in enumerate(self.kinds)
        ]
