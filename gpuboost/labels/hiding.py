"""How many training rows have their label hidden, so that the trees learn to predict a label that is new.

Hidden rows have a price. To the trees, such a row's label effect is noise, and it blurs what they learn from the other
columns. That matters where the label decides most of the target. They are needed most where the label also decides
another column, as a group's id decides the group's size, because the trees would then never learn from that column.
"""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import CachedCollective
from gpuboost.data.dataset import Dataset
from gpuboost.exact.hashing import combine
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import FEWEST_BLOCK_ROWS

# The more labels a column has, the likelier a new one is. The rows at the first positions of the order have theirs
# hidden: usually one position for every so many labels, up to 3% of the rows.
LABELS_PER_HIDDEN_POSITION = 12
MOST_HIDDEN_POSITIONS = 8

SAMPLE_ROWS = 4096
SAMPLE_CELLS = 1 << 22
FEWEST_PAIRS = 100  # of sampled rows with the same label. Fewer show nothing.
HARMLESS_SHARE = 0.5  # Hidden rows cost little if the label explains at most this share of the target's variance.


class HidingRule:
    """It goes by a sample of the rows, which is the same on all workers."""

    def __init__(self, dataset: Dataset) -> None:
        n_sampled = max(min(SAMPLE_ROWS, SAMPLE_CELLS // dataset.n_features), FEWEST_BLOCK_ROWS)
        stride = math.ceil(dataset.communicator.total_count(dataset.n_rows) / n_sampled)
        self.rows = np.flatnonzero(combine(0, dataset.numbers_of(slice(0, dataset.n_rows))) % stride == 0)
        self.sample = dataset.take(self.rows)

    @CachedCollective
    def sampled_features(self) -> HostArray:
        """[feature, sampled row]. It takes one pass."""
        blocks = [np.empty((0, self.sample.n_features), np.float32)]
        blocks += [flush(to_host(matrix.read(slice(0, matrix.shape[0])))) for matrix in self.sample.read_matrices()]
        return self.sample.gather(np.concatenate(blocks)).T

    def count_positions(self, codes: HostArray, n_labels: int, own_feature: int) -> int:
        """The number of positions to hide in a column, given the codes of this worker's rows."""
        usual = min(n_labels // LABELS_PER_HIDDEN_POSITION, MOST_HIDDEN_POSITIONS)
        target = np.atleast_2d(self.sample.gather(self.sample.targets.target).T)[0]
        has_target = ~np.isnan(target)
        first, second = pairs_with_equal_codes(self.sample.gather(codes[self.rows])[has_target])
        if len(first) < FEWEST_PAIRS:
            return usual
        affordable = (1 - explained_share(target[has_target], first, second)) / (1 - HARMLESS_SHARE)
        if affordable >= 1:
            return usual
        others = np.delete(self.sampled_features, own_feature, axis=0)[:, has_target]
        needed = max((explained_share(values, first, second) for values in others), default=0.0)
        return math.ceil(max(usual * affordable, MOST_HIDDEN_POSITIONS * needed, 1))


def pairs_with_equal_codes(codes: HostArray) -> tuple[HostArray, HostArray]:
    """The two rows of each pair. They are drawn by hash, since neighbours in a sorted table are alike anyway."""
    by_code = np.lexsort((combine(1, np.arange(len(codes))), codes))
    first, second = by_code[:-1], by_code[1:]
    is_pair = codes[first] == codes[second]
    return first[is_pair], second[is_pair]


def explained_share(values: HostArray, first: HostArray, second: HostArray) -> float:
    """The share of the variance of the values' ranks that two rows of a pair have in common. All sums are integers."""
    ranks = np.searchsorted(np.sort(values), values)
    n_rows = len(ranks)
    variance = (n_rows * int((ranks * ranks).sum()) - int(ranks.sum()) ** 2) / (n_rows * n_rows)
    if variance == 0:
        return 0.0
    differences = ranks[first] - ranks[second]
    variance_within_pairs = int((differences * differences).sum()) / (2 * len(differences))
    return 1 - variance_within_pairs / variance
