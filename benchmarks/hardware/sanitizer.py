"""The step that runs small fits under NVIDIA's compute-sanitizer, once with each of three tools."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.hardware.recorder import Outcome, Recorder, Result

TOOL_OPTIONS = {
    # Padding makes a short overrun miss the next allocation. CuPy raises on every failed call that matters, so
    # the calls by which libraries probe the driver need not count as errors.
    "memcheck": ["--padding", "256", "--report-api-errors", "no"],
    "racecheck": [],
    "synccheck": [],
}
COMMON_OPTIONS = [
    *("--error-exitcode", "1"),
    *("--print-limit", "20"),
    *("--show-backtrace", "device"),  # The host's stack would only show the interpreter.
    *("--target-processes", "all"),  # On Windows, a virtual environment's python starts the real one.
    *("--launch-timeout", "0"),  # Cold imports can outlast the default wait for the first CUDA call.
]
SUMMARY = re.compile(r"^=+ ((?:ERROR|RACECHECK) SUMMARY: (\d+) .*)$", re.MULTILINE)

# benchmarks.hardware.sanitized_fits ends by printing one of these.
COMPLETE = "The fits launched every kernel, and equal the CPU's."
CUT_SHORT = "The fits so far equal the CPU's, but there was no time for the others."


def find_sanitizer() -> str | None:
    """It comes with the CUDA toolkit, whose folder is often not on the PATH."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", "")]
    folders += [str(Path(toolkit) / "bin") for toolkit in toolkits if toolkit]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def run(recorder: Recorder) -> None:
    executable = find_sanitizer()
    if executable is None:
        note = "It is not on the PATH, nor under CUDA_HOME, CUDA_PATH or /usr/local/cuda. The CUDA toolkit has it."
        recorder.record(Result("compute-sanitizer", outcome=Outcome.SKIPPED, note=note))
        return
    # Much of a tool's time goes to starting Python and patching kernels on the host, so they run side by side.
    with ThreadPoolExecutor(len(TOOL_OPTIONS)) as pool:
        for tool in TOOL_OPTIONS:
            pool.submit(run_tool, recorder, executable, tool)


def run_tool(recorder: Recorder, executable: str, tool: str) -> None:
    with recorder.attempt(tool) as result:
        command = [executable, "--tool", tool, *TOOL_OPTIONS[tool], *COMMON_OPTIONS]
        command += [sys.executable, "-m", "benchmarks.hardware.sanitized_fits"]
        log_path = Path(recorder.folder) / f"sanitizer-{tool}.log"
        result.values["Log"] = log_path.name
        with log_path.open("wb") as log:
            done = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=False)
        judge(result, log_path.read_text(encoding="utf-8", errors="replace"), done.returncode)


def judge(result: Result, output: str, status: int) -> None:
    """A pass needs a clean summary and the fits' own last word, since a tool that ran nothing finds nothing."""
    summaries = SUMMARY.findall(output)
    n_findings = sum(int(count) for _, count in summaries)
    result.values["Summary"] = "; ".join(line for line, _ in summaries)
    if n_findings:
        result.fail("The tool reports errors.")
    elif not summaries:
        result.fail(f"The tool ended with status {status}, and without a summary.")
    elif status != 0:
        result.fail(f"The tool found nothing, but the fits ended with status {status}.")
    elif COMPLETE in output:
        result.note = COMPLETE
    elif CUT_SHORT in output:
        result.outcome = Outcome.NO_TIME
        result.note = CUT_SHORT
    else:
        result.fail("The fits did not run to their end.")
    if result.outcome == Outcome.FAILED:
        result.detail = output
