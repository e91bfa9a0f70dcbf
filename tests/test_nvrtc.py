"""NVIDIA's compiler accepts every kernel, spills no register, and fuses no multiply with an add. This needs no GPU."""

import re
from importlib.resources import files

import numpy as np
import pytest
from cupy_backends.cuda.libs import nvrtc

from gpuboost.engine.following import READINGS_PER_GROWTH, trace_reading
from gpuboost.engine.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS, MeanMetric
from gpuboost.exact.functions import exp, log
from gpuboost.exact.program import trace
from gpuboost.kernels.cuda.source import HELPERS, OPTIONS, assemble
from gpuboost.kernels.formulas import trace_formula
from gpuboost.kernels.records import BRANCH
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import Exponential, Logistic, Softmax
from gpuboost.losses.ranking import PAIR_PROGRAM
from gpuboost.losses.regression import NAMED_LOSSES, Quantile
from gpuboost.losses.survival import FORMULAS
from tests.test_losses import EveryOperation

TURING = 75
HOPPER = 90

FUSABLE_OPERATION = r"\b(?:mul|add|sub)(?:\.ftz)?\.f(?:32|64)"  # Without a rounding mode, ptxas may fuse it later.
FUSED_OPERATION = r"\b(?:fma|mad)\.[\w.]*f(?:32|64)"
APPROXIMATION = r"\.approx|div\.full"
INEXACT = re.compile("|".join([FUSABLE_OPERATION, FUSED_OPERATION, APPROXIMATION]))


def loss_variant(loss, metrics):
    """The variant of gradients.cu for a loss on weighted rows, with all metrics that are a mean over rows."""
    terms = [metric.term(loss, ROW) for metric in metrics.values() if isinstance(metric, MeanMetric)]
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
    }


SEARCHES = [{"CHANNELS": channels, "CONSTRAINED": constrained} for channels in (2, 3) for constrained in (0, 1)]
BRANCHES = [
    {"Feature": np.dtype(precision), "Branch": branch, "IS_SPARSE": is_sparse}
    for precision, branch in BRANCH.items()
    for is_sparse in (False, True)
]
REGRESSIONS = [loss_variant(loss(), REGRESSION_METRICS) for loss in (*NAMED_LOSSES.values(), EveryOperation)]
CLASSIFICATIONS = [loss_variant(loss, CLASSIFICATION_METRICS) for loss in (Logistic(), Exponential(), Softmax(5))]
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
    "sampling": [{}],
    "node_features": [{}],
    "tree_builder": [{}],
    "routing": DESCENTS,
    "histogram": [{"CHANNELS": channels, "SPAN": span} for channels in (2, 3) for span in (16, 32)],
    "entry_histogram": [{"CHANNELS": channels} for channels in (2, 3)],
    "search": SEARCHES,
    "subsets": SEARCHES,
    "refit": DESCENTS[:2],
    "messages": [{}],
    "sorting": [{}],
    "pairs": [{"evaluate": PAIR_PROGRAM}],
    "areas": [{"exponential": trace_formula(exp)}],
    "hazards": [FORMULAS],
    "following": [{"follow": trace_reading(Quantile(0.9)), "READINGS_PER_GROWTH": READINGS_PER_GROWTH}],
    "gradients": REGRESSIONS + CLASSIFICATIONS,
}


def compile_source(source, architecture, options=OPTIONS):
    """The PTX, and what ptxas reports. Subnormals are flushed to zero, because CuPy always asks for that."""
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"])
        return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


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
        ptx, report = compile_source(assemble(file, variant), architecture)
        spilled_bytes = re.findall(r"(\d+) bytes spill", report)
        assert ".entry" in ptx
        assert INEXACT.findall(ptx) == []
        assert set(spilled_bytes) == {"0"}


def test_fusing_would_be_noticed():
    source = assemble("gradients", CLASSIFICATIONS[-1])
    ptx, _ = compile_source(source, HOPPER, options=["--std=c++17"])
    assert INEXACT.search(ptx)
