"""Digests of a fit's data and parameters, by which a checkpoint is known to be of the same fit.

They are of what the fit computes, and not of how it was asked for. A loss counts by its traced formulas, a constraint
by the features that it binds, and a metric function by its values.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from numbers import Real
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.copies import bits_of
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.engine.booster import trace_row_program
from gpuboost.engine.constraints import interaction_sets_by_feature, monotone_directions
from gpuboost.engine.metric_functions import MetricFunction
from gpuboost.engine.metrics import Metric, ScoreMetric
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.summing import find_summed_columns
from gpuboost.engine.training_data import TrainingData
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import Matrix, row_blocks, spans
from gpuboost.kernels.sparse import SparseMatrix, row_of_entries

Identity = dict[str, str]  # the digests of "data" and of "parameters"

METRIC_DIGITS = 5  # of a metric function's values

BLOCK_CELLS = 1 << 16
# A cell's place is one number: its row, above its column, above which of the four arrays it is in.
ROW_SHIFT = 22
N_ARRAYS = 4
FEATURES = 0  # the number of the first of them
# These are the odd constants of the SplitMix64 generator.
PLACE_MULTIPLIER = 0x9E3779B97F4A7C15
MIXING_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def hash_cells(values: HostArray, row_numbers: HostArray, columns: HostArray, array_number: int) -> int:
    """The sum of a hash of each value with its place. The rows' and the columns' numbers broadcast to the values.

    Being a sum, it does not depend on how the rows are cut up. A feature's zeros add nothing, so they may be absent.
    """
    bits = bits_of(values)
    places = (row_numbers.astype(np.uint64) << ROW_SHIFT) + columns.astype(np.uint64) * N_ARRAYS + array_number
    cells = bits ^ (places * PLACE_MULTIPLIER)
    for multiplier in MIXING_MULTIPLIERS:
        cells = (cells ^ (cells >> 32)) * multiplier
    if array_number == FEATURES:
        cells *= bits != 0
    return int((cells ^ (cells >> 32)).sum())


def hash_block(values: HostArray, row_numbers: HostArray, array_number: int) -> int:
    """The same for all values of some rows."""
    by_row = values.reshape(len(row_numbers), -1)
    return hash_cells(by_row, row_numbers[:, None], np.arange(by_row.shape[1]), array_number)


def hash_features(matrix: Matrix, row_numbers: HostArray) -> int:
    total = 0
    if isinstance(matrix, SparseMatrix):
        for rows in matrix.blocks(BLOCK_CELLS):
            block = matrix.read_sparse(rows)
            total += hash_cells(block.data, row_numbers[rows][row_of_entries(block)], block.indices, FEATURES)
    else:
        for _, rows, _ in row_blocks([matrix], BLOCK_CELLS):
            total += hash_block(to_host(matrix.read(rows)), row_numbers[rows], FEATURES)
    return total


def hash_targets(dataset: Dataset) -> int:
    """The same for the targets, weights and offsets of all workers' rows."""
    total = 0
    for rows in spans(dataset.n_rows, BLOCK_CELLS):
        targets = dataset.targets.take(rows)
        for array_number, values in enumerate([targets.target, targets.weight, targets.offset], start=FEATURES + 1):
            if values is not None:
                total += hash_block(values, dataset.numbers_of(rows), array_number)
    return dataset.communicator.total_count(total) % 2**64


def hash_dataset(dataset: Dataset) -> int:
    """The same with their features."""
    total = sum(hash_features(matrix, dataset.numbers_of(rows)) for rows, matrix in dataset.matrices_with_rows())
    return (dataset.communicator.total_count(total) + hash_targets(dataset)) % 2**64


def digest_of(description: Any) -> str:
    """Of JSON values. Labels such as dates count by their text."""
    return hashlib.sha256(json.dumps(description, default=str).encode()).hexdigest()


def describe_parameters(parameters: Parameters, schema: Schema) -> dict[str, Any]:
    """Equal numbers count alike whatever their types, and so do the groups of `interaction_cst` in any order."""
    values = {field.name: getattr(parameters, field.name) for field in fields(parameters)}
    described: dict[str, Any] = {
        name: float(value) if isinstance(value, Real) else value for name, value in values.items()
    }
    described["monotonic_cst"] = monotone_directions(parameters.monotonic_cst, schema).tolist()
    described["summed_columns"] = find_summed_columns(parameters.summed_columns, schema)
    if parameters.interaction_cst is not None:
        masks = interaction_sets_by_feature(parameters.interaction_cst, schema)
        is_member = np.unpackbits(masks.view(np.uint8), axis=1).T  # [set, feature]
        described["interaction_cst"] = sorted({tuple(np.flatnonzero(row).tolist()) for row in is_member if row.any()})
    return described


def describe_loss(data: TrainingData, metrics: Sequence[Metric]) -> list[Any]:
    """The formulas, with those of the mean metrics, and all else that the engine reads of a loss."""
    loss = data.loss
    formulas = trace_row_program(data, metrics)
    link = asdict(loss.prediction_link())
    return [data.objective.task, formulas, loss.defining_parameters(), link, loss.refits, loss.n_outputs]


def describe_metric(metric: Metric, data: TrainingData) -> list[Any]:
    """Functions cannot be compared, so the user's are tried. Their last digits may differ between machines."""
    if isinstance(metric, ScoreMetric) and isinstance(metric.compute, MetricFunction):
        trial_values = metric.compute.trial_values(data.objective, data.parts[-1].targets)
        return [metric.higher_is_better, [f"{value:.{METRIC_DIGITS}g}" for value in trial_values]]
    return [metric.name]


def identify(data: TrainingData, parameters: Parameters, monitor: Monitor) -> Identity:
    rows: list[Any] = [hash_dataset(part) for part in data.parts]
    if data.targets.label_weights is not None:
        rows.append([data.targets.label_weights.tolist(), data.weight_shift])
    settings = [
        describe_parameters(parameters, data.schema),
        describe_loss(data, monitor.metrics),
        [describe_metric(metric, data) for metric in monitor.metrics],
        data.objective.class_labels,
        monitor.patience,
        monitor.tol,
    ]
    return {"data": digest_of([rows, data.schema.kinds, data.schema.labels]), "parameters": digest_of(settings)}
