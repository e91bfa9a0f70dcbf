"""The records that all kernel sets share. The CUDA structs are generated from these layouts."""

from typing import Any

import numpy as np

from gpuboost.exact import HostArray

N_BINS = 256
MISSING_BIN = 255  # values have the bins below it
LAST_VALUE_BIN = 254  # its upper edge is always infinity
SET_WORDS = 8  # of 32 bits, in a set of bins

# Node.histogram: where a node's histogram comes from.
NO_HISTOGRAM = 0
BUILT = 1  # from its rows
DERIVED = 2  # its parent's minus its sibling's

# Settings.refit
NO_REFIT = 0
QUANTILE_REFIT = 1
HUBER_REFIT = 2

# Growth.status
IDLE = 0
GROWING = 1
GROWN = 2  # waits for its score update


def layout(**fields: Any) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


# Fixed for a fit. Penalties and bounds are in the units of the scaled targets and weights.
SETTINGS = layout(
    learning_rate="f8",
    l2="f8",
    l1="f8",
    min_gain="f8",
    min_child_weight="f8",
    max_step="f8",
    category_smoothing="f8",  # in rows
    category_penalty="f8",  # for each level of a categorical split beyond two, in units of Growth.noise
    seed="i8",
    n_rows="i4",  # training rows come first, validation rows after them
    n_train="i4",
    n_features="i4",
    n_categorical="i4",
    n_outputs="i4",  # trees in a round
    tree_features="i4",  # columns drawn for a round's trees
    node_features="i4",  # of those, the columns drawn for a node
    n_draw_limits="i4",  # 0: no row sampling
    max_depth="i4",
    max_splits="i4",  # 0: no leaf budget
    min_samples_leaf="i4",
    constant_hessian="i4",  # every hessian is 1, so the count can serve
    n_targets="i4",  # 1, or one for each output
    refit="i4",
    constrained="i4",  # by L1 or monotony, so that a split's rank is its gain at the allowed steps
    group_words="i4",  # of a feature's set of interaction groups; 0: no groups
    n_lanes="i4",  # trees grown side by side
    node_capacity="i4",
    wave_width="i4",  # the most nodes of a tree that one wave expands
    n_slots="i4",  # histograms kept for a tree; node i has slot i % n_slots
)

# Trees are numbered through the fit: tree t belongs to round t // n_outputs.
PROGRESS = layout(
    tree="i8",  # the tree of lane 0
    first_tree="i8",  # the tree in row 0 of the node log
    stop_tree="i8",  # steps do nothing from this tree on
    may_plant="i4",  # no lane is growing
    new_round="i4",  # the round's samples and gradients are due
    n_drawn="i4",
)

# One lane's tree.
GROWTH = layout(
    gradient_scale="f8",
    hessian_scale="f8",
    noise="f8",  # about the gain of one split on pure noise, with the gradients' scale unless constrained
    min_hessian="i8",  # of a child, in whole units
    status="i4",
    n_nodes="i4",
    first_new="i4",  # nodes from here on were made by the last wave
    n_queued="i4",
    n_tasks="i4",
    n_listed="i4",  # rows of all tasks
)

# The root is node 0. Children are numbered left, left + 1.
NODE = layout(
    count="i8",
    gradient="i8",
    hessian="i8",
    path="i8",  # a hash of the tree and the turns from its root
    value="f8",
    weight="f8",  # the hessian sum as a float
    gain="f8",  # 0 until a worthwhile split is found
    lower="f8",  # bounds on its step
    upper="f8",
    parent="i4",
    left="i4",  # 0 until expanded
    depth="i4",
    position="i4",  # in the queue
    histogram="u1",
    searched="u1",
    routed="u1",  # its rows have moved on to its children
    kept="u1",  # its split is part of the finished tree
)

# The best split of a node among some features. A rank below zero means none.
SPLIT = layout(
    rank="f8",
    left_count="i8",
    left_gradient="i8",
    left_hessian="i8",
    feature="i4",
    bin="u1",  # the last one that goes left
    missing_left="u1",
    categorical="u1",
    left_bins=("u4", SET_WORDS),  # of a categorical split, in place of `bin`: a bit for each bin
)

# A histogram to build: `start` is where the node's rows begin among all tasks' rows. On a shard, both
# it and `count` are of the shard's own rows.
TASK = layout(node="i4", start="i4", count="i4")

# A node as prediction walks it. A leaf is its own left child, and sends every row left. `rule` has
# MISSING_LEFT in its lowest bit, and above that the number of its category set, or 0 for a threshold.
MISSING_LEFT = 1
BRANCH = {dtype: layout(threshold=dtype, feature="i4", left="i4", rule="u4") for dtype in ("float32", "float64")}


# An edge as SHAP walks it. `earlier` is the depth of the last edge above it on the same column, or 0, and
# `n_closed` the number of edges, from this one up, below which nothing follows.
EDGE = layout(value="f8", parent="i4", right="i4", depth="i4", earlier="i4", n_closed="i4", credited="i4")
N_POINTS = 4  # of the quadrature, in one walk


def pack_sets(members: HostArray) -> HostArray:
    """From booleans as [..., N_BINS] to words as [..., SET_WORDS]."""
    return np.ascontiguousarray(np.packbits(members, axis=-1, bitorder="little")).view("<u4")


def unpack_sets(words: HostArray) -> HostArray:
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little").view(bool)
