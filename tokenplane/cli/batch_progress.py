"""Shows a batch's progress on standard error: a bar on a terminal, and plain lines in a log."""

import datetime
import time
from collections import deque
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from data_plane.runtime.terminal import printable
from tokenplane.cli.batch_client import Batch

_PACE_SECONDS = 60.0
_LOG_SECONDS = 10.0


class BatchProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
        # The time, ended lines and output tokens of recent polls.
        self._samples = deque[tuple[float, int, int]]()
        self._logged = "", 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, batch: Batch, problem: str = "") -> None:
        now, counts = time.monotonic(), batch.request_counts
        parts = [f"{batch.status.replace('_', ' ')}: {batch.ended_lines:,}/{counts.total:,}"]
        parts += [f"{counts.failed:,} failed"] * bool(counts.failed) + self._pace(batch, now)
        if reason := problem or batch.waiting_for:
            parts.append(f"waiting: {reason}")
        text = printable(", ".join(parts))
        self._bar.update(
            self._task, total=counts.total or None, completed=batch.ended_lines, description=text
        )
        status, at = self._logged
        if self._bar.disable and (status != batch.status or now - at >= _LOG_SECONDS):
            self._console.print(text, soft_wrap=True)
            self._logged = batch.status, now

    def _pace(self, batch: Batch, now: float) -> list[str]:
        if not batch.request_counts.total:
            return []
        self._samples.append((now, batch.ended_lines, batch.usage.output_tokens))
        while self._samples[0][0] < now - _PACE_SECONDS:
            self._samples.popleft()
        since, lines, tokens = self._samples[0]
        if batch.ended_lines <= lines:
            return []
        rate = (batch.ended_lines - lines) / (now - since)
        left = round((batch.request_counts.total - batch.ended_lines) / rate)
        return [
            f"{rate:,.1f} requests/s",
            f"{(batch.usage.output_tokens - tokens) / (now - since):,.0f} tokens/s",
            f"{datetime.timedelta(seconds=left)} left",
        ]
