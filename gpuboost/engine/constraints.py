"""Monotone and interaction constraints, from columns as users name them to tables by feature."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY
from gpuboost.data.schema import Schema


def find(schema: Schema, key: Any, parameter: str) -> int:
    try:
        return schema.find(key)
    except ValueError as error:
        raise ValueError(f"In {parameter}: {error}") from None


def monotone_directions(given: Any, schema: Schema) -> HostArray:
    """−1, 0 or 1 for each feature, from a list of them for all columns or a dict for some."""
    directions = np.zeros(len(schema.kinds), np.int32)
    if given is not None and not isinstance(given, Mapping) and len(given) != len(directions):
        raise ValueError(f"monotonic_cst has {len(given)} entries for {len(directions)} columns.")
    for key, direction in given.items() if isinstance(given, Mapping) else enumerate(() if given is None else given):
        column = find(schema, key, "monotonic_cst")
        if np.ndim(direction) or direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst must be -1, 0 or 1 for {schema.name_of(column)!r}, not {direction!r}.")
        if direction and schema.kinds[column] == CATEGORY:
            raise ValueError(f"monotonic_cst cannot hold for {schema.name_of(column)!r}: categories have no order.")
        directions[column] = direction
    return directions[schema.sources]


def interaction_sets_by_feature(given: Any, schema: Schema) -> HostArray:
    """Each feature's groups as bits, [feature, word]. The columns that no group lists form one more."""
    if given is None:
        return np.zeros((len(schema.sources), 0), np.uint32)
    members = np.zeros((len(schema.kinds), (len(given) // 32 + 1) * 32), bool)
    for index, group in enumerate(given):
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise ValueError(f"interaction_cst must be a list of groups of columns, but it has the entry {group!r}.")
        members[[find(schema, key, "interaction_cst") for key in group], index] = True
    members[:, len(given)] = ~members.any(axis=1)
    return np.packbits(members[schema.sources], axis=1, bitorder="little").view("<u4")
