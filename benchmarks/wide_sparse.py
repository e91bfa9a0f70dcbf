"""Fit a sparse one-hot table of 1,000,000 × 100,000 with 50 entries a row, and one with a tenth of the columns.

Each fit has a process of its own, which reads the table from a file. So that process's peak memory has the table and
the interpreter in it, and nothing of what it took to generate the table.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import Entry, measure, save_data
from benchmarks.options import add_common_options, limit_thread_pools, make_effort, make_task
from benchmarks.peers import LIBRARIES
from benchmarks.report import Result, format_range, markdown_row
from benchmarks.workloads import WIDE_SPARSE

COLUMN_RATIO = 10
TABLE_HEAD = (
    "| Rows × columns | Library | Fit, s (range) | Over a tenth of the columns | Whole process, GB "
    "| Beyond the input, GB | Loss |\n|---|---|---|---|---|---|---|"
)


def table_row(result: Result, narrow: Result) -> str:
    """A row under `TABLE_HEAD`. Its ratio is to the fit of `narrow`, or to its own if that one failed."""
    names = [result["workload"], result["library"]]
    if "error" in result:
        return markdown_row([*names, result["error"]])

    fit = result["fit_host"]
    measurements = [
        format_range(fit),
        f"{fit['median'] / narrow.get('fit_host', fit)['median']:.2f}",
        f"{result['process_bytes'] / 1e9:.2f}",
        f"{result['host_bytes'] / 1e9:.2f}",
        f"{result['loss']:.5f}",
    ]
    return markdown_row(names + measurements)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide_sparse", description=__doc__)
    add_common_options(parser)
    takers = [name for name, library in LIBRARIES.items() if library.takes(WIDE_SPARSE)]
    parser.add_argument("--libraries", nargs="+", choices=takers, default=["gpuboost"])
    parser.add_argument("--columns", type=int, default=WIDE_SPARSE.features, help="of the wider table")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    limit_thread_pools(options.threads)
    effort = make_effort(options, fits_only=True)

    print(TABLE_HEAD)
    with tempfile.TemporaryDirectory() as folder:
        tables = []
        for n_columns in (options.columns // COLUMN_RATIO, options.columns):
            task = make_task(replace(WIDE_SPARSE, features=n_columns), options)
            path = Path(folder) / str(n_columns)
            save_data(task.workload, path, effort)
            tables.append((f"{task.workload.rows:,} × {n_columns:,}", task, path))
        for library in options.libraries:
            narrow, wide = measure([Entry(name, library, task, path) for name, task, path in tables], effort)
            print(table_row(narrow, narrow), table_row(wide, narrow), sep="\n", flush=True)


if __name__ == "__main__":
    main()
