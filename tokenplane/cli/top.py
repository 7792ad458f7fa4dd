"""`tokenplane top`: the fleet live, with its rates."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from data_plane.contract.failure import Failure
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.status import engine_table, model_table, summary, warnings
from tokenplane.cli.tables import cell, new_console
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings, TopSettings
from tokenplane.v1.admin_pb2 import GetFleetResponse, Totals

_BARS = " ▁▂▃▄▅▆▇█"
_HISTORY = 200
# The counts advance in jumps, so a rate is taken over several readings.
_SMOOTHING = 5
_LABEL_COLUMNS = 26
_MOST_WARNINGS, _MOST_MODELS = 3, 6
_OTHER_LINES = 10


async def top(config: Configuration, admin: Admin) -> None:
    readings = _readings(admin, config.get(TopSettings).interval)
    if config.get(OutputSettings).json:
        async for reading in readings:
            print_json({"error": reading.message} if isinstance(reading, Failure) else reading)
    console, screen = new_console(), Screen(admin.address)
    if not console.is_terminal:
        async for reading in readings:
            console.print(screen.show(reading, 80, console.height), "")
    with Live(console=console, screen=True, auto_refresh=False) as live:
        async for reading in readings:
            live.update(screen.show(reading, console.width, console.height), refresh=True)


async def _readings(admin: Admin, interval: float) -> AsyncIterator[GetFleetResponse | Failure]:
    """Endless. It asks anew each time, so the view outlasts a restart of the control plane."""
    while True:
        try:
            yield await admin.engines()
        except Failure as failure:
            yield failure
        await asyncio.sleep(interval)


class Screen:
    def __init__(self, address: str) -> None:
        self._address = address
        self._replicas: list[str] = []
        self._recent = deque[Totals](maxlen=_SMOOTHING + 1)
        self._series = {
            label: deque[float](maxlen=_HISTORY)
            for label in ("tokens/s", "requests/s", "first token, ms")
        }

    def show(self, fleet: GetFleetResponse | Failure, width: int, height: int) -> RenderableType:
        if isinstance(fleet, Failure):
            self._recent.clear()
            return cell(f"{self._address} does not answer; trying again. Ctrl-C quits.", "red")
        if (replicas := [each.name for each in fleet.replicas]) != self._replicas:
            self._replicas = replicas
            self._recent.clear()  # The sums have jumped.
        self._record(fleet.totals)
        plots = [_plot(label, list(values), width) for label, values in self._series.items()]
        parts: list[RenderableType] = [summary(self._address, fleet)]
        parts += [*list(warnings(fleet))[:_MOST_WARNINGS], "", *plots, ""]
        # Those in trouble and the busiest come first, if not all fit.
        if models := sorted(fleet.models, key=lambda x: (-x.waiting, -x.running))[:_MOST_MODELS]:
            parts += [model_table(sorted(models, key=lambda model: model.name)), ""]
        room = max(1, height - _OTHER_LINES - _MOST_WARNINGS - len(models))
        ranked = sorted(
            fleet.engines, key=lambda x: (x.state == "ready", -x.leases - x.elsewhere.attempts)
        )
        if ranked:
            parts.append(engine_table(ranked[:room]))
        if len(ranked) > room:
            parts.append(cell(f"and {len(ranked) - room:,} more: tokenplane status", "dim"))
        return Group(*parts)

    def _record(self, now: Totals) -> None:
        self._recent.append(now)
        last = self._recent[0]
        seconds = (now.uptime.ToNanoseconds() - last.uptime.ToNanoseconds()) / 1e9
        if seconds <= 0:
            return
        waited = now.first_token_time.ToNanoseconds() - last.first_token_time.ToNanoseconds()
        rates = (
            (now.output_tokens - last.output_tokens) / seconds,
            (now.requests - last.requests) / seconds,
            waited / 1e6 / max(1, now.first_tokens - last.first_tokens),
        )
        for values, rate in zip(self._series.values(), rates, strict=True):
            values.append(max(0.0, rate))


def _plot(label: str, values: Sequence[float], width: int) -> Text:
    values = values[-max(1, width - _LABEL_COLUMNS - 2) :]
    peak = max(values, default=0.0) or 1.0
    bars = "".join(_BARS[round(value / peak * (len(_BARS) - 1))] for value in values)
    latest = f"{values[-1]:,.1f}" if values else "-"
    return Text.assemble(label, latest.rjust(_LABEL_COLUMNS - len(label)), "  ", (bars, "cyan"))
