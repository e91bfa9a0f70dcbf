"""Which held-out predictions hold for the model that a fit ends with."""

from dataclasses import replace
from typing import NamedTuple

from gpuboost.engine.booster import Booster, start_scores
from gpuboost.engine.calibrating import calibrate, summarize
from gpuboost.engine.held_out import HeldOut, ScoreLog
from gpuboost.engine.identity import describe_parameters, digest_of, hash_targets
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.model.model import Model


class Evidence(NamedTuple):
    """What a regression fit is calibrated by. A trial's predictions come before those for validation rows."""

    shifts_quantiles: bool
    trial: HeldOut | None = None  # They hold only once the fit has all its rounds.
    has_unseen_validation: bool = False

    def make_log(self, data: TrainingData) -> ScoreLog | None:
        return ScoreLog(data) if self.has_unseen_validation and self.trial is None else None

    def calibrate(self, model: Model, booster: Booster, parameters: Parameters, start: Model | None) -> Model:
        """`start` is the model that a warm start has added to."""
        data = booster.data
        if self.trial is not None:
            calibration = summarize(model, self.trial, self.shifts_quantiles)
            if model.forest.n_rounds < parameters.n_estimators:
                digest = digest_fit(data, parameters)
                calibration = replace(calibration, n_rounds=parameters.n_estimators, unfinished_fit=digest)
            return model.with_calibration(calibration)

        # A warm start may finish a default fit that was cut short. That fit's trial then holds after all.
        awaited = None if start is None else start.calibration
        if awaited is not None and awaited.unfinished_fit and awaited.unfinished_fit == digest_fit(data, parameters):
            if model.forest.n_rounds == awaited.n_rounds:
                return model.with_calibration(replace(awaited, unfinished_fit=""))
            if booster.score_log is None:
                return model.with_calibration(awaited)

        log = booster.score_log
        if log is None:
            return model
        scores = log.by_round.get(model.forest.n_rounds)
        if scores is None:  # The round is from before a checkpoint or a warm start.
            scores = start_scores(data, model.forest)[:, log.rows]
        return calibrate(model, log.held_out(scores), self.shifts_quantiles)


def digest_fit(data: TrainingData, parameters: Parameters) -> str:
    """It needs no pass over the features."""
    return digest_of([hash_targets(data.parts[TRAIN]), describe_parameters(parameters, data.schema)])
