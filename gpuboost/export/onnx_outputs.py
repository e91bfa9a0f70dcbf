"""The steps of an ONNX graph from the raw score, as [row, output], to the graph's outputs.

TreeEnsemble has a `post_transform` for the link, but some runtimes ignore it.
"""

from typing import assert_never

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import REAL_DTYPE_KINDS
from gpuboost.data.integers import exact_array
from gpuboost.export.links import InverseLink, inverse_link
from gpuboost.export.onnx_graph import TEXT, Graph, integers
from gpuboost.losses.links import SHARE
from gpuboost.model.model import MULTILABEL, Model

ZERO = np.array(0.0)
ONE = np.array(1.0)


def add_outputs(graph: Graph, model: Model, score: str) -> None:
    """The outputs "prediction", "score" and any "std"."""
    n_predictions = 1 if model.link.has_spread else model.n_outputs
    graph.output("prediction", predictions(graph, model, score), np.float64, len(model.class_labels) or n_predictions)
    graph.output("score", score, np.float64, model.n_outputs)
    if model.link.has_spread:
        graph.output("std", graph.step("Exp", graph.step("Gather", score, integers(1), axis=1)), np.float64, 1)


def predictions(graph: Graph, model: Model, score: str) -> str:
    """The steps of `Link.predictions`."""
    factor = model.link.score_factor
    link = inverse_link(model, "ONNX", set(InverseLink))
    match link:
        case InverseLink.IDENTITY:
            return score
        case InverseLink.EXPONENTIAL:
            return graph.step("Exp", score)
        case InverseLink.SIGMOID:
            return graph.step("Sigmoid", graph.step("Mul", score, np.array(factor)))
        case InverseLink.TWO_CLASSES:  # The one score is broadcast to the log-odds of each class.
            return graph.step("Sigmoid", graph.step("Mul", score, np.array([-factor, factor])))
        case InverseLink.SOFTMAX:
            return graph.step("Softmax", score)
        case InverseLink.SHARE:
            return graph.step("Clip", score, ZERO, ONE)
        case InverseLink.TWO_SHARES:
            share = graph.step("Clip", score, ZERO, ONE)
            return graph.step("Concat", graph.step("Sub", ONE, share), share, axis=1)
        case InverseLink.CLASS_SHARES:
            return class_shares(graph, score)
        case InverseLink.SORT:  # ONNX cannot sort, but TopK gives the k smallest in order, and k can be all of them.
            return graph.step("TopK", score, integers(model.n_outputs), n_results=2, largest=0)
        case InverseLink.MEAN_AND_SPREAD:
            return graph.step("Gather", score, integers(0), axis=1)
        case _:
            assert_never(link)


def class_shares(graph: Graph, score: str) -> str:
    """Each share over the sum of all. If all are zero, the classes are equally likely."""
    shares = graph.step("Clip", score, ZERO, ONE)
    has_any = graph.step("Greater", graph.step("ReduceSum", shares, integers(1)), ZERO)
    shares = graph.step("Where", has_any, shares, ONE)
    return graph.step("Div", shares, graph.step("ReduceSum", shares, integers(1)))


def add_label(graph: Graph, model: Model, score: str) -> None:
    """A classifier's output "label", as `Model.likely_labels` or `Model.likeliest_classes` chooses it."""
    if model.task == MULTILABEL:
        graph.output("label", is_likelier_than_not(graph, model, score), np.int64, model.n_outputs)
    if model.classes is None:
        return
    if model.n_outputs == 1:
        class_numbers = graph.step("Squeeze", is_likelier_than_not(graph, model, score), integers(1))
    else:
        merits = class_shares(graph, score) if model.link.name == SHARE else score
        class_numbers = graph.step("ArgMax", merits, axis=1, keepdims=0)
    classes = plain_classes(model)
    graph.output("label", graph.step("Gather", classes, class_numbers), classes.dtype)


def is_likelier_than_not(graph: Graph, model: Model, score: str) -> str:
    """As int64 [row, output]."""
    return graph.cast(graph.step("Greater", score, np.array(model.link.even_score)), np.int64)


def plain_classes(model: Model) -> HostArray:
    """The classes in a type that ONNX has: numbers and truth values as they are, and all else as text."""
    assert model.classes is not None
    classes = exact_array(model.class_labels) if model.classes.dtype == object else model.classes
    if classes.dtype.kind in REAL_DTYPE_KINDS:
        return classes
    return classes.astype(str).astype(TEXT)
