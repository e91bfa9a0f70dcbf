"""The first pass over a source: its targets, weights and columns."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.matrix import RowSubset
from gpuboost.data.pieces import Pieces
from gpuboost.data.schema import Schema
from gpuboost.data.survey import Survey
from gpuboost.data.tables import MAX_ROWS, Table
from gpuboost.engine.problem import Dataset
from gpuboost.estimators.inputs import check_offset, check_weights
from gpuboost.estimators.sources import Inputs, Source
from gpuboost.kernels.protocol import Kernels, Matrix


def between_pauses(source: Source, kernels: Kernels) -> Iterator[tuple[Inputs, Table]]:
    """A source's batches. It runs the user's code, which may overwrite one batch to make the next."""
    batches = iter(source)
    while True:
        with kernels.paused():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


@dataclass
class Rows:
    """Checked input. The arrays are of the rows whose weight is not zero."""

    source: Source
    kept: list[HostArray | None]  # by batch: those rows, or None for all
    sizes: list[int]
    target: HostArray
    weight: HostArray | None
    offset: HostArray | None
    survey: Survey | None
    like: Array  # of the library and on the device of the features

    def dataset(self, schema: Schema, kernels: Kernels, owner: str) -> Dataset:
        def matrices() -> Iterator[Matrix]:
            for index, (_, table) in enumerate(between_pauses(source, kernels)):
                with source.reading(index):
                    matrix, kept = schema.matrix(table, kernels, owner), self.kept[index]
                if self.sizes[index]:
                    yield matrix if kept is None else RowSubset(matrix, kept)

        source, shape = self.source, (len(self.target), len(schema.sources))
        held = None if source.is_streamed else list(matrices())
        numbers = source.row_numbers(self.sizes)
        pieces = Pieces(
            lambda: matrices() if held is None else held, shape, source.is_streamed, source.communicator, numbers
        )
        return Dataset(pieces, self.target, self.weight, self.offset)


def join(parts: Sequence[HostArray | None], name: str, source: Source) -> HostArray | None:
    """One array of the batches' values, or None if no batch of any peer has them."""
    given = [part for part in parts if part is not None]
    kinds = {
        kind
        for kinds in source.communicator.allgather({None if each is None else each.shape[1:] for each in parts})
        for kind in kinds
    }
    if len(kinds) > 1:
        raise ValueError(f"{name}{source.suffix} must be given for all batches or for none, and in one shape.")
    if kinds <= {None}:
        return None
    return given[0] if len(given) == 1 else np.concatenate(given or [np.empty((0, *(kinds.pop() or ())))])


def read_rows(source: Source, read_target: Callable[[Inputs, int, str], HostArray], categorical_features: Any) -> Rows:
    """The columns are surveyed unless `categorical_features` is None. The target is not yet encoded."""
    suffix, survey, like = source.suffix, None, np.empty(0)
    kept: list[HostArray | None] = []
    arrays: list[list[Any]] = []
    for index, (inputs, table) in enumerate(source):
        with source.reading(index):
            n_rows = table.shape[0]
            weight = check_weights(inputs.weight, f"sample_weight{suffix}", n_rows)
            own = [read_target(inputs, n_rows, suffix), weight, check_offset(inputs.offset, f"offset{suffix}", n_rows)]
            kept.append(None if weight is None or weight.all() else np.flatnonzero(weight))
            if kept[-1] is not None or source.is_streamed:  # a view would keep its whole batch alive
                own = [each if each is None else each.copy() if kept[-1] is None else each[kept[-1]] for each in own]
            arrays.append(own)
            if categorical_features is not None:
                found = Survey.of(table, kept[-1], categorical_features)
                survey = found if survey is None else survey.add(found)
        like = table.data_like[:0, ...] if index == 0 else like
    sizes = [len(own[0]) for own in arrays]
    n_rows = source.communicator.total_count(sum(sizes))
    if n_rows == 0 and source.communicator.total_count(len(sizes)):
        raise ValueError(f"sample_weight{suffix} is zero for every row: at least one weight must be above zero.")
    if not 0 < n_rows <= MAX_ROWS:
        raise ValueError(f"The batches of X{suffix} have {n_rows:,} rows, but must have from 1 to {MAX_ROWS:,}.")
    target, weight, offset = (
        join([own[k] for own in arrays], name, source) for k, name in enumerate(("y", "sample_weight", "offset"))
    )
    assert target is not None
    if survey is not None and source.communicator.size > 1:
        first, *others = (each for _, each in sorted(source.communicator.allgather((source.places[0], survey))))
        survey = functools.reduce(Survey.add, others, copy.deepcopy(first))
    return Rows(source, kept, sizes, target, weight, offset, survey, like)
