"""An MLflow flavour that keeps a model in gpuboost's own file, with no pickle. It needs the `mlflow` extra.

A logged model is also a pyfunc, which takes the raw columns. Its parameter "method" chooses what it gives, and
"coverage" is for `predict_interval`.
"""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuboost import __version__, load
from gpuboost.estimators.base import BaseEnsemble
from gpuboost.estimators.search import BaseSearch
from gpuboost.extras import needing_extra

with needing_extra("mlflow"):
    import mlflow.artifacts
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import Model, ModelSignature, infer_signature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType
    from pandas.api.types import infer_dtype

__all__ = ["load_model", "log_model", "save_model"]

FLAVOR_NAME = "gpuboost"
FILE_NAME = "model.gpuboost"
# A request to a served model names the method, so it must not be able to name `fit` or `save`.
METHODS = ("predict", "predict_proba", "decision_function", "predict_interval", "shap_values")
USUAL_COVERAGE = 0.9
# MLflow enforces a column's type before the model sees it. Its other types reject or misread what the model takes, such
# as gaps among integers, time zones and categories. Without a type, only the model checks a column.
COLUMN_TYPES = {"floating": "double", "string": "string"}  # by pandas' `infer_dtype`
# MLflow stores an example as JSON, which has no durations and no decimals. The model reads these forms too.
STORED_TYPES = {"timedelta64": "string", "decimal": "float64"}


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    method: str = "predict",
    input_example: Any = None,
    signature: ModelSignature | None = None,
    extra_pip_requirements: Sequence[str] = (),
    **options: Any,
) -> None:
    """Write a model to a folder in MLflow's format.

    Parameters
    ----------
    model : fitted estimator
        A search is saved as its `best_estimator_`.
    path : str or path-like
        The folder, which must be new or empty.
    method : {"predict", "predict_proba", "decision_function", "predict_interval", "shap_values"}, default="predict"
        What the pyfunc gives, unless a call asks for another with `params={"method": ...}`.
    input_example : data frame or array, optional
        A few rows, from which the signature is inferred.
    signature : mlflow.models.ModelSignature, optional
        The inputs and outputs, in place of the inferred ones.
    extra_pip_requirements : list of str, default=()
        Packages to install besides this version of gpuboost.
    **options
        For `mlflow.pyfunc.save_model`, such as `metadata`, `pip_requirements` or `conda_env`.
    """
    if not isinstance(model, BaseEnsemble | BaseSearch):
        raise TypeError(f"model must be a gpuboost estimator, not a {type(model).__name__}. Try mlflow.sklearn.")
    apply_method = find_method(model, method)
    if hasattr(input_example, "to_pandas"):  # MLflow cannot store a frame of Polars or Arrow.
        input_example = input_example.to_pandas()
    if signature is None and input_example is not None:
        signature = signature_of_example(input_example, apply_method(input_example))
    if options.get("pip_requirements") is None and options.get("conda_env") is None:
        # Without these, MLflow would find them out by loading the model in a new process.
        options["pip_requirements"] = [f"gpuboost=={__version__}", *extra_pip_requirements]
    elif extra_pip_requirements:
        raise ValueError("extra_pip_requirements cannot be given together with pip_requirements or conda_env.")

    description = options.pop("mlflow_model", None) or Model()
    description.signature = with_parameters(signature, method)
    description.add_flavor(FLAVOR_NAME, gpuboost_version=__version__, fingerprint=model.fingerprint_)
    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, FILE_NAME)
        model.save(file)
        mlflow.pyfunc.save_model(
            os.fspath(path),
            loader_module=__name__,
            data_path=file,
            mlflow_model=description,
            input_example=storable(input_example),
            **options,
        )


def log_model(model: Any, name: str = "model", **options: Any) -> Any:
    """Log a model to MLflow's tracking store, in the active run if there is one.

    Parameters
    ----------
    model : fitted estimator
        A search is logged as its `best_estimator_`.
    name : str, default="model"
        The logged model's name.
    **options
        Those of `save_model`, and those of every flavour's `log_model`, such as `registered_model_name` or `tags`.

    Returns
    -------
    mlflow.models.model.ModelInfo
        Its `model_uri` is for `load_model` and `mlflow.pyfunc.load_model`.
    """
    name = options.pop("artifact_path", name)  # It is MLflow's older word for the name.
    return Model.log(artifact_path=None, name=name, flavor=sys.modules[__name__], model=model, **options)


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Any:
    """Read the estimator that `save_model` or `log_model` wrote.

    Parameters
    ----------
    model_uri : str or path-like
        A folder, or any of MLflow's URIs, such as "models:/prices/1".
    dst_path : str, optional
        An existing folder to download the model to.

    Returns
    -------
    fitted estimator
        It predicts the same bytes as the one that was saved.
    """
    folder = Path(mlflow.artifacts.download_artifacts(os.fspath(model_uri), dst_path=dst_path))
    flavors = Model.load(folder).flavors
    if FLAVOR_NAME not in flavors:
        raise ValueError(f"{os.fspath(model_uri)!r} is no gpuboost model: its flavours are {sorted(flavors)}.")
    return load(folder / flavors[mlflow.pyfunc.FLAVOR_NAME][mlflow.pyfunc.DATA])


def find_method(model: Any, name: object) -> Any:
    offered = [method for method in METHODS if hasattr(model, method)]
    if name not in offered:
        raise ValueError(f"method must be one of {offered} for a {type(model).__name__}, not {name!r}.")
    return getattr(model, str(name))


def kinds_of_columns(frame: pd.DataFrame) -> dict[Any, str]:
    return {name: infer_dtype(values) for name, values in frame.items()}


def signature_of_example(example: Any, result: Any) -> ModelSignature:
    if not isinstance(example, pd.DataFrame):
        return infer_signature(example, result)
    kinds = kinds_of_columns(example)
    # All columns have a type or none has. MLflow 3.10 pairs the rows of a mix wrongly if the index is shuffled.
    is_typed = all(kind in COLUMN_TYPES for kind in kinds.values())
    columns = [ColSpec(COLUMN_TYPES[kind] if is_typed else AnyType(), name) for name, kind in kinds.items()]
    return ModelSignature(Schema(columns), infer_signature(model_output=result).outputs)


def storable(example: Any) -> Any:
    if not isinstance(example, pd.DataFrame):
        return example
    kinds = kinds_of_columns(example)
    return example.astype({name: STORED_TYPES[kind] for name, kind in kinds.items() if kind in STORED_TYPES})


def with_parameters(signature: ModelSignature | None, method: str) -> ModelSignature:
    """MLflow passes a pyfunc only the parameters that its signature declares, and fills in their defaults."""
    parameters = ParamSchema([ParamSpec("method", "string", method), ParamSpec("coverage", "double", USUAL_COVERAGE)])
    if not signature:
        return ModelSignature(params=parameters)
    return ModelSignature(signature.inputs, signature.outputs, parameters)


class Pyfunc:
    """What MLflow wraps in a `PyFuncModel`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def get_raw_model(self) -> Any:
        return self.model

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        params = params or {}
        method = params.get("method", "predict")
        options = {"coverage": params.get("coverage", USUAL_COVERAGE)} if method == "predict_interval" else {}
        return find_method(self.model, method)(model_input, **options)


def _load_pyfunc(path: str) -> Pyfunc:
    """MLflow calls this by its name."""
    return Pyfunc(load(path))
