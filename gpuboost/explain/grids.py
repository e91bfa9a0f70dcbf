"""Grids: the values that a column is set to in order to see its effect.

A grid is in the user's terms, such as labels or dates. Encoding turns it into `Points`, which the trees can test.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, DATE, OFFSET, ZONED_DATE, in_user_units
from gpuboost.data.label_features import as_codes
from gpuboost.data.schema import Schema
from gpuboost.data.tables import read_column
from gpuboost.explain.pairs import PairedPoints, paired_points
from gpuboost.kernels.arrays import to_host
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model

WORD_BITS = 32  # the category codes in each word of a set


@dataclass(frozen=True)
class Points:
    """One column's grid, as the values of the features that come from that column."""

    features: HostArray  # [feature of the column], rising: there are several only with label features
    values: HostArray  # [feature of the column, point]
    paired: Mapping[int, PairedPoints] = field(default_factory=dict)  # by feature that it shares with another column

    @property
    def n_points(self) -> int:
        return self.values.shape[1]

    def is_tested_at(self, forest: Forest, nodes: HostArray | slice) -> HostArray:
        """For each of these nodes, whether it is a split on this column."""
        return np.isin(forest.nodes["feature"][nodes], [*self.features, *self.paired])

    def share_going_left(self, forest: Forest, splits: HostArray) -> HostArray:
        """[split, point]: 1 if the point goes left and 0 if not, unless that depends on a paired column too."""
        is_own = np.isin(forest.nodes["feature"][splits], self.features)
        shares = np.empty((len(splits), self.n_points))
        shares[is_own] = self.go_left(forest, splits[is_own])
        for place in np.flatnonzero(~is_own):
            node = forest.nodes[splits[place]]
            shares[place] = self.paired[node["feature"]].share_going_left(node["threshold"], node["missing_left"])
        return shares

    def go_left(self, forest: Forest, splits: HostArray) -> HostArray:
        """[split, point]: whether the point goes left. `splits` are numbers of nodes that split on `features`."""
        nodes = forest.nodes[splits]
        values = self.values[np.searchsorted(self.features, nodes["feature"])]
        goes_left = values <= nodes["threshold"][:, None]

        is_categorical = nodes["categorical"] != 0
        codes = np.nan_to_num(values[is_categorical]).astype(np.uint32)  # Missing values are dealt with last.
        set_numbers = forest.sets_before[splits[is_categorical]]
        words = forest.sets[set_numbers[:, None], codes // WORD_BITS]
        goes_left[is_categorical] = (words >> (codes % WORD_BITS)) & 1

        missing_left = nodes["missing_left"][:, None] != 0
        return np.where(np.isnan(values), missing_left, goes_left)


def default_grid(model: Model, column: int) -> HostArray:
    """A categorical column's labels, or else its typical values in training."""
    kind = model.schema.kinds[column]
    if kind == CATEGORY:
        return np.array(model.schema.labels[column], object)
    if kind == OFFSET:
        return np.zeros(1)
    values = model.typical_values[model.schema.first_feature(column)].copy()  # The user may get it, and change it.
    if len(values) == 0:
        values = np.zeros(1)  # A grid needs a point, and any will do for a column without values.
    return in_user_units(kind, values)


def encode_grid(model: Model, column: int, grid: Any) -> Points:
    """Encode a list, a series or a 1-D array of a column's values, as prediction would."""
    return make_points(model.schema, column, read_grid(model.schema, column, grid), fixed_numbers={})


def read_grid(schema: Schema, column: int, grid: Any) -> HostArray:
    """[point]: the column's numbers or codes."""
    given = read_column(schema.name_of(column), grid)
    if schema.kinds[column] == ZONED_DATE and given.kind == DATE:
        # NumPy's dates have no time zone, so a default grid has none either. Such dates are taken to be in UTC.
        given = given._replace(kind=ZONED_DATE)
    return to_host(schema.encode(column, given)).astype(np.float64)


def make_points(schema: Schema, column: int, numbers: HostArray, fixed_numbers: dict[int, float]) -> Points:
    """`fixed_numbers` has the number or code of any other column that is held at one."""
    features = np.flatnonzero((schema.column_of_feature == column) & (schema.last_column_of_feature == column))
    values = np.tile(numbers, (len(features), 1))
    for position, feature in enumerate(features.tolist()):
        if feature in schema.label_features:
            values[position] = schema.label_features[feature].look_up([as_codes(numbers)])
    return Points(features, values, paired_points(schema, column, numbers, fixed_numbers))
