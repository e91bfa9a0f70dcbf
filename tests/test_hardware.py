"""`python -m benchmarks.hardware`: every step runs at tiny scale, and a step that goes wrong harms no other."""

import json
import os
import subprocess
import sys
import textwrap
import time
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.hardware import fits, free_memory, large_table, runner, sanitizer
from benchmarks.hardware.recorder import Recorder, Result
from benchmarks.hardware.report import STAND_IN_WARNING, Report
from benchmarks.hardware.steps import DEFAULT_BUDGET, STEPS, Step
from tests.standin.__main__ import STARTUP
from tests.support import ON_STAND_IN, PATIENCE_SECONDS, ROOT

CLEAN_SUMMARY = "========= ERROR SUMMARY: 0 errors"
CLEAN_RACE_SUMMARY = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"
RACE_SUMMARY = "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"

# All three tools run the same program, so to save time only memcheck really runs it.
MOCK_SANITIZER = f"""\
#!/bin/sh
tool=$2
while [ "$1" != "{sys.executable}" ]; do shift; done
echo "========= COMPUTE-SANITIZER"
if [ "$tool" = memcheck ]; then "$@"; else echo "{sanitizer.COMPLETE}"; fi
status=$?
if [ "$tool" = racecheck ]; then echo "{CLEAN_RACE_SUMMARY}"; else echo "{CLEAN_SUMMARY}"; fi
exit $status
"""
# Like XGBoost, this peer fits on the CPU with a warning when it finds no GPU.
MOCK_XGBOOST = """
    import types, warnings, numpy

    def QuantileDMatrix(*arguments, **options):
        warnings.warn("No visible GPU is found, setting device to CPU.")

    def train(*arguments):
        return types.SimpleNamespace(inplace_predict=lambda x: numpy.zeros(len(x)))
"""


def write(path, text):
    path.write_text(textwrap.dedent(text), encoding="utf-8")


def prepend(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def read_reports(folder):
    document = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    return document, (folder / "report.md").read_text(encoding="utf-8")


def outcomes(step):
    return {result["name"]: result["outcome"] for result in step["results"]}


def run_command(folder, *arguments, **environment):
    # With -E only the steps' processes heed PYTHONPATH. The command's own is spared the stand-in's slow start.
    command = [sys.executable, "-E", "-m", "benchmarks.hardware", "--folder", str(folder), *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, check=False)


def test_every_step_at_tiny_scale(tmp_path):
    write(tmp_path / "compute-sanitizer", MOCK_SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    write(tmp_path / "xgboost.py", MOCK_XGBOOST)
    # CuPy does without this optional package, whose import would cost each of a dozen processes a second.
    write(tmp_path / "ml_dtypes.py", "raise ModuleNotFoundError('hidden by the test', name='ml_dtypes')")
    module_folders = [tmp_path, STARTUP] if ON_STAND_IN else [tmp_path]
    done = run_command(
        tmp_path,
        "--tiny",
        "--budget=30000",  # Cold caches on a busy machine must not cut a step short.
        PYTEST_ADDOPTS="--assert=plain",  # Rewriting the plugins' assertions would cost two steps seconds each.
        PATH=prepend("PATH", tmp_path),
        PYTHONPATH=prepend("PYTHONPATH", *module_folders),
    )
    document, markdown = read_reports(tmp_path)
    steps = document["steps"]

    assert {name: step["outcome"] for name, step in steps.items()} == {step.name: "passed" for step in STEPS}, markdown
    assert done.returncode == 0
    assert document["stand_in"] == ON_STAND_IN
    assert (STAND_IN_WARNING in markdown) == ON_STAND_IN

    kernel_sets = {result["values"].get("Ran on") for result in steps["fingerprints"]["results"]}
    assert kernel_sets >= {"cpu, portable", "cpu, numba", "cuda:0, portable", "cuda:0, cuda"}
    speed_rows = {result["name"]: result for result in steps["speed"]["results"]}
    assert speed_rows["tiny"]["values"]["floor of the rounds, by bandwidth"] > 0
    assert speed_rows["tiny, xgboost"]["values"]["Fit over gpuboost's"] > 0
    assert "No visible GPU" in speed_rows["tiny, xgboost"]["note"]
    assert outcomes(steps["sanitizer"]) == dict.fromkeys(["memcheck", "racecheck", "synccheck"], "passed")
    assert list(outcomes(steps["large-table"]).values()) == ["passed"] * 3
    assert outcomes(steps["host-bins"])["bins in host memory"] == "passed"


def test_without_a_usable_gpu_the_cause_is_given_and_nothing_else_runs(tmp_path):
    write(tmp_path / "cupy.py", "raise ImportError('libcudart is absent')")
    done = run_command(tmp_path, PYTHONPATH=str(tmp_path))
    document, markdown = read_reports(tmp_path)

    assert done.returncode == 1
    assert b"ImportError: libcudart is absent" in done.stdout
    assert "ImportError: libcudart is absent" in markdown
    assert [step["outcome"] for step in document["steps"].values()] == ["failed"] + ["not run"] * (len(STEPS) - 1)


FAULTY_STEPS = """
    import os, pathlib, signal, subprocess, sys, time

    def succeed(recorder):
        with recorder.attempt("early") as result:
            result.values["Seconds"] = 1.5

    def fail(recorder):
        with recorder.attempt("faulty"):
            raise ValueError("1 − 1 is not 2")
        succeed(recorder)

    def crash(recorder):
        succeed(recorder)
        with recorder.attempt("faulty"):
            os.kill(os.getpid(), signal.SIGKILL)

    def hang(recorder):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"])
        pathlib.Path(recorder.folder, "child").write_text(str(child.pid), encoding="utf-8")
        succeed(recorder)
        with recorder.attempt("faulty"):
            pathlib.Path(recorder.folder, "hangs").touch()
            time.sleep(3600)

    def wait_to_be_reported(recorder):
        succeed(recorder)
        while "early" not in pathlib.Path(recorder.folder, "report.md").read_text(encoding="utf-8"):
            time.sleep(0.01)

    def run_out_of_time(recorder):
        succeed(recorder)
        recorder.has_time_for("long", seconds=1e6)
"""


@pytest.fixture
def run_steps(tmp_path, monkeypatch):
    """A function that runs the named functions of FAULTY_STEPS as steps."""
    write(tmp_path / "faulty_steps.py", FAULTY_STEPS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(*names):
        steps = [Step(name, name, f"faulty_steps:{name}", PATIENCE_SECONDS) for name in names]
        report = Report(steps, tmp_path, budget=PATIENCE_SECONDS * len(steps), tiny=False)
        runner.run_steps(report)
        return report

    return run


def wait_for_end(process_id):
    """A killed process takes a moment to end. Nothing may reap it in a container, so a zombie counts as ended."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            if psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail("The step's child process is still running.")


def test_steps_that_hang_crash_or_fail_are_recorded_and_later_ones_run(run_steps, tmp_path, monkeypatch):
    def clock():
        """The first step's time is over as soon as it hangs, however long it took to get there."""
        return time.monotonic() + PATIENCE_SECONDS * (tmp_path / "hangs").exists()

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=clock, time=time.time, sleep=time.sleep))
    report = run_steps("hang", "crash", "fail", "succeed")
    document, markdown = read_reports(tmp_path)
    steps = document["steps"]

    assert [step["outcome"] for step in steps.values()] == ["timed out", "crashed", "failed", "passed"]
    assert outcomes(steps["hang"]) == {"early": "passed", "faulty": "timed out"}
    assert outcomes(steps["crash"]) == {"early": "passed", "faulty": "crashed"}
    assert outcomes(steps["fail"]) == {"early": "passed", "faulty": "failed"}
    assert "signal 9" in steps["crash"]["note"]
    assert "ValueError: 1 − 1 is not 2" in markdown
    assert report.exit_status() == 1
    wait_for_end(int((tmp_path / "child").read_text(encoding="utf-8")))


def test_a_result_is_reported_while_its_step_still_runs(run_steps):
    assert run_steps("wait_to_be_reported").exit_status() == 0


def test_work_left_out_for_lack_of_time_is_neither_a_pass_nor_a_failure(run_steps):
    assert run_steps("run_out_of_time").exit_status() == 3


def test_unused_time_is_passed_on_and_no_step_is_starved():
    assert DEFAULT_BUDGET + len(STEPS) * (runner.KILL_WAIT_SECONDS + runner.POLL_SECONDS) < 600
    seconds_left = DEFAULT_BUDGET
    for position, step in enumerate(STEPS):  # Here every step hangs until its limit.
        limit = runner.time_limit(STEPS[position:], seconds_left)
        assert limit == pytest.approx(step.seconds)
        seconds_left -= limit
    assert runner.time_limit(STEPS[-1:], seconds_left=300) == 300


SOME_TESTS = """
    import os, pytest

    def test_passes(): pass
    def test_fails(): assert 1 + 1 == 3
    def test_skips(): pytest.skip("one card")
    def test_crashes(): os._exit(1)
    def test_follows_the_crash(): pass
"""


@pytest.mark.parametrize(
    ("seconds", "options", "expected"),
    [(3000, ["-n", "1"], ["passed", "failed", "skipped", "failed", "passed"]), (0, [], ["short of time"] * 5)],
    ids=["with time", "without time"],
)
def test_each_test_outcome_is_recorded(seconds, options, expected, tmp_path):
    write(tmp_path / "test_some.py", SOME_TESTS)
    events_path = tmp_path / "events"
    recorder = Recorder(str(events_path), str(tmp_path), time.time() + seconds, tiny=True)
    environment = os.environ | recorder.as_environment() | {"PYTHONPATH": str(ROOT)}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The other plugins take long to import.
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "benchmarks.hardware.pytest_plugin", *options]
    subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)

    events = [json.loads(line) for line in events_path.read_text(encoding="utf-8").splitlines()]
    assert [event["outcome"] for event in events if event["event"] == "result"] == expected


@pytest.mark.parametrize(
    ("lines", "status", "expected"),
    [
        ([sanitizer.COMPLETE, CLEAN_SUMMARY], 0, "passed"),
        ([sanitizer.COMPLETE, CLEAN_RACE_SUMMARY], 0, "passed"),
        ([sanitizer.CUT_SHORT, CLEAN_SUMMARY], 0, "short of time"),
        ([sanitizer.COMPLETE, "========= ERROR SUMMARY: 1 error"], 1, "failed"),
        ([sanitizer.COMPLETE, RACE_SUMMARY], 0, "failed"),
        (["The results differ from the CPU's.", CLEAN_SUMMARY], 1, "failed"),
        ([sanitizer.COMPLETE], 0, "failed"),
        ([CLEAN_SUMMARY], 0, "failed"),
    ],
)
def test_sanitizer_passes_only_if_it_checked_everything_and_found_nothing(lines, status, expected):
    result = Result("tool")
    sanitizer.judge(result, "\n".join(lines), status)
    assert result.outcome == expected


@pytest.mark.parametrize("found", [("other", "predictions"), ("model", "other")])
def test_another_fingerprint_or_other_predictions_fail(found):
    result = Result("fit")
    fits.compare(result, fits.Digests(*found), expected=fits.Digests("model", "predictions"))
    assert result.outcome == "failed"


def test_large_table_shows_an_index_that_wraps():
    n_rows, n_features = large_table.SHAPE
    first_signal_cell = (1 - large_table.SIGNAL_SHARE) * n_rows * n_features
    assert first_signal_cell > 2**31

    features, target = large_table.make_table(*large_table.TINY_SHAPE)
    n_signal_rows = (target > 0).sum()
    features[-n_signal_rows:] = features[:n_signal_rows]
    result = Result("fit")
    large_table.fit_and_check(large_table.make_model(fits.CPU_PORTABLE), features, target, result)
    assert result.outcome == "failed"


def test_shortage_of_memory_names_the_place_and_the_sizes(monkeypatch):
    gib = free_memory.GIB
    monkeypatch.setattr(free_memory, "free_host_bytes", lambda: 12 * gib)
    monkeypatch.setattr(free_memory, "free_card_bytes", lambda: 6 * gib)
    assert free_memory.shortage(host_bytes=8 * gib, card_bytes=5 * gib) == ""
    assert free_memory.shortage(8 * gib, 7 * gib) == "It needs 7.5 GiB on the card, which has 6.0 GiB free."
    assert free_memory.shortage(12 * gib, 0) == "It needs 12.5 GiB on the host, which has 12.0 GiB free."
