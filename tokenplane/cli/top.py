"""`tokenplane top`: a live view of the fleet, with sparklines of its throughput and TTFT."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from data_plane.contract.failure import Failure
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.status import engine_table, model_table, period_lines, problem_lines, summary
from tokenplane.cli.tables import cell, new_console
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings, TopSettings
from tokenplane.v1.admin_pb2 import GetFleetResponse, Totals

_BARS = " ▁▂▃▄▅▆▇█"
_MAX_SAMPLES = 200
# The counters advance in jumps, so each rate is averaged over this many polls.
_SMOOTHING = 5
_LABEL_COLUMNS = 26
_MAX_PROBLEMS, _MAX_MODELS = 3, 6
_OTHER_LINES = 13


async def top(config: Configuration, admin: Admin) -> None:
    samples = _poll(admin, config.get(TopSettings).interval)
    if config.get(OutputSettings).json:
        async for sample in samples:
            print_json({"error": sample.message} if isinstance(sample, Failure) else sample)
    console, screen = new_console(), Screen(admin.address)
    if not console.is_terminal:
        async for sample in samples:
            console.print(screen.show(sample, 80, console.height), "")
    with Live(console=console, screen=True, auto_refresh=False) as live:
        async for sample in samples:
            live.update(screen.show(sample, console.width, console.height), refresh=True)


async def _poll(admin: Admin, interval: float) -> AsyncIterator[GetFleetResponse | Failure]:
    """Poll forever. Failures are yielded, so that the view survives a control plane restart."""
    while True:
        try:
            yield await admin.fleet()
        except Failure as failure:
            yield failure
        await asyncio.sleep(interval)


class Screen:
    def __init__(self, address: str) -> None:
        self._address = address
        self._replicas: list[str] = []
        self._seconds = 0.0
        self._recent = deque[Totals](maxlen=_SMOOTHING + 1)
        self._series = {
            label: deque[float](maxlen=_MAX_SAMPLES)
            for label in ("tokens/s", "requests/s", "TTFT, ms")
        }

    def show(self, fleet: GetFleetResponse | Failure, width: int, height: int) -> RenderableType:
        if isinstance(fleet, Failure):
            self._recent.clear()
            return cell(f"{self._address} is unreachable; retrying. Ctrl-C quits.", "red")
        if (replicas := [each.name for each in fleet.replicas]) != self._replicas:
            self._replicas = replicas
            self._recent.clear()  # Totals over different replicas are not comparable.
        self._record(fleet.totals)
        plots = [_sparkline(label, list(values), width) for label, values in self._series.items()]
        parts: list[RenderableType] = [summary(self._address, fleet)]
        parts += [*list(problem_lines(fleet))[:_MAX_PROBLEMS], "", *plots]
        parts += [cell(f"Each point covers the last {self._seconds:.0f} s.", "dim"), ""]
        # If not all rows fit, prefer models with waiting requests and engines that are not ready.
        if models := sorted(fleet.models, key=lambda x: (-x.waiting, -x.running))[:_MAX_MODELS]:
            parts += [model_table(sorted(models, key=lambda model: model.name))]
            parts += [*period_lines(fleet), ""]
        rows = max(1, height - _OTHER_LINES - _MAX_PROBLEMS - len(models))
        ranked = sorted(
            fleet.engines, key=lambda x: (x.state == "ready", -x.leases - x.elsewhere.attempts)
        )
        if ranked:
            parts.append(engine_table(ranked[:rows]))
        if len(ranked) > rows:
            parts.append(cell(f"and {len(ranked) - rows:,} more: tokenplane status", "dim"))
        return Group(*parts)

    def _record(self, now: Totals) -> None:
        self._recent.append(now)
        oldest = self._recent[0]
        seconds = (now.uptime.ToNanoseconds() - oldest.uptime.ToNanoseconds()) / 1e9
        if seconds <= 0:
            return
        self._seconds = seconds
        ttft_sum = now.first_token_time.ToNanoseconds() - oldest.first_token_time.ToNanoseconds()
        rates = (
            (now.output_tokens - oldest.output_tokens) / seconds,
            (now.requests - oldest.requests) / seconds,
            ttft_sum / 1e6 / max(1, now.first_tokens - oldest.first_tokens),
        )
        for values, rate in zip(self._series.values(), rates, strict=True):
            values.append(max(0.0, rate))


def _sparkline(label: str, values: Sequence[float], width: int) -> Text:
    values = values[-max(1, width - _LABEL_COLUMNS - 2) :]
    peak = max(values, default=0.0) or 1.0
    bars = "".join(_BARS[round(value / peak * (len(_BARS) - 1))] for value in values)
    latest = f"{values[-1]:,.1f}" if values else "-"
    return Text.assemble(label, latest.rjust(_LABEL_COLUMNS - len(label)), "  ", (bars, "cyan"))
