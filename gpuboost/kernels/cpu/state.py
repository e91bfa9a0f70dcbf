"""A fit's arrays behind one pointer, so that every operation has the signature `(state, thread)`.

`State` declares the arrays, and `workspace.py` allocates them. Compiled code does not get that object but a table of
the arrays' addresses and shapes, and this module teaches Numba to read `state.name` from the table. So an operation
names just the arrays that it uses, and a team of threads can call any operation by its address.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.base import BaseContext
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import compile_callback
from gpuboost.kernels.cpu.intrinsics import INT64
from gpuboost.kernels.records import (
    HistogramTask,
    Int32,
    Int64,
    LoopState,
    Node,
    Record,
    RecordArray,
    RecordTable,
    Settings,
    Split,
    TreeState,
)
from gpuboost.kernels.tree_builder import HostState

# The channels of a histogram. With constant hessians the pool has no third, and the counts stand for it.
COUNTS = 0
GRADIENTS = 1
HESSIANS = 2

# The two lists of a row block, and the two ends of a node's range in a list.
DRAWN = 0
UNDRAWN = 1
N_LISTS = 2
START = 0
STOP = 1

NOT_DRAWN = -1  # in place of the position or the first cell of a feature that the round has not drawn


class CellSums(Record):
    """An item of the lists in `sparse_histogram.py`."""

    cell: Int32
    count: Int32
    gradient: Int64
    hessian: Int64


class State(HostState):
    """The arrays that compiled operations can reach. Each annotation gives the element type, and names the axes."""

    # The tree's bookkeeping, which `HostState` explains and allocates.
    settings: Annotated[RecordArray[Settings], Settings.struct, "one"]
    loop_state: Annotated[RecordArray[LoopState], LoopState.struct, "one"]
    tree_state: Annotated[RecordArray[TreeState], TreeState.struct, "one"]
    monotone: Annotated[HostArray, np.int32, "feature"]
    interaction_sets: Annotated[HostArray, np.uint32, "feature, word"]
    nodes: Annotated[RecordTable[Node], Node.struct, "logged tree, node"]
    splits: Annotated[RecordTable[Split], Split.struct, "logged tree, node"]
    buckets: Annotated[HostArray, np.int64, "logged round, training or validation, metric, bucket"]
    score_log: Annotated[HostArray, np.float64, "logged round, output, logged row"]
    candidates: Annotated[RecordTable[Split], Split.struct, "new node, group of features"]
    tasks: Annotated[RecordArray[HistogramTask], HistogramTask.struct, "task"]
    queue: Annotated[HostArray, np.int64, "position"]
    waiting: Annotated[HostArray, np.int64, "position"]
    chosen: Annotated[HostArray, np.int32, "expanded node"]

    # The counters by which the threads take turns; see `team.py`.
    team: Annotated[HostArray, np.int64, "counter"]

    # All features.
    categorical: Annotated[HostArray, np.bool_, "feature"]
    common_codes: Annotated[HostArray, np.uint8, "feature"]
    dense_positions: Annotated[HostArray, np.int64, "feature"]  # or NOT_DENSE
    all_codes: Annotated[HostArray, np.uint8, "code"]  # 0, 1, 2 and so on

    # The dense features; see `binning.py` and `kernels/packing.py`. In either layout of the packs, routing finds a
    # row's byte at `routing_bytes[pack_offsets[pack] + row * row_stride[0]]`.
    dense_features: Annotated[HostArray, np.int64, "dense feature"]
    packs: Annotated[HostArray, np.int64, "dense feature"]
    radixes: Annotated[HostArray, np.int64, "dense feature"]
    byte_codes: Annotated[HostArray, np.uint8, "dense feature, byte"]  # its code in each value of its pack
    pack_sizes: Annotated[HostArray, np.int64, "pack"]
    pack_members: Annotated[HostArray, np.int64, "dense feature"]  # those of one pack after another's
    pack_starts: Annotated[HostArray, np.int64, "pack and one more"]  # in `pack_members`
    by_tile: Annotated[HostArray, np.uint8, "tile, row, pack of the tile"]
    routing_bytes: Annotated[HostArray, np.uint8, "byte"]
    pack_offsets: Annotated[HostArray, np.int64, "pack"]
    row_stride: Annotated[HostArray, np.int64, "one"]

    # The sparse features; see `cell_index.py` and `kernels/cells.py`.
    row_cells: Annotated[HostArray, np.uint32, "entry"]  # by stripe and then by row, rising within a row
    row_starts: Annotated[HostArray, np.int64, "stripe, row and one more"]  # in `row_cells`, unless there is a length
    row_length: Annotated[HostArray, np.int64, "one"]  # of every row, or 0 if they differ
    cell_rows: Annotated[HostArray, np.uint32, "entry"]  # by cell, rising within a cell
    cell_starts: Annotated[HostArray, np.int64, "cell and one more"]  # in `cell_rows`
    sparse_features: Annotated[HostArray, np.int64, "feature with cells"]
    sparse_starts: Annotated[HostArray, np.int64, "feature with cells and one more"]  # its first cell
    first_cell_bits: Annotated[HostArray, np.uint64, "word"]  # a bit for each cell, which is set for those first ones
    owners_before: Annotated[HostArray, np.int64, "word and one more"]  # the bits that are set in earlier words
    band_starts: Annotated[HostArray, np.int64, "band and one more"]  # its first cell
    stripe_bands: Annotated[HostArray, np.int64, "stripe and one more"]  # its first band
    cell_codes: Annotated[HostArray, np.uint8, "cell"]

    # What the loss reads and writes; see `gradients.py`.
    target: Annotated[HostArray, np.float64, "output or one, row"]
    weight: Annotated[HostArray, np.float32, "row"]  # It is empty without sample weights.
    parameters: Annotated[HostArray, np.float64, "output"]
    smoothing: Annotated[HostArray, np.float64, "output"]
    scores: Annotated[HostArray, np.float64, "output, row"]
    logged_rows: Annotated[HostArray, np.int64, "logged row"]
    times_left_out: Annotated[HostArray, np.int32, "output, row"]  # It is empty in boosting; see `out_of_bag.py`.
    derivatives: Annotated[HostArray, np.float32, "output, each row's gradient and then its hessian"]
    exponent_counts: Annotated[HostArray, np.int64, "thread, output, gradient or hessian, exponent"]

    # What a round draws; see `sampling.py`.
    draw_limits: Annotated[HostArray, np.int64, "limit"]
    row_numbers: Annotated[HostArray, np.int64, "training row"]  # It is empty unless the fit is distributed.
    draws: Annotated[HostArray, np.uint8, "output or one, row"]  # how often the row is drawn
    feature_key: Annotated[HostArray, np.int64, "one"]  # of the round's shuffle of all features
    n_drawn_dense: Annotated[HostArray, np.int64, "one"]
    drawn_dense: Annotated[HostArray, np.int64, "drawn dense feature"]  # rising
    first_cells: Annotated[HostArray, np.int64, "dense feature"]  # in `pool`, or NOT_DRAWN
    tile_offsets: Annotated[HostArray, np.int64, "drawn pack"]  # where it stands within its tile
    tile_starts: Annotated[HostArray, np.int64, "tile and one more"]  # the tile's first entry in `tile_offsets`

    # Which node holds each row; see `rows.py`.
    block_first_rows: Annotated[HostArray, np.int64, "row block and one more"]
    block_first_places: Annotated[HostArray, np.int64, "row block and one more"]  # in `order`
    order: Annotated[HostArray, np.uint32, "even or odd depth, place"]  # a row's number
    node_ranges: Annotated[HostArray, np.uint32, "row block, DRAWN or UNDRAWN, node, START or STOP"]  # in `order`
    marks: Annotated[HostArray, np.uint8, "row"]  # See `sides.py`.

    # Histograms; see `histogram.py`, `sparse_histogram.py` and `chunks.py`.
    pool: Annotated[HostArray, np.int64, "histogram slot, channel, cell of a dense feature"]
    sparse_pool: Annotated[RecordTable[CellSums], CellSums.struct, "histogram slot, item"]
    list_lengths: Annotated[HostArray, np.int64, "histogram slot, band"]
    part_status: Annotated[HostArray, np.int64, "task, each tile and then each band"]  # UNWRITTEN, LOCKED or WRITTEN
    count_bits: Annotated[HostArray, np.int64, "one"]  # the low bits of a cell that count its rows
    small_count: Annotated[HostArray, np.int64, "one"]  # See `small_nodes.py`.

    # The refitting of leaves; see `refit.py`.
    integer_weights: Annotated[HostArray, np.int64, "training row"]
    residuals: Annotated[HostArray, np.float64, "draw"]
    residual_weights: Annotated[HostArray, np.int64, "draw"]
    residual_ranges: Annotated[HostArray, np.int64, "node, START or STOP"]  # Only `shard_refit.py` uses them.

    # Each thread's scratch for `gradients.py`.
    chunk_max_score: Annotated[HostArray, np.float64, "thread, row of the chunk"]
    chunk_argmax: Annotated[HostArray, np.float64, "thread, row of the chunk"]
    chunk_sum_exp: Annotated[HostArray, np.float32, "thread, row of the chunk"]
    chunk_metric_terms: Annotated[HostArray, np.float32, "thread, metric, row of the chunk"]
    thread_buckets: Annotated[HostArray, np.int64, "thread, training or validation, metric and bucket"]

    # Each thread's scratch for `rows.py`.
    left_table: Annotated[HostArray, np.uint8, "thread, byte"]  # 1 if the split at hand sends it left
    side_values: Annotated[HostArray, np.float64, "thread, right or left and then padding"]

    # Each thread's scratch for histograms.
    chunk_rows: Annotated[HostArray, np.uint32, "thread, row of the chunk"]
    cells: Annotated[HostArray, np.int64, "thread, drawn pack of the tile and byte and word"]
    sparse_cells: Annotated[HostArray, np.int64, "thread, cell of a stripe and word"]
    touched_cells: Annotated[HostArray, np.uint64, "thread, word"]  # a bit for each of `sparse_cells`
    band_sums: Annotated[RecordTable[CellSums], CellSums.struct, "thread, cell of a band"]

    # Each thread's scratch for `small_nodes.py`.
    chunk_addends: Annotated[HostArray, np.int64, "thread, row of the chunk, word"]
    usable_dense: Annotated[HostArray, np.int64, "thread, feature of a part"]  # its position among the dense ones
    occupied_bins: Annotated[HostArray, np.uint64, "thread, word"]  # a bit for each code

    # Each thread's scratch for searches.
    feature_sums: Annotated[HostArray, np.int64, "thread, channel, place"]  # one feature's bins
    feature_codes: Annotated[HostArray, np.uint8, "thread, place"]
    earlier_splits: Annotated[RecordTable[Split], Split.struct, "thread, a candidate and then padding"]
    running_sums: Annotated[HostArray, np.float64, "thread, channel, place"]  # of the places up to each
    split_scores: Annotated[HostArray, np.float64, "thread, place"]
    categories: Annotated[HostArray, np.int64, "thread, unsorted or sorted, category"]  # their places
    category_keys: Annotated[HostArray, np.float64, "thread, category"]  # what sorts them
    rough_keys: Annotated[HostArray, np.int32, "thread, category"]


Operation = Callable[[State, int], None]  # It takes the state and a thread's number.


class Declaration(NamedTuple):
    """One array of `State`."""

    table_row: int
    dtype: np.dtype[Any]
    n_axes: int

    @property
    def numba_type(self) -> types.Array:
        return types.Array(from_dtype(self.dtype), self.n_axes, "C")


def read_declarations() -> dict[str, Declaration]:
    declarations = {}
    for table_row, (name, annotation) in enumerate(State.__annotations__.items()):
        _, dtype, axes = get_args(annotation)
        declarations[name] = Declaration(table_row, np.dtype(dtype), n_axes=len(axes.split(",")))
    return declarations


ARRAYS = read_declarations()
TABLE_WIDTH = 1 + max(declaration.n_axes for declaration in ARRAYS.values())


def make_table(state: State) -> HostArray:
    """For each array, a row with its address and then its shape. The arrays must outlive the table."""
    table = np.zeros((len(ARRAYS), TABLE_WIDTH), np.int64)
    for name, (table_row, dtype, n_axes) in ARRAYS.items():
        array = getattr(state, name)
        if array.dtype != dtype or array.ndim != n_axes or not array.flags.c_contiguous:
            raise TypeError(f"{name} must be a contiguous {n_axes}-D array of {dtype}.")
        table[table_row, 0] = array.ctypes.data
        table[table_row, 1 : 1 + n_axes] = array.shape
    return table


class StateType(types.Opaque):
    """How Numba sees a `State`: as a pointer to its table."""


register_model(StateType)(models.OpaqueModel)
STATE_TYPE = StateType("gpuboost_state")


@infer_getattr
class StateAttributes(AttributeTemplate):
    """Tells Numba the type of `state.name`."""

    key = StateType

    def generic_resolve(self, state_type: StateType, name: str) -> types.Array:
        return ARRAYS[name].numba_type


@lower_getattr_generic(StateType)
def emit_array(
    context: BaseContext, builder: ir.IRBuilder, state_type: StateType, table: ir.Value, name: str
) -> ir.Value:
    """Emit the code for `state.name`, which builds an array from its row of the table."""
    declaration = ARRAYS[name]
    words = builder.bitcast(table, INT64.as_pointer())

    def load_entry(column: int) -> ir.Value:
        entry = builder.load(builder.gep(words, [INT64(declaration.table_row * TABLE_WIDTH + column)]))
        # Without this promise, a loop would read the table again after each of its stores.
        entry.set_metadata("invariant.load", builder.module.add_metadata([]))
        return entry

    address = load_entry(0)
    shape = [load_entry(1 + axis) for axis in range(declaration.n_axes)]
    item_size = INT64(declaration.dtype.itemsize)
    strides = [item_size]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(declaration.numba_type)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
    return array._getvalue()


@cache
def compile_operation(operation: Operation) -> Any:
    """An object whose `address` is the operation's entry. The cache keeps it, and so its machine code, alive."""
    return compile_callback(operation, (STATE_TYPE, types.int64))
