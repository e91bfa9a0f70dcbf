"""What the engine asks of a kernel set, and the forms in which the two pass data.

`Kernels` is a kernel set on a device: it bins features, predicts, and makes workspaces. A `Workspace` holds the buffers
of one fit. Its ten operations take no arguments and return nothing: each reads from the fit's own state whether it has
work to do. So a sequence of them can be recorded once and replayed without the host.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.formulas import Formulas
from gpuboost.kernels.round_queue import RoundQueue
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets

Item = TypeVar("Item")
Result = TypeVar("Result")

FEWEST_SLOTS = 4  # The histograms that one node's children and their parents' wave need, even beyond `pool_bytes`.


class Limits(NamedTuple):
    """How much a kernel set takes on at once. `engine/plan.py` sizes a fit by these, and no result depends on them."""

    block_cells: int  # the cells in a block of features
    pool_bytes: int  # for all histograms
    rows_per_histogram_slot: int  # The pool gets a slot for this many rows. Smaller nodes are cheap to sum again.
    pool_cells_per_entry: int  # The same for sparse features: the pool gets this many of their cells for each entry.
    log_bytes: int  # for the finished trees that may wait to be read
    burst_rows: int  # Rounds that go through so many rows in all repay a look of the host, so the log needs no more.
    tree_slots: int  # the trees that grow side by side
    wave_width: int  # the nodes of a tree that one wave expands
    speculation: int  # the same under a leaf budget, where all but a wave's first node may be pruned again


# All workers of a distributed fit plan with these, whatever their kernel sets, so that their waves are the same.
DISTRIBUTED_LIMITS = Limits(
    block_cells=1 << 21,
    pool_bytes=1 << 29,
    rows_per_histogram_slot=1,
    pool_cells_per_entry=16,
    log_bytes=0,
    burst_rows=0,
    tree_slots=1,
    wave_width=256,
    speculation=256,
)


class SortedColumns(NamedTuple):
    values: Array  # [column, row], rising, on the device. Missing values come last, as infinity.
    n_present: HostArray  # [column]: the values that are not missing


class Smoothness(NamedTuple):
    """Sorted values are smooth if they have no zero, no long run of ties and no wide gap."""

    longest_runs: HostArray  # [column]: the most rows that may have one value, at least 1
    n_neighbours: int  # A gap is compared with the span of so many gaps on either side,
    wide_factor: float  # and is wide if it is at least this many times that span.


class TreeArrays(NamedTuple):
    branches: HostArray  # BRANCH records
    values: HostArray  # [node]
    roots: HostArray  # [tree]
    depths: HostArray  # [tree]
    sets: HostArray  # [set, word]: the category codes that go left. Set 0 is unused.


class PackedTrees(TreeArrays):
    """Trees laid out for prediction in one precision. Tree t adds to output t % n_outputs."""

    # A forest's own trees never change, so kernels keep here what they derive from them. A `_replace` has None.
    layouts: dict[object, Any] | None = None


class BinnedTrees(NamedTuple):
    """Trees whose splits test a row's code. A leaf is its own left child, and sends every row left."""

    features: HostArray  # [node]
    left: HostArray  # [node]: its left child. The right child is the node after that.
    right_codes: HostArray  # [node, word]: a bit for each code that goes right
    roots: HostArray  # [tree]
    depths: HostArray  # [tree]


class Queries(NamedTuple):
    """Rows grouped by query, on the device. A place is a position in that order."""

    rows: Array  # [place]: the row that stands there before any ranking
    query: Array  # [place]: the query's number
    starts: Array  # each query's first place, and then the number of places
    gain: Array  # [row]: what the row's relevance counts for in NDCG
    ndcg_per_gain: Array  # [place]: what a unit of gain there adds to its query's NDCG
    truncation_level: int  # A pair counts if one of its rows is ranked among this many.


class Walk(NamedTuple):
    """Trees as their edges in depth-first order, for SHAP; `explain/shapley.py` has the method."""

    edges: HostArray  # Edge records
    factors: HostArray  # [edge, case, point]
    credits: HostArray  # [edge, case, point]
    tree_starts: HostArray  # each tree's first edge, and then the number of edges


class PairWalk(NamedTuple):
    """A walk in which each split also credits its partners; `explain/pair_walks.py` has the method."""

    walk: Walk
    ratios: HostArray  # [edge, case, point]
    partner_starts: HostArray  # each edge's first partner, and then their number. Only right edges have any.
    partner_depths: HostArray  # [partner]: the depth of an edge above the split
    partner_slots: HostArray  # [partner]: the place among a row's values of that edge's column with the split's


class FinishedTrees(NamedTuple):
    """What the trees since `open_log` have left behind, with the nodes that pruning has dropped."""

    nodes: HostArray  # Node records as [tree, node]
    splits: HostArray  # Split records as [tree, node]
    buckets: HostArray  # the metrics' sums as [rounds finished, training or validation, sum, bucket]
    scores: HostArray  # of the `TrainingInputs.logged_rows`, as [rounds finished, output, logged row]


class Workspace(Protocol):
    """The buffers of one fit, and the operations on them. `engine/grower.py` calls these."""

    # The ten operations. The four from `route_rows` to `choose_splits` are a wave.

    def draw_samples(self) -> None:
        """Draw a new round's rows and features."""

    def compute_gradients(self) -> None:
        """Compute a new round's gradients, count their exponents, and log the last round's metrics and scores."""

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
        """Add the finished trees' leaves to their rows' scores.

        A forest's gradients read no scores, which serve as its out-of-bag sums instead. A leaf is added only for the
        rows that its tree has left out, and those are counted. It is first multiplied by `Settings.out_of_bag_scale`
        and rounded, so the sums are exact, whichever outputs the trees have grown for. A tree without rows is skipped.
        """

    def close_trees(self) -> None:
        """Move on to the next trees once those in all tree slots are done."""

    # Running the operations, and reading what they leave. The log holds finished trees until the host reads them.

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        """Return a function that repeats these operations a number of times. They run only then."""

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        """Empty the log and allow these trees. They end with a round, or with a turn of all tree slots."""

    def next_tree(self) -> int:
        """Wait for the work so far, and return the first unfinished tree."""

    def read_log(self, n_trees: int) -> FinishedTrees:
        """The first trees in the log. The arrays may be views, which the next trees overwrite."""

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        """Give the training rows' float64 derivatives, of a loss with one output, and open a new round."""

    def write_parameters(self, parameters: HostArray, smoothing: HostArray) -> None:
        """Replace the row inputs "parameter" and "smoothing", each as [output], for the operations from here on."""

    def read_scores(self) -> Array:
        """The scores as [output, row], on the device."""

    def read_times_left_out(self) -> Array:
        """Of a forest, as [output, row] and on the device: the trees whose leaves are in each score."""

    def buffers(self) -> Buffers:
        """A reader of what the operations have written, for comparing kernel sets."""


def repeater(operations: Callable[[], None]) -> Callable[[int], None]:
    """`Workspace.record` for a workspace that records nothing, and calls the operations anew each time."""

    def repeat(times: int) -> None:
        for _ in range(times):
            operations()

    return repeat


class Kernels(Formulas, Protocol):
    """A kernel set on a device."""

    name: str  # "portable", "llvm", "numba" or "cuda"
    device: str  # "cpu", or "cuda:" and the GPU's number
    limits: Limits

    @property
    def most_workspaces(self) -> int:
        """How many workspaces `map` can run at once, to advantage."""

    def active(self) -> AbstractContextManager[object]:
        """The context of all other calls. Within it this device is current, and at its end all work has finished."""

    def paused(self) -> AbstractContextManager[object]:
        """A break in `active` for the user's own code: all work has finished, and the user's device is current."""

    def scope(self) -> AbstractContextManager[object]:
        """`active` for a whole fit, whose memory is given back at its end."""

    def reserve(self, row_counts: Sequence[int], n_outputs: int) -> None:
        """Announce the problems that will be held together. `bin` then fails at once if even their bins cannot be."""

    def adopt(self, array: Array) -> Array:
        """The array in a library that this set reads, without a copy where possible."""

    def load(self, array: Array) -> Array:
        """An adopted array, or part of one, on the device."""

    def upload(self, matrices: Sequence[Matrix], n_binned_cells: int = 0) -> Sequence[Matrix]:
        """The matrices, with copies on the device for the dense ones on the host, if it has room for all of those.

        With `n_binned_cells` there must also be room to bin so many cells, and the copies are to be dropped after that.
        Without it they are kept, and so must leave room for the problems that `reserve` has announced.
        """

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        """Rows of an adopted array, on the device that holds it."""

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply the host's array code to each item, on several threads where that helps."""

    def cells_to_sort(self, sample: Matrix) -> int:
        """The most cells of this matrix that `sort_columns` should be given at once."""

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        """Sort those columns of a block, which is [row, column]."""

    def are_smooth(self, columns: SortedColumns, rule: Smoothness) -> HostArray:
        """[column]: whether its present values are smooth. Sets may round a gap's width differently."""

    def values_beside_quantiles(
        self, columns: SortedColumns, chosen: HostArray, n_bins: HostArray, longest_run: int
    ) -> HostArray:
        """Cut each chosen column into its own number of equal bins. Return the values as [below or above, edge].

        A value's ties go to the bin above. They have at most `longest_run` rows, and at most half a bin's.
        """

    def count_by_bin(self, matrices: Sequence[Matrix], layout: BinLayout) -> HostArray:
        """[bin]: its rows in these dense matrices, as int32."""

    def distinct_values(self, matrix: Matrix, is_wanted: HostArray, limit: int) -> ValueSets:
        """The flushed values, besides NaN, of the marked columns of a dense matrix. `limit` is below N_BINS."""

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Any]:
        """Bin the matrices' rows, one after another. A value's bin is the number of edges below it.

        With `compact`, host memory matters more than the last of the speed.
        """

    def take_bins(self, binned: BinnedMatrix[Any], rows: HostArray) -> BinnedMatrix[Any]:
        """A copy of these rows, in this order, of a matrix that this set has binned."""

    def count_entries(self, binned: BinnedMatrix[Any]) -> HostArray:
        """[bin]: its entries in all rows, as int64. A dense feature's bins have none."""

    def side_by_side(self, replays: Sequence[Callable[[], None]]) -> None:
        """Call the replays of several workspaces. A GPU runs their work at once, and later work waits for all of it."""

    def workspace(self, binned: BinnedMatrix[Any], inputs: TrainingInputs) -> Workspace:
        """The buffers of a fit on a matrix that this set has binned. `distributed.py` says what a worker's adds."""

    def round_queue(self, workspace: Workspace) -> RoundQueue | None:
        """What lets one of this set's workspaces run ahead of the host, or None if the host does its work."""

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        """Add the trees in order to `start`, which is [row, output] or [1, output], in a new array."""

    def sum_by_leaf(self, binned: BinnedMatrix[Any], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        """[node]: for a leaf the sum of the amounts of the rows that reach it, and 0 for a split.

        The amounts are int64, for the matrix's first rows, and add up to less than 2**53.
        """

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        """The sum of the walks' credits as [row, column, output]. `shape` is the last two of these."""

    def add_interactions(self, matrix: Matrix, trees: PackedTrees, walks: Iterable[PairWalk], n_slots: int) -> Array:
        """The sum of the walks' credits, to single columns and to pairs, as [slot, row]."""

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        """The rows by query, then by falling score, then as in `queries.rows`."""

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        """Each row's gradient and hessian from its pairs, as int64 [2, row]. The program gives whole numbers."""
