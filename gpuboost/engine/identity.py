"""Digests of a fit's data and parameters, by which a checkpoint is known to be of the same fit."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.training_data import TrainingData
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import row_blocks

Identity = dict[str, str]  # the digests of "data" and of "parameters"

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
    return hashlib.sha256(json.dumps(description, default=repr).encode()).hexdigest()


def identify(data: TrainingData, parameters: Parameters, monitor: Monitor) -> Identity:
    rows = [hash_dataset(part) for part in data.parts]
    metric_names = [metric.name for metric in monitor.metrics]
    other_settings = [data.objective.class_labels, metric_names, monitor.patience]
    return {
        "data": digest_of([rows, data.schema.kinds, data.schema.labels]),
        "parameters": digest_of([asdict(parameters), repr(data.loss), other_settings]),
    }
