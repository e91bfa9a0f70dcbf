"""Partial dependence: the mean raw score with one or two columns set to each point of a grid.

Each of those columns is an axis of the result, and `axes` is the list of their `Points`. There are two ways to take the
mean over the other columns. `mean_by_traversal` needs only the trees, and `mean_over_rows` predicts given rows.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.checks import check_weights
from gpuboost.data.derived import SparseWithDerivedFeatures, WithDerivedFeatures
from gpuboost.data.integers import exact_array
from gpuboost.data.schema import Schema
from gpuboost.data.tables import as_array, require_rows
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.explain.grids import Points, default_grid, make_points, read_grid
from gpuboost.explain.pairs import with_constants
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import Matrix, spans
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import MISSING_LEFT
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows, squeeze

SHARES_AT_ONCE = (
    1 << 22
)  # A traversal keeps a share for each node and point, so it takes only so many rounds at a time.


@dataclass(frozen=True)
class PartialDependence:
    """The mean raw score with a column, or a pair of columns, set to each value of a grid.

    Attributes
    ----------
    feature : str, int or a pair of them
        The column's name, or its position if the columns have no names.
    grid : ndarray of shape (n_points,), or a pair of them
        The values that the column was set to.
    values : ndarray of shape (n_points,) or (n_first_points, n_second_points)
        The mean raw score at each point. With several classes or outputs, there is a last axis for them.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor
    >>> X = [[row % 2, row % 5] for row in range(100)]
    >>> y = [10 * first + second for first, second in X]
    >>> model = BoostingRegressor(n_estimators=20, device="cpu").fit(X, y)
    >>> model.partial_dependence((0, 1), grid=([0, 1], [0, 2, 4])).values.shape
    (2, 3)
    """

    feature: Hashable
    grid: Any
    values: HostArray


def is_pair(feature_or_pair: object) -> bool:
    return isinstance(feature_or_pair, tuple | list)


def partial_dependence(
    model: Model, feature_or_pair: Any, grid: Any, rows: EncodedRows | None, sample_weight: Any = None
) -> PartialDependence:
    """The estimators' method of this name, which describes the arguments. `rows` is its `X`."""
    if rows is None and sample_weight is not None:
        raise ValueError("sample_weight weighs the rows of X, so give X too. Without X the training weights count.")
    columns = find_columns(model, feature_or_pair)
    if model.schema.offset_column in columns:
        raise ValueError("The offset_column is no feature, so it has no partial dependence: it is added as it is.")
    grids = choose_grids(model, columns, grid)
    numbers = {column: read_grid(model.schema, column, values) for column, values in zip(columns, grids, strict=True)}
    if rows is None:
        means = mean_without_rows(model, numbers)
    else:
        require_rows(rows.matrix.shape, "X")
        means = mean_over_rows(model, numbers, rows, read_weights(sample_weight, rows))
    values = squeeze(means + model.forest.intercept)

    names = tuple(model.schema.name_of(column) for column in columns)
    arrays = tuple(exact_array(each) for each in grids)
    if is_pair(feature_or_pair):
        return PartialDependence(names, arrays, values)
    return PartialDependence(names[0], arrays[0], values)


def find_columns(model: Model, feature_or_pair: Any) -> list[int]:
    """The positions of the one or two columns."""
    if not is_pair(feature_or_pair):
        return [model.schema.find(feature_or_pair)]
    columns = [model.schema.find(key) for key in feature_or_pair]
    if len(columns) != 2 or columns[0] == columns[1]:
        raise ValueError(f"Partial dependence takes one feature or a pair of different ones, not {feature_or_pair!r}.")
    return columns


def choose_grids(model: Model, columns: Sequence[int], grid: Any) -> list[Any]:
    """A grid for each column: the user's, or the default where they gave None."""
    if grid is None:
        return [default_grid(model, column) for column in columns]
    if len(columns) == 1:
        given = [on_host(grid)]
    else:
        given = [on_host(each) for each in on_host(grid)]

    are_lists_of_values = all(np.ndim(each) == 1 and len(each) > 0 for each in given if each is not None)
    if len(given) != len(columns) or not are_lists_of_values:
        raise ValueError("grid must be a list of values, or for a pair of features a pair of such lists.")
    for axis, column in enumerate(columns):
        if given[axis] is None:
            given[axis] = default_grid(model, column)
    return given


def read_weights(sample_weight: Any, rows: EncodedRows) -> HostArray | None:
    """The rows' weights, scaled exactly to below 1 so that no product with a score overflows."""
    weight = check_weights(sample_weight, "sample_weight", rows.matrix.shape[0])
    if weight is None:
        return None
    if not weight.any():
        raise ValueError("sample_weight is zero for every row: at least one weight must be above zero.")
    _, exponent = math.frexp(weight.max())
    return np.ldexp(weight, -exponent)


def on_host(grid: Any) -> Any:
    """An array of any library as a NumPy array. Lists and series stay as they are."""
    array = as_array(grid)
    if array is None:
        return grid
    return to_host(array)


def make_axes(schema: Schema, numbers: Mapping[int, HostArray]) -> list[Points]:
    """`numbers` has each axis's grid, by its column, as `read_grid` gives it."""
    return [make_points(schema, column, grid, fixed_numbers={}) for column, grid in numbers.items()]


def mean_without_rows(model: Model, numbers: Mapping[int, HostArray]) -> HostArray:
    """`mean_by_traversal`, for axes that may share a feature."""
    schema = model.schema
    if tuple(sorted(numbers)) not in schema.pairs:
        return mean_by_traversal(model.forest, make_axes(schema, numbers))

    # With the second column held at one value, a shared feature depends on the first alone.
    (first_column, first_grid), (second_column, second_grid) = numbers.items()
    slices = []
    for point, number in enumerate(second_grid.tolist()):
        first = make_points(schema, first_column, first_grid, fixed_numbers={second_column: number})
        second = make_points(schema, second_column, second_grid[point : point + 1], fixed_numbers={})
        unshared = {feature: points for feature, points in second.paired.items() if feature not in first.paired}
        slices.append(mean_by_traversal(model.forest, [first, replace(second, paired=unshared)]))
    return np.concatenate(slices, axis=1)


def mean_by_traversal(forest: Forest, axes: Sequence[Points]) -> HostArray:
    """The mean sum of the trees by Friedman's method, as [*points of each axis, output], without the intercept.

    At a split on an axis's column, a point takes its own side. At any other split it takes both, in the proportions of
    their covers. Without any axes, that gives the weighted mean over the training rows.
    """
    shape = [points.n_points for points in axes]
    totals = np.zeros((forest.n_outputs, *shape))
    n_shares = max(len(forest.nodes) * sum(shape), 1)
    rounds_at_once = forest.n_rounds * SHARES_AT_ONCE // n_shares
    for rounds in spans(forest.n_rounds, rounds_at_once):
        part = forest.rounds(rounds.start, rounds.stop)
        shares = shares_of_rows(part, axes)
        reached_by_axis = [reached_nodes(part, points) for points in axes]
        for output in range(part.n_outputs):
            leaves = np.flatnonzero(part.is_leaf & (part.output_of_node == output))
            amounts = shares[leaves] * part.nodes["value"][leaves]
            add_leaves(totals[output, ...], amounts, [reached[leaves] for reached in reached_by_axis])
    return np.moveaxis(totals, 0, -1)


def shares_of_rows(forest: Forest, axes: Sequence[Points]) -> HostArray:
    """[node]: the share of the weight that the splits above it let through, counting only those on other columns."""
    covers = forest.covers
    shares = np.ones(len(forest.nodes))
    for level in forest.levels:
        splits = level[~forest.is_leaf[level]]
        is_on_an_axis = np.zeros(len(splits), bool)
        for points in axes:
            is_on_an_axis |= points.is_tested_at(forest, splits)
        left_children = forest.left[splits]
        for children in (left_children, left_children + 1):
            fractions = np.where(is_on_an_axis, 1, covers[children] / covers[splits])
            shares[children] = shares[splits] * fractions
    return shares


def reached_nodes(forest: Forest, points: Points) -> HostArray:
    """[node, point]: how much of the point the splits above the node let through, counting only those on its column."""
    reached = np.ones((len(forest.nodes), points.n_points))
    for level in forest.levels:
        splits = level[~forest.is_leaf[level]]
        left_children = forest.left[splits]
        reaches_parent = reached[splits]
        reached[left_children] = reaches_parent
        reached[left_children + 1] = reaches_parent

        is_on_column = points.is_tested_at(forest, splits)
        left_share = points.share_going_left(forest, splits[is_on_column])
        reached[left_children[is_on_column]] *= left_share
        reached[left_children[is_on_column] + 1] *= 1 - left_share
    return reached


def add_leaves(total: HostArray, amounts: HostArray, reached_by_axis: Sequence[HostArray]) -> None:
    """Add each leaf's amount to those cells of `total` whose points reach the leaf along every axis.

    `amounts` is [leaf]. There is a [leaf, point] array for each axis of `total`, which has none, one or two.
    """
    if not reached_by_axis:
        total += amounts.sum()
        return

    # Most leaves have no split on the first axis's column above them. They are summed once, and not for each point.
    first_axis = reached_by_axis[0]
    is_reached_by_all = (first_axis == 1).all(axis=1)
    is_reached_by_some = ~is_reached_by_all
    if len(reached_by_axis) == 1:
        common_sum = amounts[is_reached_by_all].sum()
        sum_by_point = (amounts[is_reached_by_some, None] * first_axis[is_reached_by_some]).sum(axis=0)
        total += common_sum + sum_by_point
        return

    second_axis = reached_by_axis[1]
    add_leaves(total, amounts[is_reached_by_all], [second_axis[is_reached_by_all]])  # This broadcasts over the first.
    for point in range(len(total)):
        is_added = (first_axis[:, point] > 0) & is_reached_by_some
        add_leaves(total[point], amounts[is_added] * first_axis[is_added, point], [second_axis[is_added]])


def mean_over_rows(
    model: Model, numbers: Mapping[int, HostArray], rows: EncodedRows, weight: HostArray | None
) -> HostArray:
    """The exact weighted mean sum of the trees over the rows, in the form of `mean_by_traversal`."""
    axes = make_axes(model.schema, numbers)
    if any(points.paired for points in axes):
        cases = change_rows(model, numbers, rows.matrix)
    else:
        cases = change_trees(model.forest, axes, rows.matrix)

    means = []
    total_weight = rows.matrix.shape[0] if weight is None else fixed_point_sum(weight)
    with rows.kernels.active():
        weight_on_device = None if weight is None else rows.kernels.load(weight[:, None])
        for matrix, trees in cases:
            scores = rows.kernels.predict(matrix, trees, np.zeros((1, model.n_outputs)))
            if weight_on_device is not None:
                scores = scores * weight_on_device
            means.append([fixed_point_sum(scores[:, output]) / total_weight for output in range(model.n_outputs)])
    return np.array(means, np.float64).reshape(*(points.n_points for points in axes), model.n_outputs)


def change_trees(forest: Forest, axes: Sequence[Points], matrix: Matrix) -> Iterator[tuple[Matrix, PackedTrees]]:
    """What to predict for each cell of the grid in turn. It is the trees that change, so the data is never copied.

    Each split on an axis's column is made to send all rows to its "left" child, and that link is set to the child that
    the point goes to.
    """
    trees = forest.packed(matrix.dtype)
    branches = trees.branches.copy()
    changed_trees = trees._replace(branches=branches)

    splits_by_axis = []
    children_by_axis = []  # Each is [split, point].
    for points in axes:
        splits = np.flatnonzero(points.is_tested_at(forest, slice(None)))
        branches["threshold"][splits] = np.inf
        branches["rule"][splits] = MISSING_LEFT  # This also takes away a set of categories.
        left_children = forest.left[splits, None]
        splits_by_axis.append(splits)
        children_by_axis.append(np.where(points.go_left(forest, splits), left_children, left_children + 1))

    for cell in np.ndindex(*(points.n_points for points in axes)):
        for splits, children, point in zip(splits_by_axis, children_by_axis, cell, strict=True):
            branches["left"][splits] = children[:, point]
        yield matrix, changed_trees


def change_rows(model: Model, numbers: Mapping[int, HostArray], matrix: Matrix) -> Iterator[tuple[Matrix, PackedTrees]]:
    """The same where a feature of a pair of columns makes a point's way depend on the row."""
    assert isinstance(matrix, WithDerivedFeatures | SparseWithDerivedFeatures)
    features = [model.schema.first_feature(column) for column in numbers]
    # The grid's values must not be rounded to the rows' precision.
    trees = model.forest.packed("float64")
    for cell in product(*(grid.tolist() for grid in numbers.values())):
        inputs = with_constants(matrix.inputs, dict(zip(features, cell, strict=True)))
        yield model.schema.features(inputs), trees
