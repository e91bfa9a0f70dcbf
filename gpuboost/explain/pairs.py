"""What explanations need for the features that come from a pair of columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import MISSING_CODE
from gpuboost.data.label_features import COUNT, LabelFeature, as_codes, split_pair_keys
from gpuboost.data.matrix import ALL, with_columns
from gpuboost.data.schema import Schema
from gpuboost.data.sparse_input import SparseColumn
from gpuboost.kernels.arrays import device_of, flush
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.sparse import SparseMatrix

PAIR_SHARE = 0.5  # of a pair's credit, which each of its columns gets


def count_players(schema: Schema) -> int:
    """The players, who are credited for splits, are the columns and then each of `Schema.pairs`."""
    return len(schema.kinds) + len(schema.pairs)


def players_of(schema: Schema, features: HostArray) -> HostArray:
    """Who is credited for each of these features."""
    players = schema.column_of_feature[features]
    for number, columns in schema.columns_of_derived.items():
        if len(columns) == 2:
            players[features == number] = len(schema.kinds) + schema.pairs.index(columns)
    return players


def share_among_columns(schema: Schema, credit: Array) -> Array:
    """From [row, player, output] to [row, column, output]: each column of a pair gets half of the pair's credit."""
    n_columns = len(schema.kinds)
    if not schema.pairs:
        return credit
    by_column = array_namespace(credit).asarray(credit[:, :n_columns, :], copy=True)
    for player, columns in enumerate(schema.pairs, start=n_columns):
        for column in columns:
            by_column[:, column, :] += PAIR_SHARE * credit[:, player, :]
    return by_column


@dataclass(frozen=True)
class LabelPairPoints:
    """A feature of two label columns, with one set to each point of a grid and the other drawn from given shares."""

    feature: LabelFeature
    own_codes: HostArray  # [key]: the code of the grid's column
    other_shares: HostArray  # [key]: the share of the other column's code
    point_codes: HostArray  # [point]

    def share_going_left(self, threshold: float, missing_left: bool) -> HostArray:
        """[point]: the share of the other column's labels with which it goes left at a split."""
        values = self.feature.values
        goes_left = np.where(np.isnan(values), missing_left, values <= threshold).astype(np.float64)
        # Start as if no pair had been seen in training, and then correct for those that were.
        unseen_goes_left = goes_left[MISSING_CODE]
        corrections = self.other_shares * (goes_left[:MISSING_CODE] - unseen_goes_left)
        n_codes = self.point_codes.max() - MISSING_CODE + 1
        by_code = np.bincount(self.own_codes - MISSING_CODE, corrections, minlength=n_codes)
        return unseen_goes_left + by_code[self.point_codes - MISSING_CODE]


@dataclass(frozen=True)
class SumPoints:
    """A sum feature, with one column set to each point of a grid and the other to each of some typical values."""

    values: HostArray  # [point, value of the other column]

    def share_going_left(self, threshold: float, missing_left: bool) -> HostArray:
        """[point]: the share of the other column's values with which it goes left at a split."""
        goes_left = np.where(np.isnan(self.values), missing_left, self.values <= threshold)
        return np.count_nonzero(goes_left, axis=1) / goes_left.shape[1]


PairedPoints = LabelPairPoints | SumPoints


def paired_points(
    schema: Schema, column: int, numbers: HostArray, fixed_numbers: dict[int, float]
) -> Mapping[int, PairedPoints]:
    """By feature, for the pairs that have this column, whose numbers or codes are [point].

    The other column has its number or code in `fixed_numbers`, or else varies as in the training rows.
    """
    if column not in schema.labels:
        return sum_points(schema, column, numbers, fixed_numbers)
    fixed_codes = {other: int(as_codes(np.array(number))) for other, number in fixed_numbers.items()}
    return label_pair_points(schema, column, as_codes(numbers), fixed_codes)


def sum_points(
    schema: Schema, column: int, numbers: HostArray, fixed_numbers: dict[int, float]
) -> dict[int, SumPoints]:
    result = {}
    for number, feature in schema.sum_features.items():
        if column not in feature.columns:
            continue
        values = []
        for term in feature.terms:
            if term.column == column:
                values.append(numbers[:, None])
            elif term.column in fixed_numbers:
                values.append(np.array([[fixed_numbers[term.column]]]))
            else:
                values.append(np.array([term.quantiles]))
        result[number] = SumPoints(feature.compute(*values).astype(np.float64))
    return result


def label_pair_points(
    schema: Schema, column: int, point_codes: HostArray, fixed_codes: dict[int, int]
) -> dict[int, LabelPairPoints]:
    pair_features = {number: each for number, each in schema.label_features.items() if each.is_pair}
    rows_by_pair = {each.columns: each.values[:MISSING_CODE] for each in pair_features.values() if each.kind == COUNT}
    result = {}
    for number, feature in pair_features.items():
        if column not in feature.columns:
            continue
        own_side = feature.columns.index(column)
        other_column = feature.columns[1 - own_side]
        codes = split_pair_keys(feature.keys)
        other_codes = codes[1 - own_side]
        if other_column in fixed_codes:
            shares = (other_codes == fixed_codes[other_column]).astype(np.float64)
        else:
            rows_by_code = np.bincount(other_codes - MISSING_CODE, rows_by_pair[feature.columns])
            shares = rows_by_code[other_codes - MISSING_CODE] / rows_by_code.sum()
        result[number] = LabelPairPoints(feature, codes[own_side], shares, point_codes)
    return result


def with_constants(matrix: Matrix, constants: dict[int, float]) -> Matrix:
    """The matrix in float64, with these features at one value in all rows. A sparse matrix stays one."""
    if not isinstance(matrix, SparseMatrix):
        return WithConstants(matrix, constants)
    n_rows, n_features = matrix.shape
    block = matrix.read_sparse(ALL)
    block.data = flush(block.data)
    columns = {feature: SparseColumn.of_dense(np.full(n_rows, value)) for feature, value in constants.items()}
    return SparseMatrix(with_columns(SparseMatrix(block, "float64"), columns, n_features), "float64")


@dataclass(frozen=True)
class WithConstants:
    """What `with_constants` makes of a dense matrix."""

    matrix: Matrix
    constants: dict[int, float]  # by feature
    dtype: str = "float64"

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        block = self.matrix.read(rows, columns)
        xp = array_namespace(block)
        with device_of(block):
            block = xp.astype(flush(block), xp.float64)
            for position, feature in enumerate(range(self.shape[1])[columns]):
                if feature in self.constants:
                    block[:, position] = self.constants[feature]
            return block
