"""Choosing each feature's bins from the training rows.

A value goes left of an edge if it is at most the edge, so its bin is the number of edges below it. There are three
sorts of feature:

- A categorical one gets a bin for each code.
- A numeric one with at most `max_bins` distinct values, over all rows, gets a bin for each. `distinct.py` finds them.
- Any other gets weighted quantiles of a sample of the rows, from `sampled_edges.py`.

One pass over the data finds the distinct values and draws the samples. Neither depends on how the rows are divided into
matrices or among workers, or on whether they are sparse, so the edges do not. `common_bins.py` then finds the bin that
has most of each feature's rows.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.common_bins import COUNTED_ROWS, layout_with_common_bins
from gpuboost.data.dataset import Dataset
from gpuboost.data.distinct import DistinctValues
from gpuboost.data.quantiles import edges_between
from gpuboost.data.row_sample import RowSample, draw_by_weight, draw_evenly
from gpuboost.data.sampled_edges import edges_from_sample
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.ragged import Ragged, places_in_lists, starts_of

N_TYPICAL_VALUES = 48


def find_edges(
    dataset: Dataset, label_counts: HostArray, kernels: Kernels, max_bins: int, seed: int
) -> tuple[BinLayout, Ragged]:
    """Choose the bins of all features, and some typical values of each for grids and plots. All workers get the same.

    `label_counts`, as [feature], has the number of labels of each categorical feature, and 0 for the others.
    """
    is_categorical = label_counts > 0
    distinct = DistinctValues(~is_categorical, max_bins)
    quantile_sample = RowSample(draw_by_weight(dataset, seed), dataset)
    counted_sample = RowSample(draw_evenly(dataset, COUNTED_ROWS, seed), dataset)
    for span, matrix in dataset.matrices_with_rows():
        distinct.add(matrix, kernels)
        quantile_sample.add(span, matrix)
        counted_sample.add(span, matrix)
    few_values, have_many_values, are_mostly_absent = distinct.finish(dataset.communicator)

    sampled_features = np.flatnonzero(have_many_values)
    sampled = edges_from_sample(quantile_sample, sampled_features, kernels, max_bins)
    edges = edges_between_values(few_values)
    edges = replace_lists(edges, sampled_features, sampled.edges)
    edges = replace_lists(edges, np.flatnonzero(is_categorical), edges_between_codes(label_counts[is_categorical]))

    layout = layout_with_common_bins(edges, is_categorical, counted_sample, are_mostly_absent, kernels)
    typical_values = replace_lists(thin_out(few_values), sampled_features, thin_out(sampled.quantiles))
    return layout, typical_values


def edges_between_values(values: Ragged) -> Ragged:
    """An edge between each two neighbours of each rising list."""
    is_followed = np.ones(len(values.values), bool)
    is_followed[values.starts[1:][values.lengths > 0] - 1] = False
    lower = values.where(is_followed)
    upper_values = values.values[1:][is_followed[:-1]]
    return Ragged(edges_between(lower.values, upper_values), lower.starts)


def edges_between_codes(label_counts: HostArray) -> Ragged:
    n_edges = label_counts - 1
    return Ragged(places_in_lists(n_edges) + 0.5, starts_of(n_edges))


def thin_out(candidates: Ragged) -> Ragged:
    """The finite values of each rising list, or N_TYPICAL_VALUES evenly spaced ones from the first to the last."""
    finite = candidates.where(np.isfinite(candidates.values))
    n_chosen = np.minimum(finite.lengths, N_TYPICAL_VALUES)
    last_places = np.repeat(finite.lengths - 1, n_chosen)
    n_steps = np.repeat(np.maximum(n_chosen - 1, 1), n_chosen)
    places = places_in_lists(n_chosen) * last_places // n_steps
    return Ragged(finite.values[np.repeat(finite.starts[:-1], n_chosen) + places], starts_of(n_chosen))


def replace_lists(by_feature: Ragged, features: HostArray, lists: Ragged) -> Ragged:
    """Give these features those lists."""
    if len(features) == 0:
        return by_feature
    sources = np.arange(len(by_feature))
    sources[features] = len(by_feature) + np.arange(len(features))
    return Ragged.join([by_feature, lists]).take(sources)
