"""Each library's whole fit, binning included, with settings that match as nearly as the libraries allow.

A fit takes a `Task`, the features and the target, and returns a function that predicts values or probabilities.
Each library is imported only by its own fit, so that none needs to be installed for the others to run.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.workloads import Form, Workload

if TYPE_CHECKING:
    from gpuboost import BoostingClassifier, BoostingRegressor

Array = Any  # of NumPy or of CuPy, or features in another `Form`
Predict = Callable[[Array], Array]

# Every workload has these settings, and samples neither rows nor features.
LEARNING_RATE = 0.1
MAX_BINS = 255
L2_REGULARIZATION = 1
MIN_SAMPLES_LEAF = 20

# These libraries need a depth even where the workload has none.
BONSAI_MAX_DEPTH = 32
CATBOOST_MAX_DEPTH = 16


class Task(NamedTuple):
    """A workload, and where it is to run."""

    workload: Workload
    device: str  # "cpu" or "cuda"
    threads: int

    @property
    def is_multiclass(self) -> bool:
        return self.workload.classes > 2

    def objective(self, *, regression: str, binary: str, multiclass: str) -> str:
        """Of a library's three names for its objectives, the one for this workload."""
        if self.workload.classes == 0:
            return regression
        if self.is_multiclass:
            return multiclass
        return binary


def depth_limit(workload: Workload, *, unlimited: int | None) -> int | None:
    """The workload's depth, or a library's own way to say that there is no limit."""
    return workload.depth if workload.depth else unlimited


def most_leaves(workload: Workload) -> int:
    """The workload's leaf budget, or else the leaves of a full tree of its depth."""
    return workload.leaves if workload.leaves else 2**workload.depth


def gpuboost_model(task: Task, **changes: Any) -> "BoostingClassifier | BoostingRegressor":
    """An unfitted estimator for the task. `changes` replace its parameters."""
    from gpuboost import BoostingClassifier, BoostingRegressor

    workload = task.workload
    parameters = {
        "n_estimators": workload.trees,
        "learning_rate": LEARNING_RATE,
        "max_depth": depth_limit(workload, unlimited=None),
        "max_leaf_nodes": workload.leaves if workload.leaves else None,
        "min_samples_leaf": MIN_SAMPLES_LEAF,
        "l2_regularization": float(L2_REGULARIZATION),
        "subsample": 1.0,
        "max_features": 1.0,
        "early_stopping": False,
        "device": task.device,
        "kernels": "tuned",
        "n_jobs": task.threads,
        "verbose": False,
    }
    estimator = BoostingClassifier if workload.classes else BoostingRegressor
    return estimator(**parameters | changes)


def fit_gpuboost(task: Task, X: Array, y: Array, **changes: Any) -> Predict:
    model = gpuboost_model(task, **changes).fit(X, y)
    return model.predict_proba if task.workload.classes else model.predict


def xgboost_parameters(task: Task) -> dict[str, Any]:
    workload = task.workload
    objective = task.objective(regression="reg:squarederror", binary="binary:logistic", multiclass="multi:softprob")
    parameters = {
        "objective": objective,
        "device": task.device,
        "nthread": task.threads,
        "max_bin": MAX_BINS,
        "eta": LEARNING_RATE,
        "max_depth": workload.depth,
        "max_leaves": workload.leaves,
        "lambda": L2_REGULARIZATION,
        "grow_policy": "lossguide" if workload.leaves else "depthwise",
        # XGBoost limits a leaf's hessian sum and not its rows. The two are equal only under squared error.
        "min_child_weight": 1 if workload.classes else MIN_SAMPLES_LEAF,
    }
    if task.is_multiclass:
        parameters["num_class"] = workload.classes
    return parameters


def fit_xgboost(task: Task, X: Array, y: Array) -> Predict:
    import xgboost

    data = xgboost.QuantileDMatrix(X, y, max_bin=MAX_BINS, nthread=task.threads, enable_categorical=True)
    booster = xgboost.train(xgboost_parameters(task), data, task.workload.trees)
    return booster.inplace_predict


def fit_hessboost(task: Task, X: Array, y: Array) -> Predict:
    import hessboost

    data = hessboost.DMatrix(X, label=y)
    booster = hessboost.train(xgboost_parameters(task), data, num_boost_round=task.workload.trees)
    return booster.predict


def fit_like_lightgbm(module: str, task: Task, X: Array, y: Array, **extra_parameters: Any) -> Predict:
    """`module` names LightGBM, or a library with its interface."""
    library = importlib.import_module(module)
    workload = task.workload
    parameters = {
        "objective": task.objective(regression="regression", binary="binary", multiclass="multiclass"),
        "num_class": workload.classes if task.is_multiclass else 1,
        "device_type": task.device,
        "num_threads": task.threads,
        "max_bin": MAX_BINS,
        "learning_rate": LEARNING_RATE,
        "max_depth": depth_limit(workload, unlimited=-1),
        "num_leaves": most_leaves(workload),
        "lambda_l2": L2_REGULARIZATION,
        "min_data_in_leaf": MIN_SAMPLES_LEAF,
        "verbose": -1,
    }
    parameters.update(extra_parameters)
    data = library.Dataset(X, y, params=parameters)
    return library.train(parameters, data, workload.trees).predict


def fit_bonsai(task: Task, X: Array, y: Array) -> Predict:
    import bonsai

    workload = task.workload
    grower = "leafwise" if workload.leaves else "depthwise"
    if task.device == "cuda":
        grower = f"cuda_{grower}"
    parameters = {
        "dispatch.objective_name": task.objective(regression="mse", binary="logloss", multiclass="softmax"),
        "dispatch.grower_name": grower,
        "booster.n_iters": workload.trees,
        "booster.learning_rate": LEARNING_RATE,
        "tree.max_depth": depth_limit(workload, unlimited=BONSAI_MAX_DEPTH),
        "tree.max_leaves": most_leaves(workload),
    }
    if task.is_multiclass:
        parameters["objective.n_classes"] = workload.classes
    data = bonsai.Dataset(X, y, max_bin=MAX_BINS, device=task.device)
    model = bonsai.train(parameters, data)
    return model.predict_proba if workload.classes else model.predict


def fit_catboost(task: Task, X: Array, y: Array) -> Predict:
    import catboost

    workload = task.workload
    parameters = {
        "loss_function": task.objective(regression="RMSE", binary="Logloss", multiclass="MultiClass"),
        "task_type": "GPU" if task.device == "cuda" else "CPU",
        "thread_count": task.threads,
        "iterations": workload.trees,
        "learning_rate": LEARNING_RATE,
        "depth": depth_limit(workload, unlimited=CATBOOST_MAX_DEPTH),
        "border_count": MAX_BINS - 1,
        "l2_leaf_reg": L2_REGULARIZATION,
        "bootstrap_type": "No",
        "leaf_estimation_iterations": 1,
        "verbose": False,
        "allow_writing_files": False,
    }
    if workload.leaves:
        parameters["grow_policy"] = "Lossguide"
        parameters["max_leaves"] = workload.leaves
    model = catboost.CatBoost(parameters).fit(catboost.Pool(X, y))
    prediction_type = "Probability" if workload.classes else "RawFormulaVal"
    return partial(model.predict, prediction_type=prediction_type)


class Library(NamedTuple):
    module: str  # The library counts as installed if this can be imported.
    fit: Callable[[Task, Array, Array], Predict]
    default_on: tuple[str, ...]  # the devices on which it is run without being named
    fits_device_data: bool = False  # Whether `fit` takes CuPy features.
    predicts_device_data: bool = False
    forms: tuple[Form, ...] = tuple(Form)  # of the features that `fit` takes

    def takes(self, workload: Workload) -> bool:
        return workload.shape.form in self.forms


BOTH_DEVICES = ("cpu", "cuda")
fit_portable = partial(fit_gpuboost, kernels="portable")
fit_lightgbm = partial(fit_like_lightgbm, "lightgbm")
fit_falcata = partial(fit_like_lightgbm, "falcata", quant_mode="fixedpoint")

LIBRARIES = {
    "gpuboost": Library("gpuboost", fit_gpuboost, BOTH_DEVICES, fits_device_data=True, predicts_device_data=True),
    "portable": Library("gpuboost", fit_portable, default_on=(), fits_device_data=True, predicts_device_data=True),
    "xgboost": Library("xgboost", fit_xgboost, BOTH_DEVICES, fits_device_data=True, predicts_device_data=True),
    "lightgbm": Library("lightgbm", fit_lightgbm, default_on=("cpu",)),
    "falcata": Library("falcata", fit_falcata, default_on=("cuda",), fits_device_data=True),
    "bonsai": Library("bonsai", fit_bonsai, BOTH_DEVICES, fits_device_data=True, forms=(Form.ARRAY,)),
    "hessboost": Library("hessboost", fit_hessboost, BOTH_DEVICES),
    "catboost": Library("catboost", fit_catboost, default_on=(), forms=(Form.ARRAY, Form.SPARSE)),
}
