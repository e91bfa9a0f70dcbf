"""The parts of a model as a file holds them. Whatever is restored is checked, since anyone may have written it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, KINDS, NUMBER, OFFSET
from gpuboost.data.label_features import COUNT, LABEL_FEATURE_KINDS, SET, STATISTIC, LabelFeature
from gpuboost.data.schema import Schema
from gpuboost.data.sum_features import SumFeature, Term
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.losses.links import LINKS, SHARE, Link
from gpuboost.model.forest import require

CLASS_KINDS = "biufOUSMm"  # NumPy's letters for the types that class labels may have
LONGEST_LABEL_BYTES = 1 << 16


def has_no_repeats(values: Any) -> bool:
    return isinstance(values, list) and len(set(values)) == len(values)


def describe_schema(schema: Schema) -> dict[str, Any]:
    return {
        "names": schema.names,
        "kinds": schema.kinds,
        "labels": list(schema.labels.items()),  # These are pairs, because JSON's keys can only be text.
        "label_features": [{"feature": number} | each.description for number, each in schema.label_features.items()],
        "sum_features": [
            {"feature": number, "terms": [term._asdict() for term in each.terms]}
            for number, each in schema.sum_features.items()
        ],
    }


def schema_arrays(schema: Schema) -> dict[str, HostArray]:
    arrays = {}
    for number, feature in schema.label_features.items():
        arrays[f"label_values/{number}"] = feature.values
        if feature.is_pair:
            arrays[f"label_keys/{number}"] = feature.keys
        if feature.kind == STATISTIC:
            arrays[f"row_sketch/{number}"] = feature.row_sketch
    return arrays


def restore_schema(header: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> Schema:
    kinds = list(header["kinds"])
    require(kinds and all(kind in KINDS for kind in kinds), "column kinds")
    require(kinds.count(OFFSET) <= 1 and kinds != [OFFSET], "column kinds")
    names = header["names"]
    require(names is None or (has_no_repeats(names) and len(names) == len(kinds)), "column names")

    labels = dict(header["labels"])
    categorical_columns = [column for column, kind in enumerate(kinds) if kind == CATEGORY]
    require(list(labels) == categorical_columns, "category labels")
    for column, own_labels in labels.items():
        require(type(column) is int and has_no_repeats(own_labels), "category labels")

    plain = Schema(names, kinds, labels)
    label_features = {}
    for description in header["label_features"]:
        label_features[description["feature"]] = restore_label_feature(description, arrays, plain)
    n_inputs = len(plain.feature_columns)
    sum_features = {each["feature"]: restore_sum_feature(each["terms"], plain) for each in header["sum_features"]}
    further = sorted([*(number for number in label_features if number >= n_inputs), *sum_features])
    require(further == list(range(n_inputs, n_inputs + len(further))), "feature numbers")

    counted = {(each.columns, each.keys.tobytes()) for each in label_features.values() if each.kind == COUNT}
    pairs = {(each.columns, each.keys.tobytes()) for each in label_features.values() if each.is_pair}
    require(pairs <= counted, "label features")

    schema = replace(plain, label_features=label_features, sum_features=sum_features)
    require((schema.label_counts <= MISSING_BIN).all(), "label features")
    return schema


def restore_sum_feature(descriptions: list[dict[str, Any]], schema: Schema) -> SumFeature:
    first, second = (
        Term(each["column"], each["centre"], each["factor"], tuple(each["quantiles"])) for each in descriptions
    )
    for term in (first, second):
        is_numeric = type(term.column) is int and term.column >= 0 and schema.kinds[term.column] == NUMBER
        numbers = [term.centre, term.factor, *term.quantiles]
        are_finite = all(type(number) is float and math.isfinite(number) for number in numbers)
        require(is_numeric and are_finite and len(term.quantiles) > 0, "sum features")
    require(first.column < second.column, "sum features")
    return SumFeature((first, second))


def restore_label_feature(
    description: Mapping[str, Any], arrays: Mapping[str, HostArray], schema: Schema
) -> LabelFeature:
    number = description["feature"]
    columns = tuple(description["columns"])
    are_whole_numbers = all(type(each) is int and each >= 0 for each in (number, description["signal"], *columns))
    are_categorical = len(columns) in (1, 2) and all(column in schema.labels for column in columns)
    require(description["kind"] in LABEL_FEATURE_KINDS and are_whole_numbers and are_categorical, "label features")
    require(description["along"] is None or description["along"] in schema.feature_columns, "label features")
    if number < len(schema.feature_columns):
        require(columns == (schema.feature_columns[number],), "label features")

    values = arrays[f"label_values/{number}"]
    feature = LabelFeature(
        description["kind"], columns, values, signal=description["signal"], along=description["along"]
    )
    n_entries = len(schema.labels[columns[0]])
    if feature.is_pair:
        keys = arrays[f"label_keys/{number}"]
        require(keys.ndim == 1 and keys.dtype == np.int64 and len(keys) > 0, "label features")
        require((keys[1:] > keys[:-1]).all() and feature.kind != SET, "label features")
        feature = replace(feature, keys=keys)
        n_entries = len(keys)
    require(values.shape == (n_entries + 1,) and values.dtype == np.float32, "label features")
    if feature.kind == SET:
        require(np.isin(values[~np.isnan(values)], np.arange(MISSING_BIN)).all(), "label features")
    if feature.kind == STATISTIC:
        sketch = arrays[f"row_sketch/{number}"]
        require(sketch.ndim == 1 and sketch.dtype == np.uint32, "row sketch")
        feature = replace(feature, row_sketch=sketch)
    return feature


def restore_link(description: Mapping[str, Any]) -> Link:
    link = Link(**description)
    require(link.name in (*LINKS, SHARE) and isinstance(link.score_factor, float), "link")
    require(isinstance(link.gives_classes, bool) and isinstance(link.sorts_outputs, bool), "link")
    require(link.has_spread is False or link == Link(has_spread=True), "link")
    return link


def plain_labels(classes: HostArray) -> list[Any]:
    """Dates and durations as their ticks, and bytes as text with a character for each byte."""
    if classes.dtype.kind in "Mm":
        return classes.view(np.int64).tolist()
    if classes.dtype.kind == "S":
        return [label.decode("latin-1") for label in classes.tolist()]
    return classes.tolist()


def is_plain(label: Any) -> bool:
    return isinstance(label, str | int | float)


def can_describe_classes(classes: HostArray) -> bool:
    """Whether a file gives these labels back as they are. An enum's member, say, would come back as its value."""
    are_built_in = all(type(label) in (str, int, float, bool) for label in plain_labels(classes))
    return are_built_in and classes.dtype.kind in CLASS_KINDS and classes.dtype.itemsize < LONGEST_LABEL_BYTES


def describe_classes(classes: HostArray | None) -> dict[str, Any] | None:
    if classes is None:
        return None
    labels = plain_labels(classes)
    for label in labels:
        if not is_plain(label):
            raise TypeError(f"A model file cannot hold the class label {label!r}. Use text or numbers, or pickle.")
    return {"type": classes.dtype.str, "labels": labels}


def restore_classes(description: Mapping[str, Any] | None) -> HostArray | None:
    if description is None:
        return None
    dtype = np.dtype(str(description["type"]))
    labels = description["labels"]
    require(all(map(is_plain, labels)) and has_no_repeats(labels) and len(labels) > 1, "classes")
    require(dtype.kind in CLASS_KINDS and dtype.itemsize < LONGEST_LABEL_BYTES, "classes")
    if dtype.kind == "S":
        labels = [label.encode("latin-1") for label in labels]
    return np.array(labels, dtype)


def restore_output_names(names: Any, n_outputs: int) -> tuple[str, ...]:
    are_text = has_no_repeats(names) and all(isinstance(name, str) for name in names)
    require(are_text and len(names) in (0, n_outputs), "output names")
    return tuple(names)


def typical_value_arrays(typical_values: Ragged) -> dict[str, HostArray]:
    return {"typical_values": typical_values.values, "typical_value_starts": typical_values.starts}


def restore_typical_values(arrays: Mapping[str, HostArray], schema: Schema) -> Ragged:
    values = arrays["typical_values"]
    starts = arrays["typical_value_starts"]
    require(values.ndim == 1 and values.dtype == np.float64, "typical values")
    require(starts.shape == (len(schema.column_of_feature) + 1,) and starts.dtype == np.int64, "typical values")
    require(starts[0] == 0 and starts[-1] == len(values) and (starts[:-1] <= starts[1:]).all(), "typical values")
    return Ragged(values, starts)


def restore_baseline(arrays: Mapping[str, HostArray]) -> HostArray:
    baseline = arrays["baseline"]
    require(baseline.ndim == 2 and len(baseline) == 2 and baseline.dtype == np.float64, "baseline hazard")
    times_rise = (np.diff(baseline[0]) > 0).all()
    require(np.isfinite(baseline).all() and times_rise, "baseline hazard")
    return baseline
