"""The CUDA search fills the card with few candidates, and its bounds in float32 never pass over a winner."""

import cupy
import numpy as np
import pytest
from scipy import sparse

from gpuboost.engine.plan import LARGEST_PENALTY
from gpuboost.kernels.cuda import launch
from gpuboost.kernels.cuda.source import OPTIONS, assemble
from tests.cases import Case
from tests.support import make_data, regressor

pytestmark = pytest.mark.usefixtures("no_self_check")

H100_PROCESSORS = 132
N_SPLITS = 200_000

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


def test_a_root_gives_each_wide_feature_a_block(monkeypatch):
    Case(shapes={"processors": H100_PROCESSORS}).apply_limits(monkeypatch)
    (n_blocks, _), values = first_search(*make_data(300, 20), monkeypatch)
    assert values["candidates_per_node"].get().tolist() == [20]
    assert n_blocks >= 20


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
