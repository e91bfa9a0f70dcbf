"""Each row's offset, which the user gives as an argument, or as the column of `X` that `offset_column` names."""

from collections.abc import Hashable
from typing import Any

from gpuboost.array_types import HostArray
from gpuboost.data.checks import check_offset
from gpuboost.data.columns import EMPTY, NUMBER
from gpuboost.data.names import align_columns, column_name, find_column, plain_names
from gpuboost.data.schema import Schema
from gpuboost.data.tables import Table


class OffsetReader:
    """Reads the offsets of one fit's tables, or of those that one model is applied to.

    `key` is the parameter `offset_column`. A position counts among the columns of the model, or else among those of the
    first table, since later tables may have their named columns in another order. An error message names `owner` as
    the one who expects other columns.
    """

    def __init__(self, key: object, owner: str, schema: Schema | None = None) -> None:
        self.key = key
        self.owner = owner
        self.names: list[Hashable] | None = None
        self.n_columns = 0
        self.column: int | None = None
        if schema is None:
            return
        self.locate(schema.names, len(schema.kinds))
        if self.column != schema.offset_column:
            fitted_key = None if schema.offset_column is None else schema.name_of(schema.offset_column)
            raise ValueError(f"The model was fitted with offset_column={fitted_key!r}, which cannot become {key!r}.")

    def locate(self, names: list[Hashable] | None, n_columns: int) -> None:
        """Take these as the columns that all tables have, and find the offset among them."""
        if self.key is None:
            return
        self.names = names
        self.n_columns = n_columns
        try:
            self.column = find_column(self.key, names, n_columns)
        except ValueError as error:
            raise ValueError(f"In offset_column: {error}") from None
        if n_columns == 1:
            raise ValueError("X has no column besides its offset_column, but at least one feature is required.")

    def position_in(self, table: Table) -> int | None:
        """Which of a table's columns is the offset, if any."""
        if self.column is None and self.key is not None:
            self.locate(None if table.names is None else plain_names(table.names), table.shape[1])
        if self.column is None:
            return None
        return align_columns(self.names, self.n_columns, table.names, table.shape[1], self.owner)[self.column]

    def read(self, table: Table, given: Any, argument: str = "offset") -> HostArray | None:
        """The offsets as float64 [row], or None. `given` is the value of the argument that is named so."""
        n_rows = table.shape[0]
        position = self.position_in(table)
        if position is None:
            return check_offset(given, argument, n_rows)

        title = f"The offset_column {column_name(table.names, position)!r}"
        if given is not None:
            raise ValueError(f"{title} holds the offset, so `{argument}` must not be given too.")
        column = table.column(position)
        if column.kind not in (NUMBER, EMPTY):
            raise ValueError(f"{title} must hold numbers, but it holds {column.kind}.")
        return check_offset(column.values, title, n_rows)
