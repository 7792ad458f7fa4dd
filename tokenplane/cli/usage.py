"""`tokenplane usage`: requests and tokens by team and model, as a table, CSV or JSON."""

import csv
import sys
from collections.abc import Iterable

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
    reply = await admin.call(admin.stub.GetUsage, GetUsageRequest(days=settings.days))
    if config.get(OutputSettings).json:
        print_json(reply)
        return
    names = ("day", "team", "model") if settings.by_day else ("team", "model")
    sums = _summed(reply.usage, names)
    if settings.csv:
        rows = [[*map(_csv_cell, key), *counts] for key, counts in sums.items()]
        csv.writer(sys.stdout, lineterminator="\n").writerows([[*names, *_COUNTS], *rows])
    elif sums:
        headings = [name.removesuffix("_tokens").upper() for name in (*names, *_COUNTS)]
        cells = (
            [*map(cell, key), *(cell(f"{n:,}") for n in counts)] for key, counts in sums.items()
        )
        new_console().print(table(headings, cells, numeric=headings[len(names) :], wrapped="MODEL"))
    else:
        print(f"No usage in the last {counted(settings.days, 'day')}.")
    if not reply.from_store:
        print(
            "No --store is reachable, so this covers only the time since each replica started.",
            file=sys.stderr,
        )


def _summed(rows: Iterable[TeamUsage], names: tuple[str, ...]) -> dict[tuple[str, ...], list[int]]:
    sums: dict[tuple[str, ...], list[int]] = {}
    for row in rows:
        counts = sums.setdefault(tuple(getattr(row, name) for name in names), [0] * len(_COUNTS))
        counts[:] = [
            total + getattr(row, name) for total, name in zip(counts, _COUNTS, strict=True)
        ]
    return dict(sorted(sums.items()))


def _csv_cell(name: str) -> str:
    """Escape a CSV cell that a spreadsheet would otherwise evaluate as a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)
