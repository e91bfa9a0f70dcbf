"""Choosing the rows to hold out, by hashes, so that every device and worker chooses the same.

Rows are held out in groups. A group is a query, or a row with its copies, and most often a single row.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.estimators.task import Task
from gpuboost.exact.hashing import HOLD_OUT, MASK, combine, derive_key

NO_FOLD = -1  # of rows that are never held out
RARE_KIND_ROWS = 100  # A sample takes all rows of a class that has fewer.


class Groups(NamedTuple):
    """The groups of all workers' rows."""

    of_row: HostArray  # [row]: its group
    strata: HostArray  # [group], as `Task.strata`
    kinds: HostArray  # [group, column], as `Task.kinds`
    has_target: HostArray = np.empty((0, 0), bool)  # [group, column], for the columns that have missing entries

    @property
    def n_groups(self) -> int:
        return len(self.strata)

    def stratified_order(self, seed: int) -> HostArray:
        """The groups by stratum, and ties by hash. Evenly spaced ones make a stratified sample."""
        hashes = combine(derive_key(seed, HOLD_OUT, 0), np.arange(self.n_groups))
        return np.lexsort((hashes, self.strata))

    def deal(self, n_folds: int, seed: int) -> HostArray:
        """[group]: its fold. The folds are stratified."""
        fold_of_group = np.empty(self.n_groups, np.int64)
        fold_of_group[self.stratified_order(seed)] = np.arange(self.n_groups) % n_folds
        return fold_of_group

    def keep_each_kind(self, fold_of_group: HostArray) -> None:
        """Where one fold would hold out all rows of a kind, such as a class, take one group out of that fold."""
        for column in self.kinds.T:
            _, first_groups, kind = np.unique(column, return_index=True, return_inverse=True)
            is_in_another_fold = fold_of_group != fold_of_group[first_groups][kind]
            is_spread = np.isin(np.arange(len(first_groups)), kind[is_in_another_fold])
            fold_of_group[first_groups[~is_spread]] = NO_FOLD

    def keep_each_target(self, fold_of_group: HostArray) -> None:
        """The same for the rows that have a target which others lack. Without any, its output cannot be fitted."""
        for column in self.has_target.T:
            groups = np.flatnonzero(column)
            if len(np.unique(fold_of_group[groups])) == 1:
                fold_of_group[groups[0]] = NO_FOLD


def find_groups(task: Task, finder: CopyFinder) -> Groups:
    """The groups of the finder's rows."""
    part = finder.part
    own_outcomes, _ = task.split_queries(part.targets.target)
    originals = finder.find_originals(own_outcomes)
    target = part.gather(part.targets.target)
    _, queries = task.split_queries(target)
    keys = originals if queries is None else find_original_queries(queries, originals)
    _, first_rows, group_of_row = np.unique(keys, return_index=True, return_inverse=True)
    has_target = ~np.isnan(target[first_rows]).reshape(len(first_rows), -1)
    has_target = has_target[:, ~has_target.all(axis=0)]
    return Groups(group_of_row, task.strata(target)[first_rows], task.kinds(target)[first_rows], has_target)


def find_original_queries(queries: HostArray, originals: HostArray) -> HostArray:
    """For each row, the first query that consists of copies of the same rows as its own query does."""
    distinct_queries, query = np.unique(queries, return_inverse=True)
    sums_of_hashes = np.zeros((len(distinct_queries), 2), np.int64)
    np.add.at(sums_of_hashes, query, combine(np.arange(2), originals[:, None]))
    _, first_queries, contents = np.unique(sums_of_hashes, axis=0, return_index=True, return_inverse=True)
    return first_queries[contents.ravel()][query]


def hold_out(groups: Groups, fraction: float, seed: int) -> HostArray:
    """Mark a stratified part of all workers' rows, for early stopping."""
    n_held = max(round(fraction * groups.n_groups), 1)
    middles_of_strata = (2 * np.arange(n_held) + 1) * groups.n_groups // (2 * n_held)
    fold_of_group = np.full(groups.n_groups, NO_FOLD)
    fold_of_group[groups.stratified_order(seed)[middles_of_strata]] = 0
    is_all_held = (fold_of_group == 0).all()
    groups.keep_each_kind(fold_of_group)
    is_held = fold_of_group[groups.of_row] == 0
    if is_all_held or not is_held.any():
        raise ValueError(f"early_stopping=True cannot hold out {fraction:.0%} of {len(is_held)} samples: too few rows.")
    return is_held


def own_values(values: HostArray, dataset: Dataset) -> HostArray:
    """Given a value for each of all workers' rows, those of this worker's."""
    return values if dataset.row_numbers is None else values[dataset.row_numbers]


def count_kinds(column: HostArray, dataset: Dataset) -> HostArray:
    """For each value of a column of `Task.kinds`, its rows on all workers."""
    communicator = dataset.communicator
    n_kinds = max(communicator.allgather(int(column.max(initial=0)))) + 1
    return communicator.allreduce(np.bincount(column, minlength=n_kinds))


def sample_rows(task: Task, dataset: Dataset, share: float, seed: int) -> HostArray:
    """About this share of the dataset's rows, rising, with whole queries and with all rows of a rare kind."""
    target = dataset.targets.target
    _, queries = task.split_queries(target)
    units = dataset.numbers_of(slice(0, dataset.n_rows)) if queries is None else queries
    is_sampled = combine(derive_key(seed, HOLD_OUT, 1), units) <= int(share * MASK)
    for column in task.kinds(target).T:
        rare_kinds = np.flatnonzero(count_kinds(column, dataset) < RARE_KIND_ROWS)
        is_sampled |= np.isin(column, rare_kinds)
    return np.flatnonzero(is_sampled)
