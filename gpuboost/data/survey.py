"""Learning a schema from tables that come one at a time, or from several processes."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, NUMBER, Label
from gpuboost.data.schema import MOST_STATISTICS, Schema, as_categories, find_column, has_values
from gpuboost.data.tables import Table

# Text that stands for a number or a date, as people and spreadsheets write them.
NUMBER_TEXT = re.compile(r"[\s(+\-−$€£¥]*(?=[.,]?\d)[\d.,'’\s]+([eE][+-]?\d+)?[\s)%$€£¥]*")  # noqa: RUF001
DATE_TEXT = re.compile(r"\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?)([ T]\d\d?:\d\d.*)?\s*")
PLACEHOLDERS = {"", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf"}
FEW_LABELS = 20  # of which some may be numbers or dates by chance, and all are learnt well as categories


def refuse_disguised_values(name: Hashable, labels: Sequence[Label]) -> None:
    texts = [text for text in map(str, labels) if text.strip().lower() not in PLACEHOLDERS]
    for what, pattern in [("dates", DATE_TEXT), ("numbers", NUMBER_TEXT)]:
        found = [text for text in texts if len(text) < 64 and pattern.fullmatch(text)]
        if len(found) == len(texts) > 2 or len(found) > max(FEW_LABELS, 0.8 * len(texts)):
            others = sorted(set(map(str, labels)) - set(found))[:3]
            raise ValueError(
                f"Column {name!r} is text, but holds {what} such as {found[len(found) // 2]!r}"
                + (f", besides {others}" if others else "")
                + f". Convert it to {what}; or, if they are labels, list it in categorical_features."
            )


def declared_columns(table: Table, categorical_features: Any) -> set[int]:
    keys = [] if isinstance(categorical_features, str) else list(categorical_features)
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != table.shape[1]:
            raise ValueError(f"categorical_features has {len(keys)} flags for {table.shape[1]} columns.")
        return set(np.flatnonzero(keys).tolist())
    try:
        return {find_column(key, table.names, table.shape[1]) for key in keys}
    except ValueError as error:
        raise ValueError(f"In categorical_features: {error}") from None


@dataclass
class Survey:
    """What some rows show of the columns."""

    names: list[Hashable] | None
    kinds: list[str]
    labels: dict[int, set[Label]]
    text: set[int]  # the columns that are categorical only because they hold text

    @classmethod
    def of(cls, table: Table, rows: HostArray | None, categorical_features: Any) -> "Survey":
        """Labels count from the given rows, or all."""
        declared = declared_columns(table, categorical_features)
        names = table.names and [name if isinstance(name, str | int) else str(name) for name in table.names]
        survey = cls(names, [NUMBER] * table.shape[1], {}, set())
        for index in sorted(declared) if table.array is not None else range(table.shape[1]):
            column = as_categories(table.column(index)) if index in declared else table.column(index)
            survey.kinds[index] = column.kind if has_values(column) else EMPTY
            if survey.kinds[index] == CATEGORY:
                counts = np.bincount(1 + (column.values if rows is None else column.values[rows]))
                survey.labels[index] = {column.labels[code] for code in np.flatnonzero(counts[1:]).tolist()}
                survey.text |= set() if column.declared else {index}
        return survey

    def add(self, other: "Survey") -> "Survey":
        """Take in what other rows show. Their columns may be in another order if they have names."""
        layout = Schema(self.names, self.kinds, {}, 1)
        for index, place in enumerate(layout.align(Table((1, len(other.kinds)), other.names), "the first batch")):
            kinds = {self.kinds[index], other.kinds[place]} - {EMPTY}
            if len(kinds) > 1:
                raise ValueError(
                    f"Column {layout.name_of(index)!r} holds {' in some rows and '.join(sorted(kinds))} in others."
                )
            self.kinds[index] = kinds.pop() if kinds else EMPTY
            if place in other.labels:
                self.labels.setdefault(index, set()).update(other.labels[place])
                self.text |= {index} if place in other.text else set()
        return self

    def schema(self, n_outputs: int) -> Schema:
        labels = {
            index: sorted(self.labels[index], key=lambda each: (isinstance(each, str), each))
            for index in sorted(self.labels)
        }
        schema = Schema(self.names, self.kinds, labels, min(n_outputs, MOST_STATISTICS))
        for index in sorted(self.text):
            refuse_disguised_values(schema.name_of(index), labels[index])
        return schema
