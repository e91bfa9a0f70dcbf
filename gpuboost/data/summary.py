"""Learning a schema from the training data.

The data may come in batches, or be spread over workers. So each table is summarised alone, by its columns' kinds and
labels. The summaries are merged, and the last one becomes the `Schema`.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, NUMBER, OFFSET, Column, Label
from gpuboost.data.names import align_columns, column_name, find_column, plain_names
from gpuboost.data.schema import Schema
from gpuboost.data.tables import Table, refuse_sparse_labels
from gpuboost.data.text import PATTERN_OF_KIND, is_missing_text, looks_like, read_number, read_time

# A text column is refused if all its labels look like numbers, or most do; and likewise for dates and times. But in a
# short list some may look so by chance, and a few numbers are learnt as well as categories as they would be in order.
MAX_LOOKALIKES_IF_ALL = 2
MAX_LOOKALIKES_IF_MOST = 20
SHARE_THAT_IS_MOST = 0.8
MAX_EXAMPLES = 3  # of the other labels, in the error message


@dataclass
class ColumnSummary:
    """What some of the training rows show of the columns."""

    names: list[Hashable] | None  # [column]
    kinds: list[str]  # [column]: EMPTY until a value is seen
    labels: dict[int, set[Label]]  # by categorical column
    text_columns: set[int]  # those that are categorical only because they hold text

    @classmethod
    def of(
        cls,
        table: Table,
        rows: HostArray | None,
        categorical_features: str | Iterable[object],
        offset_column: int | None,
    ) -> "ColumnSummary":
        """Summarise one table. Labels are taken only from `rows`, or from all rows if that is None."""
        n_columns = table.shape[1]
        names = None if table.names is None else plain_names(table.names)
        summary = cls(names, kinds=[NUMBER] * n_columns, labels={}, text_columns=set())

        declared = declared_columns(table, categorical_features)
        if offset_column in declared:
            raise ValueError("The offset_column is no feature, so it cannot be in categorical_features.")
        if declared:
            refuse_sparse_labels(table)
        # An array's columns are known to hold numbers, unless the user declares otherwise.
        columns_to_read = range(n_columns) if table.array is None else sorted(declared)
        for index in columns_to_read:
            summary._read_column(index, table, index, rows, is_declared=index in declared)
        if offset_column is not None:
            summary.kinds[offset_column] = OFFSET
        return summary

    @classmethod
    def of_further(
        cls, table: Table, rows: HostArray | None, categorical_features: str | Iterable[object], schema: Schema
    ) -> "ColumnSummary":
        """The same for a warm start, in the order of its model's columns. It reads only those that can bring news."""
        positions = align_columns(schema.names, len(schema.kinds), table.names, table.shape[1], "the model")
        declared = declared_columns(table, categorical_features)
        summary = cls(schema.names, list(schema.kinds), labels={}, text_columns=set())
        if schema.is_numeric:
            return summary
        for index, position in enumerate(positions):
            if schema.kinds[index] == CATEGORY:
                summary._read_column(index, table, position, rows, is_declared=True)
            elif schema.kinds[index] == EMPTY:
                summary._read_column(index, table, position, rows, is_declared=position in declared)
        return summary

    def _read_column(self, index: int, table: Table, position: int, rows: HostArray | None, is_declared: bool) -> None:
        """Note what the column with this index holds. In the table it is at `position`."""
        entries = table.sparse_column(position)
        if entries is not None and not is_declared:
            self.kinds[index] = NUMBER if entries.has_values() else EMPTY
            return
        column = table.column(position)
        if is_declared:
            column = column.as_categories()
        if not column.has_values():
            self.kinds[index] = EMPTY
            return
        self.kinds[index] = column.kind
        if column.kind == CATEGORY:
            self.labels[index] = labels_in_use(column, rows)
            if not column.is_declared:
                self.text_columns.add(index)

    def add(self, other: "ColumnSummary") -> "ColumnSummary":
        """Merge the summary of other rows into this one, and return this. Named columns may be in another order."""
        positions = align_columns(self.names, len(self.kinds), other.names, len(other.kinds), "the first batch")
        if self.names is None:  # Later batches with names must then agree with this one.
            self.names = other.names
        brings_no_news = positions == range(len(self.kinds)) and other.kinds == self.kinds and not other.labels
        if brings_no_news:
            return self
        for index, other_index in enumerate(positions):
            self._add_kind(index, other.kinds[other_index])
            if other_index in other.labels:
                self.labels.setdefault(index, set()).update(other.labels[other_index])
            if other_index in other.text_columns:
                self.text_columns.add(index)
        return self

    def _add_kind(self, index: int, other_kind: str) -> None:
        kind = self.kinds[index]
        if kind == EMPTY:
            self.kinds[index] = other_kind
        elif other_kind not in (kind, EMPTY):
            first, second = sorted([kind, other_kind])
            name = column_name(self.names, index)
            raise ValueError(f"Column {name!r} holds {first} in some rows and {second} in others.")

    def schema(self) -> Schema:
        """The schema without any label feature. Its labels are sorted, so the rows' order does not matter."""
        labels = {}
        for index in sorted(self.labels):
            # A file that is read in pieces may have a label as a number or a date in some, and as text in others.
            repeated = numbers_also_in_text(self.labels[index]) | dates_also_in_text(self.labels[index])
            labels[index] = sorted(self.labels[index] - repeated, key=numbers_before_text)
        for index in sorted(self.text_columns):
            refuse_values_written_as_text(column_name(self.names, index), labels[index])
        return Schema(self.names, self.kinds, labels)


def declared_columns(table: Table, categorical_features: str | Iterable[object]) -> set[int]:
    """The positions of the columns that the parameter lists by name, by position, or with a flag for each column."""
    if isinstance(categorical_features, str):  # It leaves the choice to the columns' types.
        return set()
    n_columns = table.shape[1]
    keys = list(categorical_features)
    is_mask = len(keys) > 0 and all(isinstance(key, bool | np.bool_) for key in keys)
    if is_mask:
        if len(keys) != n_columns:
            raise ValueError(f"categorical_features has {len(keys)} flags for {n_columns} columns.")
        return {index for index, is_categorical in enumerate(keys) if is_categorical}
    try:
        return {find_column(key, table.names, n_columns) for key in keys}
    except ValueError as error:
        raise ValueError(f"In categorical_features: {error}") from None


def labels_in_use(column: Column, rows: HostArray | None) -> set[Label]:
    """The labels that occur in those rows of a categorical column, or in any row if `rows` is None."""
    codes = column.values if rows is None else column.values[rows]
    # The shift moves MISSING_CODE to 0, whose count is then left out.
    row_counts = np.bincount(codes + 1)[1:]
    return {column.labels[code] for code in np.flatnonzero(row_counts).tolist()}


def numbers_also_in_text(labels: set[Label]) -> set[Label]:
    """The numbers that are also among the labels as text, which they will match."""
    types = set(map(type, labels))
    if str not in types or len(types) == 1:
        return set()
    return labels & {read_number(label) for label in labels if isinstance(label, str)}


def dates_also_in_text(labels: set[Label]) -> set[Label]:
    """The same for dates, whose labels have a "T" after the day. Text that a file holds seldom has."""
    dates = {label for label in labels if isinstance(label, str) and label.startswith("T", len("2024-03-01"))}
    if not dates:
        return set()
    times_in_text = {read_time(label) for label in labels - dates if isinstance(label, str)} - {None}
    return {date for date in dates if read_time(date) in times_in_text} if times_in_text else set()


def numbers_before_text(label: Label) -> tuple[bool, Label]:
    """A key that sorts labels of mixed types."""
    return isinstance(label, str), label


def lookalikes_if_most(kind: str, texts: Sequence[str]) -> list[str]:
    """The texts that look like values of this kind, or none as soon as it is clear that they are not the most."""
    lookalikes = []
    n_others_allowed = (1 - SHARE_THAT_IS_MOST) * len(texts) + 1
    for n_seen, text in enumerate(texts, 1):
        if looks_like(kind, text):
            lookalikes.append(text)
        elif n_seen - len(lookalikes) > n_others_allowed:
            return []
    return lookalikes


def refuse_values_written_as_text(name: Hashable, labels: Sequence[Label]) -> None:
    """Raise if a text column plainly holds numbers, dates or times. As categories, they would lose their order."""
    all_texts = [str(label) for label in labels]
    texts = [text for text in all_texts if not is_missing_text(text)]
    for kind in PATTERN_OF_KIND:
        lookalikes = lookalikes_if_most(kind, texts)
        n_lookalikes = len(lookalikes)
        all_look_so = n_lookalikes == len(texts) and n_lookalikes > MAX_LOOKALIKES_IF_ALL
        most_look_so = n_lookalikes > SHARE_THAT_IS_MOST * len(texts) and n_lookalikes > MAX_LOOKALIKES_IF_MOST
        if all_look_so or most_look_so:
            finding = f"Column {name!r} is text, but holds {kind} such as {lookalikes[n_lookalikes // 2]!r}"
            other_texts = sorted(set(all_texts) - set(lookalikes))
            if other_texts:
                finding += f", besides {other_texts[:MAX_EXAMPLES]}"
            advice = f"Convert it to {kind}; or, if they are labels, list it in categorical_features."
            raise ValueError(f"{finding}. {advice}")
