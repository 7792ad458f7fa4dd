"""What a running batch needs from the rest of the process."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from control_plane.batches.files import Files
from control_plane.plane import ControlPlane
from control_plane.store.store import Table
from data_plane.access.keys import Access
from data_plane.contract.batches import Endpoints


@dataclass(frozen=True)
class RunContext:
    table: Table
    files: Files
    plane: ControlPlane
    access: Access
    #: Loads the APIs on first use.
    endpoints: Callable[[], Awaitable[Endpoints]]
    max_line_bytes: int
    #: How many bytes of lines each batch may have in flight now.
    max_bytes_in_flight: Callable[[], int]
    #: Held while a file is validated, which takes several megabytes and a thread.
    planning: asyncio.Lock = field(default_factory=asyncio.Lock)
