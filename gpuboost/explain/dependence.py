"""Partial dependence: the mean raw score with one or two columns set to each point of a grid."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, DATE, ZONED_DATE, in_user_units
from gpuboost.data.tables import as_array, read_column
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import spans
from gpuboost.kernels.records import MISSING_LEFT
from gpuboost.model.forest import LEAF, Forest
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows, squeeze

Points = dict[int, HostArray]  # a column's grid as the values of each feature made from it


@dataclass(frozen=True)
class PartialDependence:
    """For a pair, `feature` and `grid` are pairs. `values` has an axis for each, and with several classes
    one more."""

    feature: Hashable
    grid: Any
    values: HostArray


def default_grid(model: Model, column: int) -> HostArray:
    """A categorical column's labels, or else typical training values."""
    if model.schema.kinds[column] == CATEGORY:
        return np.array(model.schema.labels[column], object)
    landmarks = model.landmarks[column][~np.isnan(model.landmarks[column])]
    return in_user_units(model.schema.kinds[column], landmarks if len(landmarks) else np.zeros(1))


def on_host(grid: Any) -> Any:
    """An array of any library as a NumPy array. Lists and series stay as they are."""
    array = as_array(grid)
    return grid if array is None else to_host(array)


def encode_points(model: Model, column: int, values: Any) -> Points:
    schema = model.schema
    read = read_column(schema.name_of(column), values)
    if schema.kinds[column] == ZONED_DATE and read.kind == DATE:  # NumPy has no zones; these are UTC
        read = read._replace(kind=ZONED_DATE)
    codes = to_host(schema.encode(column, read)).astype(np.float64)
    points = {}
    for feature in np.flatnonzero(schema.sources == column).tolist():
        table = model.statistics.get(feature)
        points[feature] = codes if table is None else np.append(table, np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]
    return points


def turns_left(forest: Forest, splits: HostArray, points: Points) -> HostArray:
    """Where each point goes at these splits on its column, as [split, point]."""
    nodes = forest.nodes[splits]
    values = np.array(list(points.values()))[np.searchsorted(list(points), nodes["feature"])]
    left, categorical = values <= nodes["threshold"][:, None], nodes["categorical"] != 0
    codes = np.nan_to_num(values[categorical]).astype(np.uint32)
    left[categorical] = forest.sets[forest.sets_before[splits[categorical], None], codes >> 5] >> (codes & 31) & 1
    return np.where(np.isnan(values), nodes["missing_left"][:, None] != 0, left)


def grid_shape(axes: Sequence[Points]) -> list[int]:
    return [len(next(iter(points.values()))) for points in axes]


def traverse(forest: Forest, axes: Sequence[Points]) -> HostArray:
    """Friedman's method, as [*grid, output]: at a split on another column, rows part as they did in training."""
    shape = grid_shape(axes)
    totals = np.zeros((forest.n_outputs, *shape))
    for rounds in spans(forest.n_rounds, forest.n_rounds * (1 << 24) // max(len(forest.nodes) * sum(shape), 1)):
        part = forest.rounds(rounds.start, rounds.stop)
        nodes, left = part.nodes, part.left
        share = np.ones(len(nodes))
        reached = [np.ones((len(nodes), length), bool) for length in shape]
        for level in part.levels:
            splits = level[nodes["feature"][level] != LEAF]
            is_fixed = np.zeros(len(splits), bool)
            for points, own in zip(axes, reached, strict=True):
                own[left[splits]] = own[left[splits] + 1] = own[splits]
                is_own = np.isin(nodes["feature"][splits], list(points))
                turns = turns_left(part, splits[is_own], points)
                own[left[splits[is_own]]] &= turns
                own[left[splits[is_own]] + 1] &= ~turns
                is_fixed |= is_own
            for child in (left[splits], left[splits] + 1):
                share[child] = share[splits] * np.where(is_fixed, 1, nodes["count"][child] / nodes["count"][splits])
        for output in range(part.n_outputs):
            leaves = np.flatnonzero((nodes["feature"] == LEAF) & (part.tree_of_node % part.n_outputs == output))
            add_leaves(totals[output, ...], share[leaves] * nodes["value"][leaves], [own[leaves] for own in reached])
    return np.moveaxis(totals, 0, -1)


def add_leaves(total: HostArray, amounts: HostArray, reached: Sequence[HostArray]) -> None:
    """Add each amount to the points that reach its leaf along every axis."""
    if not reached:
        total += amounts.sum()
        return
    everywhere = reached[0].all(axis=1)
    if len(reached) == 1:
        total += amounts[everywhere].sum() + (amounts[~everywhere, None] * reached[0][~everywhere]).sum(axis=0)
        return
    add_leaves(total, amounts[everywhere], [reached[1][everywhere]])
    for row, is_reached in zip(total, reached[0].T, strict=True):
        add_leaves(row, amounts[is_reached & ~everywhere], [reached[1][is_reached & ~everywhere]])


def average(forest: Forest, axes: Sequence[Points], rows: EncodedRows) -> HostArray:
    """The exact mean over rows, as [*grid, output]. The trees are changed for each point, not the data."""
    trees = forest.packed(rows.matrix.dtype)
    branches, splits = (
        trees.branches.copy(),
        [np.flatnonzero(np.isin(forest.nodes["feature"], list(each))) for each in axes],
    )
    turns = [turns_left(forest, own, points) for own, points in zip(splits, axes, strict=True)]
    for own in splits:
        branches["threshold"][own], branches["rule"][own] = np.inf, MISSING_LEFT  # all rows go "left"
    means = np.empty((*grid_shape(axes), forest.n_outputs))
    for point in itertools.product(*map(range, grid_shape(axes))):
        for own, goes_left, index in zip(splits, turns, point, strict=True):
            branches["left"][own] = forest.left[own] + ~goes_left[:, index]
        start = np.zeros((1, forest.n_outputs))
        with rows.kernels.active():
            scores = rows.kernels.predict(rows.matrix, trees._replace(branches=branches), start)
            means[point] = [fixed_point_sum(scores[:, output]) / scores.shape[0] for output in range(forest.n_outputs)]
    return means


def partial_dependence(model: Model, features: Any, grid: Any, rows: EncodedRows | None) -> PartialDependence:
    is_pair = isinstance(features, tuple | list)
    columns = [model.schema.find(each) for each in (features if is_pair else [features])]
    if is_pair and (len(columns) != 2 or columns[0] == columns[1]):
        raise ValueError(f"Partial dependence takes one feature or a pair of different ones, not {features!r}.")
    given = [None] * len(columns)
    if grid is not None:
        given = [on_host(each) for each in (on_host(grid) if is_pair else [grid])]
    if len(given) != len(columns) or any(each is not None and (np.ndim(each) != 1 or not len(each)) for each in given):
        raise ValueError("grid must be a list of values, or for a pair of features a pair of such lists.")
    grids = [default_grid(model, column) if each is None else each for column, each in zip(columns, given, strict=True)]
    axes = [encode_points(model, column, each) for column, each in zip(columns, grids, strict=True)]
    values = traverse(model.forest, axes) if rows is None else average(model.forest, axes, rows)
    values = squeeze(values + model.forest.intercept)
    names, arrays = tuple(map(model.schema.name_of, columns)), tuple(map(np.asarray, grids))
    return PartialDependence(names, arrays, values) if is_pair else PartialDependence(names[0], arrays[0], values)
