"""A model without interactions as an intercept and one step function for each column.

If each tree splits on one column only, the trees can be sorted by column. The sum of a column's trees depends on that
column alone, so its partial dependence is the function itself, and not merely a mean.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, in_user_units
from gpuboost.data.schema import Schema
from gpuboost.explain.dependence import mean_by_traversal
from gpuboost.explain.grids import Points, default_grid, encode_grid
from gpuboost.explain.shapley import expected_value
from gpuboost.explain.trees import column_of_node, paired_column_of_node
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model
from gpuboost.model.rows import squeeze


class StepFunction:
    """One column's part of the raw score, with a weighted mean of zero over the training rows. Call it on values.

    With several classes or outputs, `values`, `missing` and the result of a call have a last axis for them.

    Parameters
    ----------
    model : Model
        A model whose only splits are on this column. `coordinate_functions` makes one for each column.
    column : int
        The column's position.

    Attributes
    ----------
    feature : str or int
        The column's name, or its position if the columns have no names.
    thresholds : ndarray of shape (n_steps - 1,) or None
        Where the function steps, in rising order. It is None for a categorical column.
    categories : ndarray of shape (n_steps,) or None
        The labels of a categorical column, and None for any other.
    values : ndarray of shape (n_steps,)
        `values[i]` holds above `thresholds[i - 1]` and up to `thresholds[i]`, or else for `categories[i]`.
    missing : float
        What holds for missing values and unseen labels.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor
    >>> X = [[row % 2] for row in range(100)]
    >>> y = [10 * (row % 2) for row in range(100)]
    >>> stumps = BoostingRegressor(n_estimators=50, learning_rate=0.5, max_depth=1, device="cpu").fit(X, y)
    >>> function = stumps.coordinate_functions()[0]
    >>> function([0, 1]).round().tolist()
    [-5.0, 5.0]
    """

    def __init__(self, model: Model, column: int) -> None:
        self._model = model
        self._column = column
        self._mean = mean_by_traversal(model.forest, axes=[])
        self.feature = model.schema.name_of(column)
        self.thresholds: HostArray | None = None
        self.categories: HostArray | None = None

        kind = model.schema.kinds[column]
        if kind == CATEGORY:
            self.categories = default_grid(model, column)
            self.values = self(self.categories)
        else:
            thresholds = model.forest.nodes["threshold"][~model.forest.is_leaf]
            # A split at infinity only parts the missing values from all others, and makes no step.
            thresholds = np.unique(thresholds[thresholds < np.inf])
            self.thresholds = in_user_units(kind, thresholds)
            upper_ends = np.append(thresholds, np.inf)  # Each step includes its upper end.
            features = np.array([model.schema.first_feature(column)])
            self.values = self._evaluate(Points(features, values=upper_ends[None, :]))
        self.missing = self([None])[0]

    def __call__(self, values: Any) -> HostArray:
        """Evaluate the function.

        Parameters
        ----------
        values : list, series or array of shape (n_values,)
            Values of the column, as in the data: numbers, labels or dates.

        Returns
        -------
        ndarray of shape (n_values,) or (n_values, n_outputs)
            What each adds to the raw score.
        """
        return self._evaluate(encode_grid(self._model, self._column, values))

    def _evaluate(self, points: Points) -> HostArray:
        return squeeze(mean_by_traversal(self._model.forest, [points]) - self._mean)

    def __repr__(self) -> str:
        return f"StepFunction({self.feature!r}, {len(self.values)} values)"


@dataclass(frozen=True, repr=False)
class CoordinateFunctions:
    """A raw score as `intercept` plus a function of each column. Index it by a column's position or name, or iterate.

    Attributes
    ----------
    intercept : float or ndarray of shape (n_outputs,)
        The weighted mean raw score of the training rows.
    functions : sequence of StepFunction
        One for each column, in order. That of a column without splits is zero. So is that of an `offset_column`, since
        the sum is the raw score at an offset of zero.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor
    >>> X = {"size": [row % 2 for row in range(100)], "age": [row % 5 for row in range(100)]}
    >>> y = [10 * size + age for size, age in zip(X["size"], X["age"])]
    >>> functions = BoostingRegressor(n_estimators=50, max_depth=1, device="cpu").fit(X, y).coordinate_functions()
    >>> [function.feature for function in functions]
    ['size', 'age']
    >>> functions["size"]
    StepFunction('size', 2 values)
    """

    intercept: HostArray | float
    functions: Sequence[StepFunction]
    _schema: Schema = field(compare=False)

    def __getitem__(self, feature: Hashable) -> StepFunction:
        return self.functions[self._schema.find(feature)]

    def __iter__(self) -> Iterator[StepFunction]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def __repr__(self) -> str:
        return f"CoordinateFunctions(intercept={self.intercept}, {len(self)} functions)"


class StepFunctions(Sequence[StepFunction]):
    """Each column's function, which is made when it is first asked for, since a model may have a million columns."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._column_of_tree = only_column_of_each_tree(model)
        self._made: dict[int, StepFunction] = {}

    def __len__(self) -> int:
        return len(self._model.schema.kinds)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[column] for column in range(len(self))[index]]
        column = range(len(self))[index]
        if column not in self._made:
            own_trees = self._model.forest.only(self._column_of_tree == column)
            self._made[column] = StepFunction(replace(self._model, forest=own_trees), column)
        return self._made[column]


def coordinate_functions(model: Model) -> CoordinateFunctions:
    """Take a model apart by column, or raise ValueError if it has interactions."""
    return CoordinateFunctions(expected_value(model.forest), StepFunctions(model), model.schema)


def only_column_of_each_tree(model: Model) -> HostArray:
    """[tree]: the column of all its splits, or LEAF if it has none. A tree with two columns raises ValueError."""
    forest = model.forest
    column = column_of_node(model)
    column_of_tree = column[forest.starts[:-1]]
    column_of_root = column_of_tree[forest.tree_of_node]
    paired_column = paired_column_of_node(model)
    column = np.where(paired_column == LEAF, column, paired_column)
    splits_on_another = np.flatnonzero(~forest.is_leaf & (column != column_of_root))
    if len(splits_on_another):
        example = splits_on_another[0]
        first = model.schema.name_of(column_of_root[example])
        second = model.schema.name_of(column[example])
        raise ValueError(
            f"The model has interactions, such as between {first!r} and {second!r}, so it is no sum of "
            "coordinate functions. Use partial_dependence, or fit stumps with max_depth=1."
        )
    return column_of_tree
