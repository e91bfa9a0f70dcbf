"""What the engine asks of a kernel set.

A workspace's operations take no arguments and return nothing: each reads from the fit's own state whether
it has work to do. So a sequence of them can be recorded once and replayed without the host.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.expression import Program
from gpuboost.exact.sums import integer_weights
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.records import LoopState, Settings

Item = TypeVar("Item")
Result = TypeVar("Result")

# What a loss's programs may read for one row and one output, with each value's type.
ROW_INPUTS = {
    "score": "float64",  # the raw score
    "target": "float64",
    "weight": "float32",
    "output": "float64",  # the output's number
    "parameter": "float64",  # a number that the loss has for each output, such as a quantile's level
    # These three are of all of the row's outputs, for a loss that couples them.
    "max_score": "float64",
    "argmax": "float64",  # the first output that has the largest score
    "sum_exp": "float32",  # the sum over the outputs, in order, of the loss's coupling term
    # These two are what `Workspace.write_derivatives` was given, for a loss that computes them from many rows.
    "gradient": "float32",
    "hessian": "float32",
}

# What the program of a ranking loss may read for a pair of rows.
PAIR_INPUTS = {
    "score_difference": "float64",  # the more relevant row's score less the other's
    "ndcg_change": "float64",  # what swapping the two rows would change in their query's NDCG
}

PAIR_SCALE = 2.0**30  # of the terms of ranking pairs, which are at most 1 and are summed as whole numbers


class Matrix(Protocol):
    """Features, read a block at a time so that they are never copied or made dense whole."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> str:
        """Either "float32" or "float64"."""

    def read(self, rows: slice | HostArray, columns: slice = ...) -> Array:
        """A dense block with NaN for missing values, wherever the data lives. It may be a view."""


def spans(length: int, size: int) -> Iterator[slice]:
    """Cut range(length) into slices of at most `size`."""
    size = max(size, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def row_blocks(matrices: Iterable[Matrix], cells: int) -> Iterator[tuple[Matrix, slice, int]]:
    """Blocks of about `cells` cells: the matrix, its rows, and the first one's number among all rows."""
    first_row = 0
    for matrix in matrices:
        for rows in spans(matrix.shape[0], max(cells // matrix.shape[1], 64)):
            yield matrix, rows, first_row + rows.start
        first_row += matrix.shape[0]


class SortedColumns(NamedTuple):
    values: Array  # [column, row], rising, on the device. Missing values come last, as infinity.
    n_present: HostArray  # [column]: the values that are not missing


class Limits(NamedTuple):
    """How much a kernel set takes on at once. No result depends on these."""

    block_cells: int  # of a block of features
    pool_bytes: int  # of histograms
    rows_per_slot: int  # a histogram is kept for this many rows; nodes with fewer are cheap to sum again
    log_bytes: int  # of finished trees that may wait to be read
    tree_slots: int  # trees grown side by side
    wave_width: int
    speculation: int  # the wave's width under a leaf budget, where expansions may prove surplus


DISTRIBUTED_LIMITS = Limits(
    1 << 21, 1 << 29, rows_per_slot=1, log_bytes=0, tree_slots=1, wave_width=256, speculation=256
)


def lay_out_tasks(tasks: HostArray, counts: HostArray) -> int:
    """Give a shard's tasks their own counts of rows, and return the total."""
    tasks["count"], tasks["start"] = counts, np.cumsum(counts) - counts
    return int(counts.sum())


def repeater(operations: Callable[[], None]) -> Callable[[int], None]:
    def repeat(times: int) -> None:
        for _ in range(times):
            operations()

    return repeat


@dataclass(frozen=True)
class TrainingInputs:
    """Everything but the bins that a workspace is made from."""

    settings: Settings
    monotone: HostArray  # [feature]: −1, 0 or 1
    interaction_sets: HostArray  # [feature, word]: a bit for each interaction set that has the feature
    parameters: HostArray  # [output]
    target: HostArray  # [output, row] or [1, row]
    weight: HostArray | None  # [row], float32, at most 1
    scores: HostArray  # [output, row] or [output, 1]
    program: Program  # gradient, hessian, then each metric's term
    coupling: Program | None  # the term of `total`
    draw_limits: HostArray  # a row is drawn once for each limit that its hash reaches
    row_numbers: HostArray | None  # of a shard: each training row's number among all peers' rows
    keeps_parents: bool  # no histogram leaves the pool early, so only smaller children are built
    has_large_trees: bool  # On enough rows, these options would give a tree more nodes than 16 bits can number.
    first_tree: int
    log_rounds: int  # rounds whose trees and metrics can wait to be read

    @property
    def n_metrics(self) -> int:
        return len(self.program.results) - 2

    @property
    def is_distributed(self) -> bool:
        return self.row_numbers is not None

    @property
    def draws_rows(self) -> bool:
        return len(self.draw_limits) > 0

    @property
    def draws_columns(self) -> bool:
        return bool(self.settings.tree_features < self.settings.n_features)

    @property
    def list_slack(self) -> int:
        """Room beyond a row each in a list of drawn rows. Draws with replacement pass it with p < 1e-50."""
        return 256 + 16 * isqrt(self.target.shape[1]) if len(self.draw_limits) > 1 else 0

    @property
    def refit_weights(self) -> HostArray:
        """The training rows' weights as whole numbers; empty if leaves are not refitted."""
        n_rows = self.settings.n_train if self.settings.refit else 0
        return integer_weights(np.ones(n_rows, np.float32) if self.weight is None else self.weight[:n_rows])

    def first_loop_state(self) -> HostArray:
        return np.array([(self.first_tree, self.first_tree, self.first_tree, 1, 1, 0)], LoopState.struct)


class PackedTrees(NamedTuple):
    """Trees laid out for prediction in one precision. Tree t adds to output t % n_outputs."""

    branches: HostArray  # BRANCH records
    values: HostArray  # [node]
    roots: HostArray  # [tree]
    depths: HostArray  # [tree]
    sets: HostArray  # [set, word]: the category codes that go left. Set 0 is unused.


class Queries(NamedTuple):
    """Rows grouped by query, on the device. A place is a position in that order."""

    rows: Array  # [place]
    query: Array  # [place]
    starts: Array  # each query's first place, and then the number of places
    gain: Array  # [row]
    worth: Array  # [place]: what a unit of gain there adds to its query's NDCG
    top_ranks: int  # a pair counts if one of its rows is within these


class Walk(NamedTuple):
    """Trees as their edges in depth-first order, for SHAP; `explain/shapley.py` has the method."""

    edges: HostArray  # Edge records
    factors: HostArray  # [edge, case, point]
    credits: HostArray  # [edge, case, point]
    tree_starts: HostArray  # each tree's first edge, and then the number of edges


class FinishedTrees(NamedTuple):
    """What the finished rounds left behind, surplus nodes included."""

    nodes: HostArray  # [tree, node]
    splits: HostArray  # [tree, node]
    buckets: HostArray  # [rounds finished, training or validation, metric, bucket]


class BuiltHistograms(NamedTuple):
    """The histograms that a wave has summed from rows."""

    features: HostArray  # [position]: the round's features, in any order
    sums: HostArray  # [task, position, channel, code]. The channels are count, gradient, and hessian unless constant.


class Workspace(Protocol):
    """The buffers of one fit, and the operations on them."""

    def draw_samples(self) -> None:
        """Draw a new round's rows and columns."""

    def compute_gradients(self) -> None:
        """Compute a new round's gradients, count their exponents, and sum the last round's metrics."""

    def plant_roots(self) -> None:
        """Choose the next trees' scales and make their roots."""

    def route_rows(self) -> None:
        """Move the rows of the expanded nodes to their children."""

    def build_histograms(self) -> None:
        """Sum the counts, gradients and hessians of the tasks' rows by feature and bin."""

    def search_splits(self) -> None:
        """Subtract for the siblings, and find the new nodes' best splits."""

    def choose_splits(self) -> None:
        """Queue the new nodes, expand the next ones, and finish trees that have none left."""

    def refit_leaves(self) -> None:
        """If the loss asks for it, give the finished trees' leaves a quantile of their residuals."""

    def update_scores(self) -> None:
        """Add the finished trees' leaves to their rows' scores."""

    def close_trees(self) -> None:
        """Move on to the next trees once all lanes are done."""

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        """Return a function that repeats these operations a number of times. They run only then."""

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        """Empty the log and allow these trees, which are whole rounds."""

    def next_tree(self) -> int:
        """Wait for the work so far, and return the first unfinished tree."""

    def read_log(self, n_rounds: int) -> FinishedTrees: ...

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        """Give the training rows' float64 derivatives, of a loss with one output, and open a new round."""

    def read_scores(self) -> Array:
        """The scores as [output, row], on the device."""

    # These four serve `distributed.py`. A distributed fit grows one tree at a time.

    def read_exponent_counts(self) -> HostArray | None:
        """Of the tree about to be planted, as int64 [gradient or hessian, exponent]; None if there is no such tree."""

    def write_exponent_counts(self, counts: HostArray) -> None:
        """Replace those counts."""

    def read_built_histograms(self) -> BuiltHistograms | None:
        """What `build_histograms` has just summed, or None if it had no task."""

    def write_built_histograms(self, sums: HostArray) -> None:
        """Replace those sums."""

    def buffers(self) -> Buffers:
        """A reader of what the operations have written, for comparing kernel sets."""


class Kernels(Protocol):
    """A kernel set on a device."""

    name: str
    device: str
    limits: Limits

    def active(self) -> AbstractContextManager[object]:
        """The context of all other calls. Within it this device is current, and at its end all work has finished."""

    def paused(self) -> AbstractContextManager[object]:
        """A break in `active` for the user's own code: all work has finished, and the user's device is current."""

    def scope(self) -> AbstractContextManager[object]:
        """`active` for a whole fit, whose memory is given back at its end."""

    def reserve(self, row_counts: Sequence[int], n_features: int, n_outputs: int) -> None:
        """Announce the problems that are about to be held together, and fail at once if even their bins cannot be."""

    def adopt(self, array: Array) -> Array:
        """The array in a library that this set reads, without a copy where possible."""

    def load(self, array: Array) -> Array:
        """An adopted array, or part of one, on the device."""

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        """Rows of an adopted array, on the device that holds it."""

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply array code to each item, on several threads where that helps."""

    def count_distinct(self, block: Array, limit: int) -> HostArray:
        """Each column's number of distinct values besides NaN, or `limit` + 1 if it is above `limit`."""

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        """Sort those columns of a block, which is [row, column]."""

    def distinct_values(self, matrix: Matrix, columns: HostArray, limit: int) -> list[HostArray | None]:
        """Each column's sorted values as float64 without NaN, or None if it has more than `limit`."""

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Any]:
        """Bin the matrices' rows, one after another. A value's bin is the number of edges below it.

        With `compact`, host memory matters more than the last of the speed.
        """

    def workspace(self, binned: BinnedMatrix[Any], inputs: TrainingInputs) -> Workspace: ...

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        """Add the trees in order to `start`, which is [row, output] or [1, output], in a new array."""

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        """The sum of the walks' credits as [row, column, output]."""

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        """The rows by query, then by falling score, then by number."""

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        """Each row's gradient and hessian from its pairs, as int64 [2, row]. The program gives whole numbers."""
