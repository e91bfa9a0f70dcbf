"""From raw scores to predictions.

A raw score is the intercept plus the trees' leaves. The inverse of the loss's link turns it into a mean or a
probability. The functions here use the traced `exp`, so that predictions too are the same on every device.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.functions import exp
from gpuboost.exact.values import Value, where
from gpuboost.kernels.formulas import ARRAY_FORMULAS, Formulas, sum_classes

apply = ARRAY_FORMULAS.apply  # for array code that has no kernel set at hand


def sigmoid_pair(log_odds: Value) -> tuple[Value, Value]:
    """The probabilities of no and of yes: 1 / (1 + exp(log_odds)) and 1 / (1 + exp(−log_odds)).

    Neither is computed as 1 minus the other, which would round a small one to zero.
    """
    odds_of_unlikely = exp(-abs(log_odds))
    likely = 1 / (odds_of_unlikely + 1)
    unlikely = odds_of_unlikely * likely
    is_yes_likely = log_odds > 0
    no = where(is_yes_likely, unlikely, likely)
    yes = where(is_yes_likely, likely, unlikely)
    return no, yes


def sigmoid(log_odds: Value) -> Value:
    _, yes = sigmoid_pair(log_odds)
    return yes


def clip_share(share: Value) -> Value:
    """Rounding may take a mean of shares just past 0 or 1."""
    return where(share > 0, where(share < 1, share, 1), 0)


def label_share(share: Value) -> Value:
    """scikit-learn wants a matrix of labels' probabilities strictly between 0 and 1, so it stays a last bit inside."""
    last_bit = 2.0**-53
    return where(share > last_bit, where(share < 1, share, 1 - last_bit), last_bit)


def share_pair(share: Value) -> tuple[Value, Value]:
    yes = clip_share(share)
    return 1 - yes, yes


def class_shares(scores: Array, formulas: Formulas) -> Array:
    """Probabilities as [row, class]. Each class has trees of its own, so the shares need not add up to 1."""
    if scores.shape[1] == 1:
        return formulas.apply(share_pair, scores)
    xp = array_namespace(scores)
    shares = formulas.apply(clip_share, scores)
    # A few trees may all deny a row their own class. The classes are then equally likely.
    shares = xp.where(sum_classes(shares) > 0, shares, 1.0)
    return shares / sum_classes(shares)


SHARE = "share"  # the link of a forest's classifier, whose score is the mean share of a class in a row's leaves
INVERSE_LINKS: dict[str, Callable[[Value], Value]] = {"log": exp, "logit": sigmoid}
LINKS = ("identity", *INVERSE_LINKS)  # what `Loss.link` may be
MEAN_AND_SPREAD = ("mean", "log std")  # what readers are told of the outputs of a model with a spread


@dataclass(frozen=True)
class Link:
    """All that turns raw scores into predictions. It holds no code, so a model file can hold it."""

    # As `Loss.link`: a score is the prediction itself ("identity"), its "log" or its "logit". Or it is a SHARE.
    name: str = "identity"
    # The predictions are probabilities of classes: of two classes for one output, and else of one for each output.
    gives_classes: bool = False
    # The log-odds of two classes, or of a label, are this times the score.
    score_factor: float = 1.0
    # The outputs are quantiles at rising levels. Sorting keeps them from crossing, and never raises the loss.
    sorts_outputs: bool = False
    # The two outputs are the mean, which is the prediction, and the logarithm of the standard deviation.
    has_spread: bool = False

    @property
    def shares_target(self) -> bool:
        """Whether several outputs describe one numeric target."""
        return self.sorts_outputs or self.has_spread

    def moves_with_target(self, n_outputs: int) -> HostArray:
        """[output]: whether it takes the offset and the targets' scale. A spread does not."""
        return np.array([True, False]) if self.has_spread else np.ones(n_outputs, bool)

    def offset_by_output(self, offset: HostArray, n_outputs: int) -> HostArray:
        """What an offset, as [row], adds to the raw scores, as [row, output]."""
        return np.where(self.moves_with_target(n_outputs), offset[:, None], 0.0)

    @property
    def even_score(self) -> float:
        """The score at which two classes are equally likely."""
        return 0.5 if self.name == SHARE else 0.0

    def predictions(self, scores: Array, formulas: Formulas = ARRAY_FORMULAS) -> Array:
        """From float64 scores as [row, output] to [row, output] or [row, class], on the same device."""
        if self.name == SHARE:
            return class_shares(scores, formulas) if self.gives_classes else formulas.apply(label_share, scores)
        if self.gives_classes:
            if scores.shape[1] == 1:
                return formulas.apply(sigmoid_pair, scores * self.score_factor)
            return formulas.softmax(scores)
        if self.sorts_outputs:
            # Adding zero turns −0.0 into 0.0. The two are equal, so libraries could sort them either way.
            return array_namespace(scores).sort(scores + 0.0, axis=1)
        if self.has_spread:
            return array_namespace(scores).asarray(scores[:, :1], copy=True)  # A view would not be contiguous.
        if self.name == "identity":
            return scores
        if self.score_factor != 1:
            scores = scores * self.score_factor
        return formulas.apply(INVERSE_LINKS[self.name], scores)
