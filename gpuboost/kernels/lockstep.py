"""Several kernel sets doing one fit together, to find the first operation after which they differ.

`Lockstep` is itself a kernel set: the portable one on NumPy, which is the definition. After each of its operations the
followers do the same one, and what they wrote is compared. All grow one tree at a time, with nothing recorded.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any, cast

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.buffers import NOT_KEPT
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import BinnedTrees, Kernels, PackedTrees, SortedColumns, Workspace, repeater
from gpuboost.kernels.snapshots import Snapshot, Snapshots
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets


class DisagreementError(Exception):
    """A kernel set has written something other than the definition."""

    def __init__(self, kernels: Kernels, operation: str, buffer: str, difference: str) -> None:
        super().__init__(
            f"The {kernels.name} kernels on {kernels.device} first differ from the portable kernels on NumPy "
            f"after `{operation}`, in `{buffer}`: {difference}"
        )
        self.kernels = kernels
        self.operation = operation
        self.buffer = buffer


def describe_difference(expected: HostArray, found: HostArray) -> str | None:
    """None if the values have the same bits. Any NaN equals any other, and integers may have any width."""
    if expected.shape != found.shape:
        return f"it has the shape {found.shape}, not {expected.shape}"
    differs = expected != found
    if expected.dtype.kind == "f":
        differs |= np.signbit(expected) != np.signbit(found)
        differs &= ~(np.isnan(expected) & np.isnan(found))
    if not differs.any():
        return None
    first = tuple(np.argwhere(differs)[0].tolist())
    return (
        f"entry {list(first)} is {found[first].item()!r}, not {expected[first].item()!r} "
        f"({np.count_nonzero(differs)} of {differs.size} entries differ)"
    )


def compare(kernels: Kernels, operation: str, expected: Snapshot, found: Snapshot) -> None:
    """Raise a DisagreementError for the first buffer in which `kernels` has not written what was expected."""
    for buffer, values in expected.items():
        if buffer not in found:
            raise DisagreementError(kernels, operation, buffer, "it was not written")
        if found[buffer] is NOT_KEPT:
            continue
        difference = describe_difference(values, found[buffer])
        if difference is not None:
            raise DisagreementError(kernels, operation, buffer, difference)


class Lockstep(PortableKernels):
    """The portable kernels on NumPy as the leader, with other kernel sets that repeat and must match each call."""

    def __init__(self, followers: Sequence[Kernels]) -> None:
        """The waves are planned with the last follower's limits, so that it works as it does on its own."""
        super().__init__(np.empty(0), n_jobs=1)
        self.followers = followers
        self.limits = followers[-1].limits._replace(tree_slots=1)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with ExitStack() as scopes:
            for follower in self.followers:
                scopes.enter_context(follower.scope())
            yield

    def run(self, operation: str, summarise: Callable[[Any], Snapshot], *arguments: Any) -> Any:
        """Call a method of every set, compare the summaries of their results, and return the definition's result."""
        result = getattr(super(), operation)(*arguments)
        expected = summarise(result)
        for follower in self.followers:
            followers_result = getattr(follower, operation)(*arguments)
            compare(follower, operation, expected, summarise(followers_result))
        return result

    def distinct_values(self, matrix: Matrix, is_wanted: HostArray, limit: int) -> ValueSets:
        def summarise(found: ValueSets) -> Snapshot:
            lists = found.lists()
            return {"is_open": found.is_open, "counts": lists.lengths, "values": lists.values}

        return self.run("distinct_values", summarise, matrix, is_wanted, limit)

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        def summarise(result: SortedColumns) -> Snapshot:
            return {"values": to_host(result.values), "n_present": result.n_present}

        return self.run("sort_columns", summarise, block, columns)

    def count_by_bin(self, matrices: Sequence[Matrix], layout: BinLayout) -> HostArray:
        return self.run("count_by_bin", lambda counts: {"counts": counts}, matrices, layout)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        return self.run("predict", lambda scores: {"scores": to_host(scores)}, matrix, trees, start)

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[list[Any]]:
        """The storage is a list of each set's own binned matrix, with the leader's first."""
        matrices = list(matrices)  # Every set reads them.
        binned_by_set = [super().bin(matrices, layout, n_rows, compact)]
        for follower in self.followers:
            binned_by_set.append(follower.bin(matrices, layout, n_rows, compact))
        return BinnedMatrix(layout, n_rows, binned_by_set)

    def take_bins(self, binned: BinnedMatrix[list[Any]], rows: HostArray) -> BinnedMatrix[list[Any]]:
        leaders_bins, *followers_bins = binned.storage
        taken_by_set = [super().take_bins(leaders_bins, rows)]
        for follower, bins in zip(self.followers, followers_bins, strict=True):
            taken_by_set.append(follower.take_bins(bins, rows))
        return BinnedMatrix(binned.layout, len(rows), taken_by_set)

    def count_entries(self, binned: BinnedMatrix[list[Any]]) -> HostArray:
        leaders_bins, *followers_bins = binned.storage
        counts = super().count_entries(leaders_bins)
        for kernels, bins in zip(self.followers, followers_bins, strict=True):
            compare(kernels, "count_entries", {"counts": counts}, {"counts": kernels.count_entries(bins)})
        return counts

    def sum_by_leaf(self, binned: BinnedMatrix[list[Any]], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        leaders_bins, *followers_bins = binned.storage
        sums = super().sum_by_leaf(leaders_bins, trees, amounts)
        for kernels, bins in zip(self.followers, followers_bins, strict=True):
            compare(kernels, "sum_by_leaf", {"sums": sums}, {"sums": kernels.sum_by_leaf(bins, trees, amounts)})
        return sums

    def workspace(self, binned: BinnedMatrix[list[Any]], inputs: TrainingInputs) -> Workspace:
        leaders_bins, *followers_bins = binned.storage
        followers = {}
        for kernels, bins in zip(self.followers, followers_bins, strict=True):
            followers[kernels] = kernels.workspace(bins, inputs)
        leader = super().workspace(leaders_bins, inputs)
        return cast(Workspace, LockstepWorkspace(leader, followers, inputs))


class LockstepWorkspace:
    """Does each operation in the workspaces of all sets, and then compares what it has written."""

    def __init__(self, leader: Workspace, followers: dict[Kernels, Workspace], inputs: TrainingInputs) -> None:
        self.leader = leader
        self.followers = followers
        self.inputs = inputs
        self.compare_after("bin")

    def __getattr__(self, name: str) -> Any:
        """The methods that only read are the leader's."""
        return getattr(self.leader, name)

    def compare_after(self, operation: str) -> None:
        expected = Snapshots(self.leader, self.inputs.settings).after(operation)
        for kernels, workspace in self.followers.items():
            found = Snapshots(workspace, self.inputs.settings).after(operation)
            try:
                compare(kernels, operation, expected, found)
            except DisagreementError as error:
                error.add_note(f"That is in tree {self.leader.next_tree()}, counted from 0.")
                raise

    def step(self, operation: str) -> None:
        for workspace in (self.leader, *self.followers.values()):
            getattr(workspace, operation)()
        self.compare_after(operation)

    draw_samples = partialmethod(step, "draw_samples")
    compute_gradients = partialmethod(step, "compute_gradients")
    plant_roots = partialmethod(step, "plant_roots")
    route_rows = partialmethod(step, "route_rows")
    build_histograms = partialmethod(step, "build_histograms")
    search_splits = partialmethod(step, "search_splits")
    choose_splits = partialmethod(step, "choose_splits")
    refit_leaves = partialmethod(step, "refit_leaves")
    update_scores = partialmethod(step, "update_scores")
    close_trees = partialmethod(step, "close_trees")

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        return repeater(operations)

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        for workspace in (self.leader, *self.followers.values()):
            workspace.open_log(first_tree, stop_tree)

    def write_parameters(self, parameters: HostArray, smoothing: HostArray) -> None:
        for workspace in (self.leader, *self.followers.values()):
            workspace.write_parameters(parameters, smoothing)

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        self.leader.write_derivatives(gradients, hessians)
        for kernels, workspace in self.followers.items():
            workspace.write_derivatives(kernels.load(gradients), kernels.load(hessians))
