"""The arithmetic underneath: accuracy against the standard library, and the sums' bounds."""

import math
from fractions import Fraction

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuboost.exact.expression import run, trace, variable
from gpuboost.exact.functions import exp, log, log1p
from gpuboost.exact.hashing import combine, shuffle
from gpuboost.exact.sums import bucket_total, choose_shift, fixed_point_sum
from gpuboost.kernels.arrays import flush, narrow_thresholds, to_host
from gpuboost.kernels.cpu import gradients
from gpuboost.kernels.portable.scatter import count_exponents, sum_by_key, sum_in_buckets


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 80), ("float64", 700)])
def test_exp_and_log_are_within_four_roundings(dtype, reach):
    x = np.r_[np.linspace(-reach, reach, 20001), np.linspace(-1, 1, 20001)].astype(dtype)
    for ours, theirs, values in [(exp, np.exp, x), (log, np.log, np.exp(x)), (log1p, np.log1p, np.exp(-abs(x)))]:
        (result,) = run(trace([ours(variable("x", dtype))]), {"x": values})
        assert result.dtype == dtype
        np.testing.assert_allclose(result, theirs(values.astype(np.longdouble)), rtol=4 * np.finfo(dtype).eps)


def test_tracing_refuses_what_would_differ_between_devices():
    narrow, wide = variable("a", "float32"), variable("b", "float64")
    with pytest.raises(TypeError, match="mixes float64 and float32"):
        narrow + wide
    with pytest.raises(TypeError, match="where"):
        max(narrow, 0)


def test_equal_parts_are_traced_once():
    x = variable("x", "float32")
    assert len(trace([exp(x), exp(x)]).steps) == len(trace([exp(x)]).steps)


def quantise(values):
    return np.rint(values.astype(np.float64) * 2.0 ** choose_shift(count_exponents(values)))


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=50), st.integers(1, 10**7)
)
def test_no_sum_of_quantised_values_reaches_2_to_the_53(values, copies):
    values = np.array(values, np.float32)
    counts = count_exponents(values) * copies
    shift = choose_shift(counts)
    assert sum(abs(round(Fraction(float(value)) * Fraction(2) ** shift)) for value in values) * copies < 2**53
    assert gradients.choose_shift(counts, counts.sum()) == shift


def test_ordinary_rows_keep_their_bits():
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    assert np.abs(quantise(values)).mean() >= 2**21
    values[0] = 1e10
    assert np.abs(quantise(values)[1:]).mean() >= 2**17


@given(st.lists(st.floats(2.0**-100, 2.0**100, width=32) | st.floats(-(2.0**100), -(2.0**-100), width=32), min_size=1))
def test_buckets_hold_the_exact_sum(terms):
    assert bucket_total(sum_in_buckets(np.array(terms, np.float32))) == math.fsum(terms)


def test_fixed_point_sum_ignores_order():
    values = np.random.default_rng(0).lognormal(0, 3, 5000)
    assert fixed_point_sum(values) == fixed_point_sum(np.sort(values))
    assert float(fixed_point_sum(values)) == pytest.approx(math.fsum(values), rel=1e-15)


def test_sums_by_key_from_the_standard_alone():
    rng = np.random.default_rng(0)
    keys, values = rng.integers(0, 50, 999), rng.integers(-(2**40), 2**40, 999).astype(float)
    counts, sums = sum_by_key(array_api_strict.asarray(keys), [None, array_api_strict.asarray(values)], 60)
    assert to_host(counts).tolist() == [(keys == key).sum() for key in range(60)]
    assert to_host(sums).tolist() == [values[keys == key].sum() for key in range(60)]


@given(st.floats(allow_nan=False) | st.floats(-1e-37, 1e-37), st.floats(width=32, allow_nan=False))
@np.errstate(over="ignore")
def test_narrow_threshold_splits_as_the_wide_one(threshold, value):
    narrow = narrow_thresholds(np.array([threshold]), "float32")
    values = np.r_[np.float32(value), narrow, np.nextafter(narrow, np.float32(np.inf)), np.float32([0, 1e-40, -1e-40])]
    expected = flush(values).astype(np.float64) <= threshold
    assert ((values <= narrow) == expected).all()
    assert ((flush(values) <= flush(narrow)) == expected).all()


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_shuffle_is_a_fair_permutation(size):
    places = shuffle(combine(1, np.arange(4000))[:, None], np.arange(size), size)
    assert (np.sort(places, axis=1) == np.arange(size)).all()
    k = (size + 1) // 2
    picked = places < k
    np.testing.assert_allclose(picked.mean(axis=0), k / size, atol=0.035)
    if size > 2:
        np.testing.assert_allclose(
            (picked[:, 1:] & picked[:, :-1]).mean(axis=0), k * (k - 1) / size / (size - 1), atol=0.035
        )
