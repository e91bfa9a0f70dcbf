"""A random order of the training rows, in which each row learns about its label only from those before it.

A row's position is a hash of its contents, and not of its number. So its copies stand beside it and never before it,
and it keeps its position when the table grows or is shuffled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.exact.hashing import LABEL_ORDER, MASK, combine, derive_key

N_POSITIONS = 256
N_STAGES = 16  # The positions are cut into stages, and a row sees the rows of the stages before its own.
SKETCH_KEYS = 1024


class RowOrder(NamedTuple):
    """Where this worker's training rows stand."""

    position: HostArray  # [row], uint8
    is_original: HostArray  # [row]: It is no copy of an earlier row.
    sketch: HostArray  # the lowest keys of all workers' rows, which are a uniform sample of them

    def take(self, rows: HostArray) -> "RowOrder":
        return RowOrder(self.position[rows], self.is_original[rows], self.sketch)

    def rows_by_stage(self) -> list[HostArray]:
        stage = self.position // (N_POSITIONS // N_STAGES)
        stops = np.cumsum(np.bincount(stage, minlength=N_STAGES))
        return np.split(np.argsort(stage, kind="stable"), stops[:-1])

    def count_originals(self, codes: HostArray, n_codes: int, communicator: Communicator) -> HostArray:
        """[code]: its rows on all workers, without copies. `codes` is [row], and has none below zero."""
        return communicator.allreduce(np.bincount(codes[self.is_original], minlength=n_codes))

    def random_part(self, start: float, share: float) -> HostArray:
        """[row]: whether it is in a part with about this share of each stage, which begins after the share `start`."""
        per_stage = N_POSITIONS // N_STAGES
        places = (self.position.astype(np.int16) - round(start * per_stage)) % per_stage
        return places < round(share * per_stage)


def join_sketches(sketches: Sequence[HostArray]) -> HostArray:
    """The sketch of all their rows."""
    return np.unique(np.concatenate(sketches))[:SKETCH_KEYS]


def share_among(sketch: HostArray, other_sketch: HostArray) -> float:
    """The share of one sketch's rows that are among the other's. It is 1 if the sketches cannot tell."""
    comparable = sketch
    if len(other_sketch) == SKETCH_KEYS:  # It is silent about the keys above its last.
        comparable = sketch[sketch <= other_sketch[-1]]
    if len(comparable) == 0:
        return 1.0
    return int(np.count_nonzero(np.isin(comparable, other_sketch))) / len(comparable)


def position_of(keys: HostArray, seed: int) -> HostArray:
    return (combine(derive_key(seed, LABEL_ORDER, 0), keys) % N_POSITIONS).astype(np.uint8)


def order_by_number(dataset: Dataset, seed: int) -> RowOrder:
    """An order that costs no look at the rows. It serves where no statistic is learnt."""
    numbers = dataset.numbers_of(slice(0, dataset.n_rows))
    return RowOrder(position_of(numbers, seed), np.ones(dataset.n_rows, bool), np.empty(0, np.uint32))


def order_by_contents(finder: CopyFinder, seed: int) -> RowOrder:
    """The order of the finder's rows, which must be all of its dataset's."""
    dataset = finder.part
    target = dataset.targets.target
    originals = finder.find_originals(target)
    is_original = originals == np.arange(len(originals))
    contents = finder.feature_hashes() + finder.outcome_hashes(target)

    # Separate observations that happen to be equal must not stand together. If they did, a row would see only those
    # rows of its label that differ from it, and that gives its target away.
    occurrence = np.zeros(len(contents), np.int64)
    occurrence[is_original] = count_earlier_equals(contents[is_original])
    low_bits = (contents & MASK).astype(np.int64)
    high_bits = (contents >> 32).astype(np.int64)
    keys = combine(combine(combine(0, high_bits), low_bits), occurrence[originals])

    n_in_sketch = min(SKETCH_KEYS, int(np.count_nonzero(is_original)))
    sketch = np.sort(np.partition(keys[is_original], n_in_sketch - 1)[:n_in_sketch]).astype(np.uint32)
    own_rows = dataset.numbers_of(slice(0, dataset.n_rows))
    return RowOrder(position_of(keys[own_rows], seed), is_original[own_rows], sketch)


def count_earlier_equals(values: HostArray) -> HostArray:
    """For each value, how many of those before it are equal to it."""
    counts = np.zeros(len(values), np.int64)
    rising = np.sort(values)
    if (rising[1:] != rising[:-1]).all():
        return counts
    counts[np.argsort(values, kind="stable")] = np.arange(len(values)) - np.searchsorted(rising, rising)
    return counts
