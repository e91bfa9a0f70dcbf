"""An ONNX graph in double precision: a TreeEnsemble, the intercept, and the link.

X  --TreeEnsemble-->  sums  --Add intercept-->  score  --inverse link-->  prediction

The offset of a model with an `offset_column` is the last column of X, and is added with the intercept.
"""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from gpuboost.array_types import HostArray
from gpuboost.export.descriptions import METADATA_KEY, codes_opposite_missing, describe_inputs
from gpuboost.export.links import InverseLink, inverse_link
from gpuboost.model.model import Model

ML_DOMAIN = "ai.onnx.ml"
OPERATOR_SETS = {"": 21, ML_DOMAIN: 5}  # by domain; version 5 brought TreeEnsemble
IR_VERSION = 10  # It is the first with these operator sets, so that older runtimes can load the file.

# TreeEnsemble's numbers for the two tests that splits make.
BRANCH_LEQ = 0
BRANCH_MEMBER = 6

OPERATORS = {
    InverseLink.IDENTITY: "Identity",
    InverseLink.EXPONENTIAL: "Exp",
    InverseLink.SIGMOID: "Sigmoid",
    InverseLink.SOFTMAX: "Softmax",
}


def to_onnx(model: Model) -> ModelProto:
    """A graph from "X", as [row, feature], to "prediction" and "score", as [row, output or class]."""
    link_steps, link_constants = apply_link(model)
    score_steps, score_constants = raw_score(model)
    steps = [tree_ensemble(model), *score_steps, *link_steps]
    constants = score_constants | link_constants
    n_inputs = len(model.schema.column_of_feature) + (model.schema.offset_column is not None)

    if model.class_labels:
        prediction_width = len(model.class_labels)
    else:
        prediction_width = model.n_outputs
    graph = helper.make_graph(
        steps,
        name="gpuboost",
        inputs=[declare_matrix("X", n_inputs)],
        outputs=[declare_matrix("prediction", prediction_width), declare_matrix("score", model.n_outputs)],
        initializer=[numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    operator_sets = [helper.make_opsetid(domain, version) for domain, version in OPERATOR_SETS.items()]
    exported = helper.make_model(graph, opset_imports=operator_sets, ir_version=IR_VERSION, producer_name="gpuboost")
    helper.set_model_props(exported, {METADATA_KEY: describe_inputs(model)})
    return exported


def declare_matrix(name: str, width: int) -> ValueInfoProto:
    """An input or output of float64, with any number of rows."""
    return helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None, width])


def raw_score(model: Model) -> tuple[list[NodeProto], dict[str, HostArray]]:
    """The steps from "sums" to "score", and their constants by name."""
    constants = {"intercept": model.forest.intercept}
    if model.schema.offset_column is None:
        return [helper.make_node("Add", ["sums", "intercept"], ["score"])], constants
    steps = [
        helper.make_node("Gather", ["X", "last"], ["offset"], axis=1),
        helper.make_node("Sum", ["sums", "intercept", "offset"], ["score"]),
    ]
    return steps, constants | {"last": np.array([-1], np.int64)}


def apply_link(model: Model) -> tuple[list[NodeProto], dict[str, HostArray]]:
    """The steps from "score" to "prediction", and their constants by name.

    TreeEnsemble has a `post_transform` for this, but some runtimes ignore it.
    """
    link = inverse_link(model, "ONNX", set(InverseLink))
    if link is InverseLink.TWO_CLASSES:
        # The one score is broadcast to the log-odds of each class.
        factors = [-model.link.score_factor, model.link.score_factor]
        scale = helper.make_node("Mul", ["score", "factor"], ["logit"])
        sigmoid = helper.make_node("Sigmoid", ["logit"], ["prediction"])
        return [scale, sigmoid], {"factor": np.array(factors)}
    if link is InverseLink.SORT:
        # ONNX has no operator that sorts, but TopK gives the k smallest in order, and k can be all of them.
        sort = helper.make_node("TopK", ["score", "all"], ["prediction", "order"], largest=0)
        return [sort], {"all": np.array([model.n_outputs], np.int64)}
    return [helper.make_node(OPERATORS[link], ["score"], ["prediction"])], {}


def tree_ensemble(model: Model) -> NodeProto:
    """The step from "X" to "sums". The operator lists splits and leaves apart, and numbers each kind from 0."""
    forest = model.forest
    is_leaf = forest.is_leaf
    # A tree must start at a split. So a root that is a leaf is listed as a split too, with both branches to itself.
    is_listed_as_split = ~is_leaf | (forest.depth == 0)
    splits = np.flatnonzero(is_listed_as_split)
    split_number = np.cumsum(is_listed_as_split) - 1
    leaf_number = np.cumsum(is_leaf) - 1
    number_as_child = np.where(is_leaf, leaf_number, split_number)
    left = forest.left[splits]
    right = np.where(is_leaf[splits], left, left + 1)

    # A categorical split tests for the codes that do not go with missing values, so those always take its false branch.
    nodes = forest.nodes[splits]
    is_categorical = nodes["categorical"] != 0
    missing_left = nodes["missing_left"] != 0
    true_is_right = is_categorical & missing_left
    child_if_true = np.where(true_is_right, right, left)
    child_if_false = np.where(true_is_right, left, right)
    missing_is_true = missing_left & ~is_categorical
    modes = np.where(is_categorical, BRANCH_MEMBER, BRANCH_LEQ).astype(np.uint8)

    return helper.make_node(
        "TreeEnsemble",
        ["X"],
        ["sums"],
        domain=ML_DOMAIN,
        n_targets=forest.n_outputs,
        tree_roots=split_number[forest.starts[:-1]].tolist(),
        nodes_featureids=np.where(is_leaf[splits], 0, nodes["feature"]).tolist(),
        nodes_modes=numpy_helper.from_array(modes),
        nodes_splits=numpy_helper.from_array(nodes["threshold"]),
        nodes_missing_value_tracks_true=missing_is_true.astype(int).tolist(),
        nodes_truenodeids=number_as_child[child_if_true].tolist(),
        nodes_trueleafs=is_leaf[child_if_true].astype(int).tolist(),
        nodes_falsenodeids=number_as_child[child_if_false].tolist(),
        nodes_falseleafs=is_leaf[child_if_false].astype(int).tolist(),
        leaf_targetids=forest.output_of_node[is_leaf].tolist(),
        leaf_weights=numpy_helper.from_array(forest.nodes["value"][is_leaf]),
        membership_values=membership_values(model),
    )


def membership_values(model: Model) -> TensorProto | None:
    """The codes of all categorical splits in one list, with a NaN after those of each, or None if there are none."""
    lists = [np.append(codes, np.nan) for codes in codes_opposite_missing(model).values()]
    if not lists:
        return None
    return numpy_helper.from_array(np.concatenate(lists))
