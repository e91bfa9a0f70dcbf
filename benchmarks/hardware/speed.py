"""The step that times the standard workloads: gpuboost's fits whole and by stage, and then each installed peer's.

A peer may crash or hang, so each runs in a process of its own, which is this module run with `python -m`.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from benchmarks import stages
from benchmarks.hardware import fits
from benchmarks.hardware.free_memory import fit_bytes, shortage
from benchmarks.hardware.recorder import Outcome, Recorder, Result
from benchmarks.measuring import FRESH_ROWS, fresh_loss
from benchmarks.peers import LIBRARIES, Task
from benchmarks.shapes import Features
from benchmarks.timing import WARM_UP_ROWS, timed
from benchmarks.workloads import DEFAULTS, WORKLOADS, Form, Workload, generate
from gpuboost.kernels.threads import count_threads

FITS_TABLE = "Whole fits, from host data"
STAGES_TABLE = "gpuboost's seconds by stage"

MOST_RUNS = 3
REPEAT_WITHIN_SECONDS = 1.5  # A fit is repeated until its runs have taken this long.
OWN_SHARE = 0.65  # Of the step's time, if there are peers.
PEER_START_SECONDS = 10
PEER_SLOWNESS = 5  # A peer's fit is begun only if there is time for this many of gpuboost's.
CLOSING_SECONDS = 3  # These are kept from the peers, so that the step outlives one that hangs.
PEER_INPUT_COPIES = 2  # A peer may copy its input on the host.
DENSE_VALUE_BYTES = 4
OTHER_VALUE_BYTES = 8  # a frame's integer, or a sparse entry with its column


def list_tasks(tiny: bool) -> dict[str, Task]:
    threads = count_threads(None)
    if tiny:
        return {"tiny": Task(Workload(rows=300, features=8, classes=0, trees=2, depth=2), "cuda", threads)}
    return {name: Task(WORKLOADS[name], "cuda", threads) for name in DEFAULTS["cuda"]}


def installed_peers() -> list[str]:
    peers = []
    for name, library in LIBRARIES.items():
        if name != "gpuboost" and "cuda" in library.default_on and find_spec(library.module):
            peers.append(name)
    return peers


def seconds_to_allow(workload: Workload) -> float:
    """A guess at the time to generate a workload and measure it, by which the step decides whether to begin."""
    return 5 + workload.rows * (workload.values_per_row + 100) / 1.5e8


def memory_shortage(workload: Workload, input_copies: float) -> str:
    value_bytes = DENSE_VALUE_BYTES if workload.shape.form == Form.ARRAY else OTHER_VALUE_BYTES
    input_bytes = value_bytes * workload.rows * workload.values_per_row
    host_bytes = int(input_copies * input_bytes) + 64 * workload.rows
    n_outputs = workload.classes if workload.classes > 2 else 1
    return shortage(host_bytes, fit_bytes(workload.rows, workload.values_per_row, n_outputs))


def run(recorder: Recorder) -> None:
    peers = installed_peers()
    peer_seconds = (1 - OWN_SHARE) * recorder.seconds_left() if peers else 0
    own_recorder = replace(recorder, deadline=recorder.deadline - peer_seconds)
    own_seconds = {}
    with fits.always_on_the_gpu():
        for name, task in list_tasks(recorder.tiny).items():
            seconds = measure_gpuboost(own_recorder, name, task)
            if seconds is not None:
                own_seconds[name] = seconds

    if not peers:
        recorder.record(Result("peers", FITS_TABLE, Outcome.SKIPPED, note="No peer with a GPU mode is installed."))
    for position, peer in enumerate(peers):
        share = (recorder.seconds_left() - CLOSING_SECONDS) / (len(peers) - position)
        if recorder.has_time_for(peer, PEER_START_SECONDS + CLOSING_SECONDS, FITS_TABLE):
            supervise_peer(recorder, peer, max(share, PEER_START_SECONDS), own_seconds)


def measure_gpuboost(recorder: Recorder, name: str, task: Task) -> float | None:
    """Record a workload's two rows. Return the seconds of a fit, if one ran."""
    label = f"{name}, gpuboost"
    if not recorder.has_time_for(label, seconds_to_allow(task.workload), FITS_TABLE):
        return None
    with recorder.attempt(label, FITS_TABLE) as result:
        if reason := memory_shortage(task.workload, input_copies=1.1):
            result.skip(reason)
        else:
            features, target = generate(task.workload)
            measure_fit("gpuboost", task, features, target, result)
    if result.outcome != Outcome.PASSED:
        return None

    seconds = result.values["Fit, s"]
    if recorder.has_time_for(name, 3 + 3 * seconds, STAGES_TABLE):
        with recorder.attempt(name, STAGES_TABLE) as result:
            copy_length = 1000 if recorder.tiny else stages.COPY_LENGTH
            result.values = stages.profile(task, features, target, copy_length)
    return seconds


def measure_fit(library: str, task: Task, features: Features, target: np.ndarray, result: Result) -> None:
    fit = LIBRARIES[library].fit
    warm_up = task._replace(workload=replace(task.workload, trees=2))
    fit(warm_up, features[:WARM_UP_ROWS], target[:WARM_UP_ROWS])

    runs: list[float] = []
    while len(runs) < MOST_RUNS and sum(runs) < REPEAT_WITHIN_SECONDS:
        began = time.perf_counter()
        predict = fit(task, features, target)
        runs.append(time.perf_counter() - began)
    result.values["Fit, s"] = statistics.median(runs)
    result.values["Runs"] = len(runs)

    # Wide workloads get fewer fresh rows, so that these stay a small part of the memory.
    n_fresh = min(FRESH_ROWS, task.workload.rows // 10)
    fresh_features, fresh_target = generate(task.workload, n_fresh, seed=1)
    result.values["Loss"] = fresh_loss(task, fresh_target, predict(fresh_features))
    result.values["Fresh rows"] = n_fresh
    result.values["Predict, ms"] = 1000 * timed(lambda: predict(fresh_features), 1, "cpu")["median"]


def supervise_peer(recorder: Recorder, peer: str, seconds: float, own_seconds: dict[str, float]) -> None:
    """Run a peer's process, which records its own rows. Add a row if that process crashes or hangs."""
    peer_recorder = replace(recorder, deadline=time.time() + seconds)
    environment = os.environ | peer_recorder.as_environment()
    command = [sys.executable, "-m", "benchmarks.hardware.speed", peer, json.dumps(own_seconds)]
    try:
        subprocess.run(command, env=environment, timeout=seconds, check=True)
    except subprocess.TimeoutExpired:
        note = f"It was killed when its {seconds:.0f} s were over."
    except subprocess.CalledProcessError as error:
        note = f"Its process ended with status {error.returncode}. See speed.log."
    else:
        return
    recorder.record(Result(peer, FITS_TABLE, Outcome.PEER_FAILED, note=note))


def measure_peer(recorder: Recorder, peer: str, own_seconds: dict[str, float]) -> None:
    """Time a peer on the workloads that it takes and for which gpuboost has a time, the quickest first."""
    tasks = list_tasks(recorder.tiny)
    for name in sorted(own_seconds, key=own_seconds.get):
        task = tasks[name]
        if not LIBRARIES[peer].takes(task.workload):
            continue
        label = f"{name}, {peer}"
        seconds = seconds_to_allow(task.workload) + PEER_SLOWNESS * own_seconds[name]
        if not recorder.has_time_for(label, seconds, FITS_TABLE):
            continue
        # `Recorder.attempt` would leave begun work behind if the peer crashed, and the step would be blamed.
        result = Result(label, FITS_TABLE)
        with recorder.catch(result, on_error=Outcome.PEER_FAILED):
            if reason := memory_shortage(task.workload, PEER_INPUT_COPIES):
                result.skip(reason)
            else:
                measure_peer_fit(peer, task, own_seconds[name], result)


def measure_peer_fit(peer: str, task: Task, own_seconds: float, result: Result) -> None:
    features, target = generate(task.workload)
    # A peer that cannot use the GPU may fit on the CPU with only a warning, so its warnings go in the report.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        measure_fit(peer, task, features, target, result)
    result.values["Fit over gpuboost's"] = result.values["Fit, s"] / own_seconds
    if caught:
        result.note = f"It warned: {caught[0].message}"
        result.detail = "\n".join(dict.fromkeys(str(warning.message) for warning in caught))


if __name__ == "__main__":
    measure_peer(Recorder.from_environment(), sys.argv[1], json.loads(sys.argv[2]))
