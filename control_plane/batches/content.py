"""A file's content in the store: appending chunks, and reading all or part of it."""

from collections.abc import AsyncIterator, Sequence

from control_plane.batches import keys
from control_plane.store.store import Table
from data_plane.contract.failure import Failure
from tokenplane.v1.batch_record_pb2 import FileRecord
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND

#: Small, because a batch reads its lines out of order. In an uploaded file, every chunk but the
#: last has exactly this size.
CHUNK_BYTES = 16 << 10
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
        numbers = range(record.chunks)[first : first + _PAGE_CHUNKS]
        yield b"".join(await _chunks(table, record, numbers))


async def read_parts(table: Table, record: FileRecord, parts: Sequence[range]) -> list[bytes]:
    """Read ranges of an uploaded file's bytes, in one call to the store."""
    spans = [range(part[0] // CHUNK_BYTES, part[-1] // CHUNK_BYTES + 1) for part in parts]
    numbers = sorted({number for span in spans for number in span})
    chunks = dict(zip(numbers, await _chunks(table, record, numbers), strict=True))
    return [
        b"".join(map(chunks.__getitem__, span))[part[0] % CHUNK_BYTES :][: len(part)]
        for part, span in zip(parts, spans, strict=True)
    ]


async def _chunks(table: Table, record: FileRecord, numbers: Sequence[int]) -> list[bytes]:
    chunks = await table.get_many([keys.content(record.file.id, number) for number in numbers])
    if None in chunks:
        raise Failure(REASON_NOT_FOUND, f"the file {record.file.id} is no longer in the store")
    return list(filter(None, chunks))
