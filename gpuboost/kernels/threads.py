"""How many threads a call may use."""

import os

import joblib


def count_threads(n_jobs: int | None) -> int:
    """As in joblib, −1 means all logical cores, −2 all but one, and so on.

    None means the physical cores that are open to this process, within OMP_NUM_THREADS. Joblib sets that in the
    processes that it starts, so that fits which run in parallel share the cores.
    """
    if n_jobs is None:
        n_cores = joblib.cpu_count(only_physical_cores=True)
        limit = openmp_limit()
        return n_cores if limit is None else min(n_cores, limit)
    if n_jobs > 0:
        return n_jobs
    return max(joblib.cpu_count() + 1 + n_jobs, 1)


def openmp_limit() -> int | None:
    """OMP_NUM_THREADS if it is a positive number. It may list one for each level of nesting, and the first counts."""
    first_entry = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if first_entry.isdecimal() and int(first_entry) > 0:
        return int(first_entry)
    return None
