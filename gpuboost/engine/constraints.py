"""Monotone and interaction constraints, from the user's columns to the tables that the kernels read by feature.

Users give a column by its name or its position. A column may be encoded as several features, and each of them
inherits the column's constraints.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY
from gpuboost.data.schema import Schema

BITS_PER_WORD = 32


def find_column(schema: Schema, key: Any, parameter: str) -> int:
    """The position of a column. If there is none, the error says which parameter asked for it."""
    try:
        return schema.find(key)
    except ValueError as error:
        raise ValueError(f"In {parameter}: {error}") from None


def list_directions(monotonic_cst: Any, schema: Schema) -> Iterable[tuple[int, Any]]:
    """Pairs of a column's position and its direction, from a list for all columns or a dict for some."""
    if monotonic_cst is None:
        return []
    if isinstance(monotonic_cst, Mapping):
        return [(find_column(schema, key, "monotonic_cst"), direction) for key, direction in monotonic_cst.items()]
    n_columns = len(schema.kinds)
    if len(monotonic_cst) != n_columns:
        raise ValueError(f"monotonic_cst has {len(monotonic_cst)} entries for {n_columns} columns.")
    # A list for a very wide table is mostly zeros, and each of the others is checked on its own.
    return [(column, each) for column, each in enumerate(monotonic_cst) if not is_plain_zero(each)]


def is_plain_zero(direction: Any) -> bool:
    return isinstance(direction, (int, float, np.number)) and direction == 0


def monotone_directions(monotonic_cst: Any, schema: Schema) -> HostArray:
    """For each feature, 1 if the score may only rise with it, −1 if it may only fall, and else 0."""
    directions = np.zeros(len(schema.kinds), np.int32)
    for column, direction in list_directions(monotonic_cst, schema):
        if np.ndim(direction) != 0 or direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst must be -1, 0 or 1 for {schema.name_of(column)!r}, not {direction!r}.")
        if direction != 0 and schema.kinds[column] == CATEGORY:
            raise ValueError(f"monotonic_cst cannot hold for {schema.name_of(column)!r}: categories have no order.")
        if direction == -1 and column == schema.offset_column:
            raise ValueError("monotonic_cst cannot be -1 for the offset_column, which is added to the raw score.")
        directions[column] = direction
    return directions[schema.column_of_feature]


def interaction_sets_by_feature(interaction_cst: Any, schema: Schema) -> HostArray:
    """As uint32 [feature, word], a bit for each interaction set that has the feature. Without constraints, no words.

    The columns that the user lists in no set form one more.
    """
    if interaction_cst is None:
        return np.zeros((len(schema.column_of_feature), 0), np.uint32)
    n_listed_sets = len(interaction_cst)
    n_words = n_listed_sets // BITS_PER_WORD + 1
    is_member = np.zeros((len(schema.kinds), n_words * BITS_PER_WORD), bool)  # [column, set]
    for index, keys in enumerate(interaction_cst):
        if isinstance(keys, str) or not isinstance(keys, Iterable):
            raise ValueError(f"interaction_cst must be a list of groups of columns, but it has the entry {keys!r}.")
        columns = [find_column(schema, key, "interaction_cst") for key in keys]
        is_member[columns, index] = True
    is_unlisted = ~is_member.any(axis=1)
    is_member[:, n_listed_sets] = is_unlisted
    is_feature_member = is_member[schema.column_of_feature] & is_member[schema.last_column_of_feature]
    return np.packbits(is_feature_member, axis=1, bitorder="little").view("<u4")
