"""The records that all kernel sets share.

Each class is at once a NumPy record type, a type that mypy can check, and the source of the CUDA struct of its name.
An element of an array of records has its fields as attributes, in Python and in Numba: `nodes[3].depth`. A field of
the whole array is indexed by name: `nodes["depth"]`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self, TypeVar, get_args, overload

import numpy as np

from gpuboost.array_types import HostArray

N_BINS = 256
MISSING_BIN = 255  # Values have the bins below this one.
LAST_VALUE_BIN = 254  # Its upper edge is always infinity, so a split after it parts off the missing values alone.
SET_WORDS = 8  # The 32-bit words in a set of bins.
FEW_CATEGORIES = 3  # Any split of so few sets one category apart.

# Under a leaf budget, a wave takes at most one part in this many of the room that is left for speculation.
SPECULATION_PARTS = 8

# Node.histogram_source: how a node is to get its histogram.
NO_HISTOGRAM = 0
FROM_ROWS = 1
BY_SUBTRACTION = 2  # It is its parent's less its sibling's.

# Settings.refit: how the leaves of a finished tree get their values.
NO_REFIT = 0  # They keep their Newton steps.
QUANTILE_REFIT = 1
HUBER_REFIT = 2

# TreeState.status
IDLE = 0
GROWING = 1
GROWN = 2  # The tree waits for its leaves to be added to the scores.

Float64 = Annotated[float, "f8"]
Int64 = Annotated[int, "i8"]
Int32 = Annotated[int, "i4"]
Byte = Annotated[int, "u1"]
BinSet = Annotated[HostArray, ("u4", SET_WORDS)]  # a bit for each bin


def layout(**fields: Any) -> np.dtype[np.void]:
    """The dtype of a C struct with these fields."""
    return np.dtype(list(fields.items()), align=True)


def field_property(name: str, dtype: np.dtype[Any]) -> property:
    """A field as an attribute. Numbers come as Python's own, whose arithmetic cannot overflow."""
    convert = np.asarray if dtype.shape else {"f": float, "i": int, "u": int}[dtype.kind]

    def read(record: np.void) -> Any:
        return convert(record[name])

    def write(record: np.void, value: Any) -> None:
        record[name] = value

    return property(read, write)


# NumPy's type stubs forbid subclasses of np.void, and would allow `record["any text"]`, which hides a misspelling.
if TYPE_CHECKING:
    RecordBase = object
else:
    RecordBase = np.void


class Record(RecordBase):
    """A subclass lists its fields as annotations."""

    struct: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        fields = {name: get_args(annotation)[1] for name, annotation in cls.__annotations__.items()}
        cls.struct = np.dtype((cls, layout(**fields)))
        for name in fields:
            setattr(cls, name, field_property(name, cls.struct[name]))

    @classmethod
    def zeros(cls) -> Self:
        return np.zeros(1, cls.struct)[0]

    def as_array(self) -> HostArray:
        """A copy as an array of one record, which is how kernels take it."""
        return np.array([self], self.struct)


RecordType = TypeVar("RecordType", bound=Record)


class RecordArray(Protocol[RecordType]):
    """How mypy sees a one-dimensional NumPy array of records."""

    @overload
    def __getitem__(self, index: int, /) -> RecordType: ...

    @overload
    def __getitem__(self, field: str, /) -> HostArray: ...

    @overload
    def __getitem__(self, indices: slice | HostArray, /) -> "RecordArray[RecordType]": ...

    @overload
    def __setitem__(self, index: int, record: RecordType, /) -> None: ...

    @overload
    def __setitem__(self, field: str, values: Any, /) -> None: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[RecordType]: ...


class RecordTable(Protocol[RecordType]):
    """How mypy sees a two-dimensional NumPy array of records."""

    @overload
    def __getitem__(self, row: int, /) -> RecordArray[RecordType]: ...

    @overload
    def __getitem__(self, row_and_column: tuple[int, int], /) -> RecordType: ...

    @overload
    def __getitem__(self, field_or_rows: str | slice, /) -> HostArray: ...

    def __setitem__(
        self, rows_and_column: tuple[HostArray, int], records: HostArray | RecordArray[RecordType], /
    ) -> None: ...


class Settings(Record):
    """What is fixed for a fit. Penalties and bounds are in the units of the scaled targets and weights."""

    learning_rate: Float64
    l2: Float64
    l1: Float64
    min_gain: Float64
    min_child_weight: Float64  # the least hessian sum of a child
    max_step: Float64  # the largest leaf value before shrinkage
    category_smoothing: Float64  # in rows
    category_penalty: Float64  # for each level of a categorical split beyond two, in units of TreeState.noise
    lowest_step: Float64  # A node whose step is at either end of this range has equal targets, and so is a leaf.
    highest_step: Float64
    noise_share: Float64  # A split that gains at most this share of its node's squared gradient over hessian is noise.
    out_of_bag_scale: Float64  # 0 in boosting. `Workspace.update_scores` says what it does in a forest.
    seed: Int64
    random_node_limit: Int64  # A node whose 32-bit draw is below this has random splits.
    n_rows: Int32  # Training rows come first, and validation rows after them.
    n_train: Int32
    n_features: Int32
    n_categorical: Int32
    n_outputs: Int32  # the trees in a round
    tree_features: Int32  # the features drawn for a round's trees
    node_features: Int32  # of those, the most that are drawn for a node
    n_draw_limits: Int32  # 0 without row sampling
    n_samples: Int32  # of rows, in a round: 1 for all of its trees, or one for each output
    trees_per_draw: Int32  # So many consecutive trees draw their rows by the same hashes.
    is_forest: Int32  # Ties between features are drawn, and thresholds are centred. See `split_rules.py`.
    has_missing_targets: Int32  # A row is in no sample of an output for which its target is NaN.
    max_depth: Int32  # of any tree; the leaves and the rows may make it less than `given_depth`
    given_depth: Int32  # the limit from which a round takes off its draw
    depth_spread: Int32  # the largest such draw
    max_splits: Int32  # 0 without a leaf budget
    min_samples_leaf: Int32
    min_samples_group: Int32  # the fewest rows on each side of a split of a node with more than FEW_CATEGORIES
    constant_hessian: Int32  # Every hessian is 1, so a count of rows serves as their sum.
    n_targets: Int32  # 1, or one for each output
    refit: Int32
    constrained: Int32  # L1 or monotone constraints hold, so a split is scored at the steps that they allow.
    n_free_outputs: Int32  # Monotone constraints do not hold for so many of the last outputs, such as a spread.
    interaction_words: Int32  # the 32-bit words in a feature's mask of interaction sets; 0 without constraints
    n_tree_slots: Int32  # the trees of a round that grow side by side
    node_capacity: Int32  # the most nodes of one tree, with those that pruning will drop
    wave_width: Int32  # the most nodes of one tree that a wave expands
    n_histogram_slots: Int32  # the histograms kept for one tree; node i has slot i % n_histogram_slots


class LoopState(Record):
    """How far the fit has come. Trees are numbered through the fit: tree t belongs to round t // n_outputs."""

    tree: Int64  # the tree in the first tree slot
    first_tree: Int64  # the first tree in the log of nodes
    stop_tree: Int64  # From this tree on, operations do nothing.
    may_plant: Int32  # No tree is growing.
    new_round: Int32  # The round's samples and gradients are due.


class TreeState(Record):
    """The tree that grows in one tree slot."""

    gradient_scale: Float64  # the power of two by which gradients are multiplied before they are rounded
    hessian_scale: Float64
    noise: Float64  # about the gain of one split on pure noise; times gradient_scale squared unless constrained
    min_hessian: Int64  # the least hessian sum of a child, scaled
    max_depth: Int32  # this tree's own limit
    status: Int32
    n_nodes: Int32
    first_new: Int32  # The nodes from this one on were made by the last wave.
    n_queued: Int32
    n_waiting: Int32  # the nodes in `HostState.waiting`, which the CUDA kernels do not have
    n_settled: Int32  # the queue's first nodes that are known to be expanded; only the CUDA kernels count them
    n_tasks: Int32  # the histograms that the next wave sums from rows
    n_listed: Int32  # the rows of all those tasks


class Node(Record):
    """A node of a growing tree. The root is node 0, and a node's children are `left` and `left + 1`."""

    count: Int64  # its training rows, each as often as it was drawn
    gradient: Int64  # the sum of their scaled and rounded gradients
    hessian: Int64  # the same for their hessians
    path_hash: Int64  # of the tree's number and the turns from its root; all of the node's draws come from it
    value: Float64
    sum_hessians: Float64  # `hessian` without its scale
    gain: Float64  # 0 until a worthwhile split is found
    lower: Float64  # the bounds on its step
    upper: Float64
    parent: Int32
    left: Int32  # 0 until it is expanded
    depth: Int32
    weaker_ancestor: Int32  # Under a leaf budget, the nearest with a lower gain, or −1. See `best_first.py`.
    n_passed_over: Int32  # the features that its draw meets and interaction constraints bar, so that it draws others
    histogram_source: Byte
    needs_search: Byte  # It may be split, so its best split is to be found.
    moves_rows: Byte  # A child needs a search, so its rows are to move on to its children.
    is_searched: Byte  # `widen_draws` has cleared `needs_search`, since one of its candidates is a split.
    is_split: Byte  # Its split is part of the finished tree.


class Split(Record):
    """The best split of a node among some features."""

    split_score: Float64  # It orders a node's splits as their gains do. Below zero, there is no split.
    left_count: Int64
    left_gradient: Int64
    left_hessian: Int64
    feature: Int32
    bin: Byte  # the last one that goes left
    missing_left: Byte
    categorical: Byte
    left_bins: BinSet  # A categorical split has this in place of `bin`.


class HistogramTask(Record):
    """A histogram to sum from rows. In a distributed fit, `start` and `count` are of this worker's own rows."""

    node: Int32
    start: Int32  # where the node's rows begin among all tasks' rows
    count: Int32


class Edge(Record):
    """An edge of a fitted tree, as SHAP walks it."""

    value: Float64  # of the leaf that it enters, or 0
    parent: Int32  # the node that it leaves
    right: Int32  # It leads to the right child.
    depth: Int32
    earlier: Int32  # the depth of the last edge above it on the same column, or 0
    n_closed: Int32  # the edges, from this one up, below which nothing follows
    credited: Int32  # the column and output that it credits, as column * n_outputs + output


N_POINTS = 4  # the points of SHAP's quadrature in one walk

# A node as prediction walks it, for each precision of the features. A leaf is its own left child, and sends every row
# left. `rule` has MISSING_LEFT in its lowest bit, and above that the number of its category set, or 0 for a threshold.
MISSING_LEFT = 1
BRANCH = {dtype: layout(threshold=dtype, feature="i4", left="i4", rule="u4") for dtype in ("float32", "float64")}


def pack_sets(members: HostArray) -> HostArray:
    """From booleans as [..., N_BINS] to words as [..., SET_WORDS]."""
    return np.ascontiguousarray(np.packbits(members, axis=-1, bitorder="little")).view("<u4")


def unpack_sets(words: HostArray) -> HostArray:
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little").view(bool)
