"""The speed benchmark's results as Markdown and as a plot."""

import statistics
from pathlib import Path
from typing import Any

Result = dict[str, Any]

TABLE_HEAD = (
    "| Workload | Library | Fit, s (range) | Ratio | From device, s | Predict, ms | One row, \N{MICRO SIGN}s "
    "| Memory, MB | Loss |\n|---|---|---|---|---|---|---|---|---|"
)


def table_row(result: Result, workload_results: list[Result]) -> str:
    def median(key: str, factor: float, digits: int) -> str:
        return f"{result[key]['median'] * factor:.{digits}f}" if key in result else "-"

    if "error" in result:
        return f"| {result['workload']} | {result['library']} | {result['error']} |"
    fit, first = result["fit_host"], workload_results[0].get("fit_host", result["fit_host"])
    cells = [
        result["workload"],
        result["library"],
        f"{fit['median']:.2f} ({fit['low']:.2f} to {fit['high']:.2f})",
        f"{fit['median'] / first['median']:.2f}",
        median("fit_device", 1, 2),
        median("predict_device" if "predict_device" in result else "predict_host", 1e3, 1),
        median("predict_row", 1e6, 0),
        f"{result.get('device_bytes', result['host_bytes']) / 1e6:.0f}",
        f"{result['loss']:.5f}",
    ]
    return f"| {' | '.join(cells)} |"


def fit_seconds(results: list[Result]) -> dict[str, dict[str, float]]:
    seconds: dict[str, dict[str, float]] = {}
    for result in results:
        if "fit_host" in result:
            seconds.setdefault(result["workload"], {})[result["library"]] = result["fit_host"]["median"]
    return {name: times for name, times in seconds.items() if "gpuboost" in times}


def summary(results: list[Result]) -> str:
    leads = {}
    for name, times in fit_seconds(results).items():
        peers = [seconds for library, seconds in times.items() if library not in ("gpuboost", "portable")]
        leads |= {name: min(peers) / times["gpuboost"]} if peers else {}
    lines = [""]
    if leads:
        lines.append(
            "The fastest peer's fit over ours: " + ", ".join(f"{name} {lead:.2f}" for name, lead in leads.items())
        )
        lines.append(f"Geometric mean: {statistics.geometric_mean(leads.values()):.2f}")
    for result in results:
        if "stages" in result:
            stages = ", ".join(f"{name} {seconds:.3f}" for name, seconds in result["stages"].items())
            lines.append(f"{result['workload']}, seconds by stage: {stages}")
    return "\n".join(lines)


def plot(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    seconds, libraries = fit_seconds(results), list(dict.fromkeys(result["library"] for result in results))
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    ax, width = figure.add_subplot(), 0.8 / len(libraries)
    for index, library in enumerate(libraries):
        ratios = [times.get(library, float("nan")) / times["gpuboost"] for times in seconds.values()]
        ax.bar([place - 0.4 + (index + 0.5) * width for place in range(len(ratios))], ratios, width, label=library)
    ax.axhline(1, color="0.3", linewidth=0.8)
    ax.set(xticks=range(len(seconds)), xticklabels=seconds, ylabel="fit time over gpuboost's", title=title)
    figure.legend(loc="outside lower center", ncols=len(libraries), frameon=False)
    figure.savefig(path, dpi=100)
