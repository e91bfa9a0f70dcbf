"""A Treelite model with float64 thresholds and leaves."""

import numpy as np
import treelite
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from gpuboost.export import category_rules, describe_inputs, describe_link
from gpuboost.model.forest import LEAF
from gpuboost.model.model import Model


def start_model(model: Model) -> ModelBuilder:
    forest, (link, factor) = model.forest, describe_link(model.link, model.n_outputs)
    outputs, zeros = (np.arange(len(forest.sizes)) % forest.n_outputs).tolist(), [0] * len(forest.sizes)
    if len(model.class_labels) > 2:
        task, n_classes, annotation = "kMultiClf", [len(model.class_labels)], TreeAnnotation(len(zeros), zeros, outputs)
    else:
        task, n_classes = "kBinaryClf" if model.class_labels else "kRegressor", [1] * forest.n_outputs
        annotation = TreeAnnotation(len(zeros), outputs, zeros)
    return ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=Metadata(len(model.schema.sources), task, False, len(n_classes), n_classes, (1, 1)),
        tree_annotation=annotation,
        postprocessor=PostProcessorFunc(name=link, sigmoid_alpha=factor),
        base_scores=forest.intercept.tolist(),
        attributes={"gpuboost": describe_inputs(model)},
    )


def to_treelite(model: Model) -> treelite.Model:
    if model.link.sorts_outputs:
        raise ValueError("Treelite cannot sort several quantiles, so they could cross. Use to_onnx, or one quantile.")
    forest, builder, rules = model.forest, start_model(model), category_rules(model)
    columns = [forest.nodes[name].tolist() for name in ("feature", "threshold", "missing_left", "value", "count")]
    for node, (feature, threshold, missing_left, value, count) in enumerate(zip(*columns, strict=True)):
        root = int(forest.starts[forest.tree_of_node[node]])
        left = int(forest.left[node]) - root
        if node == root:
            builder.start_tree()
        builder.start_node(node - root)
        test = {
            "feature_id": feature,
            "default_left": bool(missing_left),
            "left_child_key": left,
            "right_child_key": left + 1,
        }
        if feature == LEAF:
            builder.leaf(value)
        elif node in rules:
            builder.categorical_test(
                category_list=rules[node].tolist(), category_list_right_child=bool(missing_left), **test
            )
        else:
            builder.numerical_test(threshold=threshold, opname="<=", **test)
        builder.data_count(count)
        builder.end_node()
        if node + 1 == root + forest.sizes[forest.tree_of_node[node]]:
            builder.end_tree()
    return builder.commit()
