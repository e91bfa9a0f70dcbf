"""Grids: the values that a column is set to in order to see its effect.

A grid is in the user's terms, such as labels or dates. Encoding turns it into `Points`, which the trees can test.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, DATE, MISSING_CODE, OFFSET, ZONED_DATE, in_user_units
from gpuboost.data.tables import read_column
from gpuboost.kernels.arrays import to_host
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model

WORD_BITS = 32  # the category codes in each word of a set


@dataclass(frozen=True)
class Points:
    """One column's grid, as the values of the features that come from that column."""

    features: HostArray  # [feature of the column], rising: there are several only for target statistics
    values: HostArray  # [feature of the column, point]: NaN for a missing value or an unseen label

    @property
    def n_points(self) -> int:
        return self.values.shape[1]

    def is_tested_at(self, forest: Forest, nodes: HostArray | slice) -> HostArray:
        """For each of these nodes, whether it is a split on this column."""
        return np.isin(forest.nodes["feature"][nodes], self.features)

    def go_left(self, forest: Forest, splits: HostArray) -> HostArray:
        """[split, point]: whether the point goes left. `splits` are numbers of nodes that split on this column."""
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
    padded = model.typical_values[model.schema.first_feature(column)]
    values = padded[~np.isnan(padded)]
    if len(values) == 0:
        values = np.zeros(1)  # A grid needs a point, and any will do for a column without values.
    return in_user_units(kind, values)


def encode_grid(model: Model, column: int, grid: Any) -> Points:
    """Encode a list, a series or a 1-D array of a column's values, as prediction would."""
    schema = model.schema
    given = read_column(schema.name_of(column), grid)
    if schema.kinds[column] == ZONED_DATE and given.kind == DATE:
        # NumPy's dates have no time zone, so a default grid has none either. Such dates are taken to be in UTC.
        given = given._replace(kind=ZONED_DATE)
    numbers = to_host(schema.encode(column, given)).astype(np.float64)

    features = np.flatnonzero(schema.column_of_feature == column)
    values = np.empty((len(features), len(numbers)))
    for position, feature in enumerate(features.tolist()):
        if feature in model.statistics:
            codes = np.nan_to_num(numbers, nan=MISSING_CODE).astype(int)
            statistics = np.append(model.statistics[feature], np.nan)  # MISSING_CODE picks the last entry.
            values[position] = statistics[codes]
        else:
            values[position] = numbers
    return Points(features, values)
