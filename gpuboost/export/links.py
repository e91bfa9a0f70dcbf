"""What an export must do to a model's raw scores.

A link is recognised by comparing it whole with the known ones. So a new name, or a new field of `Link` that is in use,
is refused until it is listed here. Each export then refuses the functions that it has no entry for.
"""

from collections.abc import Collection
from enum import Enum

from gpuboost.losses.links import SHARE, Link
from gpuboost.model.model import Model


class InverseLink(Enum):
    """A function from raw scores to predictions. Its value says what it does, for the message of a refusal.

    Under SIGMOID and TWO_CLASSES, the log-odds are the score times `Link.score_factor`.
    """

    IDENTITY = "leave the scores as they are"
    EXPONENTIAL = "take the exponential of each score"
    SIGMOID = "take the sigmoid of each score"
    TWO_CLASSES = "give the probabilities of two classes"
    SOFTMAX = "take the softmax of the scores"
    # A forest's score is a share already, which only rounding can take past 0 or 1.
    SHARE = "clip each score to a share"
    TWO_SHARES = "give the shares of two classes"
    CLASS_SHARES = "divide a forest's shares of several classes by their sum"
    SORT = "sort several quantiles, so they could cross"
    MEAN_AND_SPREAD = "give a mean and a spread"  # A format with no such link gives the two raw scores.


def known_links(model: Model) -> list[tuple[Link, InverseLink]]:
    """The links that a model with these classes and outputs may have."""
    factor = model.link.score_factor
    if model.classes is None:
        return [
            (Link("identity"), InverseLink.IDENTITY),
            (Link("log"), InverseLink.EXPONENTIAL),
            (Link("logit", score_factor=factor), InverseLink.SIGMOID),
            (Link("identity", sorts_outputs=True), InverseLink.SORT),
            (Link("identity", has_spread=True), InverseLink.MEAN_AND_SPREAD),
            (Link(SHARE), InverseLink.SHARE),
        ]
    if model.n_outputs == 1:
        return [
            (Link("logit", gives_classes=True, score_factor=factor), InverseLink.TWO_CLASSES),
            (Link(SHARE, gives_classes=True), InverseLink.TWO_SHARES),
        ]
    return [
        (Link("logit", gives_classes=True), InverseLink.SOFTMAX),
        (Link(SHARE, gives_classes=True), InverseLink.CLASS_SHARES),
    ]


def inverse_link(model: Model, export: str, supported: Collection[InverseLink]) -> InverseLink:
    """The model's inverse link, if it is among those that are `supported` by the format whose name is `export`."""
    for link, inverse in known_links(model):
        if link != model.link:
            continue
        if inverse not in supported:
            raise ValueError(f"{export} cannot {inverse.value}. Use to_onnx.")
        return inverse
    raise ValueError(f"A model with the loss {model.loss_name!r} and {model.link} cannot be exported to {export}.")
