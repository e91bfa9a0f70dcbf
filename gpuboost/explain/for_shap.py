"""SHAP values in the shap library's own container."""

from typing import Any

import numpy as np
import shap

from gpuboost.array_types import HostArray
from gpuboost.data.columns import in_user_units
from gpuboost.data.schema import Schema
from gpuboost.data.tables import Table
from gpuboost.explain.shapley import expected_value
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.model.model import Model


def plain(text: Any) -> str:
    """shap's plots would read dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def in_words(schema: Schema, data: HostArray) -> HostArray:
    """Codes as their labels, and seconds as dates."""
    shown = data.astype(object)
    for column, kind in enumerate(schema.kinds):
        own = in_user_units(kind, data[:, column])
        if column in schema.labels:
            labels = np.array([*map(plain, schema.labels[column]), "missing"], object)
            shown[:, column] = labels[np.nan_to_num(own, nan=-1).astype(int)]
        elif own.dtype.kind != "f":
            shown[:, column] = list(map(str, own.tolist()))
    return shown


def explanation(model: Model, table: Table, values: HostArray) -> Any:
    schema, n_columns = model.schema, len(model.schema.kinds)
    matrix = schema.matrix(table, numpy_kernels(), "the model")
    data = to_host(matrix.read(slice(0, table.shape[0]), slice(0, n_columns))).astype(np.float64)
    return shap.Explanation(
        values,
        base_values=np.broadcast_to(expected_value(model.forest), (len(values), *values.shape[2:])).copy(),
        data=data,
        display_data=None if schema.is_numeric else in_words(schema, data),
        feature_names=list(map(plain, schema.titles)),
        output_names=list(map(plain, model.class_labels)) if len(model.class_labels) > 2 else None,
    )
