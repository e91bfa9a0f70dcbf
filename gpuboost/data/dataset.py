"""The rows of a fit: encoded features, in one or more matrices, and their targets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.matrix import row_subset
from gpuboost.data.targets import Targets
from gpuboost.kernels.blocks import Matrix


@dataclass(frozen=True)
class Dataset:
    """Training or validation rows whose weight is above zero. In a distributed fit they are one worker's shard.

    The targets are in memory. The features may not be: each call of `read_matrices` is then a pass over the user's
    source, and a matrix is valid only until the next is read.
    """

    read_matrices: Callable[[], Iterable[Matrix]]  # The matrices follow each other in the order of the rows.
    n_features: int
    targets: Targets
    is_streamed: bool = False
    row_numbers: HostArray | None = None  # of a shard: each row's number among all workers' rows, rising

    @classmethod
    def of_matrix(cls, matrix: Matrix, targets: Targets) -> "Dataset":
        return cls(lambda: [matrix], matrix.shape[1], targets)

    @property
    def n_rows(self) -> int:
        return self.targets.n_rows

    @property
    def communicator(self) -> Communicator:
        return self.targets.communicator

    def matrices_with_rows(self) -> Iterator[tuple[slice, Matrix]]:
        """Each matrix, after the rows of the dataset that it holds."""
        start = 0
        for matrix in self.read_matrices():
            stop = start + matrix.shape[0]
            yield slice(start, stop), matrix
            start = stop

    def numbers_of(self, rows: slice) -> HostArray:
        """The numbers of these rows among all workers' rows, which is what random choices are hashes of."""
        if self.row_numbers is None:
            return np.arange(rows.start, rows.stop)
        return self.row_numbers[rows]

    def with_weight(self, weight: HostArray) -> "Dataset":
        return replace(self, targets=self.targets._replace(weight=weight))

    def take(self, rows: HostArray) -> "Dataset":
        """Some of the rows. They must be rising, unless the dataset has a single matrix."""

        def read_subsets() -> Iterator[Matrix]:
            for span, matrix in self.matrices_with_rows():
                own_rows = rows
                if matrix.shape[0] < self.n_rows:
                    first, stop = np.searchsorted(rows, [span.start, span.stop])
                    own_rows = rows[first:stop]
                if len(own_rows):
                    yield row_subset(matrix, own_rows - span.start)

        return replace(
            self, read_matrices=read_subsets, targets=self.targets.take(rows), row_numbers=self.renumber(rows)
        )

    def having(self, column: int) -> "Dataset":
        """The rows that have a target in this column."""
        rows = self.targets.rows_with(column)
        has_all_rows = isinstance(rows, slice)
        if all(self.communicator.allgather(has_all_rows)):
            return self
        return self.take(np.arange(self.n_rows)[rows])

    def renumber(self, rows: HostArray) -> HostArray | None:
        """The numbers that these rows get when every worker drops its other rows."""
        if self.row_numbers is None:
            return None
        old_numbers = self.row_numbers[rows]
        all_old_numbers = np.sort(np.concatenate(self.communicator.allgather(old_numbers)))
        return np.searchsorted(all_old_numbers, old_numbers)

    def gather(self, values: HostArray) -> HostArray:
        """Given a value for each of this worker's rows, those of all workers' rows, in the order of their numbers."""
        if self.row_numbers is None:
            return values
        numbers = np.concatenate(self.communicator.allgather(self.row_numbers))
        all_values = np.concatenate(self.communicator.allgather(values))
        return all_values[np.argsort(numbers)]
