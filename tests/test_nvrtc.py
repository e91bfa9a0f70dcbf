"""NVIDIA's compiler accepts every kernel, and fuses no multiply with an add. This needs no GPU."""

import re
from importlib.resources import files

import numpy as np
import pytest
from cupy_backends.cuda.libs import nvrtc

from gpuboost.engine.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS, MeanMetric
from gpuboost.exact.expression import trace
from gpuboost.exact.functions import exp, log
from gpuboost.kernels.cuda.source import OPTIONS, assemble
from gpuboost.kernels.records import BRANCH
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import Exponential, Logistic, Softmax
from gpuboost.losses.ranking import PAIR_PROGRAM
from gpuboost.losses.regression import NAMED_LOSSES
from tests.test_losses import EveryOperation


def loss_variant(loss, metrics):
    terms = [metric.term(loss, ROW) for metric in metrics.values() if isinstance(metric, MeanMetric)]
    coupling = loss.coupling(ROW)
    return {
        "N_METRICS": len(terms),
        "WEIGHTED": True,
        "COUPLED": coupling is not None,
        "evaluate": trace([each * ROW.weight for each in (*loss.row_derivatives(ROW), *terms)]),
        "couple": trace([log(exp(ROW.score)).astype("float32") if coupling is None else coupling]),
    }


SEARCHES = [{"CHANNELS": channels, "CONSTRAINED": flag} for channels in (2, 3) for flag in (0, 1)]
BRANCHES = [{"Feature": np.dtype(name), "Branch": branch} for name, branch in BRANCH.items()]
VARIANTS = {
    "binning": [{"Feature": np.dtype(name)} for name in BRANCH],
    "gather": [{}],
    "prediction": BRANCHES,
    "shap": [each | {"MAX_DEPTH": 8} for each in BRANCHES],
    "sampling": [{}],
    "tree_builder": [{}],
    "routing": [{"NodeId": np.dtype(name)} for name in ("u2", "u4")],
    "histogram": [{"CHANNELS": channels, "SPAN": span} for channels in (2, 3) for span in (16, 32)],
    "search": SEARCHES,
    "subsets": SEARCHES,
    "refit": [{"NodeId": np.dtype("u2")}],
    "pairs": [{"evaluate": PAIR_PROGRAM}],
    "gradients": [loss_variant(loss(), REGRESSION_METRICS) for loss in (*NAMED_LOSSES.values(), EveryOperation)]
    + [loss_variant(loss, CLASSIFICATION_METRICS) for loss in (Logistic(), Exponential(), Softmax(5))],
}
# Without a rounding mode, ptxas is free to fuse a multiply or an add later.
FUSED = re.compile(r"\b(?:fma|mad)\.[\w.]*f(?:32|64)|\b(?:mul|add|sub)(?:\.ftz)?\.f(?:32|64)|\.approx|div\.full")


def compile_source(source, architecture, options=OPTIONS):
    """The PTX, and what ptxas reports. CuPy adds the flush to zero."""
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"])
        return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def test_every_file_is_listed():
    found = {path.name for path in files("gpuboost.kernels.cuda").iterdir() if path.name.endswith(".cu")}
    assert found == {f"{name}.cu" for name in [*VARIANTS, "common", "split_rules", "descent", "branch"]}


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("file", VARIANTS)
def test_compiles_unfused_and_without_spills(file, architecture):
    for variant in VARIANTS[file]:
        ptx, report = compile_source(assemble(file, variant), architecture)
        assert ".entry" in ptx
        assert FUSED.findall(ptx) == []
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


def test_fusing_would_be_noticed():
    ptx, _ = compile_source(assemble("gradients", VARIANTS["gradients"][-1]), 90, options=["--std=c++17"])
    assert FUSED.search(ptx)
