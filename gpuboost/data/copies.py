"""Finding the rows that are copies of each other, as oversampling or a careless join makes them.

A held-out row says nothing about new rows if its copy was trained on. But equal rows are not always copies: a table of
one label column, or of a few flags, has so few possible rows that separate observations must coincide, and new rows
will coincide with them too. So equal rows count as copies only where chance does not explain them:

- Rows with equal features and one outcome, which is the target and the offset, are copies if the columns' own ties
  would hardly ever make two rows agree in all columns.
- Rows with equal features and several outcomes are separate observations. Yet some of them that agree in the outcome
  are copies, if the outcomes' own ties would hardly ever make them agree.
- In between, chance gives some rows a twin. All twins are then copies if there are far more of them than it would give,
  while the equal features with another outcome, which can be no copies, are no more than it would give.

Rows are compared by 64-bit hashes of their values, so the answer depends neither on batches nor on workers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, vstack

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.exact.hashing import combine
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import FEWEST_BLOCK_ROWS, Matrix, spans
from gpuboost.kernels.sparse import SparseMatrix

RARE_CHANCE = 0.02  # Chance does not explain a row's twin if it would give the row fewer twins than this on average.
LARGEST_SHARE = 0.2  # Equal rows that are more of the table than this are a common case, which new rows will share.
COMMON_CHANCE = 0.5  # From this many twins by chance, equal features are the rule, and their number shows nothing.
LEAST_EXCESS = 5.0  # An oversampled table has at least this many times the twins that chance would give.
MOST_DISCRETE_VALUES = 255  # A numeric column with more values is continuous.

BLOCK_CELLS = 1 << 17
# The columns' ties are counted in a sample of about this size.
SAMPLE_ROWS = 2048
SAMPLE_CELLS = 1 << 21


def bits_of(values: HostArray) -> HostArray:
    """The values as uint64. Those that training cannot tell apart, such as two NaNs or the two zeros, are equal."""
    canonical = flush(values).astype(np.float64, copy=False)
    canonical[np.isnan(canonical)] = np.nan
    return canonical.view(np.uint64)


def column_multipliers(n_columns: int) -> HostArray:
    """An odd, random uint64 for each column."""
    high, low = (combine(key, np.arange(n_columns)).astype(np.uint64) for key in (1, 2))
    return (high << 32) | low | 1


def read_bits(matrix: Matrix, rows: HostArray) -> Iterator[tuple[slice, HostArray | csr_array]]:
    """Those rows in blocks: each one's places in `rows`, and its bits, which are sparse if the matrix is."""
    if isinstance(matrix, SparseMatrix):
        subset = matrix.take(rows)
        for places in subset.blocks(BLOCK_CELLS):
            block = subset.read_sparse(places)
            block.data = bits_of(block.data)
            yield places, block
        return
    for places in spans(len(rows), max(BLOCK_CELLS // matrix.shape[1], FEWEST_BLOCK_ROWS)):
        yield places, bits_of(to_host(matrix.read(rows[places])))


def fold_down(bits: HostArray) -> HostArray:
    """Round numbers differ only in their high bits, which a product would push out."""
    return bits ^ (bits >> 32)


def hash_rows(bits: HostArray | csr_array, multipliers: HostArray) -> HostArray:
    """From [row, column] to [row]. A zero adds nothing, so a row has one hash whether it is dense or sparse."""
    if isinstance(bits, np.ndarray):
        return fold_down(bits) @ multipliers
    return csr_array((fold_down(bits.data), bits.indices, bits.indptr), bits.shape) @ multipliers


def join_as_sparse(blocks: Sequence[HostArray | csr_array]) -> csr_array:
    """One sparse array of blocks that are all dense or all sparse."""
    if isinstance(blocks[0], np.ndarray):
        return csr_array(np.concatenate(blocks))
    return vstack(blocks, format="csr")


def tie_chance(values: HostArray, may_be_continuous: bool) -> float:
    """The chance that two separate observations have the same value, given the values of distinct rows."""
    _, counts = np.unique(values, return_counts=True)
    n_rows = len(values)
    n_tied_pairs = int((counts * counts).sum())
    if may_be_continuous and len(counts) > MOST_DISCRETE_VALUES:
        # A label that was seen once may well come again, but a measurement will not. So no row pairs with itself.
        return (n_tied_pairs - n_rows) / (n_rows * (n_rows - 1))
    return n_tied_pairs / (n_rows * n_rows)


def is_lookup_table(columns: HostArray, is_numeric: HostArray) -> bool:
    """Whether one label decides a whole row, as a town decides its county. `columns` is [column, distinct row].

    The other columns then make a tie no rarer. A number that is seldom tied is a measurement, and rules this out.
    """
    if is_numeric.all():
        return False
    n_rows = columns.shape[1]
    n_values = np.array([len(np.unique(values)) for values in columns])
    has_measurement = (2 * n_values[is_numeric] > n_rows).any()
    return bool((n_values[~is_numeric] == n_rows).any() and not has_measurement)


def is_oversampled(
    n_rows: int, n_distinct: int, n_patterns: int, twins_by_chance: float, outcome_chance: float
) -> bool:
    """Whether a table has far more twins than chance explains.

    `twins_by_chance` is for one row's features, and `outcome_chance` is the chance that two outcomes tie.
    Distinct rows differ in their features or their outcome, and patterns in their features. Columns that depend on each
    other tie more often than chance says. But then so do rows with different outcomes, and that rules oversampling out.
    """
    pairs_by_chance = twins_by_chance * n_distinct / 2
    has_excess_twins = n_rows - n_distinct > LEAST_EXCESS * pairs_by_chance
    mixed_by_chance = pairs_by_chance * (1 - outcome_chance)
    has_excess_ties = n_distinct - n_patterns > mixed_by_chance + 3 * math.sqrt(mixed_by_chance)
    return twins_by_chance < COMMON_CHANCE and has_excess_twins and not has_excess_ties


class CopyFinder:
    """Finds the copies among some rows of a dataset. It reads their features once.

    Attributes
    ----------
    part : Dataset
        Those rows.
    """

    def __init__(self, dataset: Dataset, schema: Schema, rows: HostArray | None = None) -> None:
        """`rows` must be rising. None stands for all."""
        self.dataset = dataset
        self.schema = schema
        self.rows = np.arange(dataset.n_rows) if rows is None else rows
        self.part = dataset if rows is None else dataset.take(rows)
        self.multipliers = column_multipliers(dataset.n_features)

        n_sampled = max(min(SAMPLE_ROWS, SAMPLE_CELLS // dataset.n_features), FEWEST_BLOCK_ROWS)
        stride = math.ceil(dataset.communicator.total_count(len(self.rows)) / n_sampled)
        self.is_sampled = combine(0, self.part.numbers_of(slice(0, len(self.rows)))) % stride == 0
        self.hashes: HostArray | None = None  # [row]: of its features
        self.sample = csr_array((0, dataset.n_features), dtype=np.uint64)  # [row, feature]: the values' bits

    def reading_along(self) -> Dataset:
        """The whole dataset again. Whoever first reads it spares this finder a pass of its own."""
        return replace(self.dataset, read_matrices=self.read_matrices)

    def read_matrices(self) -> Iterator[Matrix]:
        if self.hashes is not None:
            yield from self.dataset.read_matrices()
            return
        hashes = np.empty(len(self.rows), np.uint64)
        samples = [self.sample]
        for span, matrix in self.dataset.matrices_with_rows():
            own = slice(*np.searchsorted(self.rows, [span.start, span.stop]))
            sampled_blocks = []
            for places, bits in read_bits(matrix, self.rows[own] - span.start):
                hashes[own][places] = hash_rows(bits, self.multipliers)
                sampled_blocks.append(bits[np.flatnonzero(self.is_sampled[own][places])])
            if sampled_blocks:
                samples.append(join_as_sparse(sampled_blocks))
            yield matrix
        self.hashes = hashes
        self.sample = join_as_sparse(samples)

    def feature_hashes(self) -> HostArray:
        """Those of all workers' rows."""
        if self.hashes is None:
            for _ in self.read_matrices():
                pass
        assert self.hashes is not None
        return self.part.gather(self.hashes)

    def outcome_hashes(self, target: HostArray) -> HostArray:
        offset = self.part.targets.offset
        columns = [target] if offset is None else [target, offset]
        bits = bits_of(np.column_stack(columns).astype(np.float64))
        return self.part.gather(hash_rows(bits, column_multipliers(bits.shape[1])))

    def feature_tie_chance(self) -> float:
        """The chance that two separate observations agree in all columns, as if those were independent."""
        sample = join_as_sparse(self.part.communicator.allgather(self.sample))
        _, distinct_rows = np.unique(hash_rows(sample, self.multipliers), return_index=True)
        # A column of zeros ties for certain, and so can be left out.
        features = np.unique(sample.indices)
        columns = sample[distinct_rows][:, features].T.toarray()
        is_numeric = ~np.isin(self.schema.column_of_feature[features], list(self.schema.labels))
        if is_lookup_table(columns, is_numeric):
            return 1 / len(distinct_rows)
        return math.prod(map(tie_chance, columns, is_numeric))

    def find_originals(self, target: HostArray) -> HostArray:
        """For each of all workers' rows, the first row that it is a copy of, or else itself.

        `target` is that of this worker's rows. Rows are numbered within the part.
        """
        feature_hashes = self.feature_hashes()
        rows = np.arange(len(feature_hashes))
        sorted_hashes = np.sort(feature_hashes)
        if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
            return rows

        # A pattern is a set of rows with equal features. Twins have an equal outcome too.
        _, pattern, pattern_sizes = np.unique(feature_hashes, return_inverse=True, return_counts=True)
        _, outcome = np.unique(self.outcome_hashes(target), return_inverse=True)
        _, first_twins, twins, twin_counts = np.unique(
            pattern * len(rows) + outcome, return_index=True, return_inverse=True, return_counts=True
        )
        n_in_pattern = pattern_sizes[pattern[first_twins]]

        twins_by_chance = len(pattern_sizes) * self.feature_tie_chance()
        are_features_rare = twins_by_chance < RARE_CHANCE
        outcome_chance = tie_chance(outcome[first_twins], may_be_continuous=True)
        is_outcome_rare = n_in_pattern * outcome_chance < RARE_CHANCE
        # An outcome that most of a pattern has is what its features predict, however rare it is elsewhere.
        is_minority = 2 * twin_counts <= n_in_pattern
        are_copies = np.where(twin_counts == n_in_pattern, are_features_rare, is_minority & is_outcome_rare)
        are_copies |= is_oversampled(len(rows), len(first_twins), len(pattern_sizes), twins_by_chance, outcome_chance)
        are_copies &= twin_counts <= LARGEST_SHARE * len(rows)
        return np.where(are_copies[twins], first_twins[twins], rows)
