"""What the engine asks of a device that runs ahead of the host.

Such a device must not need the host within a round, or between two. So its recorded cycle also holds the work that is
otherwise array code: a listwise loss's derivatives, the metrics that need all scores, and the readings of residuals.
And the host takes its trees from copies of the log, while later cycles run.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gpuboost.array_types import HostArray
from gpuboost.exact.program import Program

if TYPE_CHECKING:
    from gpuboost.kernels.protocol import FinishedTrees, Queries

RoundSums = list[Fraction]  # one round's `fixed_point_sum`s, of all metrics that a queue has been given
# A metric's value after a round.
ReadMetric = Callable[[RoundSums], float]


class LogCopy(NamedTuple):
    """The log as some cycles have left it. Its arrays are views, which the next call of `submit` may overwrite."""

    trees: "FinishedTrees"  # the finished ones, and the sums of mean metrics before and after each finished round
    sums: list[RoundSums]  # after each finished round
    had_no_more_trees: bool  # The cycles have finished all trees that were allowed, so the last ones may have idled.


class RiskTables(NamedTuple):
    """What `RiskSets` of `losses/survival.py` knows of its rows, with its formulas and the limits of its search."""

    row_of_place: HostArray
    weight: HostArray  # [place]
    n_steps_outlasted: HostArray  # [place]
    event_places: HostArray
    first_place: HostArray  # [step]
    first_survivor: HostArray  # [step]
    step_weight: HostArray  # [step]
    term_scale: float
    excess_limit: float  # The search ends once the steps' excess pulls add up to no more than this,
    most_corrections: int  # or after so many of Newton's corrections.
    formulas: dict[str, Program]  # of HAZARD_INPUTS, by their names in `cuda/hazards.cu`


class ExitTables(NamedTuple):
    """What the concordance index needs besides the scores."""

    row_of_place: HostArray
    exit_rank: HostArray  # [place], rising from 0 without gaps
    event_weight: HostArray  # [place]: 0 for a censored row
    whole_weight: HostArray  # [place], as int64


class RoundQueue(Protocol):
    """The rounds of one workspace. All arrays that it is given are on the host.

    The methods that add work come before the cycle is recorded. Their `rows` are the training or the validation rows,
    and their tables count from the first of those. Each metric gets a slice of the round's sums.
    """

    def add_lambdas(self, rows: slice, queries: "Queries", row_scale: HostArray, program: Program) -> None:
        """Derivatives from `Kernels.sum_pairs`, times each row's scale."""

    def add_ndcg(self, rows: slice, queries: "Queries", gain_factor: HostArray) -> slice:
        """One sum, over the places, of the expected gain times that factor."""

    def add_hits(self, rows: slice, queries: "Queries", hit_factor: HostArray) -> slice:
        """One sum, over the places of the relevant rows, of the query's relevant rows so far times that factor.

        The queries' gains are 1 for a relevant row, and else 0. All calls for the same rows pass the same queries.
        """

    def add_cox_derivatives(self, rows: slice, tables: RiskTables) -> None:
        """Derivatives as `RiskSets.derivatives` gives them. There must be a step, here and in the next method."""

    def add_cox_loss(self, rows: slice, tables: RiskTables) -> slice:
        """Two sums: the negative log-likelihood of the events, and that of the survivors."""

    def add_concordance(self, rows: slice, tables: ExitTables) -> slice:
        """For each bit of the exit ranks two sums: the half wins, and the pairs."""

    def add_areas(self, rows: slice, classes: HostArray, whole_weight: HostArray, positives: list[int]) -> slice:
        """For each of those classes one sum: the half wins of its rows over the others.

        For a matrix of labels, here and in the next method, both arrays are [label, row] and `positives` are labels.
        """

    def add_precisions(self, rows: slice, classes: HostArray, whole_weight: HostArray, positives: list[int]) -> slice:
        """For each of those classes one sum: over its rows, of the weight times the precision at the row's score."""

    def add_readings(self, stride: int, readings_per_growth: int, program: Program) -> None:
        """The readings of `engine/following.py`, of every `stride`-th row. The program reads READING_INPUTS."""

    # The workspace's operations with that work among them

    def open_round(self) -> None:
        """If a round is due: its samples, the added derivatives and metrics, its gradients, and a reading if due."""

    def run_cycle(self, n_waves: int) -> None:
        """What `run_cycle` of `engine/grower.py` does, up to and with `open_round`. Operations may share a launch."""

    # Running the cycles

    def read_first_sums(self) -> RoundSums:
        """Wait for the sums from before the first round. This comes before any `submit`."""

    def submit(self, run_cycles: Callable[[], None], n_turns: int, stop_tree: int) -> None:
        """Queue an emptying of the log, then the cycles, and then a copy of the log. This waits for nothing.

        The cycles go on with any trees that are growing. They finish at most `n_turns` turns of the tree slots, which
        the log must have room for, and no tree from `stop_tree` on. At most two copies may be uncollected.
        """

    def collect(self) -> LogCopy:
        """Wait for the oldest uncollected copy, and for nothing that was queued after it."""

    def drain(self) -> None:
        """Wait for all uncollected copies, and drop them."""
