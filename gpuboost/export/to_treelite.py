"""A Treelite model with float64 thresholds and leaves. Its builder is told of the nodes one at a time."""

from collections.abc import Mapping

import numpy as np
import treelite
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from gpuboost.array_types import HostArray
from gpuboost.export.descriptions import METADATA_KEY, codes_opposite_missing, describe_inputs
from gpuboost.export.links import InverseLink, inverse_link
from gpuboost.model.forest import LEAF, Forest
from gpuboost.model.model import MULTILABEL, Model

LARGEST_COUNT = 2**53
POSTPROCESSORS = {
    InverseLink.IDENTITY: "identity",
    InverseLink.EXPONENTIAL: "exponential",
    InverseLink.SIGMOID: "sigmoid",
    InverseLink.TWO_CLASSES: "sigmoid",
    InverseLink.SOFTMAX: "softmax",
    InverseLink.SHARE: "identity",
    InverseLink.TWO_SHARES: "identity",
    InverseLink.MEAN_AND_SPREAD: "identity",
}


def to_treelite(model: Model) -> treelite.Model:
    if model.schema.offset_column is not None:
        raise ValueError("Treelite cannot add an offset_column to the trees' sum. Use to_onnx.")
    builder = start_model(model)
    codes_by_split = codes_opposite_missing(model)
    for tree in range(model.forest.n_trees):
        add_tree(builder, model.forest, tree, codes_by_split)
    return builder.commit()


def start_model(model: Model) -> ModelBuilder:
    """A builder that knows all but the trees."""
    forest = model.forest
    link = inverse_link(model, "Treelite", POSTPROCESSORS)
    outputs = forest.output_of_tree.tolist()
    zeros = [0] * forest.n_trees

    # In Treelite a tree adds to one class of one target. Our outputs are the classes of a single target if there are
    # more than two classes, and otherwise they are targets with one class each.
    if link is InverseLink.SOFTMAX:
        task = "kMultiClf"
        n_classes_of_target = [forest.n_outputs]
        annotation = TreeAnnotation(num_tree=forest.n_trees, target_id=zeros, class_id=outputs)
    else:
        task = "kBinaryClf" if model.task in ("classification", MULTILABEL) else "kRegressor"
        n_classes_of_target = [1] * forest.n_outputs
        annotation = TreeAnnotation(num_tree=forest.n_trees, target_id=outputs, class_id=zeros)

    metadata = Metadata(
        num_feature=len(model.schema.column_of_feature),
        task_type=task,
        average_tree_output=False,
        num_target=len(n_classes_of_target),
        num_class=n_classes_of_target,
        leaf_vector_shape=(1, 1),
    )
    return ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=metadata,
        tree_annotation=annotation,
        postprocessor=PostProcessorFunc(name=POSTPROCESSORS[link], sigmoid_alpha=model.link.score_factor),
        base_scores=forest.intercept.tolist(),
        attributes={METADATA_KEY: describe_inputs(model)},
    )


def add_tree(builder: ModelBuilder, forest: Forest, tree: int, codes_by_split: Mapping[int, HostArray]) -> None:
    """Each node's key is its number within the tree. `codes_by_split` is from `codes_opposite_missing`."""
    root = int(forest.starts[tree])
    span = slice(root, root + forest.sizes[tree])
    records = forest.nodes[span][["feature", "threshold", "missing_left", "value"]].tolist()
    covers = forest.covers[span].tolist()
    counts = whole_counts(forest.covers[span], n_rows=forest.nodes["count"][root]).tolist()
    left_keys = (forest.left[span] - root).tolist()

    builder.start_tree()
    for key, (feature, threshold, missing_left, value) in enumerate(records):
        builder.start_node(key)
        split = {
            "feature_id": feature,
            "default_left": bool(missing_left),
            "left_child_key": left_keys[key],
            "right_child_key": left_keys[key] + 1,
        }
        if feature == LEAF:
            builder.leaf(value)
        elif root + key in codes_by_split:
            codes = codes_by_split[root + key].tolist()
            builder.categorical_test(category_list=codes, category_list_right_child=bool(missing_left), **split)
        else:
            builder.numerical_test(threshold=threshold, opname="<=", **split)
        builder.data_count(counts[key])
        builder.sum_hess(covers[key])  # XGBoost keeps its cover there, so that is where explainers look first.
        builder.end_node()
    builder.end_tree()


def whole_counts(covers: HostArray, n_rows: int) -> HostArray:
    """A tree's covers if they are whole numbers, and otherwise its rows shared out in their proportions."""
    root_cover = covers[0]
    are_whole = root_cover <= LARGEST_COUNT and (covers == np.rint(covers)).all()
    if are_whole:
        return covers.astype(np.int64)
    return np.maximum(np.rint(covers / root_cover * n_rows), 1).astype(np.int64)
