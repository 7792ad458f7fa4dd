"""Plots the cumulative distributions of a simulation's latencies. Needs the `plot` extra."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, PercentFormatter

from control_plane.simulator.report import Samples

_POINTS = 400


def write_plot(curves: Mapping[str, Samples], path: Path) -> None:
    """Draw a labelled curve for each run. The file's suffix chooses its format."""
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    first, later = figure.subplots(1, 2, sharey=True)
    for label, samples in curves.items():
        first.plot(*_distribution(samples.first_token), label=label)
        later.plot(*_distribution([1000 * gap for gap in samples.per_token]))
    for axes, name in (first, "time to first token (s)"), (later, "inter-token latency (ms)"):
        axes.set(xscale="log", xlabel=name, ylim=(0, 1.01))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.3, which="both")
    first.set_ylabel("requests at or below")
    first.yaxis.set_major_formatter(PercentFormatter(1))
    first.legend(loc="upper left")
    figure.savefig(path)


def _distribution(values: list[float]) -> tuple[list[float], list[float]]:
    ranked = sorted(values)
    ranks = range(len(ranked), 0, -max(len(ranked) // _POINTS, 1))
    return [ranked[rank - 1] for rank in ranks], [rank / len(ranked) for rank in ranks]
