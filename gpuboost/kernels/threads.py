"""How many threads a call may use."""

import os

import joblib


def count_threads(n_jobs: int | None) -> int:
    """None: the physical cores open to this process, within OMP_NUM_THREADS, which joblib sets in its workers."""
    if n_jobs is not None:
        return n_jobs if n_jobs > 0 else max(joblib.cpu_count() + 1 + n_jobs, 1)
    cores = joblib.cpu_count(only_physical_cores=True)
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores
