"""The speed benchmark's results as Markdown and as a plot."""

import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS, Family

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OWN_LIBRARIES = ("gpuboost", "portable")
LEAST_BYTES = 1_000_000  # A smaller peak is noise, and counts as this one.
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
    process_bytes: int  # the same with the input and the interpreter
    device_bytes: int
    loss: float  # on fresh rows
    stages: dict[str, float]  # gpuboost's seconds by stage, in a workload's first result


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_median(timing: Timing | None, units_per_second: float, digits: int) -> str:
    if timing is None:
        return "-"
    return f"{timing['median'] * units_per_second:.{digits}f}"


def format_range(timing: Timing) -> str:
    if timing["runs"] == 1:
        return f"{timing['median']:.2f} (one run)"
    return f"{timing['median']:.2f} ({timing['low']:.2f} to {timing['high']:.2f})"


def fit_seconds(result: Result) -> float:
    return result["fit_host"]["median"]


def peak_bytes(result: Result) -> float:
    """The peak on the device that did the fit."""
    return max(result.get("device_bytes", result["host_bytes"]), LEAST_BYTES)


def table_row(result: Result, reference: Result) -> str:
    """A row under `TABLE_HEAD`. Its ratio is to the fit of `reference`, or to its own if that one failed."""
    names = [result["workload"], result["library"]]
    if "error" in result:
        return markdown_row([*names, result["error"]])

    fit = result["fit_host"]
    reference_fit = reference.get("fit_host", fit)
    prediction = result.get("predict_device", result.get("predict_host"))
    measurements = [
        format_range(fit),
        f"{fit['median'] / reference_fit['median']:.2f}",
        format_median(result.get("fit_device"), units_per_second=1, digits=2),
        format_median(prediction, units_per_second=1e3, digits=1),
        format_median(result.get("predict_row"), units_per_second=1e6, digits=0),
        f"{peak_bytes(result) / 1e6:.0f}",
        f"{result['loss']:.5f}",
    ]
    return markdown_row(names + measurements)


def by_family(results: list[Result]) -> dict[Family, list[Result]]:
    families: dict[Family, list[Result]] = {}
    for result in results:
        families.setdefault(WORKLOADS[result["workload"]].family, []).append(result)
    return families


def tabulate(results: list[Result], figure_of: Callable[[Result], float]) -> dict[str, dict[str, float]]:
    """One figure of each result as {workload: {library: figure}}, for the workloads on which gpuboost has one."""
    figures: dict[str, dict[str, float]] = {}
    for result in results:
        if "error" not in result:
            by_library = figures.setdefault(result["workload"], {})
            by_library[result["library"]] = figure_of(result)
    return {workload: by_library for workload, by_library in figures.items() if "gpuboost" in by_library}


def over_least_peer(results: list[Result], figure_of: Callable[[Result], float]) -> dict[str, float]:
    """gpuboost's figure over the least of the peers', for each workload that has both."""
    ratios = {}
    for workload, by_library in tabulate(results, figure_of).items():
        peer_figures = [figure for library, figure in by_library.items() if library not in OWN_LIBRARIES]
        if peer_figures:
            ratios[workload] = by_library["gpuboost"] / min(peer_figures)
    return ratios


def format_ratios(ratios: dict[str, float]) -> str:
    listed_ratios = ", ".join(f"{workload} {ratio:.2f}" for workload, ratio in ratios.items())
    return f"geometric mean {statistics.geometric_mean(ratios.values()):.2f} ({listed_ratios})"


def summary(results: list[Result]) -> str:
    """The lines that follow the table, after an empty one."""
    lines = [""]
    for family, members in by_family(results).items():
        speedups = {workload: 1 / ratio for workload, ratio in over_least_peer(members, fit_seconds).items()}
        if speedups:
            memory_ratios = over_least_peer(members, peak_bytes)
            lines.append(f"{family}, the fastest peer's fit over ours: {format_ratios(speedups)}")
            lines.append(f"{family}, our memory over the leanest peer's: {format_ratios(memory_ratios)}")
    for result in results:
        if "stages" in result:
            listed_stages = ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in result["stages"].items())
            lines.append(f"{result['workload']}, seconds by stage: {listed_stages}")
    return "\n".join(lines)


def draw_bars(axes: "Axes", results: list[Result], libraries: list[str]) -> None:
    """Draw a group of bars for each workload, with each library's fit time over gpuboost's."""
    seconds = tabulate(results, fit_seconds)
    group_centres = range(len(seconds))
    bar_width = BAR_GROUP_WIDTH / len(libraries)
    for index, library in enumerate(libraries):
        ratios = [by_library.get(library, math.nan) / by_library["gpuboost"] for by_library in seconds.values()]
        shift = (index + 0.5) * bar_width - BAR_GROUP_WIDTH / 2
        axes.bar([centre + shift for centre in group_centres], ratios, bar_width, label=library)
    axes.axhline(1, color="0.3", linewidth=0.8)
    axes.set(xticks=group_centres, xticklabels=list(seconds), ylabel="fit time over gpuboost's")


def plot(results: list[Result], title: str, path: Path) -> None:
    """Draw the fit times, with a chart for each family of workloads."""
    from matplotlib.figure import Figure

    families = by_family(results)
    libraries = list(dict.fromkeys(result["library"] for result in results))  # each once, in order
    figure = Figure(figsize=(8, 0.8 + 2.6 * len(families)), layout="constrained")
    charts = figure.subplots(len(families), squeeze=False)[:, 0]
    for axes, members in zip(charts, families.values(), strict=True):
        draw_bars(axes, members, libraries)
    figure.suptitle(title)
    figure.legend(charts[0].containers, libraries, loc="outside lower center", ncols=len(libraries), frameon=False)
    figure.savefig(path, dpi=100)
