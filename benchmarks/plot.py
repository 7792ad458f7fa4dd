"""Draw the CPU figures of the last run: python -m benchmarks.plot [RESULTS_FOLDER [PNG]]"""

import sys
from pathlib import Path

import msgspec
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.processes import BUILD, ROOT
from benchmarks.results import Result, number
from benchmarks.shapes import OURS

PANELS = {
    "streams": "per token, 512 streams",
    "requests": "per request, 1 KB prompt",
    "agents-turns": "per agent's request, 100 KB",
}
OUR_COLOUR, SIDECAR_COLOUR, PEER_COLOUR = "#1f6fb2", "#a9cbe8", "#8a8a8a"


def draw(axes: Axes, result: Result) -> None:
    names = list(result.rounds)
    router = [result.figure(name, "router µs") or 0 for name in names]
    sidecar = [result.figure(name, "sidecar µs") or 0 for name in names]
    labels = [f"Tokenplane, {name}" if name in OURS else name for name in names]
    colours = [OUR_COLOUR if name in OURS else PEER_COLOUR for name in names]
    axes.barh(labels, router, color=colours)
    bars = axes.barh(labels, sidecar, left=router, color=SIDECAR_COLOUR, label="sidecar")
    texts = [
        f"{number(own)} + {number(beside)}" if beside else number(own)
        for own, beside in zip(router, sidecar, strict=True)
    ]
    axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_xlim(0, 1.25 * max(map(sum, zip(router, sidecar, strict=True))))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main(results: Path, picture: Path) -> None:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for axes, (name, title) in zip(panels, PANELS.items(), strict=True):
        path = results / f"{name}.json"
        if not path.exists():
            sys.exit(f"{path} is missing: run `python -m benchmarks {name}` first")
        draw(axes, msgspec.json.decode(path.read_bytes(), type=Result))
        axes.set_xlabel(f"µs of CPU {title}")
    panels[0].legend(loc="center right", frameon=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    defaults = [BUILD / "bench" / "results", ROOT / "docs" / "images" / "cpu.png"]
    main(*map(Path, sys.argv[1:3]), *defaults[len(sys.argv) - 1 :])
