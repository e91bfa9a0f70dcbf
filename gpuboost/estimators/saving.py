"""Estimators to and from the content of a model file. docs/saving.md describes it."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, KINDS
from gpuboost.data.schema import MOST_STATISTICS, Schema
from gpuboost.engine.fitted import Fitted
from gpuboost.estimators.parameters import check_parameters
from gpuboost.losses import Loss
from gpuboost.losses.regression import NAMED_LOSSES, Restored
from gpuboost.model import container
from gpuboost.model.forest import Forest, require


def plain(value: Any) -> Any:
    """A parameter as JSON values. A dict becomes pairs, since its keys need not be text."""
    if isinstance(value, Mapping):
        return {"pairs": [[plain(key), plain(each)] for key, each in value.items()]}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return [plain(each) for each in value if not callable(each)] if hasattr(value, "__iter__") else str(value)


def restore(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: restore(each) for key, each in value["pairs"]}
    return tuple(map(restore, value)) if isinstance(value, list) else value


def describe_loss(loss: str | Loss) -> Any:
    """A built-in loss object keeps its arguments, and a user's only its name and link."""
    if isinstance(loss, str):
        return loss
    if type(loss) in NAMED_LOSSES.values():
        return plain(
            {"name": loss.name, "arguments": {key: each for key, each in vars(loss).items() if key != "n_outputs"}}
        )
    return plain({"name": loss.name, "link": loss.link})


def restore_loss(content: Any) -> Any:
    loss = restore(content)
    if not isinstance(loss, dict):
        return loss
    return (
        Restored(str(loss["name"]), loss["link"]) if "link" in loss else NAMED_LOSSES[loss["name"]](**loss["arguments"])
    )


def describe_classes(classes: HostArray) -> dict[str, Any]:
    labels = (classes.view(np.int64) if classes.dtype.kind in "Mm" else classes).tolist()
    labels = [label.decode("latin-1") for label in labels] if classes.dtype.kind == "S" else labels
    odd = [label for label in labels if not isinstance(label, str | int | float)]
    if odd:
        raise TypeError(f"A model file cannot hold the class label {odd[0]!r}. Use text or numbers, or pickle.")
    return {"type": classes.dtype.str, "labels": labels}


def restore_classes(content: Mapping[str, Any]) -> HostArray:
    dtype, labels = np.dtype(str(content["type"])), content["labels"]
    require(all(isinstance(each, str | int | float) for each in labels) and len(set(labels)) == len(labels), "classes")
    require(dtype.kind in "biufOUSMm" and dtype.itemsize < 1 << 16 and len(labels) > 1, "classes")
    return np.array([label.encode("latin-1") for label in labels] if dtype.kind == "S" else labels, dtype)


def save_estimator(estimator: Any, path: str | os.PathLike[str]) -> None:
    check_parameters(estimator, loss=estimator._loss_rule())  # or the file would not load
    model, parameters = estimator._model, estimator.get_params(deep=False) | estimator._fitted_loss_parameters
    schema, has_classes = model.schema, hasattr(estimator, "classes_")
    parameters |= {"random_state": estimator.parameters_["random_state"], "checkpoint": None}
    content = {
        "task": estimator._task,
        "parameters": {name: plain(value) for name, value in parameters.items()}
        | {"loss": describe_loss(parameters["loss"])},
        "values_used": {name: plain(value) for name, value in estimator.parameters_.items()},
        "classes": describe_classes(estimator.classes_) if has_classes else None,
        "names": schema.names,
        "kinds": schema.kinds,
        "labels": list(schema.labels.items()),
        "n_statistics": schema.n_statistics,
        "device": estimator.device_,
        "kernels": estimator.kernels_,
    }
    content["parameters"]["metrics"] = content["parameters"]["metrics"] or list(type(estimator).metrics)
    arrays = model.forest.tables() | {"landmarks": model.landmarks, "baseline": model.baseline}
    arrays |= {f"statistics/{feature}": table for feature, table in model.statistics.items()}
    arrays |= {
        f"history/{part}/{name}": each for part, curves in estimator.history_.items() for name, each in curves.items()
    }
    container.write(path, content, arrays)


def restore_schema(content: Mapping[str, Any]) -> Schema:
    names, kinds, labels = content["names"], list(content["kinds"]), dict(content["labels"])
    require(kinds and all(kind in KINDS for kind in kinds), "column kinds")
    require(names is None or (isinstance(names, list) and len(set(names)) == len(names) == len(kinds)), "column names")
    require(list(labels) == [index for index, kind in enumerate(kinds) if kind == CATEGORY], "category labels")
    for index, own in labels.items():
        require(type(index) is int and isinstance(own, list) and len(set(own)) == len(own), "category labels")
    require(type(content["n_statistics"]) is int and 1 <= content["n_statistics"] <= MOST_STATISTICS, "statistics")
    return Schema(names, kinds, labels, content["n_statistics"])


def restore_model(content: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> Fitted:
    schema, forest = restore_schema(content), Forest.from_tables(arrays)
    counts, landmarks = schema.level_counts, arrays["landmarks"]
    forest.check(schema.categorical)
    statistics = {each: arrays[f"statistics/{each}"] for each in schema.statistic_features}
    for feature, table in statistics.items():
        require(table.shape == (counts[feature],) and table.dtype == np.float32, "statistics")
    require(landmarks.ndim == 2 and len(landmarks) == len(counts) and landmarks.dtype == np.float64, "landmarks")
    baseline = arrays["baseline"]
    require(baseline.ndim == 2 and len(baseline) == 2 and baseline.dtype == np.float64, "baseline hazard")
    require(np.isfinite(baseline).all() and (np.diff(baseline[0]) > 0).all(), "baseline hazard")
    return Fitted(forest, schema, statistics, landmarks, baseline)


def restore_estimator(kinds: Mapping[str, type], content: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> Any:
    estimator = kinds[content["task"]](**{name: restore(value) for name, value in content["parameters"].items()})
    estimator.loss = restore_loss(content["parameters"]["loss"])
    estimator.checkpoint = None  # a file must not choose where a later fit writes
    check_parameters(estimator, loss=estimator._loss_rule())
    if content["task"] == "classification":
        estimator.classes_ = restore_classes(content["classes"])
    estimator._loss, estimator._model = estimator._make_loss(), restore_model(content, arrays)
    if content["task"] == "regression" and estimator._loss.n_outputs == 1:
        estimator._loss.n_outputs = estimator._model.forest.n_outputs
    estimator._remember_loss_parameters()
    require(estimator._loss.n_outputs == estimator._model.forest.n_outputs, "number of outputs")
    estimator.device_, estimator.kernels_ = str(content["device"]), str(content["kernels"])
    estimator.parameters_ = {name: restore(value) for name, value in content["values_used"].items()}
    estimator.history_ = {}
    for key, values in arrays.items():
        if key.startswith("history/"):
            _, part, name = key.split("/", 2)
            require(values.ndim == 1 and len(values) >= estimator.n_estimators_, "history")
            estimator.history_.setdefault(part, {})[name] = values
    return estimator


def load_estimator(kinds: Mapping[str, type], path: str | os.PathLike[str]) -> Any:
    path = os.fspath(path)
    try:
        return restore_estimator(kinds, *container.read(path))
    except ValueError as error:
        raise ValueError(f"Cannot load {path!r}: {error}.") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load {path!r}: its header is malformed ({type(error).__name__}: {error}).") from error
