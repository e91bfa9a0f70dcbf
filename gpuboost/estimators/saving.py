"""An estimator's file: its model's, with the parameters and the record of the fit. docs/saving.md describes it."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.engine.result import FitRecord, FitResult, History
from gpuboost.estimators.parameters import BoostingParameters, EnsembleParameters
from gpuboost.estimators.rules import as_list
from gpuboost.losses import Focal, Loss
from gpuboost.losses.regression import NAMED_LOSSES, Restored
from gpuboost.model import container
from gpuboost.model.container import Contents
from gpuboost.model.forest import require
from gpuboost.model.model import Model

PUBLIC_LOSSES = NAMED_LOSSES | {Focal.name: Focal}


def to_json(value: Any) -> Any:
    """A parameter as JSON values, without its functions. A dict becomes pairs, since its keys need not be text."""
    if isinstance(value, Mapping):
        return {"pairs": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "__iter__"):
        return [to_json(item) for item in value if not callable(item)]
    return str(value)


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: from_json(item) for key, item in value["pairs"]}
    if isinstance(value, list):
        return tuple(map(from_json, value))
    return value


def describe_loss(loss: str | Loss) -> str | dict[str, Any]:
    """A built-in loss object keeps its arguments, and a user's only its name and link."""
    if isinstance(loss, str):
        return loss
    if type(loss) not in PUBLIC_LOSSES.values():
        return {"name": loss.name, "link": loss.link}
    return {"name": loss.name, "arguments": loss.get_params()}


def restore_loss(description: Any) -> Any:
    if not isinstance(description, dict):
        return description
    if "link" in description:
        return Restored(str(description["name"]), description["link"])
    return PUBLIC_LOSSES[description["name"]](**description["arguments"])


def describe_parameters(estimator: EnsembleParameters, result: FitResult) -> dict[str, Any]:
    parameters = estimator.get_params(deep=False)
    parameters["random_state"] = result.parameters["random_state"]  # A RandomState is no data, but the seed is.
    if isinstance(estimator, BoostingParameters):
        parameters["loss"] = describe_loss(estimator.loss)
        parameters["checkpoint"] = None
        parameters["callbacks"] = ()
        if all(callable(metric) for metric in as_list(estimator.metrics)):
            parameters["metrics"] = type(estimator).metrics
    return {name: to_json(value) for name, value in parameters.items()}


def is_forest(contents: Contents) -> bool:
    return contents.header.get("is_forest") is True


def restore_parameters(contents: Contents) -> dict[str, Any]:
    parameters = {name: from_json(value) for name, value in contents.header["parameters"].items()}
    if not is_forest(contents):
        parameters["loss"] = restore_loss(parameters["loss"])
        parameters["checkpoint"] = None  # A file must not choose where a later fit writes.
    return parameters


def save_estimator(estimator: EnsembleParameters, result: FitResult, path: str | os.PathLike[str]) -> None:
    contents = result.model.to_contents()
    header = contents.header | {
        "parameters": describe_parameters(estimator, result),
        "values_used": {name: to_json(value) for name, value in result.parameters.items()},
        "device": result.device,
        "kernels": result.kernels,
    }
    if not isinstance(estimator, BoostingParameters):
        header["is_forest"] = True
    if result.members:
        header["members"] = to_json(result.members)
    if result.record is not None:
        header["record"] = {name: to_json(value) for name, value in result.record._asdict().items()}
    arrays = dict(contents.arrays)
    for name, score in {"best_score": result.best_score, "out_of_bag_score": result.out_of_bag_score}.items():
        if score is not None:
            arrays[name] = np.array([score])
    for part, curves in result.history.items():
        for metric, values in curves.items():
            arrays[f"history/{part}/{metric}"] = values
    container.write(path, Contents(header, arrays))


def restore_history(contents: Contents, n_rounds: int) -> History:
    history: History = {}
    for name, values in contents.arrays.items():
        if name.startswith("history/"):
            _, part, metric = name.split("/", 2)
            require(values.ndim == 1 and len(values) >= n_rounds, "history")
            history.setdefault(part, {})[metric] = values
    return history


def restore_score(contents: Contents, name: str) -> float | None:
    stored = contents.arrays.get(name)
    if stored is None:
        return None
    require(stored.shape == (1,) and stored.dtype == np.float64, name.replace("_", " "))
    return float(stored[0])


def restore_record(description: Mapping[str, Any] | None) -> FitRecord | None:
    if description is None:
        return None
    record = FitRecord(**{name: from_json(value) for name, value in description.items()})
    counts = [*record.row_counts, record.n_candidates, record.n_folds]
    are_counts = all(type(each) is int and each >= 0 for each in counts)
    require(are_counts and isinstance(record.version, str) and isinstance(record.origins, dict), "record of the fit")
    return record


def restore_result(contents: Contents) -> FitResult:
    model = Model.from_contents(contents)
    return FitResult(
        model=model,
        history=restore_history(contents, model.forest.n_rounds),
        parameters={name: from_json(value) for name, value in contents.header["values_used"].items()},
        device=str(contents.header["device"]),
        kernels=str(contents.header["kernels"]),
        members=tuple(dict(from_json(member)) for member in contents.header.get("members", ())),
        best_score=restore_score(contents, "best_score"),
        out_of_bag_score=restore_score(contents, "out_of_bag_score"),
        record=restore_record(contents.header.get("record")),
    )
