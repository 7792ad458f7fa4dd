"""A file's content in the store: appending chunks, and reading all or part of it."""

from collections.abc import AsyncIterator

from control_plane.batches import keys
from control_plane.store.store import Table
from data_plane.contract.failure import Failure
from tokenplane.v1.batch_record_pb2 import FileRecord
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND

#: Small, because a batch reads its lines out of order. In an uploaded file, every chunk but the
#: last has exactly this size.
CHUNK_BYTES = 64 << 10
#: How much is read or written in one call to the store.
PAGE_BYTES = 1 << 20
_PAGE_CHUNKS = PAGE_BYTES // CHUNK_BYTES

Changes = dict[str, bytes | None]


def append(record: FileRecord, data: bytes) -> Changes:
    """Count the chunks of `data` in `record`, and return them for writing."""
    changes: Changes = {}
    for start in range(0, len(data), CHUNK_BYTES):
        changes[keys.content(record.file.id, record.chunks)] = data[start : start + CHUNK_BYTES]
        record.chunks += 1
    return changes


async def pages(table: Table, record: FileRecord) -> AsyncIterator[bytes]:
    """Read a whole file, in pieces of up to PAGE_BYTES."""
    for first in range(0, record.chunks, _PAGE_CHUNKS):
        yield await _chunks(table, record, range(record.chunks)[first : first + _PAGE_CHUNKS])


async def read_range(table: Table, record: FileRecord, offset: int, size: int) -> bytes:
    """Read part of an uploaded file."""
    first, skipped = divmod(offset, CHUNK_BYTES)
    data = await _chunks(table, record, range(first, (offset + size - 1) // CHUNK_BYTES + 1))
    return data[skipped : skipped + size]


async def _chunks(table: Table, record: FileRecord, numbers: range) -> bytes:
    chunks = await table.get_many([keys.content(record.file.id, number) for number in numbers])
    if None in chunks:
        raise Failure(REASON_NOT_FOUND, f"the file {record.file.id} is no longer in the store")
    return b"".join(filter(None, chunks))
