"""What a model knows of its columns, and how a table becomes the matrix that its trees read.

A "column" is the user's, and a "feature" is a column of that matrix. Each column gives the feature at its own position,
which holds its numbers or the codes of its labels. But an offset column gives none, and the later ones move up.

A column with many labels may have a label feature in place of its codes, and further ones after the last column's. So
may a pair of columns; see `label_features.py`. With many labels in the columns b and d, the features might be:

    feature    0   1     2   3          4          5      6
    column     a   b     c   d          b          b      b and d
    kind           set       statistic  statistic  count  statistic

The sums of numeric columns, in `sum_features.py`, come after those.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, MISSING_CODE, NUMBER, OFFSET, Column, Label
from gpuboost.data.derived import WithDerivedFeatures
from gpuboost.data.label_features import LabelFeature
from gpuboost.data.matching import NUMBER_TYPES, FittedColumn, ValueEncoder
from gpuboost.data.matrix import (
    ArrayMatrix,
    ColumnMatrix,
    WithOtherColumns,
    sparse_matrix,
    sparse_matrix_of_columns,
    without_column,
)
from gpuboost.data.names import align_columns, column_name, find_column
from gpuboost.data.sparse_input import SparseColumn
from gpuboost.data.sum_features import SumFeature
from gpuboost.data.tables import RowTable, Table, refuse_sparse_labels
from gpuboost.kernels.arrays import SMALLEST_FLOAT32, flush
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.sparse import SparseMatrix

NUMBER_OR_NONE = NUMBER_TYPES | {type(None)}


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns that a model was fitted with."""

    names: list[Hashable] | None  # [column], or None if the columns have only positions
    kinds: list[str]  # [column]: each is one of `columns.KINDS`
    labels: dict[int, list[Label]]  # by categorical column; a label's position is its code
    label_features: Mapping[int, LabelFeature] = field(default_factory=dict)  # by feature, rising
    sum_features: Mapping[int, SumFeature] = field(default_factory=dict)  # the same
    _fitted_columns: dict[int, FittedColumn] = field(default_factory=dict, init=False, repr=False)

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
        return set(self.kinds) <= {NUMBER, OFFSET}

    @cached_property
    def offset_column(self) -> int | None:
        """The position of the column that is the offset and no feature, if there is one."""
        return self.kinds.index(OFFSET) if OFFSET in self.kinds else None

    @cached_property
    def feature_columns(self) -> list[int]:
        """The columns that give features, which are all but the offset's. They give the first features, in order."""
        columns = list(range(len(self.kinds)))
        if self.offset_column is not None:
            del columns[self.offset_column]
        return columns

    def first_feature(self, column: int) -> int:
        """The first of the features that come from a column, which must not be the offset's."""
        follows_offset = self.offset_column is not None and column > self.offset_column
        return column - 1 if follows_offset else column

    @cached_property
    def columns_of_derived(self) -> dict[int, tuple[int, ...]]:
        """By label feature or sum feature: the column that it comes from, or the two of a pair."""
        derived: dict[int, LabelFeature | SumFeature] = {**self.label_features, **self.sum_features}
        return {number: feature.columns for number, feature in derived.items()}

    @cached_property
    def column_of_feature(self) -> HostArray:
        """[feature]: the column that it comes from, or the first of a pair."""
        own_columns = np.delete(np.arange(len(self.kinds)), [] if self.offset_column is None else self.offset_column)
        further = sorted(number for number in self.columns_of_derived if number >= len(own_columns))
        return np.append(own_columns, np.array([self.columns_of_derived[number][0] for number in further], np.intp))

    @cached_property
    def last_column_of_feature(self) -> HostArray:
        """The same with the second of a pair."""
        last_columns = self.column_of_feature.copy()
        for number, columns in self.columns_of_derived.items():
            last_columns[number] = columns[-1]
        return last_columns

    @cached_property
    def pairs(self) -> list[tuple[int, ...]]:
        """The pairs of columns that have features of their own."""
        return sorted({columns for columns in self.columns_of_derived.values() if len(columns) == 2})

    @cached_property
    def label_counts(self) -> HostArray:
        """[feature]: the number of codes that it holds, which is 0 unless it is categorical."""
        counts_by_column = np.zeros(len(self.kinds), np.int64)
        for column, labels in self.labels.items():
            counts_by_column[column] = len(labels)
        counts = counts_by_column[self.column_of_feature]
        for number, label_feature in self.label_features.items():
            counts[number] = label_feature.n_bins
        return counts

    @cached_property
    def categorical(self) -> HostArray:
        """[feature]: whether its labels have a bin each, so that its splits are sets of labels."""
        return self.label_counts > 0

    def numbers_of_labels(self, feature: int) -> list[tuple[Label, float]]:
        """Each label with what a feature of its column alone has for it. Those for which that is NaN are left out."""
        labels = self.labels[self.column_of_feature[feature]]
        if feature not in self.label_features:
            return [(label, code) for code, label in enumerate(labels)]
        values = self.label_features[feature].values
        return [(labels[code], float(values[code])) for code in np.flatnonzero(~np.isnan(values[:MISSING_CODE]))]

    def features(self, inputs: Matrix, known_values: Mapping[int, HostArray] | None = None) -> Matrix:
        """What the trees read, from what `matrix` gives. Training passes the values that are not to be looked up."""
        if not (self.label_features or self.sum_features or known_values):
            return inputs
        features = WithDerivedFeatures(
            inputs=inputs,
            n_features=len(self.column_of_feature),
            input_of_column=self.first_feature,
            label_features=self.label_features,
            sum_features=self.sum_features,
            known_values=known_values or {},
        )
        return features.as_sparse() if isinstance(inputs, SparseMatrix) else features

    def matrix(self, table: Table, kernels: Kernels, owner: str) -> Matrix:
        """Check a table's columns, and give their numbers and codes as [row, feature], without any derived feature.

        An error message names `owner` as the one who expects other columns.
        """
        positions = align_columns(self.names, len(self.kinds), table.names, table.shape[1], owner)
        if table.shape[0] == 0:  # Without values, the columns' types mean nothing.
            return ArrayMatrix(np.empty((0, len(self.feature_columns))))
        if isinstance(table, RowTable):
            return ArrayMatrix(kernels.adopt(self._encode_rows(table, positions)), kernels.take_rows)
        if table.array is not None:
            if table.is_sparse and self._accepts_sparse:
                return without_column(sparse_matrix(table.array), self.offset_column)
            if self.is_numeric:
                return without_column(ArrayMatrix(kernels.adopt(table.array), kernels.take_rows), self.offset_column)
            refuse_sparse_labels(table)
        if table.has_mostly_absent_cells:
            entries = [self._encode_sparse(column, table, positions[column]) for column in self.feature_columns]
            return sparse_matrix_of_columns(entries)
        return self._encode_columns(table, positions, kernels)

    def _encode_columns(self, table: Table, positions: Sequence[int], kernels: Kernels) -> Matrix:
        encoded_columns = []
        for column, position in enumerate(positions):
            numbers = self.encode(column, table.column(position))
            encoded_columns.append(kernels.adopt(numbers))
        if isinstance(table.array, np.ndarray) and table.array.flags.c_contiguous and NUMBER in self.kinds:
            kinds = enumerate(self.kinds)
            replacements = {column: encoded_columns[column] for column, kind in kinds if kind not in (NUMBER, OFFSET)}
            if all(isinstance(each, np.ndarray) and each.dtype == np.float32 for each in replacements.values()):
                return without_column(WithOtherColumns(table.array, replacements), self.offset_column)
        return ColumnMatrix([encoded_columns[column] for column in self.feature_columns])

    def _encode_rows(self, table: RowTable, positions: Sequence[int]) -> HostArray:
        """Float64 [row, feature]. A column is encoded whole if any of its values has no short cut."""
        declared_columns = map(positions.index, table.declared)
        unusual = {column for column in declared_columns if self.kinds[column] != CATEGORY}
        is_in_order = isinstance(positions, range)
        numbers = []
        for row in table.rows:
            values = list(row) if is_in_order else [row[position] for position in positions]
            for column, encode_value in self._value_encoders:
                values[column] = encode_value(values[column])
                if values[column] is None:
                    unusual.add(column)
            if not NUMBER_OR_NONE.issuperset(map(type, values)):
                unusual.update(column for column, value in enumerate(values) if type(value) not in NUMBER_OR_NONE)
                values = [None if column in unusual else value for column, value in enumerate(values)]
            numbers.append(values)

        encoded = np.array(numbers, np.float64)  # None becomes NaN.
        if table.may_have_float32:  # Its subnormals count as zero, but as Python's floats they would not.
            is_tiny = (encoded != 0) & (np.abs(encoded) < SMALLEST_FLOAT32)
            unusual.update(is_tiny.nonzero()[1].tolist())
        for column in sorted(unusual):
            encoded[:, column] = flush(self.encode(column, table.column(positions[column])))
        return encoded if self.offset_column is None else np.delete(encoded, self.offset_column, axis=1)

    @cached_property
    def _value_encoders(self) -> list[tuple[int, ValueEncoder]]:
        """The columns that do not hold plain numbers, each with its short cut."""
        encoders = [self.fitted_column(column).value_encoder for column in range(len(self.kinds))]
        return [(column, encoder) for column, encoder in enumerate(encoders) if encoder is not None]

    @cached_property
    def _accepts_sparse(self) -> bool:
        # No tree splits on a column that was empty in training, so its values need not be hidden.
        return set(self.kinds) <= {NUMBER, EMPTY, OFFSET}

    def _encode_sparse(self, column: int, table: Table, position: int) -> SparseColumn:
        """The entries of a column's numbers or codes. In the table it is at `position`."""
        entries = table.sparse_column(position)
        if entries is not None and self.kinds[column] == NUMBER:
            return entries
        return SparseColumn.of_dense(self.encode(column, table.column(position)))

    def encode(self, column: int, given: Column) -> Array:
        """The numbers or codes, as [row], of what is given for a column. Missing values and unseen labels are NaN."""
        return self.fitted_column(column).encode(given)

    def fitted_column(self, column: int) -> FittedColumn:
        """What matches given values with those of training. It is made once, and keeps the indexes that it builds."""
        if column not in self._fitted_columns:
            labels = self.labels.get(column, ())
            self._fitted_columns[column] = FittedColumn(self.name_of(column), self.kinds[column], labels)
        return self._fitted_columns[column]
