"""The layout of the store's table "batches". It is one table, so that any write can be atomic.

    file/OWNER/ID     a FileRecord
    content/ID/N      chunk N of a file
    batch/OWNER/ID    a BatchRecord
    active/OWNER/ID   empty; exists while the batch is unfinished
    ended/ID/N        the EndedLines of the batch's revision N; deleted after the batch ends

An id begins with its creation time, so an owner's keys are in order of creation.
"""

import re
import secrets
import time
from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

from control_plane.store.store import Table

TABLE = "batches"
FILES, BATCHES, ACTIVE = "file/", "batch/", "active/"
_ID = re.compile(r"(file-|batch_)[0-9a-f]{32}")


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def creation_time(id: str) -> float:
    return int(id[-32:-16], 16) / 1e9


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def owned(kind: str, owner: str, id: str = "") -> str:
    """The key of a record. Without `id`, the prefix of all of the owner's records of that kind."""
    return f"{kind}{quote(owner, safe='')}/{id}"


def owner_and_id(key: str) -> tuple[str, str]:
    _, owner, id = key.split("/")
    return unquote(owner), id


def content(file_id: str, number: int | str = "") -> str:
    return f"content/{file_id}/{number}"


def ended(batch_id: str, revision: int | str = "") -> str:
    return f"ended/{batch_id}/{revision}"


async def scan(table: Table, prefix: str) -> AsyncIterator[str]:
    """All keys with `prefix`, without reading their values."""
    after = ""
    while page := await table.keys(prefix, after=after):
        for after in page:
            yield after


async def delete_all(table: Table, prefix: str) -> None:
    """Like `Table.delete_prefix`, in larger steps, because this table's values are small."""
    while page := await table.keys(prefix, limit=64):
        await table.delete(page)
