"""An ONNX graph: a TreeEnsemble in double precision, the intercept, and the link."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from gpuboost.export import category_rules, describe_inputs, describe_link
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model

AT_MOST, MEMBER = 0, 6  # node modes
IR_VERSION = 10  # the first with these operator sets, so that older runtimes can load the file


def tree_ensemble(model: Model) -> Any:
    forest, rules = model.forest, category_rules(model)
    nodes = forest.nodes
    is_leaf = nodes["feature"] == LEAF
    # A tree must start at a split, so a lone leaf gets one with both branches on itself.
    is_split = ~is_leaf | (forest.depth == 0)
    splits, split_number = np.flatnonzero(is_split), np.cumsum(is_split) - 1
    number = np.where(is_leaf, np.cumsum(is_leaf) - 1, split_number)
    is_set, missing_left = nodes["categorical"][splits] != 0, nodes["missing_left"][splits] != 0
    left, right = forest.left[splits], forest.left[splits] + ~is_leaf[splits]
    true, false = np.where(is_set & missing_left, (right, left), (left, right))
    members = [np.append(codes, np.nan) for codes in rules.values()]
    return helper.make_node(
        "TreeEnsemble",
        ["X"],
        ["sums"],
        domain="ai.onnx.ml",
        n_targets=forest.n_outputs,
        tree_roots=split_number[forest.starts[:-1]].tolist(),
        nodes_featureids=np.maximum(nodes["feature"][splits], 0).tolist(),
        nodes_modes=numpy_helper.from_array(np.where(is_set, MEMBER, AT_MOST).astype(np.uint8)),
        nodes_splits=numpy_helper.from_array(nodes["threshold"][splits]),
        nodes_missing_value_tracks_true=(missing_left & ~is_set).astype(int).tolist(),
        nodes_truenodeids=number[true].tolist(),
        nodes_trueleafs=is_leaf[true].astype(int).tolist(),
        nodes_falsenodeids=number[false].tolist(),
        nodes_falseleafs=is_leaf[false].astype(int).tolist(),
        leaf_targetids=(forest.tree_of_node[is_leaf] % forest.n_outputs).tolist(),
        leaf_weights=numpy_helper.from_array(nodes["value"][is_leaf]),
        membership_values=numpy_helper.from_array(np.concatenate(members)) if members else None,
    )


def to_onnx(model: Model) -> ModelProto:
    (link, factor), n_outputs = describe_link(model.link, model.n_outputs), model.forest.n_outputs
    constants, width = {"intercept": model.forest.intercept}, len(model.class_labels) or n_outputs
    steps = [tree_ensemble(model), helper.make_node("Add", ["sums", "intercept"], ["score"])]
    # The operator's own post_transform is ignored by some runtimes, so the link is spelt out.
    if link == "sigmoid":
        constants["factor"] = np.array([-factor, factor] if model.class_labels else [factor])
        steps += [
            helper.make_node("Mul", ["score", "factor"], ["logit"]),
            helper.make_node("Sigmoid", ["logit"], ["prediction"]),
        ]
    elif model.link.sorts_outputs:
        constants["all"] = np.array([n_outputs], np.int64)
        steps.append(helper.make_node("TopK", ["score", "all"], ["prediction", "order"], largest=0))
    else:
        operator = {"identity": "Identity", "exponential": "Exp", "softmax": "Softmax"}[link]
        steps.append(helper.make_node(operator, ["score"], ["prediction"]))

    def matrix(name: str, n_columns: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None, n_columns])

    inputs, outputs = (
        [matrix("X", len(model.schema.sources))],
        [matrix("prediction", width), matrix("score", n_outputs)],
    )
    tensors = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(steps, "gpuboost", inputs, outputs, tensors)
    operator_sets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    exported = helper.make_model(graph, opset_imports=operator_sets, ir_version=IR_VERSION, producer_name="gpuboost")
    helper.set_model_props(exported, {"gpuboost": describe_inputs(model)})
    return exported
