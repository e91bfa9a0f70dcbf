"""The sum features that the parameter `summed_columns` asks for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import NUMBER
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.data.sum_features import SumFeature, Term
from gpuboost.engine.constraints import find_column, monotone_directions
from gpuboost.labels.learner import read_columns

MOST_SUMMED_COLUMNS = 16  # They give 240 features.
SAMPLE_ROWS = 10_000
N_QUANTILES = 15
OUTER_QUANTILE = 1  # A column's spread is from this quantile to the same one from the top: about 10% to 90%.


def find_summed_columns(keys: Sequence[Any], schema: Schema) -> list[int]:
    """The columns' positions, rising."""
    columns = sorted({find_column(schema, key, "summed_columns") for key in keys})
    if len(columns) == 1 or len(columns) > MOST_SUMMED_COLUMNS:
        raise ValueError(f"summed_columns must have from 2 to {MOST_SUMMED_COLUMNS} columns, or none, not {keys!r}.")
    for column in columns:
        if schema.kinds[column] != NUMBER:
            name = schema.name_of(column)
            raise ValueError(f"summed_columns must hold numbers, but {name!r} holds {schema.kinds[column]}.")
    return columns


def refuse_monotone_sums(keys: Sequence[Any], monotonic_cst: Any, schema: Schema) -> None:
    """A split on a sum could undo a constraint on either of its columns."""
    directions = monotone_directions(monotonic_cst, schema)
    summed_before = {column for feature in schema.sum_features.values() for column in feature.columns}
    for column in sorted(summed_before.union(find_summed_columns(keys, schema))):
        if directions[schema.first_feature(column)]:
            raise ValueError(f"monotonic_cst cannot hold for {schema.name_of(column)!r}: it is in summed_columns.")


def add_sum_features(schema: Schema, keys: Sequence[Any], training: Dataset) -> Schema:
    """Add a sum and a difference for each two of the columns, unless a warm start's model has them. It takes a pass."""
    columns = find_summed_columns(keys, schema)
    pairs = [pair for pair in combinations(columns, 2) if pair not in schema.pairs]
    if not pairs:
        return schema
    stride = 1 + training.communicator.total_count(training.n_rows) // SAMPLE_ROWS
    sample = training.take(np.flatnonzero(training.numbers_of(slice(0, training.n_rows)) % stride == 0))
    terms = {}
    for column, own_values in read_columns(schema, sample, columns).items():
        terms[column] = make_term(column, np.concatenate(training.communicator.allgather(own_values)))

    features = []
    for first, second in pairs:
        negated = terms[second]._replace(factor=-terms[second].factor)
        features += [SumFeature((terms[first], terms[second])), SumFeature((terms[first], negated))]
    added = dict(enumerate(features, start=len(schema.column_of_feature)))
    return replace(schema, sum_features=dict(schema.sum_features) | added)


def make_term(column: int, sample: HostArray) -> Term:
    """Centre a column at its median, and give it the spread 1. If it has no usable spread, it stays unscaled."""
    values = np.sort(sample[np.isfinite(sample)]).tolist() or [0.0]
    quantiles = [values[(2 * index + 1) * len(values) // (2 * N_QUANTILES)] for index in range(N_QUANTILES)]
    spread = quantiles[-1 - OUTER_QUANTILE] - quantiles[OUTER_QUANTILE]
    if spread == 0:
        spread = values[-1] - values[0]
    is_usable = 0 < spread < math.inf and math.isfinite(1 / spread)
    return Term(column, quantiles[N_QUANTILES // 2], 1 / spread if is_usable else 1.0, tuple(quantiles))
