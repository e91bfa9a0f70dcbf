"""Each node's cover: the sum of the sample weights of the training rows that reach it. Explanations weigh nodes by it.

Growing a tree sums counts and hessians, and under most losses neither is the weight. A further channel would slow every
histogram. So the binned rows of a weighted fit walk down the finished trees once, and only for a model that is kept.
"""

from dataclasses import replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.weights import common_weight, whole_weights
from gpuboost.engine.result import FitResult
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.protocol import BinnedTrees
from gpuboost.kernels.records import MISSING_BIN, N_BINS, pack_sets
from gpuboost.model.forest import Forest

TOTAL_BITS = 52  # With a total below 2**53, each cover is exact in float64, and is the sum of its children's.
LARGEST_EXPONENT = 970  # Weights whose total would overflow are given in a larger unit. Only their proportions matter.


def with_covers(result: FitResult, data: TrainingData, n_earlier_rounds: int = 0) -> FitResult:
    """The result of a fit to `data`, with covers if the rows have weights.

    The earlier rounds of a warm start keep what they have, since they may have been fitted to other rows.
    """
    forest = result.model.forest
    targets = data.parts[TRAIN].targets
    if targets.weight is None or forest.n_rounds == n_earlier_rounds:
        return result
    added = forest.rounds(n_earlier_rounds, forest.n_rounds)
    if targets.differs_by_column:
        added = replace(added, weight_sums=sum_weights_by_output(added, data))
    else:
        added = replace(added, weight_sums=sum_weights(added, data, targets.weight))
    whole = Forest.join([forest.rounds(0, n_earlier_rounds), added])
    return replace(result, model=replace(result.model, forest=whole))


def sum_weights_by_output(forest: Forest, data: TrainingData) -> HostArray:
    """[node]: its cover, where each output has rows or weights of its own."""
    targets = data.parts[TRAIN].targets
    as_one_output = replace(forest, intercept=forest.intercept[:1])  # Each tree is then a round.
    sums_by_output = []
    for output in range(forest.n_outputs):
        own_trees = as_one_output.take_rounds(np.arange(output, forest.n_trees, forest.n_outputs))
        weight = targets.of_column(output).weight
        assert weight is not None
        sums_by_output.append(sum_weights(own_trees, data, weight, targets.rows_with(output)))
    sums = np.empty(len(forest.nodes))
    sums[np.argsort(forest.output_of_node, kind="stable")] = np.concatenate(sums_by_output)
    return sums


def sum_weights(
    forest: Forest, data: TrainingData, weight: HostArray, rows: slice | HostArray = slice(None)
) -> HostArray:
    """[node]: its cover over all workers' rows. `weight` is that of these of this worker's training rows."""
    units, exponent = whole_weights(weight, data.communicator, TOTAL_BITS)
    if common_weight(weight, data.communicator) is not None:
        # Equal weights explain exactly as no weights do, and need no walk.
        sums = forest.nodes["count"] * data.communicator.max_magnitude(units)
    else:
        amounts = np.zeros(data.n_train, np.int64)
        amounts[rows] = units
        own_sums = data.kernels.sum_by_leaf(data.binned, trees_on_bins(forest, data.binned.layout), amounts)
        sums = add_up_children(forest, data.communicator.allreduce(own_sums))
    return np.ldexp(sums, min(exponent, LARGEST_EXPONENT), dtype=np.float64)


def add_up_children(forest: Forest, leaf_sums: HostArray) -> HostArray:
    """[node]: the sum over the leaves below it. `leaf_sums` is [node] too."""
    sums = leaf_sums.copy()
    for level in reversed(forest.levels):
        splits = level[~forest.is_leaf[level]]
        left_children = forest.left[splits]
        sums[splits] = sums[left_children] + sums[left_children + 1]
    return sums


def trees_on_bins(forest: Forest, layout: BinLayout) -> BinnedTrees:
    """The trees with sets of codes in place of their rules. Their thresholds are among the layout's edges."""
    splits = np.flatnonzero(~forest.is_leaf)
    nodes = forest.nodes[splits]
    codes = np.arange(N_BINS)
    codes_up_to = pack_sets(codes <= codes[:, None])  # [code, word]
    missing_code = pack_sets(codes == MISSING_BIN)

    goes_left = codes_up_to[layout.find_codes(nodes["feature"], nodes["threshold"])]
    goes_left[nodes["categorical"] != 0] = forest.sets
    goes_left = np.where(nodes["missing_left"][:, None], goes_left | missing_code, goes_left & ~missing_code)
    right_codes = np.zeros((len(forest.nodes), len(missing_code)), np.uint32)
    right_codes[splits] = ~goes_left
    return BinnedTrees(
        features=np.where(forest.is_leaf, 0, forest.nodes["feature"]).astype(np.int32),
        left=forest.left.astype(np.int32),
        right_codes=right_codes,
        roots=forest.starts[:-1].astype(np.int32),
        depths=forest.depth[forest.starts[1:] - 1],
    )
