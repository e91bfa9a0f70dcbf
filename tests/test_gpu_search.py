"""The CUDA search fills the card with few candidates, and its bounds in float32 never pass over a winner."""

import cupy
import numpy as np
import pytest
from scipy import sparse

from benchmarks.counts.launches import count_root_blocks
from benchmarks.workloads import WORKLOADS
from gpuboost.engine.plan import LARGEST_PENALTY
from gpuboost.kernels.cuda import launch
from gpuboost.kernels.cuda.source import OPTIONS, assemble
from tests.cases import Case, changed_kernel
from tests.support import make_data, regressor

pytestmark = pytest.mark.usefixtures("no_self_check")

N_SPLITS = 200_000
N_TIED_TABLES = 12
ONE_SEARCHING_WARP = Case(shapes={"processors": 1, "search_blocks": 1})  # All features then meet the same bounds.

BOUND_AND_SCORE = """
extern "C" __global__ void bound_and_score(const i64* sums, const double* units, const double* l2, double* results) {
  const i64 split = thread_in_grid();
  const Sums left = {1, sums[4 * split], sums[4 * split + 1]};
  const Sums total = left + Sums{1, sums[4 * split + 2], sums[4 * split + 3]};
  const SplitRules rules = {units[split], l2[split], /* min_hessian */ 1, /* min_samples_leaf */ 1};
  const ScoreBounds bounds = bound_score(left, total, rules, share_hessians(total, rules));
  results[3 * split] = bounds.lower;
  results[3 * split + 1] = split_score<false>(left, total, rules, 0, false);
  results[3 * split + 2] = bounds.upper;
}"""


def make_hard_splits():
    """Sums as [split, left and right, gradient and hessian], with units and L2, over all the range that a fit allows.

    In half of the splits the children's steps are nearly equal, so that most of the score's digits cancel.
    """
    random = np.random.default_rng(0)
    hessians = np.floor(2 ** random.uniform(0, 52, (N_SPLITS, 2)))
    gradients = np.floor(2 ** random.uniform(-1, 52, (N_SPLITS, 2))) * random.choice([-1, 1], (N_SPLITS, 2))
    units = 2.0 ** random.integers(-120, 120, N_SPLITS)
    l2_in_units = random.choice([0, 1, 1, 1e150], N_SPLITS) * 2 ** random.uniform(-60, 60, N_SPLITS)
    l2 = np.minimum(l2_in_units * units, LARGEST_PENALTY)

    with_l2 = hessians + (l2 / units)[:, None]
    shares = with_l2 / with_l2.sum(axis=1, keepdims=True)
    offsets = 2 ** random.uniform(-40, -10, (N_SPLITS, 2))
    balanced = np.rint(gradients[:, :1] * shares * (1 - offsets))
    gradients[::2] = balanced[::2]
    return np.stack([gradients, hessians], axis=2).astype(np.int64), units, l2


def test_bounds_enclose_the_score_and_are_close_unless_it_cancels():
    variant = {"CHANNELS": 3, "CONSTRAINED": False}
    helpers = assemble("search", variant).partition('#line 1 "search.cu"')[0]
    kernel = cupy.RawKernel(helpers + BOUND_AND_SCORE, "bound_and_score", options=OPTIONS)
    sums, units, l2 = make_hard_splits()
    results = cupy.empty((N_SPLITS, 3))
    kernel((N_SPLITS // 64,), (64,), (cupy.asarray(sums), cupy.asarray(units), cupy.asarray(l2), results))
    lower, score, upper = results.get().T

    limits = np.finfo(np.float32)
    assert ((lower <= score) | ((lower == np.inf) & (score > limits.max))).all()
    assert ((score <= upper) | (score < limits.smallest_normal)).all()
    has_opposite_signs = np.sign(sums[:, 0, 0]) * np.sign(sums[:, 1, 0]) < 0
    is_plain = has_opposite_signs & (score < limits.max / 2)
    assert is_plain.sum() > N_SPLITS / 10
    assert (upper[is_plain] < lower[is_plain] * (1 + 2.0**-16)).all()


@pytest.mark.parametrize("max_bins", [8, 255])
@pytest.mark.parametrize("nudge", [0.0, 2.0**-21, -(2.0**-21), 2.0**-18])
def test_near_ties_go_as_on_the_cpu(nudge, max_bins):
    """The target is symmetric but for one row, so each threshold nearly ties with its mirror image in two columns."""
    values = np.arange(200.0)
    y = np.abs(values - values.mean()) // 25
    y[0] += nudge
    X = np.column_stack([values, -values, values])
    model = regressor(n_estimators=1, max_depth=3, max_bins=max_bins)
    expected = model.fit(X, y).fingerprint_
    assert model.set_params(device="cuda").fit(X, y).fingerprint_ == expected


def make_tied_table(seed, is_wide):
    """Each column parts off a group of another size, and all those splits score alike but for the target's rounding.

    The target adds up to zero, so a group of n among N rows scores in proportion to its sum squared over n (N - n).
    """
    random = np.random.default_rng(seed)
    n_rows, n_columns = 250, 40 if seed % 2 else 6  # With 40, a lane meets more than one narrow feature.
    sizes = random.integers(1, n_rows // n_columns, n_columns)
    group_of_row = np.repeat(np.arange(n_columns + 1), [*sizes, n_rows - sizes.sum()])
    is_in_rest = group_of_row == n_columns
    y = random.uniform(1, 2) * np.append(np.sqrt((n_rows - sizes) / sizes), 0)[group_of_row]
    y[is_in_rest] = -y.sum() / is_in_rest.sum()
    X = (group_of_row[:, None] == np.arange(n_columns)).astype(float)
    if is_wide:  # Some of the rest, whose targets are negative, lie next to the group. No other threshold comes near.
        X += (np.arange(n_rows) * 97 % n_rows)[:, None] / (2 * n_rows)
        X[is_in_rest & (np.arange(n_rows) % 8 == 0)] = 0.75
    return X, y


def count_other_winners(is_wide):
    """In how many tied tables a GPU takes another split than the CPU."""
    model = regressor(n_estimators=1, max_depth=1, min_samples_leaf=1, l2_regularization=0.0)
    n_different = 0
    for seed in range(N_TIED_TABLES):
        X, y = make_tied_table(seed, is_wide)
        on_cpu, on_gpu = (model.set_params(device=device).fit(X, y).fingerprint_ for device in ("cpu", "cuda"))
        n_different += on_cpu != on_gpu
    return n_different


@pytest.mark.parametrize("is_wide", [False, True])
def test_ties_that_float32_cannot_part_go_as_on_the_cpu(is_wide, monkeypatch):
    ONE_SEARCHING_WARP.apply_limits(monkeypatch)
    assert count_other_winners(is_wide) == 0


def test_those_ties_need_the_margin(monkeypatch):
    ONE_SEARCHING_WARP.apply_limits(monkeypatch)
    with changed_kernel("score_bounds", "SCORE_MARGIN = 0x1p-19f", "SCORE_MARGIN = 0"):
        assert count_other_winners(is_wide=True) > 0


def first_search(X, y, monkeypatch, **parameters):
    """Fit a stump, and return the grid and the arguments of the first search."""
    searches = []
    real_launch = launch.Kernel.launch

    def noting_launch(kernel, grid, threads, values, *more):
        if kernel.name == "search_splits":
            searches.append((grid, values))
        real_launch(kernel, grid, threads, values, *more)

    monkeypatch.setattr(launch.Kernel, "launch", noting_launch)
    regressor(device="cuda", n_estimators=1, max_depth=1, **parameters).fit(X, y)
    return searches[0]


def test_a_root_gives_each_column_a_block():
    """Some of that workload's columns are flags and small integers."""
    assert count_root_blocks("small") == WORKLOADS["small"].features


def test_one_hot_columns_cost_their_entries(machine, monkeypatch):
    """As dense cells this table would take 400 MB, and with 256 bins a column each histogram 80."""
    n_rows, n_columns, entries_per_row = 5000, 20_000, 8
    columns = np.arange(n_rows * entries_per_row) % n_columns
    X = sparse.csr_array((np.ones(len(columns), np.float32), columns, entries_per_row * np.arange(n_rows + 1)))
    Case(shapes={"processors": 2, "search_blocks": 16}).apply_limits(monkeypatch)
    _, values = first_search(X, make_data(n_rows)[1], monkeypatch, min_samples_leaf=2)
    assert values["pool"].shape[-1] == pytest.approx(n_columns, abs=4)
    assert values["sizes"]["slot_candidates"] == 2 * 16
    assert machine.counters["bytes_to_device"] < 8 * X.nnz + 100 * (n_rows + n_columns)
