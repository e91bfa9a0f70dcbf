"""Running code in a fork of a process that has only imported libraries, which spares seconds of imports each time."""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# The stand-in driver must come before CuPy, so neither that is among these, nor dask.array, which imports it. Most of
# the time of CuPy's import goes to ml_dtypes.
PRELOADED = ["gpuboost", "distributed", "hypothesis", "ml_dtypes", "numba", "pytest"]


def start_fork_server():
    """From now on, processes that are started by the method "forkserver" have `PRELOADED` from their beginning."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()


def run_as_main(code, cwd, env, folder):
    """Do what `python -c` would. The output goes to files in the folder."""
    os.chdir(cwd)
    sys.path.insert(0, "")
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = str(folder)  # A fork ends without running the functions that would remove its temporary files.
    for name, stream in [("out", sys.stdout), ("err", sys.stderr)]:
        with open(folder / name, "wb") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.modules["__main__"] = types.ModuleType("__main__")
    exec(code, vars(sys.modules["__main__"]))


def run_in_fork(code, cwd, env, timeout):
    """As `subprocess.run` of `python -c`, with the output as text. At the timeout the process is killed."""
    start_fork_server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = multiprocessing.get_context("forkserver").Process(target=run_as_main, args=(code, cwd, env, folder))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
            process.join()
        out, err = ((folder / stream).read_text(encoding="utf-8") for stream in ("out", "err"))
    return subprocess.CompletedProcess(code, process.exitcode, out, err)
