"""`tokenplane usage`: requests and tokens by team or key, and model, as a table, CSV or JSON."""

import csv
import sys
from collections.abc import Iterator, Sequence

from data_plane.contract.wording import counted
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.tables import cell, new_console, table
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings, UsageSettings
from tokenplane.v1.usage_pb2 import GetUsageRequest, TeamUsage

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


async def usage(config: Configuration, admin: Admin) -> None:
    settings = config.get(UsageSettings)
    is_json = config.get(OutputSettings).json
    request = GetUsageRequest(
        days=settings.days, by_key=settings.by_key, sum_days=not (settings.by_day or is_json)
    )
    reply = await admin.call(admin.stub.GetUsage, request)
    if is_json:
        print_json(reply)
        return
    names = (*("day",) * settings.by_day, "team", *("key",) * settings.by_key, "model")
    rows = sorted(reply.usage, key=lambda row: _names_of(row, names))
    counts = (*_COUNTS, *_extra_counts(rows))
    if settings.csv:
        lines = (
            [*map(_csv_cell, _names_of(row, names)), *(getattr(row, x) for x in counts)]
            for row in rows
        )
        csv.writer(sys.stdout, lineterminator="\n").writerows([[*names, *counts], *lines])
    elif rows:
        headings = [name.removesuffix("_tokens").upper() for name in (*names, *counts)]
        cells = (
            [*map(cell, _names_of(row, names)), *(cell(f"{getattr(row, x):,}") for x in counts)]
            for row in rows
        )
        new_console().print(table(headings, cells, numeric=headings[len(names) :], wrapped="MODEL"))
    else:
        print(f"No usage in the last {counted(settings.days, 'day')}.")
    if reply.partial:
        print(printable(reply.partial), file=sys.stderr)


def _names_of(row: TeamUsage, names: Sequence[str]) -> list[str]:
    key = f"{row.key} (JWT)" if row.is_subject else row.key
    return [key if name == "key" else getattr(row, name) for name in names]


def _extra_counts(rows: Sequence[TeamUsage]) -> Iterator[str]:
    """The columns that are shown only if they add something to the others."""
    if any(row.background_tokens for row in rows):
        yield "background_tokens"
    if any(row.charged_tokens != row.prompt_tokens + row.output_tokens for row in rows):
        yield "charged_tokens"


def _csv_cell(name: str) -> str:
    """Escape a CSV cell that a spreadsheet would otherwise evaluate as a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)
