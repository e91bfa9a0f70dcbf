"""An ONNX graph in double precision: a TreeEnsemble and the link.

matrix  --TreeEnsemble-->  sums  --add any offset-->  score  --inverse link-->  prediction

The matrix is either the input "X", or is made from an input for each column. Any offset is its last column.
"""

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from gpuboost.export.descriptions import METADATA_KEY, codes_opposite_missing, describe_inputs, with_intercept_in_trees
from gpuboost.export.onnx_columns import ColumnInputs
from gpuboost.export.onnx_graph import Graph, integers
from gpuboost.export.onnx_outputs import add_label, add_outputs
from gpuboost.model.model import Model

# TreeEnsemble's numbers for the two tests that splits make.
BRANCH_LEQ = 0
BRANCH_MEMBER = 6


def to_onnx(model: Model) -> ModelProto:
    """A graph from "X", as [row, feature], to "prediction" and "score", as [row, output or class]."""
    graph = Graph()
    has_offset = model.schema.offset_column is not None
    matrix = graph.input("X", np.float64, len(model.schema.column_of_feature) + has_offset)
    add_outputs(graph, model, raw_score(graph, model, matrix, has_offset))
    return graph.to_model({METADATA_KEY: describe_inputs(model)})


def to_onnx_of_columns(model: Model) -> ModelProto:
    """A graph from the columns, each as [row], to the same outputs and a classifier's "label"."""
    graph = Graph()
    columns = ColumnInputs(graph, model)
    score = raw_score(graph, model, columns.matrix(), has_offset=columns.offset is not None)
    add_outputs(graph, model, score)
    add_label(graph, model, score)
    return graph.to_model({METADATA_KEY: columns.describe()})


def raw_score(graph: Graph, model: Model, matrix: str, has_offset: bool) -> str:
    score = tree_ensemble(graph, model, matrix)
    if not has_offset:
        return score
    offset = graph.step("Gather", matrix, integers(-1), axis=1)
    takes_offset = model.link.moves_with_target(model.n_outputs).astype(np.float64)
    return graph.step("Add", score, graph.step("Mul", offset, takes_offset))


def tree_ensemble(graph: Graph, model: Model, matrix: str) -> str:
    """Each output's intercept plus its leaves. The operator lists splits and leaves apart, and numbers each from 0."""
    forest = with_intercept_in_trees(model.forest)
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

    return graph.step(
        "TreeEnsemble",
        matrix,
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
