"""Each feature's bin edges. A value goes left of an edge if it is at most the edge."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix, RowSubset
from gpuboost.exact.hashing import BIN_SAMPLE, combine, derive_key
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.protocol import DISTRIBUTED_LIMITS, Kernels, Matrix, SortedColumns, spans
from gpuboost.kernels.records import N_BINS

SAMPLE_ROWS = 1 << 17
N_LANDMARKS = 48
HEAD_ROWS = 2048  # enough to see that most continuous columns have too many values


class Edges(NamedTuple):
    cuts: HostArray  # [feature, N_BINS], filled up with infinity
    landmarks: HostArray  # [feature, N_LANDMARKS], filled up with NaN: typical values, for grids and plots

    def set(self, feature: int, cuts: HostArray, values: HostArray) -> None:
        self.cuts[feature, : len(cuts)] = cuts
        values = values[np.isfinite(values)]
        if len(values) > N_LANDMARKS:
            values = values[np.arange(N_LANDMARKS) * (len(values) - 1) // (N_LANDMARKS - 1)]
        self.landmarks[feature, : len(values)] = values


def few_values(matrix: Matrix, known: dict[int, HostArray], kernels: Kernels, limit: int) -> dict[int, HostArray]:
    """Add a matrix's distinct values to the known ones, and drop the features that then have more than `limit`."""

    def count_head(columns: slice) -> HostArray:
        head = matrix.read(slice(0, min(matrix.shape[0], HEAD_ROWS)), columns)
        return kernels.count_distinct(head, limit)

    if not known:
        return known
    counts = np.concatenate(
        kernels.map(count_head, list(spans(matrix.shape[1], kernels.limits.block_cells // HEAD_ROWS)))
    )
    few = [feature for feature in known if counts[feature] <= limit]
    found = zip(few, kernels.distinct_values(matrix, np.array(few), limit) if few else (), strict=True)
    return unite([known, {feature: values for feature, values in found if values is not None}], limit)


def unite(parts: Sequence[dict[int, HostArray]], limit: int) -> dict[int, HostArray]:
    shared = [feature for feature in parts[0] if all(feature in part for part in parts)]
    united = {feature: np.unique(np.concatenate([part[feature] for part in parts])) for feature in shared}
    return {feature: values for feature, values in united.items() if len(values) <= limit}


def find_edges(dataset: Dataset, level_counts: HostArray, kernels: Kernels, max_bins: int, seed: int) -> Edges:
    """A category, and a value of a column with at most `max_bins` over all rows, gets a bin of its own.

    The other columns get quantiles of a sample. This takes one pass.
    """
    (n_rows, n_features), communicator = (dataset.n_rows, dataset.n_features), dataset.communicator
    sample = sample_rows(communicator.total_count(n_rows), seed)
    n_sampled, sample = (
        len(sample),
        sample if dataset.row_numbers is None else np.flatnonzero(np.isin(dataset.row_numbers, sample)),
    )
    known, samples = {feature: np.empty(0) for feature in np.flatnonzero(level_counts == 0).tolist()}, []
    needs_quantiles = level_counts == 0
    for span, matrix in dataset.matrices_with_rows():
        known = few_values(matrix, known, kernels, max_bins)
        rows = sample[slice(*np.searchsorted(sample, [span.start, span.stop]))] - span.start
        if len(rows):
            own = matrix if len(rows) == matrix.shape[0] else RowSubset(matrix, rows)
            samples.append(
                ArrayMatrix(np.array(to_host(own.read(slice(0, len(rows)))))) if dataset.is_streamed else own
            )

    edges = Edges(np.full((n_features, N_BINS), np.inf), np.full((n_features, N_LANDMARKS), np.nan))
    for feature in np.flatnonzero(level_counts).tolist():
        edges.set(feature, np.arange(level_counts[feature] - 1) + 0.5, np.empty(0))
    for feature, values in unite(communicator.allgather(known), max_bins).items():
        needs_quantiles[feature] = False
        edges.set(feature, separate(values[:-1], values[1:]), values)

    def cut(columns: slice) -> None:
        blocks = [each.read(slice(0, each.shape[0]), columns) for each in samples]
        if len(blocks) != 1 or communicator.size > 1:
            blocks = [
                np.concatenate(
                    [each for own in communicator.allgather([flush(to_host(each)) for each in blocks]) for each in own]
                )
            ]
        wanted = np.flatnonzero(needs_quantiles[columns])
        ordered = kernels.sort_columns(blocks[0], wanted)
        for feature, cuts in zip(columns.start + wanted, quantile_edges(ordered, kernels, max_bins), strict=True):
            edges.set(feature, cuts, cuts)

    cells = DISTRIBUTED_LIMITS.block_cells if communicator.size > 1 else kernels.limits.block_cells
    strips = [each for each in spans(n_features, cells // n_sampled) if needs_quantiles[each].any()]
    if communicator.size > 1:  # whose exchanges must come in one order
        list(map(cut, strips))
    else:
        kernels.map(cut, strips)
    return edges


def sample_rows(n_rows: int, seed: int) -> HostArray:
    """One row, chosen by hash, from each of SAMPLE_ROWS equal stretches."""
    if n_rows <= SAMPLE_ROWS:
        return np.arange(n_rows)
    bounds = np.arange(SAMPLE_ROWS + 1) * n_rows // SAMPLE_ROWS
    return bounds[:-1] + combine(derive_key(seed, BIN_SAMPLE, 0), np.arange(SAMPLE_ROWS)) % np.diff(bounds)


def separate(lower: HostArray, upper: HostArray) -> HostArray:
    """The midpoints, or the lower values where the midpoint does not separate the two."""
    lower, upper = lower.astype(np.float64), upper.astype(np.float64)
    with np.errstate(all="ignore"):
        middle = lower * 0.5 + upper * 0.5
    return np.where((lower <= middle) & (middle < upper), middle, lower)


def quantile_edges(columns: SortedColumns, kernels: Kernels, max_bins: int) -> list[HostArray]:
    """The edges for each column. Only the values beside them leave the device, unless the column has many ties."""
    ordered, n_present = columns
    n_columns, length = ordered.shape
    cuts = np.maximum(n_present[:, None] * np.arange(max_bins + 1) // max_bins, 1)
    places = (np.arange(n_columns)[:, None] * length + np.minimum([cuts - 1, cuts], length - 1)).ravel()
    cells = array_namespace(ordered).reshape(ordered, (-1, 1))
    lower, upper = to_host(kernels.take_rows(cells, places)).reshape(2, *cuts.shape)
    return [
        separate(lower[column, 1:-1], upper[column, 1:-1])
        if (lower[column, 1:] > lower[column, :-1]).all()
        else edges_among_ties(to_host(ordered[column, : int(n_present[column])]), max_bins)
        for column in range(n_columns)
    ]


def edges_among_ties(ordered: HostArray, max_bins: int) -> HostArray:
    """Quantiles in which no value counts for more than one bin, so that a common value wastes none."""
    firsts = np.flatnonzero(ordered[1:] > ordered[:-1]) + 1  # of each value but the lowest
    if len(firsts) >= max_bins:
        counts = np.diff(firsts, prepend=0, append=len(ordered))
        by_count = np.argsort(-counts, kind="stable")
        # Any value that fills a bin ends one. The commonest also begin one, and so stand alone.
        alone = by_count[: max_bins // 16]
        alone = alone[(counts[alone] * max_bins > len(ordered)) & (alone > 0)]
        n_bins = max_bins - len(alone)
        # The j commonest get a bin each, for the least j that leaves no other value above the mean size.
        common = counts[by_count[:n_bins]]
        rest, rest_bins = len(ordered) - np.cumsum(common) + common, n_bins - np.arange(n_bins)
        j = np.argmax(common * rest_bins <= rest)
        running = np.cumsum(np.minimum(counts * rest_bins[j], rest[j]))  # in which a bin measures rest[j]
        ends = np.searchsorted(running, np.arange(1, n_bins) * rest[j])
        firsts = firsts[np.union1d(np.minimum(ends, len(firsts) - 1), alone - 1)]
    return separate(ordered[firsts - 1], ordered[firsts])
