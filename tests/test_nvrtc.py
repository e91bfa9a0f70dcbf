"""NVIDIA's compiler accepts every kernel, and makes exact and lean machine code of it. This needs no GPU."""

import re
from importlib.resources import files

import numpy as np
import pytest

from benchmarks.counts import machine_code
from benchmarks.counts.machine_code import HOPPER, compile_source
from gpuboost.engine.following import READINGS_PER_GROWTH, trace_reading
from gpuboost.engine.metric_names import CLASSIFICATION_METRICS, CLASSIFICATION_SPELLINGS, REGRESSION_METRICS
from gpuboost.engine.metrics import list_terms
from gpuboost.exact.functions import exp, log
from gpuboost.exact.program import trace
from gpuboost.kernels.cuda.source import HELPERS, assemble
from gpuboost.kernels.formulas import trace_formula
from gpuboost.kernels.records import BRANCH
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import Exponential, Logistic, Softmax
from gpuboost.losses.ranking import PAIR_PROGRAM
from gpuboost.losses.regression import NAMED_LOSSES, Quantile
from gpuboost.losses.survival import FORMULAS
from tests.test_losses import EveryOperation

TURING = 75

FUSABLE_OPERATION = r"\b(?:mul|add|sub)(?:\.ftz)?\.f(?:32|64)"  # Without a rounding mode, ptxas may fuse it later.
FUSED_OPERATION = r"\b(?:fma|mad)\.[\w.]*f(?:32|64)"
APPROXIMATION = r"\.approx|div\.full"
INEXACT = re.compile("|".join([FUSABLE_OPERATION, FUSED_OPERATION, APPROXIMATION]))
# Shared memory has no such atomics, so ptxas makes a loop of compare-and-swap of each. A generic one gets that too.
WIDE_SHARED_ATOMIC = re.compile(r"\b(?:atom|red)\.(?!global)(?:\w+\.)*(?!cas|exch)[a-z]+\.(?:[bsu]64|f32|f64)\b")
SHARED_SUM = """
extern "C" __global__ void add(unsigned long long* values) {
  __shared__ unsigned long long sums[32];
  values[threadIdx.x] = atomicAdd(&sums[values[threadIdx.x]], values[0]);
}"""

needs_disassembler = pytest.mark.skipif(machine_code.find_disassembler() is None, reason="nvdisasm is not installed")


def loss_variant(loss, metrics):
    """The variant of gradients.cu for a loss on weighted rows, with the terms of all these metrics."""
    terms = [term(loss, ROW) for term in list_terms(list(metrics.values()))]
    results = [*loss.row_derivatives(ROW), *terms]
    coupling = loss.coupling(ROW)
    is_coupled = coupling is not None
    if not is_coupled:
        coupling = log(exp(ROW.score)).astype("float32")  # The file needs some function of this name.
    return {
        "N_METRICS": len(terms),
        "WEIGHTED": True,
        "COUPLED": is_coupled,
        "evaluate": trace([result * ROW.weight for result in results]),
        "couple": trace([coupling]),
        "NodeId": np.dtype(np.uint16),
        "HAS_ENTRIES": True,
    }


SEARCHES = [{"CHANNELS": channels, "CONSTRAINED": constrained} for channels in (2, 3) for constrained in (0, 1)]
BRANCHES = [
    {"Feature": np.dtype(precision), "Branch": branch, "IS_SPARSE": is_sparse}
    for precision, branch in BRANCH.items()
    for is_sparse in (False, True)
]
REGRESSIONS = [loss_variant(loss(), REGRESSION_METRICS) for loss in (*NAMED_LOSSES.values(), EveryOperation)]
CLASSIFICATIONS = [
    loss_variant(loss, CLASSIFICATION_METRICS | CLASSIFICATION_SPELLINGS)
    for loss in (Logistic(), Exponential(), Softmax(5))
]
PRECISIONS = [{"Feature": np.dtype(precision)} for precision in BRANCH]
DESCENTS = [
    {"NodeId": np.dtype(node_id), "HAS_ENTRIES": has_entries}
    for node_id in (np.uint16, np.uint32)
    for has_entries in (False, True)
]
# For each file of kernels, the variants to compile.
VARIANTS = {
    "binning": PRECISIONS,
    "packs": PRECISIONS,
    "sparse_binning": PRECISIONS,
    "entries": [{}],
    "gather": [{}],
    "covers": [{}],
    "prediction": BRANCHES,
    "shap": [variant | {"MAX_DEPTH": 8} for variant in BRANCHES],
    "interactions": [variant | {"MAX_DEPTH": 8} for variant in BRANCHES],
    "sampling": [{}],
    "node_features": [{}],
    "tree_builder": [{}],
    "routing": DESCENTS,
    "histogram": [{"CHANNELS": channels, "SPAN": span} for channels in (2, 3) for span in (16, 32)],
    "entry_histogram": [{"CHANNELS": channels} for channels in (2, 3)],
    "search": SEARCHES,
    "subsets": SEARCHES,
    "refit": DESCENTS[:2],
    "averaging": DESCENTS[2:],
    "messages": [{}],
    "sorting": [{}],
    "pairs": [{"evaluate": PAIR_PROGRAM}],
    "areas": [{"exponential": trace_formula(exp)}],
    "precisions": [{}],
    "hazards": [FORMULAS],
    "following": [{"follow": trace_reading(Quantile(0.9)), "READINGS_PER_GROWTH": READINGS_PER_GROWTH}],
    "gradients": REGRESSIONS + CLASSIFICATIONS,
}


def test_every_file_is_listed():
    """A file that has no variant here, and is no helper of one that has, would escape the other tests."""
    found = {path.name for path in files("gpuboost.kernels.cuda").iterdir() if path.name.endswith(".cu")}
    compiled = set(VARIANTS)
    for file in VARIANTS:
        compiled.update(HELPERS[file])
    assert found == {f"{name}.cu" for name in compiled}


@pytest.mark.parametrize("architecture", [TURING, HOPPER])
@pytest.mark.parametrize("file", VARIANTS)
def test_compiles_unfused_and_without_spills(file, architecture):
    for variant in VARIANTS[file]:
        ptx, _, spilled_bytes = compile_source(assemble(file, variant), architecture)
        assert ".entry" in ptx
        assert INEXACT.findall(ptx) == []
        assert WIDE_SHARED_ATOMIC.findall(ptx) == []
        assert set(spilled_bytes) == {0}


def test_fusing_would_be_noticed():
    source = assemble("gradients", CLASSIFICATIONS[-1])
    assert INEXACT.search(compile_source(source, HOPPER, options=("--std=c++17",)).ptx)


@pytest.mark.parametrize("architecture", [86, 120])
def test_kernels_at_their_limit_of_registers_do_not_spill_on_other_cards(architecture):
    for file, variant in [("histogram", machine_code.HISTOGRAM), ("routing", machine_code.SPARSE_DESCENT)]:
        assert set(compile_source(assemble(file, variant), architecture).spilled_bytes) == {0}


@needs_disassembler
def test_busiest_loops_keep_to_their_instructions():
    n_atomics = 3 * machine_code.CELLS_PER_TURN
    assert 2 * n_atomics < machine_code.count_histogram_instructions() <= machine_code.MOST_HISTOGRAM_INSTRUCTIONS
    assert machine_code.count_routing_instructions() <= machine_code.MOST_ROUTING_INSTRUCTIONS


@needs_disassembler
@pytest.mark.parametrize("architecture", [TURING, 120])
def test_loop_of_compare_and_swap_would_be_noticed(architecture):
    compiled = compile_source(SHARED_SUM, architecture)
    assert WIDE_SHARED_ATOMIC.search(compiled.ptx)
    assert machine_code.count_swap_loops(compiled) > 0
