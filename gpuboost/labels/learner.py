"""The features of a column with more than a few labels.

What suits a label depends on its own rows, and not on how many other labels there are:

- A frequent label gets a bin in a set feature. Trees can then learn anything about it, such as a slope of its own.
- A label that is not in the first set gets a statistic and a count. Trees learn from those what many labels share.
- A few training rows have their label hidden. From them the trees learn to predict a label that is new.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import CachedCollective
from gpuboost.data.columns import MISSING_CODE
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_features import COUNT, SET, STATISTIC, LabelFeature, as_codes
from gpuboost.data.schema import Schema
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.labels.hiding import HidingRule
from gpuboost.labels.order import N_POSITIONS, RowOrder, order_by_contents, order_by_number
from gpuboost.labels.signals import Signal
from gpuboost.labels.statistics import Statistic, learn_statistic

FEW_LABELS = 16  # A column with at most this many is one set feature, which is simply its codes.
FREQUENT_ROWS = 16  # from which a label is frequent
SET_SIZE = MISSING_BIN
MOST_SETS = 16
LEAST_SET_SHARE = 0.02  # A set after the first costs as much time as a column, so it must have this share of the rows.
LEAST_EVIDENCE = 2.0  # as `Statistic.evidence`. With less, a statistic is likely to be noise, and is left out.

# Missing values are a label of their own if their mean residual is this many standard errors from zero.
TELLING_MISSING_EVIDENCE = 3.0


class Learnt(NamedTuple):
    """A feature, and the values that the training rows have in place of looking it up."""

    feature: LabelFeature
    training_values: HostArray  # [row], float32


def columns_with_many_labels(schema: Schema) -> list[int]:
    return [column for column, labels in schema.labels.items() if len(labels) > FEW_LABELS]


def read_columns(schema: Schema, dataset: Dataset, columns: Sequence[int]) -> dict[int, HostArray]:
    """By column: each row's number or code. It takes one pass."""
    parts: dict[int, list[HostArray]] = {column: [np.empty(0, np.float32)] for column in columns}
    for matrix in dataset.read_matrices():
        for column in columns:
            position = schema.first_feature(column)
            block = matrix.read(slice(0, matrix.shape[0]), slice(position, position + 1))
            parts[column].append(flush(to_host(block)[:, 0]))
    return {column: np.concatenate(parts.pop(column)) for column in columns}


class LabelLearner:
    """Learns label features from the training rows. In a distributed fit, all workers make the same calls.

    Here a column's codes have the number of its labels for a missing value. So they index its tables, whose last entry
    is for missing values and unseen labels, and they can be counted.
    """

    def __init__(
        self,
        schema: Schema,
        dataset: Dataset,
        columns: Sequence[int],
        read_signals: Callable[[], Iterator[Signal]],
        seed: int,
    ) -> None:
        """It reads these columns, in one pass. `read_signals` makes the signals anew, as all together may be large."""
        self.schema = schema
        self.dataset = dataset
        self.communicator = dataset.communicator
        self.read_signals = read_signals
        self.seed = seed
        self.finder = CopyFinder(dataset, schema)
        self.codes = read_columns(schema, self.finder.reading_along() if dataset.is_streamed else dataset, columns)
        for column, numbers in self.codes.items():
            self.codes[column] = as_codes(numbers) % self.n_codes(column)
        self.many_label_columns = columns_with_many_labels(schema)
        # `learn_column` fills these in, by column.
        self.hidden: dict[int, HostArray] = {}  # as `find_hidden` gives it
        self.is_in_first_set: dict[int, HostArray] = {}  # [code]

    def n_codes(self, column: int) -> int:
        return len(self.schema.labels[column]) + 1

    @CachedCollective
    def order(self) -> RowOrder:
        return order_by_contents(self.finder, self.seed)

    @CachedCollective
    def hiding_rule(self) -> HidingRule:
        return HidingRule(self.dataset)

    @CachedCollective
    def hiding_order(self) -> RowOrder:
        """The same for all columns, since one id could otherwise stand in for another that is hidden."""
        if all(self.is_one_set(column) for column in self.many_label_columns):
            return order_by_number(self.dataset, self.seed)
        return self.order

    def signed_codes(self, column: int) -> HostArray:
        """The column's codes with MISSING_CODE for a missing value, as prediction has them."""
        codes = self.codes[column]
        return np.where(codes == self.n_codes(column) - 1, MISSING_CODE, codes)

    def look_up(self, feature: LabelFeature) -> HostArray:
        """[row]: what prediction would give it."""
        return feature.look_up([self.signed_codes(column) for column in feature.columns])

    @CachedCollective
    def rows_by_stage(self) -> list[HostArray]:
        return self.order.rows_by_stage()

    def is_one_set(self, column: int) -> bool:
        """Whether all labels are frequent and fit in one set. That common case needs no look at the other columns."""
        if self.n_codes(column) - 1 > SET_SIZE:
            return False
        counts = self.communicator.allreduce(np.bincount(self.codes[column], minlength=self.n_codes(column)))
        return bool((counts[:-1] >= FREQUENT_ROWS).all())

    def learn_column(self, column: int) -> list[Learnt]:
        """The column's features. The first is a set, unless no label is frequent and a statistic or count says more."""
        codes = self.codes[column]
        n_labels = self.n_codes(column) - 1
        is_missing_a_label = self.is_missing_telling(column)
        is_hidden = self.find_hidden(column, is_missing_a_label)
        self.hidden[column] = is_hidden
        if self.is_one_set(column):
            self.is_in_first_set[column] = np.ones(n_labels + 1, bool)
            return [self.make_set(column, np.arange(n_labels), is_hidden)]

        counts = self.order.count_originals(codes, n_labels + 1, self.communicator)
        if not is_missing_a_label:
            counts[-1] = 0
        sets = choose_sets(counts, is_missing_a_label)
        self.is_in_first_set[column] = np.isin(np.arange(n_labels + 1), sets[0])
        features = [self.make_set(column, members, is_hidden) for members in sets if len(members)]
        features += self.make_statistics(column)
        if len(np.unique(counts[counts > 0])) > 1:
            features.append(make_count(LabelFeature(COUNT, (column,), counts), codes, is_hidden))
        return features or [self.make_set(column, sets[0], is_hidden)]

    def is_missing_telling(self, column: int) -> bool:
        """Whether the rows with a missing value differ from the others. If not, they serve as hidden rows do."""
        is_missing = self.codes[column] == self.n_codes(column) - 1
        if self.communicator.total_count(np.count_nonzero(is_missing)) == 0:
            return False
        for signal in self.read_signals():
            residuals = signal.residual[is_missing]
            residual_sum = self.sum_over_workers(residuals)
            standard_error = math.sqrt(self.sum_over_workers(residuals * residuals))
            if abs(residual_sum) > TELLING_MISSING_EVIDENCE * standard_error:
                return True
        return False

    def sum_over_workers(self, values: HostArray) -> float:
        return float(self.communicator.exact_sum(values))

    def find_hidden(self, column: int, is_missing_a_label: bool) -> HostArray:
        """[row]: whether it is trained on as if its label were unseen."""
        codes = self.codes[column]
        n_labels = self.n_codes(column) - 1
        if is_missing_a_label:  # Unseen labels count as missing, and hidden rows would blur what that says.
            return np.zeros(len(codes), bool)
        is_missing = codes == n_labels
        n_missing = self.communicator.total_count(np.count_nonzero(is_missing))
        missing_positions = N_POSITIONS * n_missing // self.communicator.total_count(len(codes))
        wanted_positions = self.hiding_rule.count_positions(codes, n_labels, self.schema.first_feature(column))
        return is_missing | (self.hiding_order.position < max(wanted_positions - missing_positions, 0))

    def make_set(self, column: int, members: HostArray, is_hidden: HostArray) -> Learnt:
        """Give these codes a bin each. All others share that of missing values."""
        values = np.full(self.n_codes(column), np.nan, np.float32)
        values[members] = np.arange(len(members))
        return Learnt(LabelFeature(SET, (column,), values), np.where(is_hidden, np.nan, values[self.codes[column]]))

    def is_rare(self, column: int) -> HostArray:
        """[row]: whether it has a label that is not in the first set."""
        is_rare_code = ~self.is_in_first_set[column]
        is_rare_code[MISSING_CODE] = False
        return is_rare_code[self.codes[column]]

    def statistic_of_rare(self, column: int, signal: Signal) -> Statistic:
        """A statistic in which the labels of the first set have the neutral value, 0.

        Their bins already let the trees fit their means. Beside that, a statistic of the earlier rows would tell the
        trees about the later ones. Further sets need statistics all the same, as one tree cannot split many sets.
        """
        codes = self.codes[column]
        is_rare = self.is_rare(column)
        rows_by_stage = [rows[is_rare[rows]] for rows in self.rows_by_stage]
        statistic = learn_statistic(codes, self.n_codes(column), signal, rows_by_stage, self.communicator)
        is_in_first_set = self.is_in_first_set[column]
        by_code = np.where(is_in_first_set, 0, statistic.by_code)
        by_row = np.where(is_in_first_set[codes], 0, statistic.by_row)
        return Statistic(by_code, np.where(self.hidden[column], np.nan, by_row), statistic.evidence)

    def make_statistics(self, column: int) -> Iterator[Learnt]:
        """One for each signal that the labels bear on."""
        for number, signal in enumerate(self.read_signals()):
            statistic = self.statistic_of_rare(column, signal)
            if statistic.evidence >= LEAST_EVIDENCE:
                sketch = self.order.sketch
                feature = LabelFeature(STATISTIC, (column,), statistic.by_code, signal=number, row_sketch=sketch)
                yield Learnt(feature, statistic.by_row)


def choose_sets(counts: HostArray, is_missing_a_label: bool) -> list[HostArray]:
    """The rising codes of each set, given each code's rows. The commonest are in the first, which may be empty."""
    priority = counts.copy()
    if is_missing_a_label:
        priority[-1] = max(counts.max() + 1, FREQUENT_ROWS)
    frequent = np.flatnonzero(priority >= FREQUENT_ROWS)
    commonest_first = frequent[np.argsort(-priority[frequent], kind="stable")]
    sets = [np.sort(commonest_first[:SET_SIZE])]
    for start in range(SET_SIZE, min(len(commonest_first), MOST_SETS * SET_SIZE), SET_SIZE):
        members = commonest_first[start : start + SET_SIZE]
        if counts[members].sum() >= LEAST_SET_SHARE * counts.sum():
            sets.append(np.sort(members))
    return sets


def make_count(counted: LabelFeature, places: HostArray, is_hidden: HostArray) -> Learnt:
    """From a feature whose values are whole numbers of rows, and each training row's place among those values.

    A new row is not among its label's rows, so a training row is not counted either. But that one row matters only to
    a rare label, and it would shift the value by which trees tell frequent labels apart.
    """
    counts = counted.values.astype(np.float32)
    other_rows = np.where(counts < FREQUENT_ROWS, np.maximum(counts - 1, 0), counts)
    feature = LabelFeature(COUNT, counted.columns, counts, counted.keys)
    return Learnt(feature, np.where(is_hidden, 0, other_rows[places]))
