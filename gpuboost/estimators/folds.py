"""The folds of a search: the user's own, or stratified ones."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv

from gpuboost.array_types import HostArray
from gpuboost.data.checks import as_column
from gpuboost.estimators.holdout import Groups
from gpuboost.kernels.arrays import cuda_index, to_host


class Fold(NamedTuple):
    """Rows as the user numbers them, with those whose weight is zero."""

    training_rows: HostArray
    held_rows: HostArray


class GivenRows(NamedTuple):
    """The user's rows."""

    n_rows: int
    kept_rows: HostArray | None  # those whose weight is above zero, unless that is all

    def split(self, cv: Any, y: Any, groups: Any) -> list[Fold]:
        splitter = GroupKFold(cv) if isinstance(cv, Integral) else check_cv(cv)
        no_features = np.empty((self.n_rows, 0))
        target = as_column(y, "y", self.n_rows, may_be_matrix=True)
        if groups is not None:
            groups = as_column(groups, "groups", self.n_rows)
        splits = splitter.split(no_features, target, groups)
        return [Fold(self.as_row_numbers(training), self.as_row_numbers(held)) for training, held in splits]

    def as_row_numbers(self, selection: Any) -> HostArray:
        """From whatever NumPy takes as an index: positions, negative ones too, or flags."""
        on_host = selection if cuda_index(selection) is None else to_host(selection)
        return np.arange(self.n_rows)[on_host]

    def stratified_folds(self, groups: Groups, n_folds: int, seed: int) -> list[Fold]:
        """A row's copies are in its own fold, so there are no more folds than rows besides copies."""
        n_folds = min(n_folds, groups.n_groups)
        fold_of_group = groups.deal(n_folds, seed)
        groups.keep_each_target(fold_of_group)
        # Rows of weight zero get a fold too, so that they get an out-of-fold prediction.
        fold_of_row = np.arange(self.n_rows) % n_folds
        kept_rows = slice(None) if self.kept_rows is None else self.kept_rows
        fold_of_row[kept_rows] = fold_of_group[groups.of_row]
        return [
            Fold(np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)) for fold in range(n_folds)
        ]

    def are_kept(self, rows: HostArray) -> HostArray:
        """For each of these rows of the user's, whether its weight is above zero."""
        return np.ones(len(rows), bool) if self.kept_rows is None else np.isin(rows, self.kept_rows)

    def kept_positions(self, rows: HostArray) -> HostArray:
        """Those of the user's rows whose weight is above zero, as positions among all such rows."""
        if self.kept_rows is not None:
            rows = np.searchsorted(self.kept_rows, rows[self.are_kept(rows)])
        if not len(rows):
            raise ValueError("A fold of cv has no training rows, or no held-out rows, whose weight is above zero.")
        return rows
