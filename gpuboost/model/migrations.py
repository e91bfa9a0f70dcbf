"""The contents of older file formats, brought up to the current one.

This describes files that exist, so it spells out what their losses meant and does not ask today's loss classes.
"""

from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import starts_of
from gpuboost.model.container import Contents
from gpuboost.model.forest import require

FORMAT_1_LOG_LOSSES = ("poisson", "gamma", "tweedie")
FORMAT_1_LOSS_DEFAULTS: dict[str, dict[str, Any]] = {"huber": {"delta": None}, "tweedie": {"power": 1.5}}
FORMAT_1_MOST_CODES = 255  # A column with more labels had statistics in their place,
FORMAT_1_MOST_STATISTICS = 16  # one for each output up to this number.


def current_header(contents: Contents) -> dict[str, Any]:
    return header_from_format_1(contents.header) if contents.version == 1 else contents.header


def current_arrays(contents: Contents) -> dict[str, HostArray]:
    arrays = dict(contents.arrays)
    if contents.version == 1:
        for description in format_1_label_features(contents.header):
            number = description["feature"]
            for_missing_values = np.full(1, np.nan, np.float32)
            arrays[f"label_values/{number}"] = np.concatenate([arrays[f"statistics/{number}"], for_missing_values])
            arrays[f"row_sketch/{number}"] = np.empty(0, np.uint32)
        arrays |= format_1_typical_values(arrays.pop("landmarks"))
    return arrays


def format_1_typical_values(landmarks: HostArray) -> dict[str, HostArray]:
    """They were a table of [feature, value], filled up with NaN."""
    require(landmarks.ndim == 2 and landmarks.dtype == np.float64, "landmarks")
    is_value = ~np.isnan(landmarks)
    return {"typical_values": landmarks[is_value], "typical_value_starts": starts_of(is_value.sum(axis=1))}


def format_1_label_features(header: dict[str, Any]) -> list[dict[str, Any]]:
    """Each column with many labels had a statistic in its place, and then all had their next ones after the columns."""
    n_statistics = header["n_statistics"]
    require(type(n_statistics) is int and 1 <= n_statistics <= FORMAT_1_MOST_STATISTICS, "statistics")
    columns = [column for column, labels in header["labels"] if len(labels) > FORMAT_1_MOST_CODES]
    features = []
    for signal in range(n_statistics):
        for place, column in enumerate(columns):
            number = column if signal == 0 else len(header["kinds"]) + (signal - 1) * len(columns) + place
            features.append(
                {"feature": number, "kind": "statistic", "columns": [column], "signal": signal, "along": None}
            )
    return features


def read_format_1_loss(parameters: dict[str, Any]) -> tuple[str, str, Any]:
    """The loss's name, its link's name, and its quantile level or levels, which may be None."""
    loss = parameters["loss"]
    quantile = parameters.get("quantile")
    if isinstance(loss, str):
        name = loss
    else:
        described = dict(loss["pairs"])
        name = described["name"]
        if "link" in described:  # It was the user's own loss.
            return name, described["link"], None
        quantile = dict(described["arguments"]["pairs"]).get("quantile")
    return name, "log" if name in FORMAT_1_LOG_LOSSES else "identity", quantile


def read_format_1_loss_parameters(parameters: dict[str, Any], quantiles: list[float]) -> dict[str, Any]:
    """A built-in loss's parameters. Format 1 has nothing of a user's formulas."""
    if quantiles:
        return {"quantile": quantiles}
    loss = parameters["loss"]
    if isinstance(loss, str):
        return FORMAT_1_LOSS_DEFAULTS.get(loss, {})
    described = dict(loss["pairs"])
    return dict(described["arguments"]["pairs"]) if "arguments" in described else {}


def header_from_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 left the link to be derived from the estimator's parameters."""
    loss_name, link_name, quantile = read_format_1_loss(header["parameters"])
    if quantile is None:
        quantiles = []
    elif isinstance(quantile, list):
        quantiles = quantile
    else:
        quantiles = [quantile]

    is_classifier = header["task"] == "classification"
    link = {
        "name": "logit" if is_classifier else link_name,
        "gives_classes": is_classifier,
        "score_factor": 2.0 if is_classifier and loss_name == "exponential" else 1.0,
        "sorts_outputs": len(quantiles) > 1,
    }
    # Format 1 recorded neither of the last two. To ask for `event` in vain does less harm than to ignore censoring.
    has_censoring = header["task"] == "survival"
    added = {
        "loss": loss_name,
        "loss_parameters": read_format_1_loss_parameters(header["parameters"], quantiles),
        "link": link,
        "quantiles": quantiles,
        "label_features": format_1_label_features(header),
        "sum_features": [],
        "has_offset": False,
        "has_censoring": has_censoring,
    }
    return header | added
