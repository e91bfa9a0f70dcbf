"""What a search without a `param_grid` tries. Its members err in different ways, so their mean beats each of them."""

from dataclasses import fields
from typing import Any

from gpuboost.data.schema import Schema
from gpuboost.estimators.defaults import LARGE_ROWS, TRIED_PAIRS, automatic_pairs
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.losses.base import USUAL_LEAF_ROWS, Loss

# Each member is a change to the defaults. All must share one intercept and one set of label features, apart from pairs.
# So none may change `init` or `random_state`, and all that have pairs must allow equally many.
MEMBERS: list[dict[str, Any]] = [
    {},
    {"max_depth": 6, "depth_spread": 0, "random_splits": 1.0, "max_features": 0.7},
    {"max_depth": 3, "depth_spread": 0},
    {"min_samples_leaf": 1, "l2_regularization": 3.0},
    {"max_depth": 6, "depth_spread": 0, "random_splits": 0.0},
    {"max_label_pairs": TRIED_PAIRS},
]
MEMBERS_ON_LARGE_DATA = 2  # the first of the table


def free_parameters(search: BoostingParameters, loss: Loss, schema: Schema, n_rows: int) -> set[str]:
    """The names that a member may change: those that the user has left automatic, and that suit the loss and rows."""
    values = {field.name: getattr(search, field.name) for field in fields(search)}
    free = {name for name, value in values.items() if isinstance(value, str) and value == "auto"}
    if search.max_depth != "auto" or search.max_leaf_nodes is not None:
        free -= {"max_depth", "depth_spread"}
    if loss.refits or loss.fewest_leaf_rows() > USUAL_LEAF_ROWS:
        free.discard("min_samples_leaf")  # A quantile of a few residuals is a poor leaf.
    if not automatic_pairs(search, schema, n_rows):
        free.discard("max_label_pairs")
    return free


def list_members(search: BoostingParameters, loss: Loss, schema: Schema, n_rows: int) -> list[dict[str, Any]]:
    """Each member's changes to the search's parameters. Some may come to the same."""
    free = free_parameters(search, loss, schema, n_rows)
    members = MEMBERS if n_rows < LARGE_ROWS else MEMBERS[:MEMBERS_ON_LARGE_DATA]
    return [{name: value for name, value in member.items() if name in free} for member in members]
