"""Where a fit's rows come from: one batch, a worker's partitions, or a stream of batches.

A source is read in two stages. `scan` is the first pass: it checks every batch, collects the targets, and notes what
the columns hold. Once that has given a schema, `dataset` gives the rows with their features encoded.
"""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import ALONE, Communicator
from gpuboost.data.batches import Batch, BatchDigest, as_batch, digest_batch, has_no_rows, open_batches
from gpuboost.data.checks import check_weights
from gpuboost.data.dataset import Dataset
from gpuboost.data.integers import concatenate_exactly
from gpuboost.data.matrix import row_subset
from gpuboost.data.offsets import OffsetReader
from gpuboost.data.schema import Schema
from gpuboost.data.summary import ColumnSummary
from gpuboost.data.tables import MAX_ROWS, Table, read_table, require_rows
from gpuboost.data.target_matrix import has_any_target, has_gaps
from gpuboost.data.targets import Targets
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels

TRAINING = ""  # The suffix of the arguments' names, as in X and X_val.
VALIDATION = "_val"

# Takes a batch, its number of rows and the suffix, and returns its checked target.
ReadTarget = Callable[[Batch, int, str], HostArray]


def rows_that_count(targets: Targets) -> HostArray | None:
    """The rows that have a weight above zero and some target, or None if all do. A fit never sees the others."""
    counts = None if targets.weight is None else targets.weight > 0
    if has_gaps(targets.target):
        has_target = has_any_target(targets.target)
        counts = has_target if counts is None else counts & has_target
    return None if counts is None or counts.all() else np.flatnonzero(counts)


class Source:
    """Batches that are in memory.

    In a distributed fit they are one worker's partitions, and `positions` has each one's position among all workers'.
    """

    is_streamed = False

    def __init__(
        self,
        batches: Sequence[Batch],
        suffix: str = TRAINING,
        communicator: Communicator = ALONE,
        positions: Sequence[int] = (),
    ) -> None:
        self.batches = batches
        self.suffix = suffix
        self.communicator = communicator
        self.positions = positions
        self.tables: list[Table] = []  # A table is read once, since that may convert columns.

        # `scan` fills these in.
        self.kept_rows: list[HostArray | None] = []  # by batch, as `rows_that_count` gives them
        self.kept_counts: list[int] = []
        self.given_counts: list[int] = []
        self.summary: ColumnSummary | None = None
        self.data_like: Array = np.empty(0)  # an empty array of the library and on the device of the features

    def __iter__(self) -> Iterator[tuple[Batch, Table]]:
        for index, batch in enumerate(self.batches):
            if index == len(self.tables):
                self.tables.append(self.read_table(batch, index))
            yield batch, self.tables[index]

    def read_table(self, batch: Batch, index: int) -> Table:
        with self.naming_the_batch(index):
            table = read_table(batch.features, f"X{self.suffix}")
            require_rows(table.shape, f"X{self.suffix}")
            return table

    @contextmanager
    def naming_the_batch(self, index: int) -> Iterator[None]:
        """Say which batch an error is about, if the user gave several."""
        try:
            yield
        except (ValueError, TypeError) as error:
            if self.positions or self.is_streamed:
                position = self.positions[index] if self.positions else index
                error.add_note(f"This is about batch {position}, counted from 0.")
            raise

    def scan(
        self, read_target: ReadTarget, offsets: OffsetReader, categorical_features: Any, start: Schema | None = None
    ) -> Targets:
        """The first pass. It returns the targets as the user gave them, of the rows that count.

        The columns are summarised unless `categorical_features` is None. `start` is that of a warm start's model.
        """
        parts = []
        for index, (batch, table) in enumerate(self):
            with self.naming_the_batch(index):
                parts.append(self.read_targets(batch, table, read_target, offsets))
                if categorical_features is not None:
                    rows = self.kept_rows[index]
                    if start is None:
                        found = ColumnSummary.of(table, rows, categorical_features, offsets.position_in(table))
                    else:
                        found = ColumnSummary.of_further(table, rows, categorical_features, start)
                    self.summary = found if self.summary is None else self.summary.add(found)
            if index == 0:
                self.data_like = table.data_like[:0, ...]
        self.check_row_count()

        target = self.join([part.target for part in parts], "y")
        assert target is not None
        weight = self.join([part.weight for part in parts], "sample_weight")
        offset = self.join([part.offset for part in parts], "offset")
        if self.summary is not None and self.communicator.size > 1:
            self.summary = self.merge_summaries(self.summary)
        return Targets(target, weight, offset, self.communicator)

    def read_targets(self, batch: Batch, table: Table, read_target: ReadTarget, offsets: OffsetReader) -> Targets:
        """One batch's targets. This notes which of its rows are kept."""
        n_rows = table.shape[0]
        weight = check_weights(batch.weight, f"sample_weight{self.suffix}", n_rows)
        target = read_target(batch, n_rows, self.suffix)
        offset = offsets.read(table, batch.offset, f"offset{self.suffix}")
        targets = Targets(target, weight, offset)

        kept_rows = rows_that_count(targets)
        if kept_rows is not None:
            targets = targets.take(kept_rows)
        elif self.is_streamed:
            targets = targets.take(np.arange(n_rows))  # This copies. A view would keep its whole batch alive.
        self.kept_rows.append(kept_rows)
        self.kept_counts.append(targets.n_rows)
        self.given_counts.append(n_rows)
        return targets

    def check_row_count(self) -> None:
        n_rows = self.communicator.total_count(sum(self.kept_counts))
        if n_rows == 0 and self.communicator.total_count(len(self.kept_counts)):
            raise ValueError(
                f"sample_weight{self.suffix} is zero for every row, or else all of y{self.suffix} is missing: at least "
                "one row must have a target, and a weight above zero."
            )
        if not 0 < n_rows <= MAX_ROWS:
            raise ValueError(
                f"The batches of X{self.suffix} have {n_rows:,} rows, but must have from 1 to {MAX_ROWS:,}."
            )

    def join(self, parts: Sequence[HostArray | None], name: str) -> HostArray | None:
        """One array of the batches' values, or None if no batch of any worker has them."""
        own_row_shapes = {None if part is None else part.shape[1:] for part in parts}
        row_shapes = set().union(*self.communicator.allgather(own_row_shapes))
        if len(row_shapes) > 1:
            raise ValueError(f"{name}{self.suffix} must be given for all batches or for none, and in one shape.")
        row_shape = row_shapes.pop()
        if row_shape is None:
            return None
        given = [part for part in parts if part is not None]
        if not given:  # This worker has no validation rows.
            return np.empty((0, *row_shape))
        return given[0] if len(given) == 1 else concatenate_exactly(given)

    def merge_summaries(self, own: ColumnSummary) -> ColumnSummary:
        """All workers' summaries as one. The first batch decides the order of the columns, as in a local fit."""
        by_first_position = dict(self.communicator.allgather((self.positions[0], own)))
        first, *others = (by_first_position[position] for position in sorted(by_first_position))
        merged = copy.deepcopy(first)
        for other in others:
            merged = merged.add(other)
        return merged

    def row_numbers(self) -> HostArray | None:
        """In a distributed fit, each kept row's number among all workers' kept rows."""
        if self.communicator.size == 1:
            return None
        count_at_position: dict[int, int] = {}
        for counts in self.communicator.allgather(dict(zip(self.positions, self.kept_counts, strict=True))):
            count_at_position |= counts
        own_numbers = [np.arange(0)]
        start = 0
        for position, count in sorted(count_at_position.items()):
            if position in self.positions:
                own_numbers.append(np.arange(start, start + count))
            start += count
        return np.concatenate(own_numbers)

    def find_kept_rows(self) -> HostArray:
        """For each row that was given, to any worker, whether it is kept."""
        positions = self.positions or range(len(self.given_counts))
        own_flags = {}
        for position, n_given, kept_rows in zip(positions, self.given_counts, self.kept_rows, strict=True):
            own_flags[position] = np.zeros(n_given, bool)
            own_flags[position][slice(None) if kept_rows is None else kept_rows] = True
        flags_at_position: dict[int, HostArray] = {}
        for flags in self.communicator.allgather(own_flags):
            flags_at_position |= flags
        return np.concatenate([flags_at_position[position] for position in sorted(flags_at_position)])

    def tables_between_pauses(self, kernels: Kernels) -> Iterator[Table]:
        """A further pass. A stream runs the user's code, which may overwrite one batch to make the next."""
        if not self.is_streamed:
            yield from self.tables
            return
        batches = iter(self)
        while True:
            with kernels.paused():
                _, table = next(batches, (None, None))
            if table is None:
                return
            yield table

    def dataset(self, targets: Targets, schema: Schema, kernels: Kernels, owner: str) -> Dataset:
        """The scanned rows with these targets. `owner` names the estimator in errors."""

        def encode_batches() -> Iterator[Matrix]:
            for index, table in enumerate(self.tables_between_pauses(kernels)):
                with self.naming_the_batch(index):
                    matrix = schema.matrix(table, kernels, owner)
                kept_rows = self.kept_rows[index]
                if kept_rows is None:
                    yield matrix
                elif len(kept_rows):
                    yield row_subset(matrix, kept_rows)

        n_features = len(schema.feature_columns)
        if self.is_streamed:
            return Dataset(encode_batches, n_features, targets, is_streamed=True)
        matrices = list(encode_batches())
        return Dataset(lambda: matrices, n_features, targets, row_numbers=self.row_numbers())


class StreamedSource(Source):
    """Batches that are read anew on each pass, and must be the same each time."""

    is_streamed = True

    def __init__(self, stream: Iterable[Any] | Callable[[], Iterable[Any]], suffix: str = TRAINING) -> None:
        super().__init__((), suffix)
        can_be_read_again = callable(stream) or isinstance(stream, Iterable)
        if isinstance(stream, Iterator) or not can_be_read_again:
            raise TypeError("Batches are read several times: pass a list, or the generator function itself, uncalled.")
        self.stream = stream
        self.first_digests: list[BatchDigest] | None = None
        self.generators: list[Generator[Any, None, None]] = []  # those of the passes so far

    def __iter__(self) -> Iterator[tuple[Batch, Table]]:
        digests: list[BatchDigest] = []
        items = iter(open_batches(self.stream))
        if isinstance(items, Generator):
            self.generators.append(items)
        for batch in map(as_batch, items):
            if has_no_rows(batch.features):
                continue
            index = len(digests)
            table = self.read_table(batch, index)
            digests.append(digest_batch(batch, table))
            if not self.is_as_in_first_pass(index, digests[index]):
                break
            yield batch, table
        if self.first_digests is None:
            self.first_digests = digests
        elif digests != self.first_digests:
            raise ValueError(
                f"The source gave different rows on a later pass, by batch {len(digests)}. It must yield the same "
                "batches in the same order each time: seed any shuffling, and do not change its files meanwhile."
            )

    def is_as_in_first_pass(self, index: int, digest: BatchDigest) -> bool:
        if self.first_digests is None:
            return True
        return index < len(self.first_digests) and digest == self.first_digests[index]

    def close(self) -> None:
        """End any pass that an error has cut short.

        Its generator would otherwise stay within the user's `with` blocks, which may hold a file open or make another
        GPU or stream current.
        """
        for generator in self.generators:
            generator.close()
