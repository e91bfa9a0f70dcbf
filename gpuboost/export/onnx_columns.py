"""The steps of an ONNX graph that do the work of `encode`: from an input for each column to the trees' features.

labels  --look up-->  codes  --Gather-->  a label feature, or the code as a number
two columns' codes  --look up-->  place of the pair  --Gather-->  a label feature
two columns' numbers  --scale and add-->  a sum feature
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuboost.data.columns import MISSING_CODE, OFFSET, Label
from gpuboost.data.label_features import CODE_BITS, LabelFeature
from gpuboost.data.spellings import KnownLabels
from gpuboost.data.sum_features import SumFeature
from gpuboost.export import onnx_labels
from gpuboost.export.names import column_titles
from gpuboost.export.onnx_graph import TEXT, Graph, integers
from gpuboost.kernels.arrays import SMALLEST_FLOAT32
from gpuboost.model.model import Model


class Input(NamedTuple):
    """One input of the graph, as [row]."""

    name: str
    dtype: np.dtype[Any]
    known: KnownLabels | None  # if it takes labels


class ColumnInputs:
    """A graph's inputs: one for each column, and one for the offset of a model that was fitted with `offset`."""

    def __init__(self, graph: Graph, model: Model) -> None:
        self.graph = graph
        self.model = model
        self.schema = schema = model.schema
        titles = column_titles(schema)
        self.inputs = [self._declare(title, schema.labels.get(column)) for column, title in enumerate(titles)]
        self.offset: str | None = None
        if schema.offset_column is not None:
            self.offset = self.inputs[schema.offset_column].name
        elif model.has_offset:
            self.inputs.append(self._declare("offset", labels=None))
            self.offset = self.inputs[-1].name
        self.codes = self._codes_by_column()
        self.places_of_pairs: dict[tuple[tuple[int, ...], bytes], str] = {}  # by a feature's columns and keys

    def _declare(self, title: str, labels: Sequence[Label] | None) -> Input:
        if labels is None:
            return Input(self.graph.input(title, np.float64), np.dtype(np.float64), None)
        dtype = onnx_labels.input_type(labels)
        return Input(self.graph.input(title, dtype), dtype, KnownLabels(labels))

    def _codes_by_column(self) -> dict[int, str]:
        """For the categorical columns: int64 [row], with MISSING_CODE for missing and unseen labels."""
        graph = self.graph
        texts = [each.name for each in self.inputs if each.dtype == TEXT]
        simplified = dict(zip(texts, onnx_labels.simplify_columns(graph, texts), strict=True))
        codes = {}
        for column, (name, dtype, known) in enumerate(self.inputs):
            if known is None:
                continue
            if dtype == TEXT:
                codes[column] = onnx_labels.codes_of_texts(graph, name, simplified[name], known)
            elif dtype.kind == "f":
                codes[column] = onnx_labels.codes_of_floats(graph, name, known)
            else:
                codes[column] = onnx_labels.codes_of_integers(graph, name, known, dtype)
        return codes

    def matrix(self) -> str:
        """Float64 [row, feature]. Any offset is last, as in `encode`."""
        features = [self._feature(feature) for feature in range(len(self.schema.column_of_feature))]
        if self.offset is not None:
            features.append(self.offset)
        return self.graph.stack(features)

    def _feature(self, feature: int) -> str:
        schema = self.schema
        if feature in schema.label_features:
            return self._label_feature(schema.label_features[feature])
        if feature in schema.sum_features:
            return self._sum_feature(schema.sum_features[feature])
        column = int(schema.column_of_feature[feature])
        if column not in self.codes:
            return self.inputs[column].name
        number_of_code = np.append(np.arange(len(schema.labels[column])), np.nan)  # MISSING_CODE picks the last entry.
        return self.graph.step("Gather", number_of_code, self.codes[column])

    def _label_feature(self, feature: LabelFeature) -> str:
        places = self._places_of_pair(feature) if feature.is_pair else self.codes[feature.columns[0]]
        return self.graph.cast(self.graph.step("Gather", feature.values, places), np.float64)

    def _places_of_pair(self, feature: LabelFeature) -> str:
        """Where each row's `pair_keys` is among the feature's, or MISSING_CODE. A pair's features share this."""
        graph = self.graph
        pair = (feature.columns, feature.keys.tobytes())
        if pair not in self.places_of_pairs:
            first, second = (graph.step("Sub", self.codes[each], integers(MISSING_CODE)) for each in feature.columns)
            keys = graph.step("Add", graph.step("Mul", first, integers(1 << CODE_BITS)), second)
            places = np.arange(len(feature.keys))
            self.places_of_pairs[pair] = graph.look_up(keys, feature.keys, places, otherwise=MISSING_CODE)
        return self.places_of_pairs[pair]

    def _sum_feature(self, feature: SumFeature) -> str:
        """The steps of `SumFeature.compute`."""
        graph = self.graph
        terms = []
        for term in feature.terms:
            centred = graph.step("Sub", self.inputs[term.column].name, np.array(term.centre))
            terms.append(graph.step("Mul", centred, np.array(term.factor)))
        total = graph.cast(graph.step("Add", *terms), np.float32)
        is_subnormal = graph.step("Less", graph.step("Abs", total), np.array(SMALLEST_FLOAT32, np.float32))
        return graph.cast(graph.step("Where", is_subnormal, np.array(0, np.float32), total), np.float64)

    def describe(self) -> str:
        """JSON that tells a server what to pass: the classes, and each input's column, kind, type and missing value."""
        columns = [(self.schema.name_of(column), kind) for column, kind in enumerate(self.schema.kinds)]
        columns.append((None, OFFSET))  # This is for the input that follows the columns', if there is one.
        descriptions = []
        for (name, dtype, known), (column, kind) in zip(self.inputs, columns, strict=False):
            missing = None if known is None else onnx_labels.missing_label(known, dtype)
            type_name = "str" if dtype == TEXT else dtype.name
            descriptions.append({"name": name, "column": column, "kind": kind, "type": type_name, "missing": missing})
        return json.dumps({"inputs": descriptions, "classes": self.model.class_labels}, default=str)
