"""SHAP values in the shap library's own container, which its plots take. Only this module imports that library."""

import numpy as np
import shap

from gpuboost.array_types import HostArray
from gpuboost.data.columns import MISSING_CODE, in_user_units
from gpuboost.data.schema import Schema
from gpuboost.data.tables import Table
from gpuboost.explain.shapley import expected_value
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses.links import MEAN_AND_SPREAD
from gpuboost.model.model import Model


def explanation(model: Model, table: Table, values: HostArray) -> shap.Explanation:
    """Wrap a table's SHAP values, which are [row, column] or [row, column, output], with its data and names."""
    schema = model.schema
    # This matrix has each column's codes, without label features, so labels can be shown.
    matrix = schema.matrix(table, numpy_kernels(), "the model")
    all_rows = slice(0, table.shape[0])
    data = to_host(matrix.read(all_rows)).astype(np.float64)
    if schema.offset_column is not None:
        # The offset is its own SHAP value.
        offset = values[:, schema.offset_column].reshape(len(values), model.n_outputs)[:, 0]
        data = np.insert(data, schema.offset_column, offset, axis=1)

    display_data = None
    if not schema.is_numeric:
        display_data = in_words(schema, data)

    output_names = [plain_text(name) for name in model.output_names] or None
    if len(model.class_labels) > 2:  # Two classes share one output.
        output_names = [plain_text(label) for label in model.class_labels]
    elif model.link.has_spread:
        output_names = list(MEAN_AND_SPREAD)

    shape_without_columns = (len(values), *values.shape[2:])
    return shap.Explanation(
        values,
        base_values=np.full(shape_without_columns, expected_value(model.forest)),
        data=data,
        display_data=display_data,
        feature_names=[plain_text(title) for title in schema.titles],
        output_names=output_names,
    )


def in_words(schema: Schema, data: HostArray) -> HostArray:
    """Encoded [row, column] data as objects: codes become their labels, and seconds become dates or durations."""
    shown = data.astype(object)
    for column, kind in enumerate(schema.kinds):
        values = in_user_units(kind, data[:, column])
        is_time = values.dtype.kind != "f"
        if column in schema.labels:
            labels = [plain_text(label) for label in schema.labels[column]]
            labels.append("missing")  # MISSING_CODE picks the last entry.
            codes = np.nan_to_num(values, nan=MISSING_CODE).astype(int)
            shown[:, column] = np.array(labels, object)[codes]
        elif is_time:
            shown[:, column] = [str(time) for time in values.tolist()]
    return shown


def plain_text(value: object) -> str:
    """Escape dollar signs, between which shap's plots would read a user's text as mathematics."""
    return str(value).replace("$", r"\$")
