"""Where the bin edges fall. Every test also checks that NumPy, Numba and CUDA find the same ones."""

import numpy as np
import pytest

from gpuboost.data import binning
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix
from gpuboost.data.targets import Targets
from gpuboost.kernels import loading


def edges_of(*columns, max_bins=255, dtype=np.float64):
    """The edges of each of these numeric columns, without their padding."""
    X = np.column_stack(columns).astype(dtype)
    dataset = Dataset.of_matrix(ArrayMatrix(X), Targets(np.zeros(len(X)), weight=None))
    label_counts = np.zeros(len(columns), int)

    results = []
    for kernels in (loading.numpy_kernels(), loading.numba_kernels(2), loading.cuda_kernels(0, 2)):
        with kernels.scope():
            results.append(binning.find_edges(dataset, label_counts, kernels, max_bins, seed=0).edges)
    portable_edges = results[0]
    for edges in results[1:]:
        assert edges.tobytes() == portable_edges.tobytes()
    return [edges[edges < np.inf] for edges in portable_edges]


def test_few_values_get_a_bin_each_cut_at_midpoints():
    (edges,) = edges_of([4, 1, np.nan, 2, 2, -0.0, 0.0])
    assert edges.tolist() == [0.5, 1.5, 3]


def test_lower_value_serves_where_the_midpoint_does_not_separate():
    """No float lies between two neighbouring floats, and the midpoint with an infinity is that infinity."""
    after_one = np.nextafter(1, 2)
    second_after_one = np.nextafter(after_one, 2)
    (edges,) = edges_of([-np.inf, 1, after_one, second_after_one, np.inf])
    assert edges.tolist() == [-np.inf, 1, after_one, second_after_one]


def test_midpoint_of_huge_values_does_not_overflow():
    huge = 2.0**1023
    (edges,) = edges_of([huge, 1.5 * huge])
    assert edges.tolist() == [1.25 * huge]


def test_values_outside_the_sample_still_get_their_bins(monkeypatch):
    """Both columns are constant in their first rows, and one has values that a small sample would miss."""
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 500)
    with_rare_values = np.zeros(20_000)
    with_rare_values[7777] = 1
    with_rare_values[-1] = 2
    with_many_late_values = np.concatenate([np.zeros(5000), np.arange(15_000)])

    rare_edges, late_edges = edges_of(with_rare_values, with_many_late_values, dtype=np.float32)
    assert rare_edges.tolist() == [0.5, 1.5]
    assert 200 < len(late_edges) < 255


@pytest.mark.parametrize("max_bins", [2, 16, 255])
def test_many_values_get_bins_of_equal_size(max_bins):
    values = np.random.default_rng(0).lognormal(size=5100)
    missing_values = np.full(900, np.nan)
    (edges,) = edges_of(np.concatenate([values, missing_values]), max_bins=max_bins)
    bin_sizes = np.bincount(np.searchsorted(edges, values))
    assert len(bin_sizes) == max_bins
    assert bin_sizes.max() - bin_sizes.min() <= 1


def test_common_value_stands_alone_and_wastes_no_bins():
    rng = np.random.default_rng(0)
    is_zero = rng.random(20_000) < 0.9
    column = np.where(is_zero, 0, rng.normal(size=20_000))
    (edges,) = edges_of(column)
    assert 250 <= len(edges) < 255

    bins = np.searchsorted(edges, column)
    bin_of_zero = np.searchsorted(edges, 0)
    assert set(column[bins == bin_of_zero]) == {0}


def test_empty_and_constant_columns_have_no_edges():
    empty_edges, constant_edges = edges_of(np.full(9, np.nan), np.ones(9))
    assert len(empty_edges) == 0
    assert len(constant_edges) == 0
