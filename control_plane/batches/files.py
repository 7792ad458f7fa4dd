"""Each team's files: uploading, listing, deletion, expiry and the cap on their total size."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable

from google.protobuf.duration_pb2 import Duration

from control_plane.batches import content, keys
from control_plane.store.store import Table
from data_plane.contract.batches import MAX_FILE_BYTES, file_too_large
from data_plane.contract.failure import Failure
from tokenplane.v1.batch_pb2 import File, ListFilesRequest, ListFilesResponse, UploadFileRequest
from tokenplane.v1.batch_record_pb2 import BatchRecord, FileRecord
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_TIMEOUT, REASON_TOO_LARGE

INPUT_PURPOSE, OUTPUT_PURPOSE = "batch", "batch_output"
MAX_FILES = 10_000
MIN_KEPT_SECONDS, MAX_KEPT_SECONDS = 3600, 30 * 86_400
_MAX_NAME_CHARACTERS = 256
# An upload that has written nothing for this long was abandoned, for example by a killed replica.
_ABANDONED_SECONDS = 600
# Erasing a large file can take a minute, so a client waits only this long for it.
_ERASING_SECONDS = 2.0


class Files:
    """Every method raises Failure if the store does."""

    def __init__(self, table: Table, max_bytes: Callable[[], int]) -> None:
        self._table = table
        #: The cap on one team's total.
        self.max_bytes = max_bytes
        self._erasing: set[asyncio.Task[None]] = set()

    async def upload(self, owner: str, messages: AsyncIterable[UploadFileRequest]) -> File:
        upload = _Upload(self, self._table, owner)
        try:
            async for message in messages:
                await upload.add(message)
                if message.finish:
                    return await upload.finish()
            raise Failure.invalid("the upload ended without a message that sets finish", "finish")
        except BaseException:
            await self._begin_erasing(upload.key)
            raise

    async def find(self, owner: str, id: str, param: str = "") -> FileRecord:
        data = await self._table.get(keys.owned(keys.FILES, owner, id)) if keys.is_id(id) else None
        if data is None or not _is_visible(record := FileRecord.FromString(data)):
            why = f"no file {id[:100]!r} is stored for this key; it may have expired"
            raise Failure(REASON_NOT_FOUND, why, param)
        return record

    async def page(self, owner: str, request: ListFilesRequest) -> ListFilesResponse:
        limit, reply = min(request.limit or MAX_FILES, MAX_FILES), ListFilesResponse()
        async for _, data in self._table.items(
            keys.owned(keys.FILES, owner),
            after=cursor(keys.FILES, owner, request.after),
            reverse=not request.ascending,
        ):
            record = FileRecord.FromString(data)
            if _is_visible(record) and request.purpose in ("", record.file.purpose):
                if len(reply.files) == limit:
                    reply.has_more = True
                    break
                reply.files.append(record.file)
        return reply

    async def download(self, owner: str, id: str) -> AsyncIterator[bytes]:
        return content.pages(self._table, await self.find(owner, id))

    async def delete(self, owner: str, id: str) -> None:
        record, key = await self.find(owner, id), keys.owned(keys.FILES, owner, id)
        record.hidden = True
        record.file.expire_time.Clear()
        try:
            await self._table.put({key: record.SerializeToString()})
        except Failure:  # A full store accepts only deletions, which is how it is freed.
            if not await self._erase(key):
                raise
        else:
            await self._begin_erasing(key)

    async def release(self, owner: str, id: str) -> None:
        """Erase a batch's input file now, if it was deleted while the batch ran."""
        data = await self._table.get(key := keys.owned(keys.FILES, owner, id))
        if data is not None and FileRecord.FromString(data).hidden:
            await self._begin_erasing(key)

    async def usage(self, owner: str, without: str = "") -> tuple[int, int]:
        """The number and total size of a team's files, and of its batches' results so far."""
        count = size = 0
        batches = await self._unfinished_batches(owner)
        in_use = {batch.input.file.id for batch in batches}
        async for _, data in self._table.items(keys.owned(keys.FILES, owner)):
            file = FileRecord.FromString(data).file
            if file.id != without and (file.expire_time.seconds > time.time() or file.id in in_use):
                count, size = count + 1, size + file.size
        for batch in batches:
            size += batch.output.file.size + batch.errors.file.size
        return count, size

    def full(self, used: int) -> Failure:
        why = (
            f"the team's files may take {self.max_bytes():,} bytes in all (--team-files-mb), and "
            f"already take {used:,}; delete some"
        )
        return Failure(REASON_TOO_LARGE, why)

    async def sweep(self) -> None:
        """Erase expired and deleted files, and abandoned uploads."""
        async for key, data in self._table.items(keys.FILES):
            file = FileRecord.FromString(data).file
            if file.expire_time.seconds <= time.time():
                await self._erase(key)

    async def stop(self) -> None:
        for task in self._erasing:
            task.cancel()
        await asyncio.gather(*self._erasing, return_exceptions=True)

    async def _begin_erasing(self, key: str) -> None:
        async def erase() -> None:
            with contextlib.suppress(Failure):  # Then `sweep` finishes it.
                await self._erase(key)

        self._erasing.add(task := asyncio.create_task(erase()))
        task.add_done_callback(self._erasing.discard)
        await asyncio.wait([task], timeout=_ERASING_SECONDS)

    async def _erase(self, key: str) -> bool:
        """Erase a file, unless a batch still reads it. The record goes last."""
        owner, id = keys.owner_and_id(key)
        if any(each.input.file.id == id for each in await self._unfinished_batches(owner)):
            return False
        await keys.delete_all(self._table, keys.content(id))
        await self._table.delete([key])
        return True

    async def _unfinished_batches(self, owner: str) -> list[BatchRecord]:
        active = await self._table.keys(keys.owned(keys.ACTIVE, owner))
        names = [keys.owned(keys.BATCHES, *keys.owner_and_id(key)) for key in active]
        return [BatchRecord.FromString(data) for data in await self._table.get_many(names) if data]


class _Upload:
    """Writes a file page by page. Its hidden record reserves space against concurrent uploads."""

    def __init__(self, files: Files, table: Table, owner: str) -> None:
        self._files, self._table, self._owner = files, table, owner
        self._record = FileRecord(file=File(id=keys.new_id("file-")), hidden=True)
        self.key = keys.owned(keys.FILES, owner, self._record.file.id)
        self._stored: bytes | None = None
        self._buffer = bytearray()
        self._size = self._other_bytes = 0
        self._kept_seconds = MAX_KEPT_SECONDS

    async def add(self, message: UploadFileRequest) -> None:
        file, data = self._record.file, message.data
        if message.purpose or (message.finish and not file.purpose):
            if message.purpose != INPUT_PURPOSE:
                raise Failure.invalid(f"purpose must be {INPUT_PURPOSE!r}", "purpose")
            file.purpose = message.purpose
        if message.HasField("expires_after"):
            self._kept_seconds = kept_seconds(message.expires_after, "expires_after")
        file.filename = message.filename[:_MAX_NAME_CHARACTERS] or file.filename
        self._size += len(data)
        file.size = max(file.size, self._size, message.size_hint)
        if file.size > MAX_FILE_BYTES:
            raise file_too_large()
        if self._stored is None:
            await self._write(b"")
            await self._count_others()
        self._check_cap()
        for start in range(0, len(data), content.PAGE_BYTES):
            self._buffer += data[start : start + content.PAGE_BYTES]
            if len(self._buffer) >= content.PAGE_BYTES:
                await self._write(bytes(self._buffer[: content.PAGE_BYTES]))
                del self._buffer[: content.PAGE_BYTES]

    async def finish(self) -> File:
        self._record.file.size = self._size
        await self._write(bytes(self._buffer))
        await self._count_others()
        self._check_cap()
        self._record.hidden = False
        self._record.file.create_time.GetCurrentTime()
        await self._write(b"")
        return self._record.file

    async def _count_others(self) -> None:
        count, self._other_bytes = await self._files.usage(self._owner, self._record.file.id)
        if count >= MAX_FILES:
            raise Failure(REASON_TOO_LARGE, f"a team may keep {MAX_FILES:,} files; delete some")

    def _check_cap(self) -> None:
        if self._other_bytes + self._record.file.size > self._files.max_bytes():
            raise self._files.full(self._other_bytes)

    async def _write(self, data: bytes) -> None:
        record = self._record
        # The margin ends a stalled upload well before a sweep may begin to erase it.
        if self._stored and time.time() > record.file.expire_time.seconds - _ABANDONED_SECONDS / 2:
            raise _stalled()
        if record.hidden:
            record.file.expire_time.seconds = int(time.time()) + _ABANDONED_SECONDS
        else:
            record.file.expire_time.seconds = record.file.create_time.seconds + self._kept_seconds
        changes = content.append(record, data)
        changes[self.key] = new = record.SerializeToString()
        if not await self._table.put(changes, expected={self.key: self._stored}):
            raise _stalled()
        self._stored = new


def kept_seconds(duration: Duration, param: str) -> int:
    if not MIN_KEPT_SECONDS <= duration.seconds <= MAX_KEPT_SECONDS:
        why = f"{param} must be from {MIN_KEPT_SECONDS} to {MAX_KEPT_SECONDS} seconds"
        raise Failure.invalid(why, param)
    return duration.seconds


def cursor(kind: str, owner: str, after: str) -> str:
    """The key after which a page begins."""
    if after and not keys.is_id(after):
        raise Failure.invalid("after must be the id of the previous page's last item", "after")
    return after and keys.owned(kind, owner, after)


def _stalled() -> Failure:
    return Failure(REASON_TIMEOUT, "the upload stalled and was discarded; send it again")


def _is_visible(record: FileRecord) -> bool:
    return not record.hidden and record.file.expire_time.seconds > time.time()
