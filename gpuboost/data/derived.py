"""The matrix that trees read: the columns' own numbers and codes, with the features that are derived from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from array_api_compat import array_namespace, is_cupy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import MISSING_CODE
from gpuboost.data.label_features import LabelFeature, as_codes
from gpuboost.data.matrix import ALL, with_columns
from gpuboost.data.sparse_input import SparseColumn
from gpuboost.data.sum_features import SumFeature
from gpuboost.kernels.arrays import convert_like, device_of, flush, to_host
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.sparse import SparseMatrix

FEW_ROWS = 8  # Python derives the features of so many rows faster than array code does.


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseWithDerivedFeatures(SparseMatrix):
    """All features as entries, with the inputs that they came from."""

    inputs: SparseMatrix


@dataclass(frozen=True)
class WithDerivedFeatures:
    """Label features may replace some columns' codes. All other derived features follow the last column."""

    inputs: Matrix  # a feature for each column, with numbers or codes
    n_features: int
    input_of_column: Callable[[int], int]
    # These three are by feature.
    label_features: Mapping[int, LabelFeature]
    sum_features: Mapping[int, SumFeature]
    known_values: Mapping[int, HostArray]  # as [row]: for training rows, which must not see all of a table
    features_on_gpu: dict[int, LabelFeature] = field(default_factory=dict, init=False, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs.shape[0], self.n_features

    @property
    def dtype(self) -> str:
        return self.inputs.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        features = range(self.n_features)[columns]
        n_inputs = self.inputs.shape[1]
        # A block needs at least one input, which shows on what device the rows are.
        own_inputs = range(min(features.start, n_inputs - 1), min(features.stop, n_inputs))
        own_slice = ALL if len(own_inputs) == n_inputs else slice(own_inputs.start, own_inputs.stop)
        input_block = self.inputs.read(rows, own_slice)
        is_few_on_host = isinstance(input_block, np.ndarray) and 0 < len(input_block) <= FEW_ROWS
        if is_few_on_host and columns == ALL and not self.known_values:
            inputs = flush(input_block) if self.sum_features else input_block
            return np.array([self.derive_row(row) for row in inputs.tolist()], input_block.dtype)
        xp = array_namespace(input_block)

        def read_input(position: int) -> Array:
            if position in own_inputs:
                return input_block[:, position - own_inputs.start]
            return self.inputs.read(rows, slice(position, position + 1))[:, 0]

        read_feature = self.feature_reader(rows, read_input, like=input_block)
        with device_of(input_block):
            return xp.stack([xp.astype(read_feature(each), input_block.dtype, copy=False) for each in features]).T

    def derive_row(self, inputs: list[float]) -> list[float]:
        """All features of one row."""
        features = inputs + [0.0] * (self.n_features - len(inputs))
        code_of_column = {}
        for column in {column for each in self.label_features.values() for column in each.columns}:
            value = inputs[self.input_of_column(column)]
            code_of_column[column] = MISSING_CODE if math.isnan(value) else int(value)
        for number, label_feature in self.label_features.items():
            features[number] = label_feature.look_up_one(code_of_column)
        for number, sum_feature in self.sum_features.items():
            first, second = sum_feature.terms
            first_value = inputs[self.input_of_column(first.column)]
            features[number] = sum_feature.compute_one(first_value, inputs[self.input_of_column(second.column)])
        return features

    def as_sparse(self) -> SparseWithDerivedFeatures:
        """The same features, if the inputs are sparse. Only the columns that others derive from are made dense."""
        assert isinstance(self.inputs, SparseMatrix)
        inputs = SparseMatrix(self.inputs.read_sparse(ALL), self.dtype)

        @cache
        def read_input(position: int) -> HostArray:
            return inputs.read(ALL, slice(position, position + 1))[:, 0]

        read_feature = self.feature_reader(ALL, read_input, like=inputs.by_row.data)
        derived = sorted({*self.label_features, *self.sum_features, *self.known_values})
        columns = {feature: SparseColumn.of_dense(read_feature(feature)) for feature in derived}
        return SparseWithDerivedFeatures(with_columns(inputs, columns, self.n_features), self.dtype, inputs=inputs)

    def label_feature_for(self, feature: int, like: Array) -> LabelFeature:
        """A label feature with its tables where it is looked up: on the GPU of a CuPy array, and else on the host."""
        on_host = self.label_features[feature]
        if not is_cupy_array(like):
            return on_host
        if feature not in self.features_on_gpu:
            tables = {"values": convert_like(on_host.values, like), "keys": convert_like(on_host.keys, like)}
            self.features_on_gpu[feature] = replace(on_host, **tables)
        return self.features_on_gpu[feature]

    def feature_reader(
        self, rows: slice | HostArray, read_input: Callable[[int], Array], like: Array
    ) -> Callable[[int], Array]:
        """A function that gives a feature of these rows, on the device of `like`, from their inputs by position."""

        def read_column(column: int) -> Array:
            return read_input(self.input_of_column(column))

        @cache
        def read_codes(column: int) -> Array:
            numbers = read_column(column)
            return as_codes(numbers if is_cupy_array(like) else to_host(numbers))

        def read_feature(feature: int) -> Array:
            if feature in self.known_values:
                return convert_like(self.known_values[feature][rows], like)
            if feature in self.label_features:
                label_feature = self.label_feature_for(feature, like)
                values = label_feature.look_up([read_codes(column) for column in label_feature.columns])
                return convert_like(values, like)
            if feature in self.sum_features:
                sum_feature = self.sum_features[feature]
                return sum_feature.compute(*map(read_column, sum_feature.columns))
            return read_input(feature)

        return read_feature
