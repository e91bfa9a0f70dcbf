"""All kernel sets go through a fit's operations together, and the first operation and buffer that differ are named."""

import numpy as np
import pytest

from gpuboost.engine import devices
from gpuboost.kernels import loading
from gpuboost.kernels.cpu.workspace import CpuWorkspace
from gpuboost.kernels.lockstep import DisagreementError, Lockstep, describe_difference
from tests.cases import CASES, changed_kernel


def fit_in_lockstep(case, monkeypatch):
    case.apply_limits(monkeypatch)
    followers = [loading.numba_kernels(2), loading.cupy_kernels(0), loading.cuda_kernels(0, 2)]
    monkeypatch.setattr(devices, "training_kernels", lambda *_: Lockstep(followers))
    return case.fit()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_operation_writes_the_same(case, monkeypatch):
    expected = case.fit().fingerprint_
    assert fit_in_lockstep(case, monkeypatch).fingerprint_ == expected


MISTAKES = {
    "bin": ("packs", "patch[lane][across]);", "-patch[lane][across]);", "bins"),
    "draw_samples": ("sampling", "hash >= draw_limits[count]", "hash >= draw_limits[count] / 2", "draws"),
    "compute_gradients": ("gradients", "make_float2(gradient,", "make_float2(-gradient,", "gradients"),
    "build_histograms": ("histogram", "SHARED_PLANE_CELLS, 1u)", "SHARED_PLANE_CELLS, 2u)", "histogram of node 0"),
    "search_splits": (
        "search",
        "best.missing_left = missing_goes_left(",
        "best.missing_left = !missing_goes_left(",
        "candidates.missing_left",
    ),
    "update_scores": ("descent", "return score + tree", "return score - tree", "scores"),
}


@pytest.mark.parametrize("operation", MISTAKES)
def test_mistake_in_a_cuda_kernel_is_traced_to_its_operation(operation, monkeypatch):
    file, old, new, buffer = MISTAKES[operation]
    case = CASES["refitted and constrained" if operation == "draw_samples" else "more nodes than threads"]
    with changed_kernel(file, old, new), pytest.raises(DisagreementError, match="cuda kernels on cuda:0") as caught:
        fit_in_lockstep(case, monkeypatch)
    assert (caught.value.operation, caught.value.buffer) == (operation, buffer)


def spoil_scale(workspace):
    workspace.tree_state["gradient_scale"] *= 2


def spoil_rows(workspace):
    workspace.order[0, 0] = 1


def spoil_value(workspace):
    workspace.nodes["value"][0, 1] += 1


def spoil_loop_state(workspace):
    workspace.loop_state["new_round"] ^= 1


@pytest.mark.parametrize(
    ("operation", "spoil", "buffer"),
    [
        ("plant_roots", spoil_scale, "tree_state.gradient_scale"),
        ("route_rows", spoil_rows, "rows of node 0"),
        ("choose_splits", spoil_value, "nodes.value"),
        ("refit_leaves", spoil_value, "nodes.value"),
        ("close_trees", spoil_loop_state, "loop_state.new_round"),
    ],
)
def test_spoilt_buffer_of_the_numba_kernels_is_named(operation, spoil, buffer, monkeypatch):
    original = getattr(CpuWorkspace, operation)
    monkeypatch.setattr(CpuWorkspace, operation, lambda workspace: (original(workspace), spoil(workspace)))
    with pytest.raises(DisagreementError, match=f"numba kernels on cpu .* after `{operation}`, in `{buffer}`"):
        fit_in_lockstep(CASES["best first"], monkeypatch)


def test_differences_are_of_bits():
    values = np.array([[1.0, 0.0], [np.nan, 2.0]])
    assert describe_difference(values, values.copy()) is None
    assert describe_difference(values, values * [1, -1]) == "entry [0, 1] is -0.0, not 0.0 (2 of 4 entries differ)"
    assert "entry [1, 0] is 0.0, not nan" in describe_difference(values, np.nan_to_num(values))
    assert "shape" in describe_difference(values, values[0])
