"""The arithmetic underneath: exp and log against NumPy's, the rules of tracing, the sums' bounds, and the shuffle."""

import math
from fractions import Fraction

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuboost.exact.functions import exp, log, log1p
from gpuboost.exact.hashing import combine, shuffle, unshuffle
from gpuboost.exact.interpreter import run
from gpuboost.exact.program import trace
from gpuboost.exact.sums import bucket_totals, choose_shift, fixed_point_sum
from gpuboost.exact.values import variable
from gpuboost.kernels.arrays import flush, narrow_thresholds, to_host
from gpuboost.kernels.cpu import gradients
from gpuboost.kernels.portable.scatter import count_exponents, sum_by_key, sum_in_buckets

FINITE_FLOAT32 = st.floats(width=32, allow_nan=False, allow_infinity=False)
# The buckets treat the very smallest and largest magnitudes specially, so these stay clear of both.
BUCKET_TERMS = st.floats(2.0**-100, 2.0**100, width=32) | st.floats(-(2.0**100), -(2.0**-100), width=32)
# The second range dwells on float32's subnormals, which a GPU flushes to zero.
THRESHOLDS = st.floats(allow_nan=False) | st.floats(-1e-37, 1e-37)


@pytest.mark.parametrize(("dtype", "largest_argument"), [("float32", 80), ("float64", 700)])
def test_exp_and_log_are_within_four_roundings(dtype, largest_argument):
    whole_range = np.linspace(-largest_argument, largest_argument, 20001)
    near_zero = np.linspace(-1, 1, 20001)
    x = np.concatenate([whole_range, near_zero]).astype(dtype)
    cases = [(exp, np.exp, x), (log, np.log, np.exp(x)), (log1p, np.log1p, np.exp(-abs(x)))]
    for formula, reference, arguments in cases:
        program = trace([formula(variable("x", dtype))])
        (result,) = run(program, {"x": arguments})
        expected = reference(arguments.astype(np.longdouble))
        assert result.dtype == dtype
        np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(dtype).eps)


def test_tracing_refuses_what_would_differ_between_devices():
    narrow = variable("a", "float32")
    wide = variable("b", "float64")
    with pytest.raises(TypeError, match="mixes float64 and float32"):
        narrow + wide
    with pytest.raises(TypeError, match="where"):
        max(narrow, 0)


def test_equal_parts_are_traced_once():
    x = variable("x", "float32")
    once = trace([exp(x)])
    twice = trace([exp(x), exp(x)])
    assert len(twice.steps) == len(once.steps)


def quantise(values):
    """Float32 values as the whole numbers that a tree would sum."""
    shift = choose_shift(count_exponents(values))
    return np.rint(values.astype(np.float64) * 2.0**shift)


@given(values=st.lists(FINITE_FLOAT32, min_size=1, max_size=50), n_copies=st.integers(1, 10**7))
def test_no_sum_of_quantised_values_reaches_2_to_the_53(values, n_copies):
    """Multiplying the counts stands for millions of rows. Numba's own search must find the same shift."""
    counts = count_exponents(np.array(values, np.float32)) * n_copies
    shift = choose_shift(counts)
    quantised = [round(Fraction(value) * Fraction(2) ** shift) for value in values]
    assert sum(map(abs, quantised)) * n_copies < 2**53
    assert gradients.choose_shift(counts, counts.sum()) == shift


def test_ordinary_rows_keep_their_bits():
    """A scale taken from the maximum would round them to almost nothing beside one outlier."""
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    assert np.abs(quantise(values)).mean() >= 2**21
    values[0] = 1e10
    assert np.abs(quantise(values)[1:]).mean() >= 2**17


@given(terms=st.lists(BUCKET_TERMS, min_size=1))
def test_buckets_hold_the_exact_sum(terms):
    buckets = sum_in_buckets(np.array(terms, np.float32))
    assert bucket_totals(buckets[None]).tolist() == [math.fsum(terms)]


def test_fixed_point_sum_ignores_order():
    values = np.random.default_rng(0).lognormal(0, 3, 5000)
    assert fixed_point_sum(values) == fixed_point_sum(np.sort(values))
    assert float(fixed_point_sum(values)) == pytest.approx(math.fsum(values), rel=1e-15)


def test_sums_by_key_from_the_standard_alone():
    """NumPy and CuPy have their own paths, so only another library reaches this one."""
    rng = np.random.default_rng(0)
    n_keys = 60
    keys = rng.integers(0, 50, 999)  # The last ten keys stay empty.
    values = rng.integers(-(2**40), 2**40, 999).astype(float)
    counts, sums = sum_by_key(array_api_strict.asarray(keys), [None, array_api_strict.asarray(values)], n_keys)
    assert to_host(counts).tolist() == [(keys == key).sum() for key in range(n_keys)]
    assert to_host(sums).tolist() == [values[keys == key].sum() for key in range(n_keys)]


@given(threshold=THRESHOLDS, value=st.floats(width=32, allow_nan=False))
@np.errstate(over="ignore")
def test_narrow_threshold_splits_as_the_wide_one(threshold, value):
    """It must, both on a CPU and on a GPU, which flushes float32 subnormals before it compares them."""
    narrow = narrow_thresholds(np.array([threshold]), "float32")
    just_above = np.nextafter(narrow, np.float32(np.inf))
    others = np.float32([value, 0, 1e-40, -1e-40])
    values = np.concatenate([narrow, just_above, others])
    goes_left = flush(values).astype(np.float64) <= threshold
    goes_left_on_cpu = values <= narrow
    goes_left_on_gpu = flush(values) <= flush(narrow)
    assert (goes_left_on_cpu == goes_left).all()
    assert (goes_left_on_gpu == goes_left).all()


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_shuffle_is_a_fair_permutation(size):
    """Over many keys, each item and each pair of neighbours is picked as often as chance would have it."""
    keys = combine(1, np.arange(4000))
    permutations = shuffle(keys[:, None], np.arange(size), size)
    assert (np.sort(permutations, axis=1) == np.arange(size)).all()
    assert (unshuffle(keys[:, None], permutations, size) == np.arange(size)).all()

    n_picked = (size + 1) // 2
    is_picked = permutations < n_picked
    np.testing.assert_allclose(is_picked.mean(axis=0), n_picked / size, atol=0.035)
    if size > 2:
        are_both_picked = is_picked[:, 1:] & is_picked[:, :-1]
        chance_of_both = n_picked * (n_picked - 1) / size / (size - 1)
        np.testing.assert_allclose(are_both_picked.mean(axis=0), chance_of_both, atol=0.035)
