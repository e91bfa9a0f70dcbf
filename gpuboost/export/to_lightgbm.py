"""A LightGBM booster, made from LightGBM's text format: a header, a paragraph for each tree, and the parameters.

The format has no intercept, so each output's first tree takes it into its values, as in LightGBM's own models.
"""

import math
import re
from collections.abc import Iterable, Mapping

import lightgbm
import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.schema import Schema
from gpuboost.export.descriptions import codes_opposite_missing, with_intercept_in_trees
from gpuboost.export.links import InverseLink, inverse_link
from gpuboost.export.names import DistinctNames, feature_titles
from gpuboost.export.near_zero import refuse_splits_within_zone
from gpuboost.kernels.records import N_BINS, pack_sets
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model

# The bits of a split's `decision_type`.
CATEGORICAL = 1
DEFAULT_LEFT = 2
NAN_IS_MISSING = 8

COUNT_BITS = 31  # Counts are int32.
COUNT_HEADROOM = 1.0625  # It leaves room for the leaves whose counts are rounded up.

NO_OBJECTIVE = "custom"  # LightGBM then predicts the raw scores.
# LightGBM's objectives by their link: for one output, and for several if it has one. Several count as its classes.
OBJECTIVES: dict[InverseLink, tuple[str, str | None]] = {
    InverseLink.IDENTITY: ("regression", NO_OBJECTIVE),
    InverseLink.EXPONENTIAL: ("poisson", None),
    InverseLink.SIGMOID: ("binary", "multiclassova"),
    InverseLink.TWO_CLASSES: ("binary", None),
    InverseLink.SOFTMAX: ("multiclass", "multiclass"),
    InverseLink.SHARE: ("regression", NO_OBJECTIVE),
    InverseLink.TWO_SHARES: ("regression", None),
    InverseLink.MEAN_AND_SPREAD: (NO_OBJECTIVE, NO_OBJECTIVE),
}
# By the link's objective and our loss: an objective that predicts the same, and names the loss better.
CLOSER_OBJECTIVES = {
    ("regression", "absolute_error"): "regression_l1",
    ("regression", "huber"): "huber",
    ("regression", "quantile"): "quantile",
    ("regression", "lambdarank"): "lambdarank",
    ("poisson", "gamma"): "gamma",
    ("poisson", "tweedie"): "tweedie",
}

# With this, LightGBM refuses a frame with categories. Without it, it would take that frame's own codes for ours.
NO_PANDAS_CATEGORIES = "\npandas_categorical:[]\n"

# Spaces part the names, "=" parts a line, and `dump_model` puts names into JSON without escaping them.
UNSAFE_IN_NAME = re.compile(r'[\s\x00-\x1f\x7f-\x9f\ud800-\udfff=",:\[\]{}\\]')


def to_lightgbm(model: Model) -> lightgbm.Booster:
    parameters = objective_parameters(model)
    if model.schema.offset_column is not None:
        raise ValueError("LightGBM cannot add an offset_column to the trees' sum. Use to_onnx.")
    refuse_splits_within_zone(model)

    forest = with_intercept_in_trees(model.forest)
    counts = integer_covers(forest)
    codes_by_split = codes_opposite_missing(model)
    trees = [paragraph(tree_fields(forest, tree, counts, codes_by_split)) for tree in range(forest.n_trees)]
    header = paragraph(header_fields(model.schema, parameters) | {"tree_sizes": words(map(len, trees))})
    parameter_lines = "".join(f"[{name}: {value}]\n" for name, value in parameters.items())
    text = f"tree\n{header}{''.join(trees)}end of trees\n\nparameters:\n{parameter_lines}\nend of parameters\n"
    return lightgbm.Booster(model_str=text + NO_PANDAS_CATEGORIES)


def paragraph(fields: Mapping[str, object]) -> str:
    return "".join(f"{name}={value}\n" for name, value in fields.items()) + "\n"


def words(values: Iterable[object]) -> str:
    """Python writes a float with all the digits that are needed to read it back."""
    return " ".join(map(str, values.tolist() if isinstance(values, np.ndarray) else values))


# The header


def objective_parameters(model: Model) -> dict[str, object]:
    """The parameters of LightGBM that give the model's link."""
    link = inverse_link(model, "LightGBM", OBJECTIVES)
    for_one_output, for_several = OBJECTIVES[link]
    objective = for_one_output if model.n_outputs == 1 else for_several
    if objective is None:
        raise ValueError(f"LightGBM cannot {link.value} of several outputs. Use to_onnx, or a model for each output.")
    return {
        "objective": CLOSER_OBJECTIVES.get((objective, model.loss_name), objective),
        "num_class": model.n_outputs,
        "sigmoid": model.link.score_factor,
    }


def header_fields(schema: Schema, parameters: Mapping[str, object]) -> dict[str, object]:
    fields = {
        "version": "v4",
        "num_class": parameters["num_class"],
        "num_tree_per_iteration": parameters["num_class"],
        "label_index": 0,
        "max_feature_idx": len(schema.column_of_feature) - 1,
    }
    if parameters["objective"] != NO_OBJECTIVE:
        fields["objective"] = objective_line(parameters)
    infos = map(feature_info, schema.label_counts.tolist())
    return fields | {"feature_names": words(feature_names(schema)), "feature_infos": words(infos)}


def objective_line(parameters: Mapping[str, object]) -> str:
    """The objective with the parameters that it reads."""
    names_read = {"binary": ["sigmoid"], "multiclass": ["num_class"], "multiclassova": ["num_class", "sigmoid"]}
    objective = str(parameters["objective"])
    return words([objective, *(f"{name}:{parameters[name]}" for name in names_read.get(objective, []))])


def feature_names(schema: Schema) -> list[str]:
    """Distinct names that the format can hold. One that needs no change is never taken by one that does."""
    titles = feature_titles(schema)
    names = [UNSAFE_IN_NAME.sub("_", title) for title in titles]
    distinct = DistinctNames()
    for feature in sorted(range(len(names)), key=lambda each: names[each] != titles[each]):
        names[feature] = distinct.claim(names[feature])
    return names


def feature_info(n_codes: int) -> str:
    """A feature's range, or if it is categorical its codes after the −1 of missing values."""
    if n_codes == 0:
        return "[-inf:inf]"
    return ":".join(map(str, range(-1, n_codes)))


# The trees


def integer_covers(forest: Forest) -> HostArray:
    """[node]: its cover as a count, since LightGBM and shap weigh a node by that, and not by its weight.

    Covers that are no such whole numbers are scaled up as far as a count can go, which keeps about nine digits of the
    root's. Only the leaves are rounded, so that children still add up to their parent.
    """
    covers = forest.covers
    are_counts = covers.max() < 2**COUNT_BITS and (covers == np.rint(covers)).all()
    if not are_counts:
        _, exponent = math.frexp(covers.max() * COUNT_HEADROOM)
        covers = np.ldexp(covers, COUNT_BITS - exponent)
    counts = np.maximum(np.rint(covers), 1).astype(np.int64)
    for level in reversed(forest.levels):
        splits = level[~forest.is_leaf[level]]
        counts[splits] = counts[forest.left[splits]] + counts[forest.left[splits] + 1]
    return counts


def tree_fields(
    forest: Forest, tree: int, counts: HostArray, codes_by_split: Mapping[int, HostArray]
) -> dict[str, object]:
    """The format lists splits and leaves apart. `codes_by_split` is from `codes_opposite_missing`."""
    root = int(forest.starts[tree])
    span = np.arange(root, root + forest.sizes[tree])
    is_leaf = forest.is_leaf[span]
    split_numbers, leaf_numbers = span[~is_leaf], span[is_leaf]
    splits, leaves = forest.nodes[split_numbers], forest.nodes[leaf_numbers]
    # Splits count from 0 upwards, and leaves from −1 downwards.
    number_as_child = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)

    # A categorical split always sends missing values right. Where ours go left, the children change places.
    is_categorical = splits["categorical"] != 0
    missing_left = splits["missing_left"] != 0
    is_swapped = is_categorical & missing_left
    first_child = forest.left[split_numbers] - root
    decision_types = NAN_IS_MISSING + np.where(is_categorical, CATEGORICAL, DEFAULT_LEFT * missing_left)
    thresholds = splits["threshold"].astype(object)
    thresholds[is_categorical] = range(np.count_nonzero(is_categorical))  # Such a split has its set's number there.
    code_lists = [codes_by_split[node] for node in split_numbers[is_categorical].tolist()]

    return {
        "Tree": tree,
        "num_leaves": len(leaves),
        "num_cat": len(code_lists),
        "split_feature": words(splits["feature"]),
        "split_gain": words(splits["gain"]),
        "threshold": words(thresholds),
        "decision_type": words(decision_types),
        "left_child": words(number_as_child[first_child + is_swapped]),
        "right_child": words(number_as_child[first_child + ~is_swapped]),
        "leaf_value": words(leaves["value"]),
        "leaf_weight": words(leaves["weight"]),
        "leaf_count": words(counts[leaf_numbers]),
        "internal_value": words(splits["value"]),
        "internal_weight": words(splits["weight"]),
        "internal_count": words(counts[split_numbers]),
        **set_fields(code_lists),
        "is_linear": 0,
        "shrinkage": 1,
    }


def set_fields(code_lists: list[HostArray]) -> dict[str, str]:
    """A tree's category sets, as the 32-bit words of them all, and where each one's begin."""
    if not code_lists:
        return {}
    members = np.zeros((len(code_lists), N_BINS), bool)
    for row, codes in enumerate(code_lists):
        members[row, codes] = True
    sets = [np.trim_zeros(each, "b") for each in pack_sets(members)]
    boundaries = np.cumulative_sum([len(each) for each in sets], include_initial=True)
    return {"cat_boundaries": words(boundaries), "cat_threshold": words(np.concatenate(sets))}
