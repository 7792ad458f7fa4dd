"""The default backend: a SQLite file, used from one thread so that the event loop never blocks.

Writes that arrive while a transaction is being synced to disk share the next transaction. After any
error the file is closed, and the next operation opens it again, so the store recovers as soon as
the cause is gone. A file that turns out to be corrupt is only read from then on.
"""

import asyncio
import contextlib
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from control_plane.store.backends import backend
from control_plane.store.backends.backend import Backend, Commit, Range, notify
from control_plane.store.backends.sqlite_file import SqliteFile
from control_plane.store.backends.sqlite_folder import SqliteFolder
from data_plane.contract.failure import Failure
from data_plane.runtime.background import keep_running
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE

# A small write can succeed on a disk that is too full for others. So writing counts as recovered
# only once none has failed for this many ticks, within which callers retry.
_QUIET_TICKS = 4
_TIMEOUT_SECONDS, _HUNG = 15.0, "the disk does not answer"
_DAMAGED_TEXT = "it has a malformed key or schema"

Result = TypeVar("Result")


class SqliteBackend(Backend):
    kind = "sqlite"

    def __init__(self, folder: SqliteFolder) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1, "store")
        self._queued: list[tuple[Commit, asyncio.Future[bool]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._is_closed = False
        self._failed_at = -math.inf
        #: Set by the thread when it opens another file, until `connect_listeners` have heard.
        self._is_new = False
        # Only the thread changes these.
        self._folder = folder
        self._file: SqliteFile | None = None
        self._inode: int | None = None
        #: The error that showed the file to be corrupt.
        self._corruption = ""

    @property
    def location(self) -> str:
        return str(self._folder.file)

    async def open(self) -> None:
        await self._check()
        self._ticker = asyncio.create_task(keep_running(self._tick))

    async def close(self) -> None:
        if self._ticker:
            self._ticker.cancel()
        if self._writer:
            await asyncio.wait([self._writer])
        if not self._is_closed:
            self._is_closed = True
            await asyncio.wrap_future(self._thread.submit(self._release))
            self._thread.shutdown(wait=False)

    async def read(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        return await self._run("read", lambda file: file.read(table, keys))

    async def keys(self, span: Range) -> list[str]:
        return await self._run("read", lambda file: file.keys(span))

    async def commit(self, commit: Commit) -> bool:
        "".join([*commit.changes, *commit.expected]).encode()  # A bad key fails only its own write.
        done = asyncio.get_running_loop().create_future()
        self._queued.append((commit, done))
        self._writer = self._writer or asyncio.create_task(self._write_queued())
        return bool(await done)

    async def _write_queued(self) -> None:
        while self._queued:
            batch, self._queued = self._queued, []
            await self._write(batch)
        self._writer = None

    async def _write(self, batch: list[tuple[Commit, asyncio.Future[bool]]]) -> None:
        try:
            results = await self._run("write", lambda file: file.commit([x for x, _ in batch]))
        except Exception as problem:
            for _, done in batch:
                if not done.cancelled():
                    done.set_exception(problem)
            return
        for (commit, done), is_written in zip(batch, results, strict=True):
            if is_written:
                notify(self.watchers.get(commit.table, ()), list(commit.changes))
            if not done.cancelled():
                done.set_result(is_written)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(backend.TICK_SECONDS)
            with contextlib.suppress(Failure):
                while await self._run("write", SqliteFile.tidy):
                    pass
            if self.problems or self._is_new:
                await self._check()

    async def _check(self) -> None:
        """Clear the problems that have ended, and announce a file that is new or readable again."""
        with contextlib.suppress(Failure):
            await self._run("read", lambda file: None)
            if self._corruption:
                return
            if self._is_new or "read" in self.problems:
                self._is_new = False
                self.succeeded("read")
                notify(self.connect_listeners)
            if time.monotonic() - self._failed_at >= _QUIET_TICKS * backend.TICK_SECONDS:
                await self._run("write", SqliteFile.check_writable)
                self.succeeded("write")

    async def _run(self, activity: str, operation: Callable[[SqliteFile], Result]) -> Result:
        if self._is_closed:
            raise Failure(REASON_UNAVAILABLE, "the store is closed")
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                call = self._thread.submit(self._call, activity, operation)
                return await asyncio.wrap_future(call)
        except (sqlite3.Error, OSError) as problem:
            self._failed_at = time.monotonic()
            cause = problem.strerror if isinstance(problem, OSError) else problem
            raise self.failed(activity, f"{self.location}: {cause or _HUNG}") from None

    def _call(self, activity: str, operation: Callable[[SqliteFile], Result]) -> Result:
        """Runs on the thread."""
        try:
            file = self._open_file()
            if self._corruption and activity == "write":
                raise sqlite3.DatabaseError(self._corruption)
            return operation(file)
        except UnicodeDecodeError:  # A damaged key, or SQLite's error quotes a damaged schema.
            if self._file:
                self._corruption = _DAMAGED_TEXT
            self._close_file()
            raise sqlite3.DatabaseError(_DAMAGED_TEXT) from None
        except Exception as problem:
            if self._file and getattr(problem, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
                self._corruption = str(problem)
            self._close_file()
            raise

    def _open_file(self) -> SqliteFile:
        path = self._folder.file
        if not path.exists() or path.stat().st_ino != self._inode:  # It was moved or replaced.
            self._close_file()
            self._inode, self._corruption = None, ""
        if self._file is None:
            self._folder.acquire()
            self._file = SqliteFile(self._folder.file, is_read_only=bool(self._corruption))
            if self._inode is None:
                self._inode, self._is_new = self._folder.file.stat().st_ino, True
        return self._file

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _release(self) -> None:
        self._close_file()
        self._folder.release()
