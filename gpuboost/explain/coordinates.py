"""A model without interactions as an intercept and one step function for each column."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, in_user_units
from gpuboost.explain.dependence import Points, default_grid, encode_points, traverse
from gpuboost.explain.shapley import expected_value
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model
from gpuboost.model.rows import squeeze


class StepFunction:
    """One column's part of the raw score, with a mean of zero over the training rows. Call it on values.

    For numbers, `values[i]` holds above `thresholds[i - 1]` and up to `thresholds[i]`. For categories it
    holds for `categories[i]`. `missing` is for missing values and unseen labels. With several classes,
    each value is a vector.
    """

    def __init__(self, model: Model, column: int) -> None:
        """`model` has only the splits on this column."""
        self.model_, self._column, self.feature = model, column, model.schema.name_of(column)
        self._mean = traverse(model.forest, [])
        self.thresholds: HostArray | None = None
        self.categories: HostArray | None = None
        if model.schema.kinds[column] == CATEGORY:
            self.categories = default_grid(model, column)
            self.values = self(self.categories)
        else:
            thresholds = model.forest.nodes["threshold"][model.forest.nodes["feature"] != LEAF]
            thresholds = np.unique(thresholds[thresholds < np.inf])
            self.thresholds = in_user_units(model.schema.kinds[column], thresholds)
            self.values = self._evaluate({column: np.append(thresholds, np.inf)})
        self.missing = self([None])[0]

    def _evaluate(self, points: Points) -> HostArray:
        return squeeze(traverse(self.model_.forest, [points]) - self._mean)

    def __call__(self, values: Any) -> HostArray:
        return self._evaluate(encode_points(self.model_, self._column, values))

    def __repr__(self) -> str:
        return f"StepFunction({self.feature!r}, {len(self.values)} values)"


@dataclass(frozen=True, repr=False)
class CoordinateFunctions:
    """The raw score is `intercept` plus each column's function. Index by position or name, or iterate."""

    intercept: Any
    functions: Sequence[StepFunction]

    def __getitem__(self, feature: Hashable) -> StepFunction:
        return self.functions[self.functions[0].model_.schema.find(feature)]

    def __iter__(self) -> Iterator[StepFunction]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def __repr__(self) -> str:
        return f"CoordinateFunctions(intercept={self.intercept}, {len(self)} functions)"


def coordinate_functions(model: Model) -> CoordinateFunctions:
    forest = model.forest
    splits = forest.nodes["feature"] != LEAF
    column = np.where(splits, model.schema.sources[forest.nodes["feature"]], LEAF)
    column_of_tree = column[forest.starts[:-1]]
    mixed = np.flatnonzero(splits & (column != column_of_tree[forest.tree_of_node]))
    if len(mixed):
        pair = [
            model.schema.name_of(each) for each in (column_of_tree[forest.tree_of_node[mixed[0]]], column[mixed[0]])
        ]
        raise ValueError(
            f"The model has interactions, such as between {pair[0]!r} and {pair[1]!r}, so it is no sum of "
            "coordinate functions. Use partial_dependence, or fit stumps with max_depth=1."
        )
    functions = [
        StepFunction(replace(model, forest=forest.only(column_of_tree == index)), index)
        for index in range(len(model.schema.kinds))
    ]
    return CoordinateFunctions(expected_value(forest), functions)
