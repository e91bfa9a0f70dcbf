"""A GPU's recorded cycle does in fewer launches what its operations do one by one, which is how lockstep sees them."""

from collections import Counter

import pytest

from benchmarks.counts.launches import record_cycle
from gpuboost.engine.grower import run_cycle
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue
from tests.cases import CASES, Case

pytestmark = pytest.mark.usefixtures("no_self_check")

LASTING_BUFFERS = ("scores", "derivatives", "exponent_counts", "tree_states", "routes")
COMPARED_CASES = {name: CASES[name] for name in ("best first", "classes in two turns", "sparse features", "ranking")}
COMPARED_CASES["sampled, with validation rows"] = Case(parameters={"subsample": 0.7}, has_weights_and_validation=True)


def run_operations_apart(queue, n_waves):
    run_cycle(queue.workspace, n_waves, opens_next_round=False)
    queue.open_round()


def fit_with_cycle(case, cycle):
    """The model's fingerprint, and the bytes that the fit leaves in its buffers."""
    workspaces = []
    with pytest.MonkeyPatch.context() as patch:
        case.apply_limits(patch)
        patch.setattr(
            CudaRoundQueue, "run_cycle", lambda queue, n: (workspaces.append(queue.workspace), cycle(queue, n))
        )
        left = {"fingerprint": case.fit(device="cuda").fingerprint_}
    (workspace,) = workspaces
    for name in LASTING_BUFFERS:
        buffer = workspace.values[name]
        left[name] = getattr(buffer, "memory", buffer).get().tobytes()
    return left


@pytest.mark.parametrize("case", COMPARED_CASES.values(), ids=COMPARED_CASES)
def test_cycle_leaves_what_its_operations_leave(case):
    expected = fit_with_cycle(case, run_operations_apart)
    found = fit_with_cycle(case, CudaRoundQueue.run_cycle)
    assert [name for name in expected if found[name] != expected[name]] == []


def test_a_round_takes_four_launches_a_level_and_one_more():
    launches = Counter(launch.kernel for launch in record_cycle("small"))
    of_waves = dict.fromkeys(["route_rows", "build_histograms", "search_splits", "choose_splits"], 3)
    assert launches == of_waves | {"compute_gradients": 1}
