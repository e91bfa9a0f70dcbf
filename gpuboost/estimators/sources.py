"""Where a fit's rows come from: one table, a re-iterable source of batches, or a worker's partitions."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuboost.array_types import HostArray
from gpuboost.communicator import ALONE, Communicator
from gpuboost.data.columns import CATEGORY
from gpuboost.data.tables import Table, read_table
from gpuboost.estimators.inputs import as_host_array
from gpuboost.kernels.arrays import to_host


class Inputs(NamedTuple):
    """Rows as the user gave them."""

    features: Any
    target: Any
    weight: Any = None
    offset: Any = None
    companion: Any = None  # of the target: queries, or events


class Source:
    """Batches that are in memory. With peers, `places` has each one's place among all of theirs."""

    is_streamed = False

    def __init__(
        self, batches: Sequence[Inputs], suffix: str, communicator: Communicator = ALONE, places: Sequence[int] = ()
    ) -> None:
        self.batches, self.suffix, self.communicator, self.places = batches, suffix, communicator, places
        self.tables: dict[int, Table] = {}

    def __iter__(self) -> Iterator[tuple[Inputs, Table]]:
        for index, inputs in enumerate(self.batches):
            if index not in self.tables:
                with self.reading(index):
                    self.tables[index] = read_table(inputs.features, f"X{self.suffix}")
            yield inputs, self.tables[index]

    @contextmanager
    def reading(self, index: int) -> Iterator[None]:
        """Say which batch an error is about."""
        try:
            yield
        except (ValueError, TypeError) as error:
            if self.places or self.is_streamed:
                error.add_note(f"This is about batch {self.places[index] if self.places else index}, counted from 0.")
            raise

    def row_numbers(self, sizes: Sequence[int]) -> HostArray | None:
        """With peers: each row's number among all of theirs."""
        if self.communicator.size == 1:
            return None
        everyones = sorted(
            pair for pairs in self.communicator.allgather(list(zip(self.places, sizes, strict=True))) for pair in pairs
        )
        starts = dict(
            zip((place for place, _ in everyones), np.cumsum([0, *(size for _, size in everyones)]), strict=False)
        )
        return np.concatenate(
            [np.arange(0), *(starts[place] + np.arange(size) for place, size in zip(self.places, sizes, strict=True))]
        )


def checksum(values: Any, running: int = 0) -> int:
    if issparse(values):
        rows = values.tocsr()
        return checksum(rows.data, checksum(rows.indices, checksum(rows.indptr, running)))
    array = as_host_array(values)
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes(), running)


def summarise(inputs: Inputs, table: Table) -> tuple[Any, ...]:
    """What must not change from one pass to the next."""
    sums = [checksum(each) for each in (table.array, *inputs[1:]) if each is not None]
    for column in table.columns:
        values = to_host(column.values)
        if column.kind == CATEGORY:  # whose codes some libraries assign in any order
            values = np.array([zlib.crc32(pickle.dumps(label)) for label in column.labels] + [0])[values]
        sums.append(checksum(values))
    return table.shape, table.names, sums


def open_batches(source: Any) -> Iterable[Any]:
    return source() if callable(source) else source


def is_empty(features: Any) -> bool:
    return tuple(getattr(features, "shape", ()))[:1] == (0,) or (isinstance(features, list) and not features)


def as_inputs(batch: Any) -> Inputs:
    names = ("X", "y", "sample_weight", "offset")
    if isinstance(batch, Mapping) and {"X", "y"} <= set(batch) <= set(names):
        return Inputs(*(batch.get(name) for name in names))
    if isinstance(batch, tuple) and 2 <= len(batch) <= len(names):
        return Inputs(*batch)
    raise TypeError(
        f"A batch must be (X, y), (X, y, sample_weight), or a dict with keys among {names}, not {type(batch)}."
    )


class StreamedSource(Source):
    """Batches that are read anew on each pass."""

    is_streamed = True

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]], suffix: str) -> None:
        super().__init__((), suffix)
        if isinstance(source, Iterator) or not (callable(source) or isinstance(source, Iterable)):
            raise TypeError("Batches are read several times: pass a list, or the generator function itself, uncalled.")
        self.source = source
        self.summaries: list[tuple[Any, ...]] | None = None

    def __iter__(self) -> Iterator[tuple[Inputs, Table]]:
        seen: list[tuple[Any, ...]] = []
        for inputs in map(as_inputs, open_batches(self.source)):
            if is_empty(inputs.features):
                continue
            with self.reading(len(seen)):
                table = read_table(inputs.features, f"X{self.suffix}")
            seen.append(summarise(inputs, table))
            if self.summaries is not None and seen[-1:] != self.summaries[len(seen) - 1 : len(seen)]:
                break
            yield inputs, table
        if self.summaries is not None and seen != self.summaries:
            raise ValueError(
                f"The source gave different rows on a later pass, by batch {len(seen)}. It must yield the same "
                "batches in the same order each time: seed any shuffling, and do not change its files meanwhile."
            )
        self.summaries = seen


def is_given(validation: Inputs) -> bool:
    """Whether there is validation data."""
    has_any = any(each is not None for each in validation)
    if has_any and (validation.features is None or validation.target is None):
        raise ValueError("Validation data needs both X_val and y_val (for survival, time_val).")
    return has_any
