"""What each row has besides its features."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import ALONE, Communicator


class Targets(NamedTuple):
    """The rows that a loss is fitted to, on the host. In a distributed fit they are one worker's share."""

    target: HostArray  # [row], or [row, column], which has NaN where an entry is missing
    weight: HostArray | None  # [row], above zero
    offset: HostArray | None = None  # [row]
    communicator: Communicator = ALONE  # the way to the workers that hold the other rows
    label_weights: HostArray | None = None  # [label, 0 or 1]: a further factor on the weight of such an entry

    @property
    def n_rows(self) -> int:
        """Those of this worker."""
        return len(self.target)

    @property
    def total_weight(self) -> Fraction:
        """That of all workers' rows."""
        if self.weight is None:
            return Fraction(self.communicator.total_count(self.n_rows))
        return self.communicator.exact_sum(self.weight.astype(np.float64))

    def mean(self, values: HostArray) -> float:
        """The weighted mean of a value for each row, over all workers."""
        weighted = values if self.weight is None else values * self.weight
        return float(self.communicator.exact_sum(weighted) / self.total_weight)

    def take(self, rows: slice | HostArray) -> "Targets":
        weight = None if self.weight is None else self.weight[rows]
        offset = None if self.offset is None else self.offset[rows]
        return self._replace(target=self.target[rows], weight=weight, offset=offset)

    def weighted_by_class(self, factor_of_class: HostArray) -> "Targets":
        """For targets that are class numbers, as [row]."""
        factors = factor_of_class[self.target.astype(np.intp)]
        return self._replace(weight=factors if self.weight is None else factors * self.weight)

    # A matrix of targets has a column for each output. A single target counts as its own only column.

    @property
    def n_columns(self) -> int:
        return 1 if self.target.ndim == 1 else self.target.shape[1]

    def rows_with(self, column: int) -> slice | HostArray:
        """The rows that have a target in this column."""
        if self.target.ndim == 1:
            return slice(None)
        is_present = ~np.isnan(self.target[:, column])
        return slice(None) if is_present.all() else np.flatnonzero(is_present)

    def of_column(self, column: int) -> "Targets":
        """Those rows, with that target as [row] and with their weights for it."""
        if self.target.ndim == 1:
            return self
        own = self._replace(target=self.target[:, column], label_weights=None).take(self.rows_with(column))
        return own if self.label_weights is None else own.weighted_by_class(self.label_weights[column])

    def by_column(self) -> Iterator["Targets"]:
        return map(self.of_column, range(self.n_columns))

    @property
    def differs_by_column(self) -> bool:
        """Whether the columns differ in their rows or in their weights, on any worker."""
        if self.target.ndim == 1:
            return False
        return self.label_weights is not None or self.communicator.total_count(np.isnan(self.target).any()) > 0

    def weight_of_terms(self, terms_per_row: int) -> float:
        """What a mean metric's sum is divided by. A missing target has no term."""
        if not self.differs_by_column:
            return float(self.total_weight) * terms_per_row
        total = sum((own.total_weight for own in self.by_column()), Fraction())
        return float(total * terms_per_row / self.n_columns)
