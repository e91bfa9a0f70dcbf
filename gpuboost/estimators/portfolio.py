"""The kinds of tree that held-out rows choose among. Each is a change to the defaults.

A default fit takes the best of a few. A search without a `param_grid` tries more, which err in different ways, so that
their weighted mean beats each of them.
"""

from dataclasses import replace
from typing import Any

from gpuboost.data.schema import Schema
from gpuboost.engine.parameters import Parameters
from gpuboost.estimators.defaults import LARGE_ROWS, automatic_names
from gpuboost.estimators.parameters import BoostingParameters

Changes = dict[str, Any]

SHALLOW: Changes = {"max_depth": 4, "depth_spread": 3, "random_splits": 0.4}
DEEP_AND_RANDOM: Changes = {"max_depth": 10, "depth_spread": 3, "random_splits": 1.0, "max_features": 0.9}
GREEDY: Changes = {"max_depth": 6, "depth_spread": 0, "random_splits": 0.0, "subsample": 0.8, "max_features": 0.3}
WITH_PAIRS: Changes = {"max_label_pairs": 36}

TRIAL_CANDIDATES = [{}, SHALLOW, WITH_PAIRS]
# All members must share one intercept and one set of label features, apart from pairs. So none may change `init` or
# `random_state`, and all that have pairs must allow equally many.
MEMBERS = [{}, DEEP_AND_RANDOM, SHALLOW, GREEDY, WITH_PAIRS]
MEMBERS_ON_LARGE_DATA = 2  # the first of them


def free_parameters(estimator: BoostingParameters, schema: Schema) -> set[str]:
    """The names that may be changed: those that the user has left automatic, and that suit the columns."""
    free = set(automatic_names(estimator))
    if estimator.max_depth != "auto" or estimator.max_leaf_nodes is not None:
        # A given size of tree also bounds the order of interactions, which pairs would double.
        free -= {"max_depth", "depth_spread", "max_label_pairs"}
    if len(schema.labels) < 2:
        free.discard("max_label_pairs")
    if estimator.bootstrap:
        free.discard("subsample")
    return free


def only_free(table: list[Changes], estimator: BoostingParameters, schema: Schema) -> list[Changes]:
    """The table without the changes that may not be made, and without the entries that then repeat another."""
    free = free_parameters(estimator, schema)
    entries: list[Changes] = []
    for changes in table:
        allowed = {name: value for name, value in changes.items() if name in free}
        if allowed not in entries:
            entries.append(allowed)
    return entries


def trial_candidates(
    estimator: BoostingParameters, parameters: Parameters, schema: Schema, n_rows: int
) -> list[Parameters]:
    """What a default fit's trial compares, given the resolved parameters."""
    if n_rows >= LARGE_ROWS or "max_depth" not in free_parameters(estimator, schema):
        return [parameters]
    return [replace(parameters, **changes) for changes in only_free(TRIAL_CANDIDATES, estimator, schema)]


def list_members(search: BoostingParameters, schema: Schema, n_rows: int) -> list[Changes]:
    """Each member's changes to the search's parameters. Some may come to the same."""
    return only_free(MEMBERS if n_rows < LARGE_ROWS else MEMBERS[:MEMBERS_ON_LARGE_DATA], search, schema)
