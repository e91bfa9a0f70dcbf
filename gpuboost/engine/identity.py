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
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import row_blocks

Identity = dict[str, str]  # the digests of "data" and of "parameters"

METRIC_DIGITS = 5  # of a metric function's values

BLOCK_CELLS = 1 << 16
# A cell's place is one number: its row, above its column, above which of the four arrays it is in.
ROW_SHIFT = 22
N_ARRAYS = 4
# These are the odd constants of the SplitMix64 generator.
PLACE_MULTIPLIER = 0x9E3779B97F4A7C15
MIXING_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def hash_cells(values: HostArray, row_numbers: HostArray, array_number: int) -> int:
    """The sum of a hash of each value with its place. Being a sum, it does not depend on how the rows are cut up."""
    # Values that training cannot tell apart, such as two NaNs or the two zeros, must have the same bits.
    canonical = np.where(np.isnan(values), np.nan, flush(values)).astype(np.float64)
    cells = canonical.reshape(len(row_numbers), -1).view(np.uint64)
    columns = np.arange(cells.shape[1], dtype=np.uint64)
    places = (row_numbers.astype(np.uint64)[:, None] << ROW_SHIFT) + columns * N_ARRAYS + array_number
    cells ^= places * PLACE_MULTIPLIER
    for multiplier in MIXING_MULTIPLIERS:
        cells = (cells ^ (cells >> 32)) * multiplier
    return int((cells ^ (cells >> 32)).sum())


def hash_dataset(dataset: Dataset) -> int:
    """The same for the features, targets, weights and offsets of all workers' rows."""
    total = 0
    for matrix, matrix_rows, first_row in row_blocks(dataset.read_matrices(), BLOCK_CELLS):
        rows = slice(first_row, first_row + matrix_rows.stop - matrix_rows.start)
        targets = dataset.targets.take(rows)
        arrays = [to_host(matrix.read(matrix_rows)), targets.target, targets.weight, targets.offset]
        for array_number, values in enumerate(arrays):
            if values is not None:
                total += hash_cells(values, dataset.numbers_of(rows), array_number)
    return dataset.communicator.total_count(total) % 2**64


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
    rows = [hash_dataset(part) for part in data.parts]
    settings = [
        describe_parameters(parameters, data.schema),
        describe_loss(data, monitor.metrics),
        [describe_metric(metric, data) for metric in monitor.metrics],
        data.objective.class_labels,
        monitor.patience,
    ]
    return {"data": digest_of([rows, data.schema.kinds, data.schema.labels]), "parameters": digest_of(settings)}
