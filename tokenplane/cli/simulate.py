"""`tokenplane simulate`: replay a trace through the control plane, and report the latencies."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from control_plane.routing.settings import PolicyName, RoutingSettings
from control_plane.simulator import planning
from control_plane.simulator.conversations import read_conversations
from control_plane.simulator.replay import Replay
from control_plane.simulator.report import FleetSize, Result
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TraceError, read_trace
from control_plane.simulator.traffic import ClosedLoop, OpenLoop, Traffic
from data_plane.contract.failure import StartupError
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(config: Configuration) -> None:
    settings = config.get(SimulateSettings)
    if not settings.trace:
        raise UsageError("tokenplane simulate needs TRACE: a trace of requests or conversations")
    if settings.plot:
        _check_plot(Path(settings.plot))
    try:
        traffic = _read(Path(settings.trace), settings)
    except TraceError as error:
        raise StartupError(printable(str(error))) from None
    results, sizes = _simulate(traffic, settings)
    if config.get(OutputSettings).json:
        report = {"runs": [result.summary for result in results], "answers": sizes}
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        _print(results, sizes, settings)
    if settings.plot:
        _plot(results, Path(settings.plot))


def _read(path: Path, settings: SimulateSettings) -> Callable[[], Traffic]:
    """Read the trace, and return a factory that creates fresh traffic for each replay."""
    if settings.agents:
        return functools.partial(ClosedLoop, read_conversations(path, settings), settings)
    if path.is_dir():
        raise UsageError("a folder of conversations needs --agents N")
    return functools.partial(OpenLoop, read_trace(path, settings.block_tokens), settings)


def _simulate(
    new_traffic: Callable[[], Traffic], settings: SimulateSettings
) -> tuple[list[Result], dict[PolicyName, FleetSize | None]]:
    """Return all replay results, and per policy the fleet size for the goals or --best-split."""
    results: list[Result] = []
    sizes: dict[PolicyName, FleetSize | None] = {}
    console = Console(stderr=True)

    def replay(policy: PolicyName, fleet: FleetSize) -> Result:
        label = f"{policy} on {fleet}"
        if not console.is_terminal:
            console.print(f"simulating {label}", highlight=False)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            traffic = new_traffic()
            task = progress.add_task(label, total=traffic.requests)
            routing = RoutingSettings(policy, max_hold_time=settings.max_hold_time)
            player = Replay(settings, fleet, routing)
            results.append(player.run(traffic, lambda done: progress.update(task, completed=done)))
        return results[-1]

    for policy in dict.fromkeys(settings.policy):
        on_fleet = functools.partial(replay, policy)
        if settings.best_split:
            sizes[policy] = planning.best_split(on_fleet, settings)
        elif settings.goal_first_token or settings.goal_per_token:
            sizes[policy] = planning.fewest_engines(on_fleet, settings)
        else:
            on_fleet(planning.fleet_of(settings))
    return results, sizes


def _print(
    results: list[Result], sizes: dict[PolicyName, FleetSize | None], settings: SimulateSettings
) -> None:
    table = Table("policy", "engines", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "hit rate", "TTFT (s)\nmean, p50, p99", "ITL (ms)\nmean, p50, p99":
        table.add_column(heading, justify="right")
    if settings.agents:
        table.add_column("conversation (s)\nmean, p50, p99", justify="right")
    for summary in (result.summary for result in results):
        first, later = summary.first_token, summary.per_token
        conversations = [summary.conversation] if summary.conversation else []
        table.add_row(
            summary.policy,
            str(summary.fleet),
            f"{summary.hit_rate:.3f}",
            f"{first.mean:6.2f} {first.p50:6.2f} {first.p99:6.2f}",
            f"{1000 * later.mean:5.0f} {1000 * later.p50:5.0f} {1000 * later.p99:5.0f}",
            *(f"{each.mean:5.0f} {each.p50:5.0f} {each.p99:5.0f}" for each in conversations),
        )
    console = Console()
    console.width = max(console.width, 120)
    console.print(table)
    for policy, fleet in sizes.items():
        if fleet is None:
            print(f"{policy}: no number of these engines meets the goal")
        elif settings.best_split:
            print(f"{policy}: {fleet} serves this trace best")
        else:
            print(f"{policy}: the goal needs {fleet}")


def _check_plot(path: Path) -> None:
    """Validate --plot before the replays, which can take a long time."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {str(path.parent)!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise StartupError("--plot needs matplotlib: install Tokenplane with its extra `plot`")


def _plot(results: list[Result], path: Path) -> None:
    from control_plane.simulator.plot import write_plot

    curves = {f"{each.summary.policy}, {each.summary.fleet}": each.samples for each in results}
    try:
        write_plot(curves, path)
    except OSError as error:
        raise StartupError(f"cannot write {str(path)!r}: {error.strerror}") from None
