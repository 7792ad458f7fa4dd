"""Draw the overload benchmark: python -m benchmarks.overload.plot [RESULTS] [PICTURE]"""

import sys
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from benchmarks.overload.workload import CLIENT_TIMEOUT, CLIENTS, GOOD, LOADS, ROUTERS, row_of
from benchmarks.processes import BUILD, ROOT
from benchmarks.results import Result

OUR_COLOUR, PEER_COLOUR = "#1f6fb2", "#8a8a8a"


def draw(result: Result, picture: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(CLIENTS), sharey=True)
    for axes, clients in zip(panels, CLIENTS, strict=True):
        for router, colour, style in zip(
            ROUTERS, (OUR_COLOUR, PEER_COLOUR), ("o-", "s--"), strict=True
        ):
            good = [result.figure(row_of(router, clients, load), GOOD) or 0 for load in LOADS]
            axes.plot(LOADS, good, style, color=colour, label=router)
        axes.set_title(
            f"Clients {clients}" + ("" if clients == "wait" else f" ({CLIENT_TIMEOUT} s)")
        )
        axes.set(xscale="log", xlabel="offered load / capacity", ylim=(0, 1.1))
        axes.set_xticks(LOADS, [f"{load:g}" for load in LOADS])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(GOOD)
    panels[-1].legend(loc="lower right", frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    defaults = [BUILD / "bench" / "results", ROOT / "docs" / "images" / "overload.png"]
    results, picture = *map(Path, sys.argv[1:3]), *defaults[len(sys.argv) - 1 :]
    if not (path := results / "overload.json").exists():
        sys.exit(f"{path} is missing: run `python -m benchmarks overload` first")
    draw(msgspec.json.decode(path.read_bytes(), type=Result), picture)
