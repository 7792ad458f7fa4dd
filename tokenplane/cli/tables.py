"""Terminal tables and value formatting. Cells are never parsed as markup or escape codes."""

import re
import time
from collections.abc import Iterable, Sequence

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from data_plane.runtime.terminal import printable
from tokenplane.v1.profile_pb2 import ROLE_MIXED, Role

# Do not truncate or wrap piped output, because scripts could not use the names in it.
_PIPE_COLUMNS = 10_000


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    return console


def cell(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Text]], numeric: Sequence[str], wrapped: str
) -> Table:
    """Build a table. `numeric` columns align right, and only the `wrapped` column may shrink."""
    result = Table(box=None, pad_edge=False, padding=(0, 1))
    for heading in headings:
        result.add_column(
            heading, justify="right" if heading in numeric else "left", no_wrap=heading != wrapped
        )
    for row in rows:
        result.add_row(*row)
    return result


def role_name(role: Role.ValueType) -> str:
    return Role.Name(role or ROLE_MIXED).removeprefix("ROLE_").lower()


def local_time(timestamp: Timestamp) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp.seconds))


def natural_key(name: str) -> list[tuple[int, str]]:
    """A sort key that puts engine-2 before engine-10."""
    return [(int(x), "") if x.isdecimal() else (-1, x) for x in re.split("([0-9]+)", name)]
