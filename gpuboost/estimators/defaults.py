"""What "auto" stands for. docs/parameters.md states these rules.

They decide the model, so they use only operations that give the same result on every machine.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from gpuboost.engine.parameters import Parameters
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.losses import Loss, Tweedie
from gpuboost.losses.base import USUAL_LEAF_ROWS
from gpuboost.losses.classification import Logistic
from gpuboost.losses.listwise import ListwiseLoss

USUAL_RATE = 0.1  # This goes with a given n_estimators. A rate that depended on that number would break warm starts.
LOWEST_RATE = 0.04
LOWEST_REFINED_RATE = 0.015
MOST_ROUNDS = 10_000
LARGE_ROWS = 100_000  # from which time counts for more, and varied trees gain little
FEWEST_NODE_COLUMNS = 4

PLAIN_TREES: dict[str, Any] = {
    "max_depth": 6,
    "depth_spread": 0,
    "random_splits": 0.0,
    "min_samples_leaf": USUAL_LEAF_ROWS,
    "l2_regularization": 1.0,
    "subsample": 0.8,
    "max_features": 0.4,
}
VARIED_TREES: dict[str, Any] = {
    "max_depth": 9,
    "depth_spread": 8,
    "random_splits": 0.85,
    "min_samples_leaf": 2,
    "l2_regularization": 3.0,
    "subsample": 0.9,
    "max_features": 0.6,
}
DEPTH_ON_LARGE_DATA = 8

# The trial, which chooses the rounds on held-out rows.
N_FOLDS = 5
FEWEST_GROUPS = 10  # With fewer rows or queries, besides copies, the rounds go by rule.
MOST_CHOSEN_ROUNDS = 2000  # at the automatic rate, and half as many with several outputs. It bounds prediction's time.
MOST_CHOSEN_ROUNDS_ON_LARGE_DATA = 1200
ENOUGH_HELD_ROWS = 20_000  # No further fold is run once this many rows are held out,
ENOUGH_HELD_TELLING_ROWS = 2000  # and this many of them are outside the commonest class, or are events or claims.
MOST_FOLD_ROWS = 400_000  # in all folds together, unless there is only one
FEWEST_SAMPLED_ROWS = 100_000  # A trial takes half of the rows, but at least and at most about these many.
MOST_SAMPLED_ROWS = 2_000_000
SPEED_UP = 2.5  # A trial has this many times the automatic or the given rate, and as many times fewer rounds.
LARGE_DATA_SPEED_UP = 3.0
HIGHEST_SPED_UP_RATE = 0.2
PATIENCE_LEARNING = 2.0  # A trial ends when rounds that add up to this much learning rate have brought nothing.
LEAST_PATIENCE = 20
TRIAL_TOLERANCE = 1e-6  # as `Monitor.relative_tolerance`. It ends a trial on noiseless data.
CANDIDATE_MARGIN = 0.002  # A later candidate must lower the loss by this share, since an earlier one is simpler.
DOUBT = 1.0  # A gain that is within this many standard errors of zero earns no rounds.

# These automatic values go by another parameter, and so a warm start chooses them anew if that one has changed.
GOES_BY = {
    "max_depth": "max_leaf_nodes",
    "depth_spread": "max_depth",
    "subsample": "bootstrap",
    "max_features": "max_features_per_tree",
    "max_delta_step": "learning_rate",
}


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def cube_root(number: int) -> int:
    """Rounded down, whatever the last bit of the library's root."""
    nearest = round(math.cbrt(number))
    return nearest - 1 if nearest**3 > number else nearest


def total_learning(loss: Loss, n_rows: int) -> float:
    """The aim for the learning rate times the rounds. The more the rows show, the further a model may follow them."""
    total = min(max(cube_root(n_rows), 16), 100)
    # A yes or no, a count or a place in an order says less about its row than a measured number does.
    has_noisy_target = isinstance(loss, Logistic | Tweedie | ListwiseLoss)
    return total * (0.5 if has_noisy_target else 1.0)


def has_several_predictions(loss: Loss) -> bool:
    """Such a model gets fewer rounds. A mean needs as many with a spread beside it as without."""
    return loss.n_outputs > 1 and not loss.prediction_link().has_spread


def planned_rounds(loss: Loss) -> int:
    return 500 if has_several_predictions(loss) else 1000


def automatic_rate(loss: Loss, n_rows: int) -> float:
    """The rate of a fit whose rounds are chosen, by a trial or by early stopping."""
    return max(total_learning(loss, n_rows) / planned_rounds(loss), LOWEST_RATE)


def clip_rounds(rounds: float) -> int:
    return max(round(min(rounds, MOST_ROUNDS)), 1)


def most_chosen_rounds(loss: Loss, n_rows: int, rate: float) -> int:
    """The most that a trial may choose. A lower rate than the automatic one may have more rounds."""
    rounds = MOST_CHOSEN_ROUNDS if n_rows < LARGE_ROWS else MOST_CHOSEN_ROUNDS_ON_LARGE_DATA
    if has_several_predictions(loss):
        rounds //= 2
    return clip_rounds(rounds * max(automatic_rate(loss, n_rows) / rate, 1.0))


def rounds_by_rule(loss: Loss, n_rows: int, rate: float) -> int:
    """For data of which nothing useful can be held out."""
    return clip_rounds(total_learning(loss, n_rows) / rate)


def trial_patience(rate: float) -> int:
    return max(clip_rounds(PATIENCE_LEARNING / rate), LEAST_PATIENCE)


def trusted_rounds(best_round: int, gains: Sequence[float], n_folds: int = N_FOLDS) -> float:
    """The best round, or fewer if the folds disagree. `gains` has each fold's, from the first round to the best.

    On little data even pure noise has a lucky round. So unless every fold gains, the rounds shrink by James and
    Stein's factor, which is the share of the mean gain's square that is not put down to chance.
    """
    is_judged = len(gains) == n_folds > 1 and all(map(math.isfinite, gains))
    if not is_judged or min(gains) > 0:
        return best_round
    mean_gain = math.fsum(gains) / n_folds
    if mean_gain <= 0:
        return 1
    deviations = [gain / mean_gain - 1 for gain in gains]
    relative_variance_of_mean = math.fsum(each * each for each in deviations) / (n_folds * (n_folds - 1))
    return 1 + (best_round - 1) * max(1 - DOUBT * DOUBT * relative_variance_of_mean, 0)


def sped_up(parameters: Parameters, loss: Loss, factor: float) -> Parameters:
    """The parameters at a higher learning rate, for a run whose trees serve only to choose."""
    rate = max(min(factor * parameters.learning_rate, HIGHEST_SPED_UP_RATE), parameters.learning_rate)
    if parameters.max_delta_step == loss.step_bound(parameters.learning_rate):
        return replace(parameters, learning_rate=rate, max_delta_step=loss.step_bound(rate))
    return replace(parameters, learning_rate=rate)


class TrialSchedule(NamedTuple):
    """How a trial is run, and how its rounds translate to the final fit's."""

    sample_share: float  # of the rows, which are then dealt into N_FOLDS folds
    n_folds_run: int
    speed_up: float

    def trial_parameters(self, final: Parameters, loss: Loss) -> Parameters:
        """Those of a trial for a final fit, whose `n_estimators` is the most that it may have."""
        trial = sped_up(final, loss, self.speed_up)
        return replace(trial, n_estimators=math.ceil(final.n_estimators / self.rounds_factor(final, trial)))

    def rounds_factor(self, final: Parameters, trial: Parameters) -> float:
        """The final rounds for each round of the trial. A lower rate needs more, and more rows can bear more."""
        training_share = self.sample_share * (N_FOLDS - 1) / N_FOLDS
        return trial.learning_rate / final.learning_rate / math.sqrt(training_share)

    def final_rounds(self, final: Parameters, trial: Parameters, trial_rounds: float) -> int:
        return min(clip_rounds(trial_rounds * self.rounds_factor(final, trial)), final.n_estimators)


def plan_trial(n_rows: int, n_telling_rows: int, fewest_folds: int = 1, uses_all_rows: bool = False) -> TrialSchedule:
    """All folds on small data, and fewer as the rows grow, down to one held-out part of a sample."""
    n_sampled = n_rows if uses_all_rows else min(max(n_rows // 2, FEWEST_SAMPLED_ROWS), MOST_SAMPLED_ROWS, n_rows)
    sample_share = n_sampled / n_rows
    held_share = sample_share / N_FOLDS
    wanted_folds = max(ENOUGH_HELD_ROWS / n_rows, ENOUGH_HELD_TELLING_ROWS / n_telling_rows) / held_share
    n_folds_run = max(min(round(wanted_folds), N_FOLDS, MOST_FOLD_ROWS // n_sampled), fewest_folds)
    speed_up = SPEED_UP if n_rows < LARGE_ROWS else LARGE_DATA_SPEED_UP
    return TrialSchedule(sample_share, n_folds_run, speed_up)


def choose_trees(values: Mapping[str, Any], loss: Loss, n_rows: int, n_columns: int) -> dict[str, Any]:
    """The automatic values that shape a tree, given the estimator's own.

    Where the rounds are free and the rows are not many, trees that differ from each other average to a smoother model.
    They learn more slowly, which a given number of rounds could not make up for.
    """
    are_varied = values["n_estimators"] == "auto" and n_rows < LARGE_ROWS
    trees = dict(VARIED_TREES if are_varied else PLAIN_TREES)
    if n_rows >= LARGE_ROWS:
        trees["max_depth"] = DEPTH_ON_LARGE_DATA
    if values["max_leaf_nodes"] is not None:
        trees["max_depth"] = None
    if values["max_depth"] != "auto" or trees["max_depth"] is None:
        trees["depth_spread"] = 0
    if loss.fewest_leaf_rows() > USUAL_LEAF_ROWS:
        trees["min_samples_leaf"] = loss.fewest_leaf_rows()
    trees["min_samples_leaf"] = min(max(n_rows // 20, 1), trees["min_samples_leaf"])
    if values["bootstrap"]:
        trees["subsample"] = 1.0
    tree_columns = n_columns * values["max_features_per_tree"]
    trees["max_features"] = min(max(trees["max_features"], FEWEST_NODE_COLUMNS / tree_columns), 1.0)
    return trees


def automatic_names(estimator: BoostingParameters) -> list[str]:
    """The fields of `Parameters` that the estimator leaves to "auto"."""
    values = {field.name: getattr(estimator, field.name) for field in fields(Parameters)}
    return [name for name, value in values.items() if isinstance(value, str) and value == "auto"]


def is_schedule_free(estimator: BoostingParameters) -> bool:
    return estimator.n_estimators == "auto" and estimator.learning_rate == "auto"


def refine_schedule(estimator: BoostingParameters, chosen: Parameters, loss: Loss, n_rows: int) -> Parameters:
    """Spread the learning that held-out rows have chosen over more, smaller steps, unless there are many already."""
    if not is_schedule_free(estimator) or n_rows >= LARGE_ROWS or chosen.n_estimators >= planned_rounds(loss):
        return chosen
    learning = chosen.learning_rate * chosen.n_estimators
    rate = max(learning / planned_rounds(loss), LOWEST_REFINED_RATE)
    refined = replace(chosen, learning_rate=rate, n_estimators=clip_rounds(learning / rate))
    if estimator.max_delta_step == "auto":
        return replace(refined, max_delta_step=loss.step_bound(rate))
    return refined


def keep_earlier_values(values: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """Put an earlier fit's value in place of each "auto", apart from the rounds."""
    for name, value in values.items():
        is_automatic = isinstance(value, str) and value == "auto"
        if not is_automatic or name == "n_estimators" or name not in earlier:
            continue
        basis = GOES_BY.get(name)
        if basis is None or values[basis] in ("auto", earlier.get(basis)):
            values[name] = earlier[name]


def resolve_parameters(
    estimator: BoostingParameters,
    loss: Loss,
    n_rows: int,
    n_columns: int,
    stops_early: bool,
    earlier: Mapping[str, Any] | None = None,
) -> Parameters:
    """The estimator's parameters with a value in place of each "auto", and with a seed.

    Automatic rounds become the most that may be chosen. `earlier` has the values of the fit that a warm start adds to.
    """
    values = {}
    for field in fields(Parameters):
        value = getattr(estimator, field.name)
        values[field.name] = value.item() if isinstance(value, np.generic) else value
    if earlier is not None:
        keep_earlier_values(values, earlier)

    if values["learning_rate"] == "auto":
        has_given_rounds = values["n_estimators"] != "auto"
        values["learning_rate"] = USUAL_RATE if has_given_rounds else automatic_rate(loss, n_rows)
    automatic = {
        "n_estimators": MOST_ROUNDS if stops_early else most_chosen_rounds(loss, n_rows, values["learning_rate"]),
        **choose_trees(values, loss, n_rows, n_columns),
        "max_label_pairs": 0,
        "summed_columns": (),
        "max_delta_step": loss.step_bound(values["learning_rate"]),
    }
    for name, value in automatic.items():
        if values[name] == "auto":
            values[name] = value
    if estimator.depth_spread == "auto" and values["max_depth"] is None:
        values["depth_spread"] = 0  # There is no limit to take it off, whatever an earlier fit had.
    values["summed_columns"] = tuple(values["summed_columns"])
    values["random_state"] = draw_seed(values["random_state"])
    return Parameters(**values)
