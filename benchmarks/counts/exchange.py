"""What one wave of a distributed fit costs a worker: its message, its waits, and the bytes that reach its host."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.counts import Count
from benchmarks.shards import DeviceCommunicator, ThreadCommunicator, fit_on_threads
from gpuboost.array_types import Array
from tests.standin import machine
from tests.support import make_data, regressor

WORKERS = [{"device": "cuda:0"}, {"device": "cuda:1"}]
ROWS_PER_WORKER = 500
N_COLUMNS = 28
DEPTH = 3
TRANSPORTS = {"sums on the GPUs": DeviceCommunicator, "stages through the host, as Dask's": ThreadCommunicator}


def count_wave(transport: type[ThreadCommunicator]) -> Counter[str]:
    """For each worker, what the driver counts from the exchange of a tree's second wave up to that of its third.

    "message_bytes" is added, for the former exchange. It has one histogram.
    """
    readings = []

    class Watched(transport):  # type: ignore[valid-type, misc]
        def allreduce_in_place(self, message: Array) -> None:
            self.allgather(None)  # No worker calls the driver between the two meetings.
            if self.rank == 0:
                readings.append((message.nbytes, machine.counters.copy()))
            self.allgather(None)
            super().allreduce_in_place(message)

    X, y = make_data(2 * ROWS_PER_WORKER, N_COLUMNS)
    batches = [(X[:ROWS_PER_WORKER], y[:ROWS_PER_WORKER]), (X[ROWS_PER_WORKER:], y[ROWS_PER_WORKER:])]
    fit_on_threads(regressor(n_estimators=1, max_depth=DEPTH), batches, [], [0, 1], WORKERS, Watched)
    (message_bytes, before), (_, after) = readings[-2:]
    per_worker = {name: total // len(WORKERS) for name, total in (after - before).items()}
    return Counter(per_worker, message_bytes=message_bytes)


def count() -> Iterator[Count]:
    waves = {name: count_wave(transport) for name, transport in TRANSPORTS.items()}
    (message_bytes,) = {wave["message_bytes"] for wave in waves.values()}
    yield Count(f"Distributed wave with one histogram of {N_COLUMNS} columns: bytes of its message", message_bytes)
    for name, wave in waves.items():
        subject = f"That wave, with a transport that {name}"
        yield Count(f"{subject}: a worker's waits for its GPU", wave["waits"])
        yield Count(f"{subject}: bytes to the worker's host", wave["bytes_to_host"])
        yield Count(f"{subject}: bytes from the worker's host", wave["bytes_to_device"])
