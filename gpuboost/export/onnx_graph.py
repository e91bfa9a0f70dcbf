"""Collecting the parts of an ONNX graph. Values are known by their names, which never clash with a column's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from gpuboost.array_types import HostArray
from gpuboost.export.names import DistinctNames

ML_DOMAIN = "ai.onnx.ml"
ML_OPERATORS = {"LabelEncoder", "TreeEnsemble"}
OPERATOR_SETS = {"": 21, ML_DOMAIN: 5}  # by domain; version 5 brought TreeEnsemble
IR_VERSION = 10  # It is the first with these operator sets, so that older runtimes can load the file.

TEXT = np.dtype(object)  # ONNX's strings are Python's, in arrays of this type.

Operand = str | HostArray  # a value's name, or a constant


def integers(*values: int) -> HostArray:
    """A constant for the axes, shapes and positions that operators take."""
    return np.array(values, np.int64)


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Inputs and outputs have any number of rows, and the further axes that are given. Declare the inputs first."""

    def __init__(self) -> None:
        self.names = DistinctNames()
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.nodes: list[NodeProto] = []
        self.constants: dict[bytes, TensorProto] = {}  # by their contents, so that equal ones are stored once

    def input(self, wanted_name: str, dtype: DTypeLike, *further_axes: int) -> str:
        name = self.names.claim(wanted_name)
        self.inputs.append(helper.make_tensor_value_info(name, element_type(dtype), [None, *further_axes]))
        return name

    def output(self, wanted_name: str, value: str, dtype: DTypeLike, *further_axes: int) -> None:
        name = self.names.claim(wanted_name)
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, element_type(dtype), [None, *further_axes]))

    def constant(self, values: HostArray) -> str:
        tensor = numpy_helper.from_array(values)
        contents = tensor.SerializeToString()
        if contents not in self.constants:
            tensor.name = self.names.claim("constant")
            self.constants[contents] = tensor
        return self.constants[contents].name

    def step(self, operator: str, *operands: Operand, n_results: int = 1, **attributes: Any) -> str:
        """Apply an operator, and give its first result."""
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        results = [self.names.claim(operator) for _ in range(n_results)]
        domain = ML_DOMAIN if operator in ML_OPERATORS else None
        self.nodes.append(helper.make_node(operator, inputs, results, domain=domain, **attributes))
        return results[0]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.step("Cast", value, to=element_type(dtype))

    def stack(self, values: Sequence[str]) -> str:
        """From [row] values to [row, value]. The runtime raises if they differ in length."""
        # With a step for each value, ONNX Runtime's loading time would grow as the square of a wide table's columns.
        return self.step("ConcatFromSequence", self.step("SequenceConstruct", *values), axis=1, new_axis=1)

    def unstack(self, table: str, width: int) -> list[str]:
        """The reverse of `stack`."""
        return [self.step("Gather", table, np.array(position), axis=1) for position in range(width)]

    def look_up(self, value: str, keys: HostArray, numbers: HostArray, otherwise: int) -> str:
        """For each element, the int64 number of the key that it equals. The runtime keeps them in a hash table."""
        return self.step(
            "LabelEncoder",
            value,
            keys_tensor=numpy_helper.from_array(keys),
            values_tensor=numpy_helper.from_array(numbers.astype(np.int64)),
            default_tensor=numpy_helper.from_array(integers(otherwise)),
        )

    def to_model(self, metadata: dict[str, str]) -> ModelProto:
        graph = helper.make_graph(self.nodes, "gpuboost", self.inputs, self.outputs, list(self.constants.values()))
        operator_sets = [helper.make_opsetid(domain, version) for domain, version in OPERATOR_SETS.items()]
        model = helper.make_model(graph, opset_imports=operator_sets, ir_version=IR_VERSION, producer_name="gpuboost")
        helper.set_model_props(model, metadata)
        return model
