"""The speed benchmark's results as Markdown and as a plot."""

import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from benchmarks.timing import Timing

OWN_LIBRARIES = ("gpuboost", "portable")
BAR_GROUP_WIDTH = 0.8  # The bars of one workload fill this much of the distance between two workloads.

TABLE_HEAD = (
    "| Workload | Library | Fit, s (range) | Ratio | From device, s | Predict, ms | One row, \N{MICRO SIGN}s "
    "| Memory, MB | Loss |\n|---|---|---|---|---|---|---|---|---|"
)


class Result(TypedDict, total=False):
    """One library on one workload, as `--json` writes it. "Host" and "device" say where the input or memory was."""

    workload: str
    library: str
    error: str  # A result with an error has no measurements.
    fit_host: Timing
    fit_device: Timing
    predict_host: Timing
    predict_device: Timing
    predict_row: Timing
    host_bytes: int  # the peak during a fit
    device_bytes: int
    loss: float  # on fresh rows
    stages: dict[str, float]  # gpuboost's seconds by stage, in a workload's first result


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_median(timing: Timing | None, units_per_second: float, digits: int) -> str:
    if timing is None:
        return "-"
    return f"{timing['median'] * units_per_second:.{digits}f}"


def table_row(result: Result, reference: Result) -> str:
    """A row under `TABLE_HEAD`. Its ratio is to the fit of `reference`, or to its own if that one failed."""
    names = [result["workload"], result["library"]]
    if "error" in result:
        return markdown_row([*names, result["error"]])

    fit = result["fit_host"]
    reference_fit = reference.get("fit_host", fit)
    prediction = result.get("predict_device", result["predict_host"])
    peak_bytes = result.get("device_bytes", result["host_bytes"])
    measurements = [
        f"{fit['median']:.2f} ({fit['low']:.2f} to {fit['high']:.2f})",
        f"{fit['median'] / reference_fit['median']:.2f}",
        format_median(result.get("fit_device"), units_per_second=1, digits=2),
        format_median(prediction, units_per_second=1e3, digits=1),
        format_median(result["predict_row"], units_per_second=1e6, digits=0),
        f"{peak_bytes / 1e6:.0f}",
        f"{result['loss']:.5f}",
    ]
    return markdown_row(names + measurements)


def fit_seconds(results: list[Result]) -> dict[str, dict[str, float]]:
    """The median fits as {workload: {library: seconds}}, for the workloads on which gpuboost has one."""
    seconds: dict[str, dict[str, float]] = {}
    for result in results:
        if "fit_host" in result:
            by_library = seconds.setdefault(result["workload"], {})
            by_library[result["library"]] = result["fit_host"]["median"]
    return {workload: by_library for workload, by_library in seconds.items() if "gpuboost" in by_library}


def speedups(results: list[Result]) -> dict[str, float]:
    """The fastest peer's fit time over gpuboost's, for each workload that has both."""
    ratios = {}
    for workload, by_library in fit_seconds(results).items():
        peer_seconds = [seconds for library, seconds in by_library.items() if library not in OWN_LIBRARIES]
        if peer_seconds:
            ratios[workload] = min(peer_seconds) / by_library["gpuboost"]
    return ratios


def summary(results: list[Result]) -> str:
    """The lines that follow the table, after an empty one."""
    lines = [""]
    ratios = speedups(results)
    if ratios:
        listed_ratios = ", ".join(f"{workload} {ratio:.2f}" for workload, ratio in ratios.items())
        lines.append(f"The fastest peer's fit over ours: {listed_ratios}")
        lines.append(f"Geometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
    for result in results:
        if "stages" in result:
            listed_stages = ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in result["stages"].items())
            lines.append(f"{result['workload']}, seconds by stage: {listed_stages}")
    return "\n".join(lines)


def plot(results: list[Result], title: str, path: Path) -> None:
    """Draw a group of bars for each workload, with each library's fit time over gpuboost's."""
    from matplotlib.figure import Figure

    seconds = fit_seconds(results)
    libraries = list(dict.fromkeys(result["library"] for result in results))  # each once, in order
    group_centres = range(len(seconds))
    bar_width = BAR_GROUP_WIDTH / len(libraries)

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.add_subplot()
    for index, library in enumerate(libraries):
        ratios = [by_library.get(library, math.nan) / by_library["gpuboost"] for by_library in seconds.values()]
        shift = (index + 0.5) * bar_width - BAR_GROUP_WIDTH / 2
        axes.bar([centre + shift for centre in group_centres], ratios, bar_width, label=library)
    axes.axhline(1, color="0.3", linewidth=0.8)
    axes.set(xticks=group_centres, xticklabels=list(seconds), ylabel="fit time over gpuboost's", title=title)
    figure.legend(loc="outside lower center", ncols=len(libraries), frameon=False)
    figure.savefig(path, dpi=100)
