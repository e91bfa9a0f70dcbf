"""The kinds of tree that held-out rows choose among. Each is a change to the defaults.

A default fit takes the best of a few. A search without a `param_grid` tries more, which err in different ways, so that
their weighted mean beats each of them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.columns import NUMBER
from gpuboost.data.schema import Schema
from gpuboost.engine.constraints import monotone_directions
from gpuboost.engine.parameters import Parameters
from gpuboost.estimators.defaults import LARGE_ROWS, automatic_names
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.explain.trees import feature_importances
from gpuboost.model.model import Model

Changes = dict[str, Any]

SHALLOW: Changes = {"max_depth": 4, "depth_spread": 3, "random_splits": 0.4}
DEEP_AND_RANDOM: Changes = {"max_depth": 10, "depth_spread": 3, "random_splits": 1.0, "max_features": 0.9}
GREEDY: Changes = {"max_depth": 6, "depth_spread": 0, "random_splits": 0.0, "subsample": 0.8, "max_features": 0.3}
WITH_PAIRS: Changes = {"max_label_pairs": 36}

TRIAL_CANDIDATES = [{}, SHALLOW, WITH_PAIRS]
# All members must share their features, so none may change `random_state`. Only a last one,
# from `member_with_pairs`, adds features after the others'.
MEMBERS = [{}, DEEP_AND_RANDOM, SHALLOW, GREEDY]
MEMBERS_ON_LARGE_DATA = 2  # the first of them
FULL_MEMBER_WEIGHT = 0.7  # A member with less is refitted with fewer rounds, in proportion.
N_SUMMED_COLUMNS = 5
FEWEST_SUMMED_VALUES = 9  # A column with fewer is more of a flag or a grade than a measure.


def free_parameters(estimator: BoostingParameters, schema: Schema) -> set[str]:
    """The names that may be changed: those that the user has left automatic, and that suit the columns."""
    free = set(automatic_names(estimator))
    if estimator.max_depth != "auto" or estimator.max_leaf_nodes is not None:
        # A given size of tree also bounds the order of interactions, which pairs would double.
        free -= {"max_depth", "depth_spread", "max_label_pairs", "summed_columns"}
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


def member_with_pairs(search: BoostingParameters, best: Changes, models: Sequence[Model], n_rows: int) -> Changes:
    """The best member with features of pairs of columns, given its folds' models. It may come to the same as that."""
    schema = models[0].schema
    # Pairs of labels would come before any sums that the user has given, and so would renumber those.
    has_given_sums = search.summed_columns != "auto" and len(search.summed_columns) > 0
    if n_rows >= LARGE_ROWS or has_given_sums:
        return best
    (pairs,) = only_free([WITH_PAIRS], search, schema)
    columns = choose_summed_columns(search, models)
    if len(columns) < 2 or "summed_columns" not in free_parameters(search, schema):
        return best | pairs
    keys = columns if schema.names is None else [schema.titles[column] for column in columns]
    return best | pairs | {"summed_columns": keys}


def choose_summed_columns(search: BoostingParameters, models: Sequence[Model]) -> list[int]:
    """The numeric columns with the most gain in these models, rising. None has a monotone constraint."""
    first = models[0]
    schema = first.schema
    shares = np.array([feature_importances(model) for model in models])  # [model, column]
    importances = {column: math.fsum(shares[:, column]) for column in np.flatnonzero(shares.any(axis=0)).tolist()}
    directions = monotone_directions(search.monotonic_cst, schema)
    suitable = []
    for column in importances:
        feature = schema.first_feature(column)
        n_values = len(first.typical_values[feature])
        is_measure = schema.kinds[column] == NUMBER and n_values >= FEWEST_SUMMED_VALUES
        if is_measure and not directions[feature]:
            suitable.append(column)
    if schema.names is not None:
        # The columns will be named as text, and beside a column "1" that cannot reach a column 1.
        titles = schema.titles
        suitable = [column for column in suitable if schema.find(titles[column]) == column]
    return sorted(sorted(suitable, key=importances.__getitem__, reverse=True)[:N_SUMMED_COLUMNS])
