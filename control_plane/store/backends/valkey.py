"""The backend for Valkey or Redis, which replicas share.

A session lasts from connecting until the server stops answering, loses its data or is replaced.
Between sessions, every operation fails at once. A server that only refuses some commands, because
it is full or read-only or because of its ACL, keeps serving the others.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from redis.asyncio.sentinel import MasterNotFoundError
from redis.exceptions import NoPermissionError, ReadOnlyError, RedisError, ResponseError

from control_plane.store.backends import backend, valkey_format
from control_plane.store.backends.backend import Backend, Commit, Range, Value, notify
from control_plane.store.backends.valkey_client import TIMEOUT_SECONDS, ValkeyClient
from control_plane.store.backends.valkey_format import EPOCH_KEY, FORMAT_KEY, FORMAT_VERSION

_ERRORS = (RedisError, OSError, TimeoutError)
_MAX_CONCURRENT_CALLS = 32
_SILENCE_SECONDS = 2 * TIMEOUT_SECONDS
# Without channel rights no change is announced, so listeners are told to reload this often.
_RELOAD_TICKS = 20
_CONNECT, _SHARE = "connect", "reach the other replicas"
_PROBE = Commit("store", {"probe": Value(b"", 60)}, {})


class _Message(msgspec.Struct, array_like=True):
    sender: str
    #: The name of a channel, or of the table in which `keys` were written.
    topic: str = ""
    data: bytes = b""
    keys: list[str] | None = None


class ValkeyBackend(Backend):
    kind = "valkey"

    def __init__(self, url: str) -> None:
        """Raises StartupError if `url` is invalid."""
        super().__init__()
        self._client = client = ValkeyClient(url)
        self._redis = client.redis
        # Channels are server-wide, so the name includes the database.
        self._channel, self._id = f"tokenplane:events:{client.database}", secrets.token_hex(8)
        self._commit = client.redis.register_script(valkey_format.COMMIT)
        self._scan = client.redis.register_script(valkey_format.SCAN)
        self._tidy = client.redis.register_script(valkey_format.TIDY)
        self._calls = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._has_tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._identity: object = None
        self.problems[_CONNECT] = "it has not answered yet"

    @property
    def location(self) -> str:
        return self._client.location

    async def open(self) -> None:
        self._task = asyncio.create_task(self._run())
        await self._has_tried.wait()

    async def close(self) -> None:
        if self._task:
            await _cancel(self._task)
        self.problems[_CONNECT] = "it is closed"
        with contextlib.suppress(*_ERRORS):
            await self._client.disconnect()

    async def read(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        names = [f"tokenplane:{table}:{key}" for key in keys]
        return list(await self._call("read", lambda: self._redis.mget(names)))

    async def commit(self, commit: Commit) -> bool:
        if is_written := bool(await self._call("write", lambda: self._send(commit))):
            notify(self.watchers.get(commit.table, ()), list(commit.changes))
        return is_written

    async def keys(self, span: Range) -> list[str]:
        bounds = [f"[{span.table}:{span.start}", f"({span.table}:{span.stop}"]
        command = "ZREVRANGEBYLEX" if span.reverse else "ZRANGEBYLEX"
        first, last = reversed(bounds) if span.reverse else bounds
        found: list[str] = []

        def scan() -> Awaitable[Any]:
            return self._scan(args=[command, first, last, span.limit])

        while len(found) < span.limit:
            visited, name, names = await self._call("read", scan)
            found += msgspec.json.decode(names)
            if visited < span.limit:
                break
            first = f"({name.decode()}"
        return [name[len(span.table) + 1 :] for name in found[: span.limit]]

    async def publish(self, channel: str, message: bytes) -> None:
        await self._call(_SHARE, lambda: self._publish(_Message(self._id, channel, message)))
        await super().publish(channel, message)

    async def _call(self, activity: str, call: Callable[[], Awaitable[Any]]) -> Any:
        async with self._calls:
            if cause := self.problems.get(_CONNECT):
                raise self.failed(_CONNECT, cause)
            task = asyncio.current_task()
            assert task is not None
            cancellations = task.cancelling()
            try:
                return await call()
            except _ERRORS as problem:
                raise self.failed(activity, self._explain(problem, activity)) from None
            finally:
                # On Python 3.11, the `wait_for` in redis-py can swallow a cancellation.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError

    async def _send(self, commit: Commit) -> bool:
        notice: tuple[str, bytes] = "", b""
        if self.watchers.get(commit.table):
            message = _Message(self._id, commit.table, keys=list(commit.changes))
            notice = self._channel, msgspec.msgpack.encode(message)
        return bool(await self._commit(args=[*notice, *valkey_format.commit_arguments(commit)]))

    async def _publish(self, message: _Message) -> None:
        await self._redis.publish(self._channel, msgspec.msgpack.encode(message))

    async def _run(self) -> None:
        while True:
            try:
                await self._session()
            except Exception as problem:  # Whatever ended this session, the next one must start.
                self.failed(_CONNECT, self._explain(problem, _CONNECT))
                self.problems = {_CONNECT: self.problems[_CONNECT]}
            self._has_tried.set()
            with contextlib.suppress(*_ERRORS):
                await self._client.disconnect()
            await asyncio.sleep(backend.TICK_SECONDS)

    async def _session(self) -> None:
        primary = await self._client.primary()
        await self._check_server()
        tasks = [asyncio.create_task(each) for each in (self._listen(), self._monitor(primary))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            # Shielded, since `close` cancels this task repeatedly.
            await asyncio.shield(asyncio.gather(*map(_cancel, tasks)))

    def _announce(self) -> None:
        if self._has_tried.is_set():
            self.succeeded(_CONNECT)
        self.problems.pop(_CONNECT, None)
        self._has_tried.set()
        notify(self.connect_listeners)

    async def _monitor(self, primary: object) -> None:
        while True:
            await asyncio.sleep(backend.TICK_SECONDS)
            # While the sentinels are down, the established connections keep working.
            if await self._client.primary() not in (primary, None):
                raise RedisError("Sentinel has chosen another primary")
            if await self._check_server():
                self._announce()

    async def _check_server(self) -> bool:
        """Update `problems`, and return whether the data has been lost or migrated."""
        version, epoch = await valkey_format.read_identity(self._redis)
        try:
            await self._scan(args=["ZRANGEBYLEX", "-", "+", 0])
            self.succeeded("read")
            await self._tidy()
            if 0 < version < FORMAT_VERSION:
                await valkey_format.migrate_usage(self._redis, self._send)
            if version != FORMAT_VERSION or not epoch:
                await self._redis.set(EPOCH_KEY, secrets.token_hex(8), nx=True)
                await self._redis.set(FORMAT_KEY, FORMAT_VERSION)
                version, epoch = await valkey_format.read_identity(self._redis)
            await self._send(_PROBE)
            self.succeeded("write")
        except ResponseError as problem:
            self.failed("write", self._explain(problem, "write"))
            if isinstance(problem, ReadOnlyError):  # The host name may lead to a new primary now.
                await self._redis.connection_pool.disconnect(inuse_connections=False)
        before, self._identity = self._identity, (version, epoch)
        return before != self._identity

    async def _listen(self) -> None:
        for attempt in itertools.count():
            try:
                await self._subscribe()
            except ResponseError as problem:
                self.failed(_SHARE, self._explain(problem, _SHARE))
            if attempt % _RELOAD_TICKS == 0:
                self._announce()
            await asyncio.sleep(backend.TICK_SECONDS)

    async def _subscribe(self) -> None:
        """Deliver messages. This replica's own heartbeats show that the connection is alive."""
        async with self._redis.pubsub() as subscription:
            await subscription.subscribe(self._channel)
            await subscription.get_message(timeout=TIMEOUT_SECONDS)  # The reply to SUBSCRIBE.
            await self._publish(_Message(self._id))
            self.succeeded(_SHARE)
            self._announce()
            heard_at = sent_at = time.monotonic()
            while sent_at - heard_at < _SILENCE_SECONDS:
                if event := await subscription.get_message(True, timeout=backend.TICK_SECONDS):
                    heard_at = time.monotonic()
                    with contextlib.suppress(msgspec.DecodeError):
                        self._deliver(msgspec.msgpack.decode(event["data"], type=_Message))
                if time.monotonic() - sent_at > backend.TICK_SECONDS:
                    sent_at = time.monotonic()
                    await self._publish(_Message(self._id))
                    self.succeeded(_SHARE)
        raise TimeoutError

    def _deliver(self, message: _Message) -> None:
        if message.sender == self._id:
            return
        if message.keys is None:
            notify(self.subscribers.get(message.topic, ()), message.data)
        else:
            notify(self.watchers.get(message.topic, ()), message.keys)

    def _explain(self, problem: BaseException, activity: str) -> str:
        if isinstance(problem, MasterNotFoundError):  # Its message lists the clients' settings.
            return f"{self.location}: no sentinel that accepts the login reports a healthy primary"
        # A script's error ends with its hash and line, which would make one cause look like many.
        cause = str(problem).partition(" script: ")[0].rstrip(". ") or "it does not answer"
        if isinstance(problem, NoPermissionError) or "ACL" in cause:
            rights = (
                f"&{self._channel} +@pubsub"
                if activity == _SHARE
                else "~tokenplane:* +@read +@write +@scripting +time +select"
            )
            cause += f"; its user needs the ACL rights {rights}"
        return f"{self.location}: {cause}"


async def _cancel(task: asyncio.Task[None]) -> None:
    """Cancel a task until it ends, because redis-py can swallow a cancellation on Python 3.11."""
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.1)
    if not task.cancelled():
        task.exception()  # Mark it as retrieved.
