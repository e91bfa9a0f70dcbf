"""The launches of a round, and how far a root's search spreads over a card."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.counts import Count
from benchmarks.peers import Task, gpuboost_model
from benchmarks.workloads import WORKLOADS, generate
from gpuboost.kernels.cuda import kernels
from gpuboost.kernels.cuda.launch import Kernel
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue

N_ROWS = 1500  # They are enough for each workload's depth to bound its trees.
H100_PROCESSORS = 132


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    values: Mapping[str, Any]


def record_cycle(name: str, **changes: Any) -> list[Launch]:
    """Fit one round of a workload with few rows, and return the launches of its recorded cycle."""
    workload = WORKLOADS[name]
    launches = []
    real_launch = Kernel.launch
    real_cycle = CudaRoundQueue.run_cycle

    def note_launch(kernel: Kernel, grid: tuple[int, ...], threads: int, values: Mapping[str, Any], *more: int) -> None:
        launches.append(Launch(kernel.name, grid, values))
        real_launch(kernel, grid, threads, values, *more)

    def note_cycle(queue: CudaRoundQueue, n_waves: int) -> None:
        launches.clear()  # The self-check's cycle may have come first.
        with mock.patch.object(Kernel, "launch", note_launch):
            real_cycle(queue, n_waves)

    model = gpuboost_model(Task(workload, "cuda", threads=1), n_estimators=1, **changes)
    with mock.patch.object(CudaRoundQueue, "run_cycle", note_cycle):
        model.fit(*generate(workload, N_ROWS))
    return launches


def count_root_blocks(name: str) -> int:
    """The blocks, of one warp each, that have a part in the search of a workload's root on an H100."""
    shapes = kernels.device_shapes(0)._replace(processors=H100_PROCESSORS)
    with mock.patch.object(kernels, "device_shapes", return_value=shapes):
        (search,) = [launch for launch in record_cycle(name, max_depth=1) if launch.kernel == "search_splits"]
    (n_groups,) = search.values["candidates_per_node"].get().tolist()
    return min(n_groups, search.grid[0])


def count() -> Iterator[Count]:
    for name in ("small", "tall", "multiclass"):
        yield Count(f"Launches in a round of `{name}`, of depth {WORKLOADS[name].depth}", len(record_cycle(name)))
    n_columns = WORKLOADS["small"].features
    yield Count(
        "Blocks of one warp that search the root of `small`", count_root_blocks("small"), f"at least {n_columns}"
    )
