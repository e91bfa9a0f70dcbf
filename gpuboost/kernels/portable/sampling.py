"""The rows and the features that a round's trees may use. Both are drawn by hashes, so no generator has a state."""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.hashing import ROW_SAMPLE, TREE_FEATURES, combine, derive_key, shuffle
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.records import Settings
from gpuboost.kernels.training_inputs import TrainingInputs


class FeatureDraw(NamedTuple):
    features: HostArray  # rising, so that the first of equal splits is on the lowest feature
    positions: HostArray  # where each of them came in the draw, which a node's own draw shuffles again


def draw_rows(training_rows: Array, target: Array, inputs: TrainingInputs, draw_number: int) -> Array:
    """One sample's rows, each as often as it is drawn. `target` is that of its output, as [row]."""
    xp = array_namespace(training_rows)
    row_numbers = training_rows
    if inputs.row_numbers is not None:
        # Hashing a row's number among all workers' rows makes its draws the same however the rows are shared out.
        row_numbers = convert_like(inputs.row_numbers, training_rows)
    hashes = combine(derive_key(inputs.settings.seed, ROW_SAMPLE, draw_number), row_numbers)
    if inputs.settings.has_missing_targets:
        has_target = ~xp.isnan(target[: training_rows.shape[0]])
        training_rows = training_rows[has_target]
        hashes = hashes[has_target]
    return xp.concat([training_rows[hashes >= limit] for limit in inputs.draw_limits.tolist()])


def draw_features(settings: Settings, round_number: int) -> FeatureDraw:
    key = derive_key(settings.seed, TREE_FEATURES, round_number)
    drawn = shuffle(key, np.arange(settings.tree_features), settings.n_features)
    positions = np.argsort(drawn)
    return FeatureDraw(drawn[positions], positions)


def count_passed_over(
    settings: Settings, path_hashes: HostArray, draw_positions: HostArray, is_allowed: HostArray
) -> HostArray:
    """By node, the barred features that come in its shuffle before it has `node_features` allowed ones.

    `is_allowed` is [node, feature], and `draw_positions` says where each of those features came in the round's draw.
    """
    places = shuffle(path_hashes[:, None], draw_positions, settings.tree_features)
    is_allowed_by_place = np.empty_like(is_allowed)
    np.put_along_axis(is_allowed_by_place, places, is_allowed, axis=1)
    needs_more = np.cumsum(is_allowed_by_place, axis=1) < settings.node_features
    return np.count_nonzero(needs_more & ~is_allowed_by_place, axis=1)
