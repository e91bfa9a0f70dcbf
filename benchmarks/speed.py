"""Time gpuboost and whichever peers are installed on the standard workloads, each in a process of its own."""

import argparse
import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks import report, stages
from benchmarks.measuring import Entry, measure, save_data
from benchmarks.options import add_common_options, limit_thread_pools, make_effort, make_task
from benchmarks.peers import LIBRARIES
from benchmarks.report import Result
from benchmarks.workloads import DEFAULTS, WORKLOADS, Family, generate


def run_workload(name: str, options: argparse.Namespace) -> list[Result]:
    """Measure the libraries that take the workload's form of input, and print their rows of the table."""
    task = make_task(WORKLOADS[name], options)
    effort = make_effort(options, options.fits_only)
    libraries = [library for library in options.libraries if LIBRARIES[library].takes(task.workload)]

    with tempfile.TemporaryDirectory() as folder:
        data_path = Path(folder) / "data"
        save_data(task.workload, data_path, effort)
        results = measure([Entry(name, library, task, data_path) for library in libraries], effort)
    for result in results:
        print(report.table_row(result, reference=results[0]), flush=True)

    if options.stages and results:
        X, y = generate(task.workload)
        results[0]["stages"] = stages.profile(task, X, y)
    return results


def default_libraries(device: str) -> list[str]:
    return [name for name, library in LIBRARIES.items() if device in library.default_on and find_spec(library.module)]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add_common_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--only", type=Family, choices=Family, help="run one family of the workloads")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, help="ratios are to the first")
    parser.add_argument("--fits-only", action="store_true", help="time no predictions, and take the loss on fewer rows")
    parser.add_argument("--stages", action="store_true", help="also split gpuboost's time by stage")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw the fit times here")
    options = parser.parse_args(arguments)
    if options.workloads is None:
        options.workloads = DEFAULTS[options.device]
    if options.only is not None:
        options.workloads = [name for name in options.workloads if WORKLOADS[name].family == options.only]
    if options.libraries is None:
        options.libraries = default_libraries(options.device)
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    limit_thread_pools(options.threads)

    print(report.TABLE_HEAD)
    results = []
    for name in options.workloads:
        results += run_workload(name, options)
    print(report.summary(results))

    if options.json:
        document = {"device": options.device, "threads": options.threads, "results": results}
        options.json.write_text(json.dumps(document), encoding="utf-8")
    if options.plot:
        report.plot(results, f"{options.device}, {options.threads} host threads", options.plot)


if __name__ == "__main__":
    main()
