"""Tables for the terminal. Every cell is plain text, whatever an engine calls itself."""

import re
import time
from collections.abc import Iterable, Sequence

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from data_plane.runtime.terminal import printable
from tokenplane.v1.profile_pb2 import ROLE_MIXED, Role

# A pipe has no width, and a name that is cut or folded could not be used.
_PIPE_COLUMNS = 10_000


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    return console


def cell(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Text]], numbers: Sequence[str], yielding: str
) -> Table:
    """The columns in `numbers` align right, and `yielding` gives way in a narrow terminal."""
    made = Table(box=None, pad_edge=False, padding=(0, 1))
    for heading in headings:
        made.add_column(
            heading, justify="right" if heading in numbers else "left", no_wrap=heading != yielding
        )
    for row in rows:
        made.add_row(*row)
    return made


def role_name(role: Role.ValueType) -> str:
    return Role.Name(role or ROLE_MIXED).removeprefix("ROLE_").lower()


def seconds_text(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def local_time(moment: Timestamp) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment.seconds))


def natural(name: str) -> list[tuple[int, str]]:
    """A key that sorts engine-2 before engine-10."""
    return [(int(x), "") if x.isdecimal() else (-1, x) for x in re.split("([0-9]+)", name)]
