"""The parts of a model as a file holds them. Whatever is restored is checked, since anyone may have written it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import CATEGORY, KINDS, OFFSET
from gpuboost.data.schema import MAX_STATISTICS, Schema
from gpuboost.losses.links import LINKS, Link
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
        "n_statistics": schema.n_statistics,
    }


def restore_schema(header: Mapping[str, Any]) -> Schema:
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

    n_statistics = header["n_statistics"]
    require(type(n_statistics) is int and 1 <= n_statistics <= MAX_STATISTICS, "statistics")
    return Schema(names, kinds, labels, n_statistics)


def restore_link(description: Mapping[str, Any]) -> Link:
    link = Link(**description)
    require(link.name in LINKS and isinstance(link.score_factor, float), "link")
    require(isinstance(link.gives_classes, bool) and isinstance(link.sorts_outputs, bool), "link")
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


def restore_statistics(arrays: Mapping[str, HostArray], schema: Schema) -> dict[int, HostArray]:
    statistics = {feature: arrays[f"statistics/{feature}"] for feature in schema.statistic_features}
    for feature, table in statistics.items():
        require(table.shape == (schema.label_counts[feature],) and table.dtype == np.float32, "statistics")
    return statistics


def restore_typical_values(arrays: Mapping[str, HostArray], schema: Schema) -> HostArray:
    values = arrays["landmarks"]
    require(
        values.ndim == 2 and len(values) == len(schema.column_of_feature) and values.dtype == np.float64, "landmarks"
    )
    return values


def restore_baseline(arrays: Mapping[str, HostArray]) -> HostArray:
    baseline = arrays["baseline"]
    require(baseline.ndim == 2 and len(baseline) == 2 and baseline.dtype == np.float64, "baseline hazard")
    times_rise = (np.diff(baseline[0]) > 0).all()
    require(np.isfinite(baseline).all() and times_rise, "baseline hazard")
    return baseline
