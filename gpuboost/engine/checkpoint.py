"""Keeping a fit's finished rounds, so that it can go on from them."""

import hashlib
import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster, Rounds
from gpuboost.engine.plan import Parameters
from gpuboost.engine.problem import Dataset, Problem
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.protocol import row_blocks
from gpuboost.model import container
from gpuboost.model.forest import Forest, require

SAVE_SECONDS = 5.0  # at least, between saves


class Progress(NamedTuple):
    identity: dict[str, str]  # digests of the data and of the parameters
    rounds: Rounds


def hash_rows(values: HostArray, numbers: HostArray, salt: int) -> int:
    """A sum of hashes of each value with its place, so it does not matter how the rows are cut up."""
    cells = (
        np.where(np.isnan(values), np.nan, flush(values)).astype(np.float64).reshape(len(numbers), -1).view(np.uint64)
    )
    places = (numbers.astype(np.uint64)[:, None] << 22) + np.arange(cells.shape[1], dtype=np.uint64) * 4 + salt
    cells ^= places * 0x9E3779B97F4A7C15
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        cells = (cells ^ (cells >> 32)) * multiplier
    return int((cells ^ (cells >> 32)).sum())


def hash_dataset(dataset: Dataset) -> int:
    pieces, total = dataset.pieces, 0
    for matrix, rows, first in row_blocks(pieces, 1 << 16):
        own = slice(first, first + rows.stop - rows.start)
        arrays = [to_host(matrix.read(rows)), *(None if each is None else each[own] for each in dataset.columns)]
        total += sum(
            hash_rows(each, pieces.numbers_of(own), salt) for salt, each in enumerate(arrays) if each is not None
        )
    return pieces.communicator.total_count(total) % 2**64


def identify(problem: Problem, parameters: Parameters, settings: Any) -> dict[str, str]:
    """`settings` is whatever else decides the model."""
    data = [[hash_dataset(part) for part in problem.parts], problem.schema.kinds, problem.schema.labels]
    described = {"data": data, "parameters": [asdict(parameters), repr(problem.loss), settings]}
    return {
        name: hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest() for name, value in described.items()
    }


class Journal:
    """Gives a fit its earlier rounds, and lets another thread read its progress."""

    def __init__(self, earlier: Progress | None = None, name: str = "The earlier attempt") -> None:
        self.earlier, self.name = earlier, name
        self.identity: dict[str, str] = {}
        self.booster: Booster | None = None
        self.n_rounds = 0  # the booster may be past the round at which a callback stopped the fit

    def resume(self, problem: Problem, parameters: Parameters, settings: Any, n_metrics: int) -> Rounds | None:
        self.identity = identify(problem, parameters, settings)
        if self.earlier is None:
            return None
        for what, digest in self.identity.items():
            if self.earlier.identity.get(what) != digest:
                raise ValueError(
                    f"{self.name} is of a fit with other {what}. Give another path, or delete it to start anew."
                )
        forest, values = self.earlier.rounds
        forest.check(problem.categorical)
        require(forest.n_outputs == problem.loss.n_outputs, "number of outputs")
        require(values.shape == (forest.n_rounds, len(problem.parts), n_metrics), "history")
        return self.earlier.rounds

    def progress(self) -> Progress | None:
        n_rounds = self.n_rounds
        booster = self.booster  # The fit's thread may let go of it at any moment.
        if booster is None:
            return self.earlier
        forest, values = booster.result()
        return Progress(self.identity, Rounds(forest.rounds(0, n_rounds), values[:n_rounds]))

    def note(self, booster: Booster, n_rounds: int, is_last: bool = False) -> None:
        self.n_rounds, self.booster = n_rounds, booster
        if is_last:
            self.earlier = self.progress()
            self.booster = None  # It holds the device's memory.


class Checkpoint(Journal):
    """A journal in a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.next_save = Path(path), 0.0
        if not self.path.resolve().parent.is_dir():
            raise FileNotFoundError(f"The folder of checkpoint={str(path)!r} does not exist.")
        super().__init__(self.read() if self.path.exists() else None, f"The checkpoint {str(path)!r}")

    def read(self) -> Progress:
        try:
            content, arrays = container.read(self.path)
            return Progress(dict(content["checkpoint"]), Rounds(Forest.from_tables(arrays), arrays["metrics"]))
        except (ValueError, LookupError, TypeError) as error:
            reason = error if isinstance(error, ValueError) else "it is not a checkpoint"
            raise ValueError(f"Cannot resume from {str(self.path)!r}, which is left as it is: {reason}.") from error

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_save

    def write(self, progress: Progress | None) -> None:
        if progress is None:
            return
        began, (forest, values) = time.monotonic(), progress.rounds
        container.write(self.path, {"checkpoint": progress.identity}, forest.tables() | {"metrics": values})
        self.next_save = time.monotonic() + max(SAVE_SECONDS, 20 * (time.monotonic() - began))

    def note(self, booster: Booster, n_rounds: int, is_last: bool = False) -> None:
        super().note(booster, n_rounds, is_last)
        if is_last or self.is_due:
            self.write(self.progress())
