"""A fit's features as matrices that come one after another, and may be only this process's share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import ALONE, Communicator
from gpuboost.data.matrix import RowSubset
from gpuboost.kernels.protocol import Matrix


@dataclass(frozen=True)
class Pieces:
    """Each iteration is a pass over the source. A piece may be dropped as soon as the next is read."""

    open: Callable[[], Iterable[Matrix]]
    shape: tuple[int, int]
    is_streamed: bool = False  # not held in memory
    communicator: Communicator = ALONE
    numbers: HostArray | None = None  # with peers: each row's number among all of theirs, rising

    @classmethod
    def whole(cls, matrix: Matrix) -> "Pieces":
        return cls(lambda: [matrix], matrix.shape)

    def __iter__(self) -> Iterator[Matrix]:
        return iter(self.open())

    def with_rows(self) -> Iterator[tuple[slice, Matrix]]:
        start = 0
        for matrix in self:
            yield slice(start, start + matrix.shape[0]), matrix
            start += matrix.shape[0]

    def numbers_of(self, rows: slice | HostArray) -> HostArray:
        if self.numbers is not None:
            return self.numbers[rows]
        return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows

    def take(self, rows: HostArray) -> "Pieces":
        """Rows in rising order, unless there is one piece. With peers, they are numbered anew."""

        def subsets() -> Iterator[Matrix]:
            for span, matrix in self.with_rows():
                own = (
                    rows
                    if matrix.shape[0] == self.shape[0]
                    else rows[slice(*np.searchsorted(rows, [span.start, span.stop]))]
                )
                if len(own):
                    yield RowSubset(matrix, own - span.start)

        numbers = None if self.numbers is None else self.numbers[rows]
        if numbers is not None:
            numbers = np.searchsorted(np.sort(np.concatenate(self.communicator.allgather(numbers))), numbers)
        return replace(self, open=subsets, shape=(len(rows), self.shape[1]), numbers=numbers)

    def in_order(self, values: HostArray) -> HostArray:
        """All peers' values for their rows, in the order of the rows."""
        if self.numbers is None:
            return values
        numbers, everyones = (
            np.concatenate(each) for each in zip(*self.communicator.allgather((self.numbers, values)), strict=True)
        )
        return everyones[np.argsort(numbers)]
