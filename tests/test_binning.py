"""Where the bin edges fall. Every test also checks that NumPy, Numba and CUDA find the same ones."""

import numpy as np
import pytest

from gpuboost.data import binning, plain_quantiles, quantiles
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix
from gpuboost.data.targets import Targets
from gpuboost.kernels import loading
from tests.support import regressor


def edges_of(*columns, max_bins=255, dtype=np.float64, weight=None):
    """The edges of each of these numeric columns, without their padding."""
    X = np.column_stack(columns).astype(dtype)
    dataset = Dataset.of_matrix(ArrayMatrix(X), Targets(np.zeros(len(X)), weight))
    label_counts = np.zeros(len(columns), int)

    results = []
    for kernels in (loading.numpy_kernels(), loading.numba_kernels(2), loading.cuda_kernels(0, 2)):
        with kernels.scope():
            results.append(
                binning.find_edges(dataset, label_counts, kernels, max_bins, seed=0)[0].edges.padded(256, np.inf)
            )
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


@pytest.mark.parametrize(
    "load_kernels", [loading.numpy_kernels, lambda: loading.cuda_kernels(0, 1)], ids=["cpu", "cuda"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("needs_guards", [False, True])
def test_plain_columns_take_a_short_cut_to_the_same_edges(load_kernels, dtype, needs_guards):
    steps = np.arange(1.0, 601)
    plain = [steps, steps - 300.5, np.ceil(steps / 3), np.where(steps > 100, np.nan, steps)]
    with_flaws = [
        steps - 300,  # a zero
        steps - 2.5,  # a few negative values
        np.maximum(steps, 4),  # a heavy value
        np.where(steps == 1, -99, steps - 999.5),  # a wide gap below the highest value
        np.where(steps == 1, 1, steps + 99),  # and above the lowest
        np.where(steps > 60, np.nan, np.ceil(steps / 2)),  # values with more than half a bin
        np.full(600, np.nan),
    ]
    X = np.column_stack(plain + with_flaws).astype(dtype)
    kernels = load_kernels()
    with kernels.scope():
        columns = kernels.sort_columns(X, np.arange(X.shape[1]))
        found = plain_quantiles.plain_edges(columns, kernels, 16, needs_guards)

    assert list(found) == list(range(len(plain)))
    for column, edges in found.items():
        present = X[~np.isnan(X[:, column]), column]
        expected = quantiles.edges_of_rows(present, 16, needs_guards)
        assert [each.tolist() for each in edges] == [each.tolist() for each in expected]


# Weights


def varied_columns(n_rows):
    """Columns without ties, with a few, with many, with sentinels, and with missing values."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=n_rows)
    chance = rng.random(n_rows)
    return [
        normal,
        normal.round(4),
        normal.round(2),
        np.where(chance < 0.8, 0, normal),
        np.where(chance < 0.002, -9999, rng.standard_cauchy(n_rows)),
        np.where(chance < 0.1, np.nan, normal),
        np.full(n_rows, np.nan),
    ]


@pytest.mark.parametrize("sample_rows", [1 << 17, 10_000, 2500], ids=["whole", "all copies", "sampled"])
@pytest.mark.parametrize("max_bins", [16, 255])
def test_weights_give_the_edges_of_copies(sample_rows, max_bins, monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", sample_rows)
    columns = varied_columns(3000)
    copies = np.where(columns[0] > 0.5, 3, 1)
    weighted = edges_of(*columns, weight=copies / 4, max_bins=max_bins)
    repeated = edges_of(*(np.repeat(column, copies) for column in columns), max_bins=max_bins)
    assert [edges.tolist() for edges in weighted] == [edges.tolist() for edges in repeated]


def test_doubling_every_row_changes_no_edge():
    columns = varied_columns(2100)
    doubled = edges_of(*(np.tile(column, 2) for column in columns))
    assert [edges.tolist() for edges in doubled] == [edges.tolist() for edges in edges_of(*columns)]


@pytest.mark.parametrize("sample_rows", [1 << 17, 4000], ids=["whole", "sampled"])
def test_bins_hold_equal_weight(sample_rows, monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", sample_rows)
    values = np.random.default_rng(0).random(8000)
    weight = np.exp(6 * values)
    (edges,) = edges_of(values, weight=weight, max_bins=16)
    weight_by_bin = np.bincount(np.searchsorted(edges, values), weight)
    shares = weight_by_bin[weight_by_bin > 0] / weight.sum()
    assert len(shares) >= 13
    np.testing.assert_allclose(shares, 1 / len(shares), rtol=0.15)


def test_few_very_heavy_rows_leave_bins_for_the_others(monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 2000)
    values = np.random.default_rng(0).random(5000)
    (edges,) = edges_of(values, weight=np.where(np.arange(5000) < 10, 1e9, 1.0))
    assert len(edges) > 230


# Sentinels


def is_alone(sentinel, column, edges):
    return set(column[np.searchsorted(edges, column) == np.searchsorted(edges, sentinel)]) == {sentinel}


def ordinary_values(kind, n_rows):
    rng = np.random.default_rng(0)
    return {
        "normal": rng.normal(size=n_rows),
        "lognormal": rng.lognormal(size=n_rows),
        "negative": -rng.lognormal(size=n_rows),
        "two clusters": rng.random(n_rows) + 100 * rng.integers(2, size=n_rows),
        "counts": rng.integers(1000, size=n_rows).astype(float),
        "incomes": rng.lognormal(10.8, 0.7, n_rows).round(-3),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "sentinels", "n_copies"),
    [
        ("lognormal", [-9999], 1),
        ("lognormal", [0], 1),
        ("lognormal", [-9999, -999, -1, 0, 999_999], 3),
        ("normal", [997, 998, 999, -np.inf, np.inf], 2),
        ("normal", [0, 1], 10),
        ("two clusters", [50], 1),
        ("two clusters", [40, 41], 3),
        ("counts", [-1, -2, 9999], 3),
        ("incomes", [999_999], 10),
    ],
    ids=str,
)
def test_rare_sentinels_get_a_bin_each(kind, sentinels, n_copies):
    column = np.concatenate([ordinary_values(kind, 10_000), np.repeat(sentinels, n_copies)])
    (edges,) = edges_of(column, dtype=np.float32)
    assert len(edges) < 255
    assert [sentinel for sentinel in sentinels if not is_alone(sentinel, column, edges)] == []


@pytest.mark.parametrize(
    ("kind", "sentinels"),
    [("lognormal", [-9999, 0, 999_999]), ("negative", [0, 9999]), ("two clusters", [50])],
    ids=str,
)
@pytest.mark.parametrize("n_missing", [0, 1000])
def test_sentinels_outside_the_sample_get_a_bin_each(kind, sentinels, n_missing, monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 2500)
    column = ordinary_values(kind, 10_000)
    column[len(column) - n_missing :] = np.nan
    unsampled_rows = np.setdiff1d(np.arange(len(column)), binning.sample_rows(len(column), seed=0))
    column[unsampled_rows[: len(sentinels)]] = sentinels
    (edges,) = edges_of(column)
    assert len(edges) < 255
    present = column[~np.isnan(column)]
    assert [sentinel for sentinel in sentinels if not is_alone(sentinel, present, edges)] == []


@pytest.mark.parametrize("sign", [1, -1])
def test_zero_is_parted_from_a_tiny_amount_that_the_sample_missed_too(sign, monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 2500)
    column = sign * np.linspace(10, 100, 10_000)
    unsampled_rows = np.setdiff1d(np.arange(len(column)), binning.sample_rows(len(column), seed=0))
    column[unsampled_rows[:2]] = [0, sign * 1e-3]
    (edges,) = edges_of(column)
    assert np.searchsorted(edges, 0) != np.searchsorted(edges, sign * 1e-3)


def test_values_beyond_the_guards_do_not_go_with_the_missing_ones(monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 1000)
    column = np.append(np.linspace(1, 2, 2000), np.full(1000, np.nan))
    model = regressor(n_estimators=1, learning_rate=1.0).fit(column[:, None], np.isnan(column))
    assert model.predict([[-9999], [1.5], [9999], [np.nan]]).round().tolist() == [0, 0, 0, 1]


def test_heavy_tails_take_few_bins():
    rng = np.random.default_rng(0)
    n_rows = 10_000
    columns = [rng.standard_cauchy(n_rows), rng.pareto(0.5, n_rows), rng.lognormal(0, 3, n_rows)]
    for column, edges in zip(columns, edges_of(*columns), strict=True):
        bin_sizes = np.bincount(np.searchsorted(edges, column))
        assert np.count_nonzero(bin_sizes >= n_rows // 255) >= 248
