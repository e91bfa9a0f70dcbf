"""Each library's whole fit, binning included, with matched settings. A fit returns a function that predicts."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.workloads import Workload

Predict = Callable[[Any], Any]


class Task(NamedTuple):
    workload: Workload
    device: str
    threads: int

    def pick(self, regression: Any, binary: Any, multiclass: Any) -> Any:
        return regression if not self.workload.classes else binary if self.workload.classes == 2 else multiclass


def gpuboost_model(task: Task, **changes: Any) -> Any:
    from gpuboost import BoostingClassifier, BoostingRegressor

    workload = task.workload
    settings = {
        "n_estimators": workload.trees,
        "learning_rate": 0.1,
        "max_depth": workload.depth or None,
        "max_leaf_nodes": workload.leaves or None,
        "min_samples_leaf": 20,
        "l2_regularization": 1.0,
        "subsample": 1.0,
        "max_features": 1.0,
        "early_stopping": False,
        "device": task.device,
        "kernels": "tuned",
        "n_jobs": task.threads,
        "verbose": False,
    }
    return (BoostingClassifier if workload.classes else BoostingRegressor)(**settings | changes)


def gpuboost(task: Task, x: Any, y: Any, **changes: Any) -> Predict:
    model = gpuboost_model(task, **changes).fit(x, y)
    return model.predict_proba if task.workload.classes else model.predict


def xgboost_parameters(task: Task) -> dict[str, Any]:
    workload = task.workload
    return {
        "objective": task.pick("reg:squarederror", "binary:logistic", "multi:softprob"),
        "device": task.device,
        "nthread": task.threads,
        "max_bin": 255,
        "eta": 0.1,
        "max_depth": workload.depth,
        "max_leaves": workload.leaves,
        "lambda": 1,
        "grow_policy": "lossguide" if workload.leaves else "depthwise",
        "min_child_weight": 1 if workload.classes else 20,  # it has no minimum of rows
    } | task.pick({}, {}, {"num_class": workload.classes})


def xgboost(task: Task, x: Any, y: Any) -> Predict:
    import xgboost as library

    data = library.QuantileDMatrix(x, y, max_bin=255, nthread=task.threads)
    return library.train(xgboost_parameters(task), data, task.workload.trees).inplace_predict


def hessboost(task: Task, x: Any, y: Any) -> Predict:
    import hessboost as library

    data = library.DMatrix(x, label=y)
    return library.train(xgboost_parameters(task), data, num_boost_round=task.workload.trees).predict


def lightgbm_family(module: str, task: Task, x: Any, y: Any, **extra: Any) -> Predict:
    library, workload = importlib.import_module(module), task.workload
    parameters = {
        "objective": task.pick("regression", "binary", "multiclass"),
        "num_class": task.pick(1, 1, workload.classes),
        "device_type": task.device,
        "num_threads": task.threads,
        "max_bin": 255,
        "learning_rate": 0.1,
        "max_depth": workload.depth or -1,
        "num_leaves": workload.leaves or 2**workload.depth,
        "lambda_l2": 1,
        "min_data_in_leaf": 20,
        "verbose": -1,
    } | extra
    return library.train(parameters, library.Dataset(x, y, params=parameters), workload.trees).predict


def bonsai(task: Task, x: Any, y: Any) -> Predict:
    import bonsai as library

    workload, grower = task.workload, "leafwise" if task.workload.leaves else "depthwise"
    parameters = {
        "dispatch.objective_name": task.pick("mse", "logloss", "softmax"),
        "dispatch.grower_name": f"cuda_{grower}" if task.device == "cuda" else grower,
        "booster.n_iters": workload.trees,
        "booster.learning_rate": 0.1,
        "tree.max_depth": workload.depth or 32,
        "tree.max_leaves": workload.leaves or 2**workload.depth,
    } | task.pick({}, {}, {"objective.n_classes": workload.classes})
    model = library.train(parameters, library.Dataset(x, y, max_bin=255, device=task.device))
    return model.predict_proba if workload.classes else model.predict


def catboost(task: Task, x: Any, y: Any) -> Predict:
    import catboost as library

    workload = task.workload
    parameters = {
        "loss_function": task.pick("RMSE", "Logloss", "MultiClass"),
        "task_type": "GPU" if task.device == "cuda" else "CPU",
        "thread_count": task.threads,
        "iterations": workload.trees,
        "learning_rate": 0.1,
        "depth": workload.depth or 16,
        "border_count": 254,
        "l2_leaf_reg": 1,
        "bootstrap_type": "No",
        "leaf_estimation_iterations": 1,
        "verbose": False,
        "allow_writing_files": False,
    } | ({"grow_policy": "Lossguide", "max_leaves": workload.leaves} if workload.leaves else {})
    kind = "Probability" if workload.classes else "RawFormulaVal"
    return partial(library.CatBoost(parameters).fit(library.Pool(x, y)).predict, prediction_type=kind)


class Library(NamedTuple):
    module: str
    fit: Callable[[Task, Any, Any], Predict]
    default_on: tuple[str, ...]
    fits_device_data: bool = False
    predicts_device_data: bool = False


LIBRARIES = {
    "gpuboost": Library("gpuboost", gpuboost, ("cpu", "cuda"), True, True),
    "portable": Library("gpuboost", partial(gpuboost, kernels="portable"), (), True, True),
    "xgboost": Library("xgboost", xgboost, ("cpu", "cuda"), True, True),
    "lightgbm": Library("lightgbm", partial(lightgbm_family, "lightgbm"), ("cpu",)),
    "falcata": Library("falcata", partial(lightgbm_family, "falcata", quant_mode="fixedpoint"), ("cuda",), True),
    "bonsai": Library("bonsai", bonsai, ("cpu", "cuda"), True),
    "hessboost": Library("hessboost", hessboost, ("cpu", "cuda")),
    "catboost": Library("catboost", catboost, ()),
}
