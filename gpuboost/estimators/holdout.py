"""Choosing the rows to hold out, by a hash of the seed, so that every device and worker chooses the same."""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import HOLD_OUT, combine, derive_key


def stratified_order(target: HostArray, seed: int) -> HostArray:
    """The rows by target, or by its first column, and ties by hash. Evenly spaced ones make a stratified sample."""
    hashes = combine(derive_key(seed, HOLD_OUT, 0), np.arange(len(target)))
    first_column = np.atleast_2d(target.T)[0]
    return np.lexsort((hashes, first_column))


def hold_out(target: HostArray, fraction: float, seed: int, keep_each_value: bool) -> HostArray:
    """Mark a stratified part of the rows. With `keep_each_value`, every value of the target keeps a training row."""
    n_rows = len(target)
    n_held = max(round(fraction * n_rows), 1)
    middles_of_strata = (2 * np.arange(n_held) + 1) * n_rows // (2 * n_held)
    is_held = np.zeros(n_rows, bool)
    is_held[stratified_order(target, seed)[middles_of_strata]] = True
    if keep_each_value:
        values, first_rows = np.unique(target, return_index=True)
        has_no_training_row = ~np.isin(values, target[~is_held])
        is_held[first_rows[has_no_training_row]] = False
    if is_held.all() or not is_held.any():
        raise ValueError(f"early_stopping=True cannot hold out {fraction:.0%} of {n_rows} samples: too few rows.")
    return is_held
