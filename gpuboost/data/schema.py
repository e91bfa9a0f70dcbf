"""What a model knows of its columns, and how a table becomes the matrix that its trees read.

A "column" is the user's, and a "feature" is a column of that matrix. Each column gives the feature at its own position,
which holds its numbers or the codes of its labels.

A column with more labels than there are bins cannot be split by label. `statistics.py` replaces its codes with target
statistics, and a model with several outputs wants several of those. So further copies of such columns follow the
others. With three statistics, and with many labels in the columns b and d:

    feature      0  1  2  3  4  5  6  7
    column       a  b  c  d  b  d  b  d
    statistic       0     0  1  1  2  2
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import issparse

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, NUMBER, Column, Label
from gpuboost.data.matrix import ArrayMatrix, ColumnMatrix, SparseMatrix
from gpuboost.data.names import align_columns, column_name, find_column
from gpuboost.data.tables import Table
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.records import MISSING_BIN

MAX_NATIVE_LABELS = MISSING_BIN  # Up to this many labels get a bin each. A column with more gets target statistics.
MAX_STATISTICS = 16  # A column has one for each output, up to this number.

FLOAT32_FRACTION_LIMIT = 2**23  # From here on, every float32 is a whole number.
FLOAT32_INTEGER_LIMIT = 2**24  # Up to here, every whole number is a float32.
CLOCK_TEXT = re.compile(r"\d:\d\d:\d\d")  # The label of any date or duration has this in it.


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
        return all(kind == NUMBER for kind in self.kinds)

    @cached_property
    def column_of_feature(self) -> HostArray:
        """[feature]: the column that it comes from."""
        with_statistics = [column for column, labels in self.labels.items() if len(labels) > MAX_NATIVE_LABELS]
        columns = list(range(len(self.kinds)))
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
                return SparseMatrix(table.array)
            if self.is_numeric:
                return ArrayMatrix(kernels.adopt(table.array), kernels.take_rows)

        encoded_columns = []
        for column, position in enumerate(positions):
            numbers = self.encode(column, table.column(position))
            encoded_columns.append(kernels.adopt(numbers))
        return ColumnMatrix([encoded_columns[column] for column in self.column_of_feature])

    @cached_property
    def _accepts_sparse(self) -> bool:
        # No tree splits on a column that was empty in training, so its values need not be hidden.
        return all(kind in (NUMBER, EMPTY) for kind in self.kinds)

    def encode(self, column: int, given: Column) -> Array:
        """The numbers or codes, as [row], of what is given for a column. Missing values and unseen labels are NaN."""
        kind = self.kinds[column]
        if kind == given.kind and kind != CATEGORY:
            return given.values

        # Where either side has no values, there is no kind to compare.
        if kind == EMPTY or not given.has_values():
            return np.full(given.values.shape[0], np.nan, np.float32)

        if kind == CATEGORY and self._may_hold_labels(column, given.kind):
            return self._encode_labels(column, given.as_categories())

        message = f"Column {self.name_of(column)!r} held {kind} in training, but now holds {given.kind}"
        if given.labels:
            message += f" such as {given.labels[0]!r}"
        raise ValueError(f"{message}.")

    def _may_hold_labels(self, column: int, given_kind: str) -> bool:
        """Whether values of this kind can be the labels of a categorical column."""
        if given_kind in (CATEGORY, NUMBER):
            return True
        # Dates and durations can be only if they were so in training.
        known_labels = self.labels[column]
        return bool(known_labels) and CLOCK_TEXT.search(str(known_labels[-1])) is not None

    def _encode_labels(self, column: int, given: Column) -> HostArray:
        """Translate a categorical column's own codes into the model's."""
        known_labels = self.labels[column]
        if known_labels and not share_a_type(known_labels, given):
            raise ValueError(
                f"Column {self.name_of(column)!r} had labels like {known_labels[0]!r} in training, "
                f"but now has {given.labels[0]!r}."
            )
        model_codes = [self._code_of(column, label) for label in given.labels]
        model_codes.append(np.nan)  # MISSING_CODE picks the last entry.
        dtype = np.float32 if len(known_labels) < FLOAT32_INTEGER_LIMIT else np.float64
        return np.array(model_codes, dtype)[given.values]

    def _code_of(self, column: int, label: Label) -> float:
        """A label's code, or NaN if training did not see it. A fraction also matches in the other precision."""
        codes = self._codes[column]
        if label in codes:
            return codes[label]
        if not isinstance(label, float):
            return np.nan
        rounded = round_to_float32(label)
        if rounded in codes:  # Training had float32, and this is float64.
            return codes[rounded]
        return self._float32_codes[column].get(label, np.nan)  # Training had float64, and this is float32.

    @cached_property
    def _codes(self) -> dict[int, dict[Label, int]]:
        """By categorical column: each label's code."""
        codes = {}
        for column, labels in self.labels.items():
            codes[column] = {label: code for code, label in enumerate(labels)}
        return codes

    @cached_property
    def _float32_codes(self) -> dict[int, dict[Label, int]]:
        """The same, with fractions rounded to float32."""
        codes = {}
        for column, labels in self.labels.items():
            codes[column] = {round_to_float32(label): code for code, label in enumerate(labels)}
        return codes


def share_a_type(known_labels: list[Label], given: Column) -> bool:
    """Whether both have some text, or both some numbers. If not, no label can match, which is surely a mistake."""
    # The known labels have their numbers first and their text last, so the two ends show all their types.
    known_types = {isinstance(known_labels[0], str), isinstance(known_labels[-1], str)}
    given_types = {isinstance(label, str) for label in given.labels}
    return not known_types.isdisjoint(given_types)


def round_to_float32(label: Label) -> Label:
    """Round a fraction, unless it is too large for float32 to keep it apart from the whole numbers."""
    if isinstance(label, float) and abs(label) < FLOAT32_FRACTION_LIMIT:
        return float(np.float32(label))
    return label
