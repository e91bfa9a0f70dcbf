"""A tiny fit that a GPU must get right before it is trusted, and the reason if it does not."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, NUMBER
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix
from gpuboost.data.schema import Schema
from gpuboost.data.targets import Targets
from gpuboost.engine.averaging import grow_forest
from gpuboost.engine.booster import Booster
from gpuboost.engine.loop import DivergenceError, boost
from gpuboost.engine.metrics import LOSS
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.progress import Progress
from gpuboost.engine.training_data import Objective, TrainingData
from gpuboost.exact.hashing import combine
from gpuboost.kernels import cuda, loading
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.lockstep import DisagreementError, Lockstep
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.losses.averaging import TargetMeans
from gpuboost.losses.classification import Logistic
from gpuboost.losses.regression import SquaredError
from gpuboost.model.forest import Forest

N_ROWS = 600
N_RARE_COLUMNS = 12
RARE_SHARE = 0.16  # of the rows in which such a column is not zero
PARAMETERS = Parameters(
    n_estimators=2,
    learning_rate=0.1,
    max_depth=6,
    depth_spread=4,
    max_leaf_nodes=6,
    min_samples_leaf=20,
    l2_regularization=1.0,
    l1_regularization=0.0,
    min_split_gain=0.0,
    min_child_weight=0.0,
    max_delta_step=None,
    subsample=0.8,
    bootstrap=False,
    random_splits=0.5,
    max_features=0.8,
    max_features_per_tree=1.0,
    category_smoothing=10.0,
    min_samples_group=130,
    max_label_pairs=0,
    summed_columns=(),
    init=None,
    monotonic_cst=None,
    interaction_cst=None,
    max_bins=32,
    random_state=0,
)
# With so few features, some nodes draw none that can split them, and search again.
FOREST_PARAMETERS = replace(
    PARAMETERS, learning_rate=1.0, depth_spread=0, l2_regularization=0.0, bootstrap=True, max_features=0.2
)

Grown = tuple[Forest, dict[str, bytes]]  # a tiny fit's trees, and its other results by name


class Variant(NamedTuple):
    """The options that kernels are compiled for. The check takes the coming fit's, so it compiles little in vain."""

    constant_hessian: bool = False
    constrained: bool = False
    has_large_trees: bool = False
    has_entries: bool = False  # Some features are sparse, or the input is.
    is_forest: bool = False


@dataclass(frozen=True)
class Fault:
    """Why a GPU cannot be used."""

    reason: str
    cause: Exception | None = None
    may_pass: bool = False  # Another process may free the GPU, so it is worth checking again.

    def __str__(self) -> str:
        if self.cause is None:
            return f"{self.reason}."
        return f"{self.reason}.\n\n{''.join(traceback.format_exception(self.cause))}"


def tiny_data(has_entries: bool) -> tuple[HostArray, HostArray, Schema]:
    """Features with missing values, subnormals, ties and categories, a target of 0 and 1, and their schema."""
    noise = combine(np.arange(N_ROWS)[:, None], np.arange(6)) / 2.0**32
    with_gaps = np.where(noise > 0.95, np.nan, noise)
    columns = [
        with_gaps[:, 0],
        np.rint(4 * with_gaps[:, 1]),  # five labels
        1e-37 * with_gaps[:, 2],  # partly subnormal
        with_gaps[:, 0],  # a copy, whose splits tie with the first column's
        np.rint(with_gaps[:, 4]),
        0 * with_gaps[:, 5],
    ]
    has_odd_label = columns[1] % 2 == 1
    target = noise[:, 0] + noise[:, 1] * noise[:, 2] + 0.7 * has_odd_label > 1
    if has_entries:
        rare_noise = combine(np.arange(N_ROWS)[:, None], len(columns) + np.arange(N_RARE_COLUMNS)) / 2.0**32
        is_rare = rare_noise < RARE_SHARE
        columns += list(np.where(is_rare, rare_noise - RARE_SHARE / 8, 0).T)
        target ^= is_rare[:, 0] | is_rare[:, -1]
    schema = Schema(None, [NUMBER, CATEGORY] + [NUMBER] * (len(columns) - 2), {1: [0, 1, 2, 3, 4]})
    return np.column_stack(columns).astype(np.float32), target.astype(np.float64), schema


def tiny_parameters(variant: Variant) -> Parameters:
    parameters = FOREST_PARAMETERS if variant.is_forest else PARAMETERS
    if variant.constrained:
        parameters = replace(parameters, l1_regularization=0.5)
    if variant.has_large_trees:
        # Large leaves keep these trees small, but a sparse feature must have the entries for one.
        min_samples_leaf = parameters.min_samples_leaf if variant.has_entries else N_ROWS // 10
        parameters = replace(
            parameters, max_depth=None, depth_spread=0, max_leaf_nodes=None, min_samples_leaf=min_samples_leaf
        )
    return parameters


def tiny_boosting(kernels: Kernels, variant: Variant, schema: Schema, parts: list[Dataset]) -> Grown:
    parameters = tiny_parameters(variant)
    objective = Objective("regression", SquaredError() if variant.constant_hessian else Logistic())
    booster = Booster(TrainingData(kernels, objective, schema, parts, parameters.binning), parameters, [LOSS])
    with suppress(DivergenceError):  # A faulty GPU then has fewer trees, and is examined like any other.
        boost([booster], Monitor([LOSS], parameters.n_estimators))
    forest, metrics = booster.result()
    return forest, {"bins": booster.grower.workspace.buffers().bins().tobytes(), "metrics": metrics.tobytes()}


def tiny_forest(kernels: Kernels, variant: Variant, schema: Schema, parts: list[Dataset]) -> Grown:
    """It has no validation rows, and so learns from the last part, which is the sparse one if there is any."""
    parameters = tiny_parameters(variant)
    training = parts[-1]
    if not variant.constant_hessian:  # A forest's hessians are its rows' weights.
        training = training.with_weight(1.0 + np.arange(N_ROWS) % 3)
    data = TrainingData(kernels, Objective("regression", TargetMeans()), schema, [training], parameters.binning)
    forest, out_of_bag_scores, interrupt = grow_forest(data, parameters, Progress())
    if interrupt is not None:
        raise interrupt
    assert out_of_bag_scores is not None
    return forest, {"out-of-bag scores": out_of_bag_scores.tobytes()}


def tiny_fit(kernels: Kernels, variant: Variant) -> dict[str, bytes]:
    """What a sampled fit and a prediction give."""
    features, target, schema = tiny_data(variant.has_entries)
    matrix = ArrayMatrix(features)
    targets = Targets(target, weight=None)
    parts = [Dataset.of_matrix(matrix, targets)]
    if variant.has_entries:  # Sparse input is binned by kernels of its own.
        parts.append(Dataset.of_matrix(SparseMatrix(csr_array(features), matrix.dtype), targets))
    grow = tiny_forest if variant.is_forest else tiny_boosting
    # Whatever holds the device's memory lives in `grow`, and so is gone when the scope gives that back.
    with kernels.scope():
        forest, other_results = grow(kernels, variant, schema, parts)
        scores = to_host(kernels.predict(matrix, forest.packed(matrix.dtype), forest.intercept[None, :]))
    return {"trees": forest.nodes.tobytes() + forest.sets.tobytes(), **other_results, "predictions": scores.tobytes()}


def find_difference(index: int, variant: Variant) -> str | None:
    """Where a GPU's tiny fit first differs from the CPU's, if it does."""
    expected = tiny_fit(loading.numpy_kernels(), variant)
    found = tiny_fit(loading.cuda_kernels(index, 1), variant)
    differing = [name for name in expected if found[name] != expected[name]]
    if not differing:
        return None
    try:
        tiny_fit(Lockstep([loading.cuda_kernels(index, 1)]), variant)
    except DisagreementError as disagreement:
        return str(disagreement)
    return f"Its operations agree when they run one at a time, but as a CUDA graph they give other {differing[0]}"


def installation_advice(error: BaseException, driver_version: int) -> str | None:
    """What to install, if something that is missing or of the wrong version has caused this error."""
    extra = "cuda13" if driver_version >= 13 else "cuda12"
    message = str(error)
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        return f"gpuboost's `{extra}` extra installs CuPy for this driver"
    if type(error).__name__ == "DynamicLibNotFoundError" or "Failed to find CUDA headers" in message:
        return f"gpuboost's `{extra}` extra installs NVIDIA's compiler and its headers"
    if cuda.status_of(error) == cuda.DRIVER_TOO_OLD and driver_version == 12:
        return "This driver is for CUDA 12: uninstall cupy-cuda13x, and install gpuboost's `cuda12` extra"
    if cuda.status_of(error) == cuda.DRIVER_TOO_OLD:
        return "Install an NVIDIA driver for CUDA 12 or later"
    if "invalid value for --gpu-architecture" in message:
        return "CUDA 13 has dropped cards older than Turing: uninstall cupy-cuda13x, and install the `cuda12` extra"
    earlier = error.__cause__ or error.__context__
    return None if earlier is None else installation_advice(earlier, driver_version)


def check_gpu(index: int, variant: Variant, driver_version: int) -> Fault | None:
    """None if the GPU works."""
    try:
        with np.errstate(all="ignore"):  # The data underflows on purpose, whatever the user has told NumPy to raise.
            difference = find_difference(index, variant)
    except Exception as error:  # CuPy, NVRTC and the driver each raise their own kinds.
        traceback.clear_frames(error.__traceback__)  # The fault is kept, and the frames hold buffers.
        reason = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        advice = installation_advice(error, driver_version)
        lacks_memory = isinstance(error, MemoryError) or cuda.is_out_of_memory(error)
        may_pass = lacks_memory or cuda.status_of(error) == cuda.DEVICE_BUSY
        return Fault(reason if advice is None else f"{reason}. {advice}", error, may_pass)
    return None if difference is None else Fault(f"it failed the self-check. {difference}")
