"""What the engine hands a kernel set to start a fit: the settings, the rows' targets and scores, and the loss."""

from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.exact.program import Program
from gpuboost.exact.sums import integer_weights
from gpuboost.kernels.cells import CellLayout
from gpuboost.kernels.records import LoopState, Settings

N_DERIVATIVES = 2  # A loss's program gives the gradient and the hessian first.


def margin_of_draws(n_rows: int) -> int:
    """How far a bootstrap's draws, or its distinct rows, can be above their mean.

    The draws follow a Poisson law. They pass 16 standard deviations, and a constant that covers small counts, with a
    probability below 1e-50. The distinct rows vary less.
    """
    return 256 + 16 * isqrt(n_rows)


class NarrowTarget(NamedTuple):
    """A target that is cheaper to send to a device than its float64 form, which is `values` times `factor`."""

    values: HostArray  # [row], uint8 or float32
    factor: float


@dataclass(frozen=True)
class TrainingInputs:
    """Everything but the bins that a workspace is made from. Training rows come first, and then validation rows."""

    settings: Settings
    cells: CellLayout
    monotone: HostArray  # [feature]: −1, 0 or 1
    interaction_sets: HostArray  # [feature, word]: a bit for each interaction set that has the feature
    parameters: HostArray  # [output]: the row input "parameter"
    target: HostArray  # [target, row]. Output o has target o % n_targets, which is NaN where it is missing.
    narrow_target: NarrowTarget | None  # the same, if it has such a form
    weight: HostArray | None  # [row], float32, at most 1
    scores: HostArray  # to start from: [output, row], or [output, 1] if all rows have the same
    program: Program  # from the row inputs to the gradient, the hessian, and then the metrics' terms
    n_sum_groups: int  # 1 if a term has one sum over all outputs, or their number if each has its own
    coupling: Program | None  # from "score" and "max_score" to an output's term of "sum_exp"
    draw_limits: HostArray  # A row is drawn once for each limit that its hash reaches.
    communicator: Communicator
    n_train_of_all_workers: int
    row_numbers: HostArray | None  # in a distributed fit: each training row's number among all workers' rows
    keeps_parents: bool  # No histogram leaves the pool early, so only smaller children are summed from rows.
    has_large_trees: bool  # On enough rows, these options would give a tree more nodes than 16 bits can number.
    first_tree: int  # the number of trees that the model has already
    log_rounds: int  # the rounds whose metrics can wait to be read
    log_trees: int  # the trees that can: those of all these rounds, or only some of one round
    logged_rows: HostArray  # the rows whose scores are logged after each round, counted among all rows, rising
    n_workspaces: int = 1  # those that run at the same time as this one, with it, and so share a CPU's threads
    n_forest_trees: int = 0  # Any trees after these only fill a forest's last round.

    @property
    def n_metrics(self) -> int:
        return len(self.program.results) - N_DERIVATIVES

    @property
    def n_metric_sums(self) -> int:
        """Of a round and a part. They are in the order of [group, term]."""
        return self.n_sum_groups * self.n_metrics

    @property
    def score_log_shape(self) -> tuple[int, int, int]:
        """As [logged round, output, logged row]. The first is the round before the log's trees."""
        return self.log_rounds + 1, self.settings.n_outputs, len(self.logged_rows)

    @property
    def is_distributed(self) -> bool:
        return self.row_numbers is not None

    @property
    def draws_rows(self) -> bool:
        return len(self.draw_limits) > 0

    @property
    def draws_features(self) -> bool:
        """Whether each round draws some of the features for its trees."""
        return self.settings.tree_features < self.settings.n_features

    @property
    def draws_among_allowed(self) -> bool:
        """Whether each node draws some features, and has to pass over those that interaction constraints bar."""
        return self.settings.interaction_words > 0 and self.settings.node_features < self.settings.tree_features

    @property
    def is_forest(self) -> bool:
        return bool(self.settings.is_forest)

    @property
    def widens_draws(self) -> bool:
        """Whether a node that finds no split among the features that it has drawn goes on to all others."""
        return self.is_forest and self.settings.node_features < self.settings.tree_features

    @property
    def list_slack(self) -> int:
        """The room that a list of drawn rows needs beyond an entry for each row."""
        draws_with_replacement = len(self.draw_limits) > 1
        return margin_of_draws(self.target.shape[1]) if draws_with_replacement else 0

    @property
    def refit_weights(self) -> HostArray:
        """The training rows' weights as whole numbers; empty if leaves are not refitted."""
        n_rows = self.settings.n_train if self.settings.refit else 0
        weight = np.ones(n_rows, np.float32) if self.weight is None else self.weight[:n_rows]
        return integer_weights(weight, self.n_train_of_all_workers)

    def first_loop_state(self) -> HostArray:
        """An array of one `LoopState`: the first round is due, and no tree is allowed until a log is opened."""
        state = LoopState.zeros()
        state.tree = self.first_tree
        state.first_tree = self.first_tree
        state.stop_tree = self.first_tree
        state.may_plant = 1
        state.new_round = 1
        return state.as_array()
