"""The numbers that LightGBM takes for zero.

It reads any number within 1e-35 of zero as zero, before a tree sees it. A threshold in that zone is common: one at 0
parts zero from positive amounts. LightGBM would then send a positive number in the zone the wrong way. So `encode`
moves such a number to just outside of the zone, which changes its way at no split of the model:

                     zone
        ──────┬────────0────┃──x──┬──────       ┃ is a threshold
                               └──▶

That serves for one threshold on each side of zero. A number between two would have nowhere to go.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model

ZONE = float(np.float32(1e-35))  # LightGBM's kZeroThreshold. The zone includes it.
OUTSIDE = float(np.nextafter(ZONE, 1.0))


def thresholds_in_zone(forest: Forest) -> dict[int, HostArray]:
    """By feature that has any: the distinct thresholds that part zero from −OUTSIDE or from OUTSIDE, rising."""
    nodes = forest.nodes
    has_threshold = ~forest.is_leaf & (nodes["categorical"] == 0)
    splits = nodes[has_threshold & (nodes["threshold"] >= -OUTSIDE) & (nodes["threshold"] < OUTSIDE)]
    thresholds: dict[int, set[float]] = {}
    for feature, threshold in splits[["feature", "threshold"]].tolist():
        thresholds.setdefault(feature, set()).add(threshold)
    return {feature: np.array(sorted(values)) for feature, values in thresholds.items()}


def move_out_of_zone(features: HostArray, forest: Forest) -> None:
    """Change those numbers of float64 [row, feature] that must not be taken for zero, in place."""
    is_in_zone = (features >= -ZONE) & (features <= ZONE) & (features != 0)
    if not is_in_zone.any():
        return
    for feature, thresholds in thresholds_in_zone(forest).items():
        rows = np.flatnonzero(is_in_zone[:, feature])
        values = features[rows, feature]
        moved = np.copysign(OUTSIDE, values)
        # Two numbers go the same way at all splits if they have equally many thresholds below them.
        n_below = thresholds.searchsorted(values)
        must_move = n_below != thresholds.searchsorted(0.0)
        may_move = n_below == thresholds.searchsorted(moved)
        features[rows, feature] = np.where(must_move & may_move, moved, values)


def refuse_splits_within_zone(model: Model) -> None:
    for feature, thresholds in thresholds_in_zone(model.forest).items():
        for on_one_side in (thresholds[thresholds < 0], thresholds[thresholds >= 0]):
            if len(on_one_side) > 1:
                name = model.schema.name_of(model.schema.column_of_feature[feature])
                raise ValueError(
                    f"LightGBM takes all numbers within 1e-35 of zero for zero, but column {name!r} is split at "
                    f"{on_one_side[0]:.3g} and at {on_one_side[1]:.3g}. Rescale it and fit again, or use to_onnx."
                )
