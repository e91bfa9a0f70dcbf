"""Keeping a fit's finished rounds, so that it can go on from them after a break."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from gpuboost.engine.booster import Booster, Rounds
from gpuboost.engine.identity import Identity, identify
from gpuboost.engine.matching import FoldScores, fold_arrays, restore_folds
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.training_data import TrainingData
from gpuboost.model import container
from gpuboost.model.forest import Forest, require

SAVE_SECONDS = 5.0  # the least time between two saves
WORK_PER_SAVE = 20  # A large model is saved less often, so that the fit works this many times as long as it saves.


class Choice(NamedTuple):
    """What held-out rows have chosen for a fit."""

    candidate: int  # a position among the sets of parameters that were tried
    n_rounds: int
    best_score: float | None = None  # as in `FitResult`
    folds: tuple[FoldScores, ...] = ()  # the predictions of a regression's trial


def read_choice(folds: tuple[FoldScores, ...], candidate: Any, n_rounds: Any, best_score: Any = None) -> Choice:
    return Choice(int(candidate), int(n_rounds), None if best_score is None else float(best_score), folds)


class Checkpoint(NamedTuple):
    identity: Identity  # It covers the chosen parameters, and so refuses a choice that was made for another fit.
    rounds: Rounds
    choice: Choice | None = None


class Checkpointer:
    """Gives a fit the rounds of an earlier attempt, and keeps its own for another thread to fetch."""

    def __init__(self, earlier: Checkpoint | None = None, title: str = "The earlier attempt") -> None:
        """`title` names the earlier checkpoint in errors."""
        self.earlier = earlier
        self.title = title
        self.identity: Identity = {}
        self.choice: Choice | None = None  # A fit that makes one sets it before its final rounds.
        self.booster: Booster | None = None
        self.n_rounds = 0  # The booster may be past the round at which a callback stopped the fit.

    def resume(self, data: TrainingData, parameters: Parameters, monitor: Monitor) -> Rounds | None:
        """The rounds to go on from, if there are any. They must be of this very fit."""
        self.identity = identify(data, parameters, monitor)
        if self.earlier is None:
            return None
        for subject, digest in self.identity.items():
            if self.earlier.identity.get(subject) != digest:
                raise ValueError(
                    f"{self.title} is of a fit with other {subject}. Give another path, or delete it to start anew."
                )
        forest, metrics = self.earlier.rounds
        forest.check(data.schema.categorical)
        require(forest.n_outputs == data.loss.n_outputs, "number of outputs")
        require(metrics.shape == (forest.n_rounds, len(data.parts), len(monitor.metrics)), "history")
        return self.earlier.rounds

    def note(self, booster: Booster, n_rounds: int) -> None:
        """The fit calls this after each batch of rounds."""
        self.n_rounds = n_rounds
        self.booster = booster

    def finish(self, booster: Booster, n_rounds: int) -> None:
        """The fit calls this at its end, whatever ended it."""
        self.n_rounds = n_rounds
        self.booster = booster
        self.earlier = self.latest()
        self.booster = None  # It holds the device's memory.

    def latest(self) -> Checkpoint | None:
        n_rounds = self.n_rounds
        booster = self.booster  # The fit's thread may let go of it at any moment.
        if booster is None:
            return self.earlier
        forest, metrics = booster.result()
        return Checkpoint(self.identity, Rounds(forest.rounds(0, n_rounds), metrics[:n_rounds]), self.choice)


class FileCheckpointer(Checkpointer):
    """Keeps the checkpoint in a file too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.next_save_time = 0.0
        if not self.path.resolve().parent.is_dir():
            raise FileNotFoundError(f"The folder of checkpoint={str(path)!r} does not exist.")
        earlier = self.read() if self.path.exists() else None
        super().__init__(earlier, f"The checkpoint {str(path)!r}")

    def read(self) -> Checkpoint:
        try:
            contents = container.read(self.path)
            identity = dict(contents.header["checkpoint"])
            rounds = Rounds(Forest.from_tables(contents.arrays), contents.arrays["metrics"])
            choice = contents.header.get("choice")
            folds = restore_folds(contents.arrays, rounds.forest.n_outputs)
            return Checkpoint(identity, rounds, None if choice is None else read_choice(folds, *choice))
        except (ValueError, LookupError, TypeError) as error:
            reason = error if isinstance(error, ValueError) else "it is not a checkpoint"
            raise ValueError(f"Cannot resume from {str(self.path)!r}, which is left as it is: {reason}.") from error

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_save_time

    def write(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            return
        began = time.monotonic()
        forest, metrics = checkpoint.rounds
        arrays = forest.tables() | {"metrics": metrics}
        header: dict[str, Any] = {"checkpoint": checkpoint.identity, "choice": None}
        if checkpoint.choice is not None:
            *header["choice"], folds = checkpoint.choice
            arrays |= fold_arrays(folds)
        container.write(self.path, container.Contents(header, arrays))
        seconds = time.monotonic() - began
        self.next_save_time = time.monotonic() + max(SAVE_SECONDS, WORK_PER_SAVE * seconds)

    def note(self, booster: Booster, n_rounds: int) -> None:
        super().note(booster, n_rounds)
        if self.is_due:
            self.write(self.latest())

    def finish(self, booster: Booster, n_rounds: int) -> None:
        super().finish(booster, n_rounds)
        self.write(self.latest())
