"""Which held-out predictions hold for the model that a fit ends with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster, start_scores
from gpuboost.engine.calibrating import calibrate, summarize
from gpuboost.engine.held_out import HeldOut, ScoreLog
from gpuboost.engine.identity import describe_parameters, digest_of, hash_targets
from gpuboost.engine.matching import FoldScores, needs_matching
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.model.model import Model


class Evidence(NamedTuple):
    """What a regression fit is calibrated by. A trial's predictions come before those for validation rows."""

    shifts_quantiles: bool
    trial: Sequence[FoldScores] = ()  # They hold only once the fit has all its rounds.
    has_unseen_validation: bool = False

    def make_log(self, data: TrainingData) -> ScoreLog | None:
        return ScoreLog(data) if self.has_unseen_validation and not self.trial else None

    def calibrate(self, model: Model, booster: Booster, parameters: Parameters, start: Model | None) -> Model:
        """`start` is the model that a warm start has added to."""
        data = booster.data
        if self.trial:
            return self.calibrate_by_trial(model, booster, parameters)

        # A warm start may finish a default fit that was cut short. That fit's trial then holds after all, though its
        # rows are gone, and so cannot be matched to the finished model.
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

    def calibrate_by_trial(self, model: Model, booster: Booster, parameters: Parameters) -> Model:
        by_fold = [fold.held_out for fold in self.trial]
        if model.forest.n_rounds < parameters.n_estimators:
            calibration = summarize(model, HeldOut.join(by_fold), self.shifts_quantiles)
            digest = digest_fit(booster.data, parameters)
            return model.with_calibration(replace(calibration, n_rounds=parameters.n_estimators, unfinished_fit=digest))
        if needs_matching(model):
            by_fold = [fold.matched(present_scores(booster, fold.compared_rows)) for fold in self.trial]
        return calibrate(model, HeldOut.join(by_fold), self.shifts_quantiles)


def present_scores(booster: Booster, row_numbers: HostArray) -> HostArray:
    """[row, output]: those of some training rows of any worker, in the user's units and in no given order."""
    data = booster.data
    own_numbers = data.parts[TRAIN].row_numbers
    rows = row_numbers if own_numbers is None else np.flatnonzero(np.isin(own_numbers, row_numbers))
    scores = booster.workspace.read_scores()
    own_scores = to_host(array_namespace(scores).take(scores, convert_like(rows, scores), axis=1))
    return data.score_scale.in_users_units(np.concatenate(data.communicator.allgather(own_scores.T)))


def digest_fit(data: TrainingData, parameters: Parameters) -> str:
    """It needs no pass over the features."""
    return digest_of([hash_targets(data.parts[TRAIN]), describe_parameters(parameters, data.schema)])
