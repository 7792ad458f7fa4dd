"""The connection to Valkey or Redis, and its health."""

import logging

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from data_plane.contract.failure import StartupError

FORMAT_VERSION = 1
TIMEOUT_SECONDS = 2.0
#: The exceptions that any call to the store may raise.
STORE_ERRORS = (RedisError, OSError, TimeoutError)
_FORMAT_KEY = "tokenplane:format"
_MAX_CONNECTIONS = 10_000

log = logging.getLogger("tokenplane.store")


class Connection:
    def __init__(self, url: str) -> None:
        """Validate the URL without connecting. Raises StartupError."""
        try:
            self.client: Redis = Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                max_connections=_MAX_CONNECTIONS,
            )
            self.client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):  # The error could quote the password.
            raise StartupError("--store is not a URL like redis://:PASSWORD@HOST:PORT/0") from None
        database = self.client.connection_pool.connection_kwargs.get("db", 0)
        #: The Pub/Sub channel for limits. Channels are server-wide, so it names the database.
        self.channel = f"tokenplane:limits:{database}"
        #: Why the store is unusable, or "" while it works.
        self.error = "it has not answered yet"
        #: Whether the store serves reads, which it also does while it is full or read-only.
        self.is_readable = False

    async def check_format(self) -> bool:
        """Check the format version, and return whether the store was empty.

        Raises RedisError for another version, so that a later release's data is never modified.
        """
        if was_empty := (found := await self.client.get(_FORMAT_KEY)) is None:
            await self.client.set(_FORMAT_KEY, FORMAT_VERSION, nx=True)
        elif found != b"%d" % FORMAT_VERSION:
            version = found[:20].decode(errors="replace") if isinstance(found, bytes) else found
            raise RedisError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
        return was_empty

    def mark_up(self) -> None:
        log.info("the store is up")
        self.error, self.is_readable = "", True

    def mark_down(self, problem: BaseException) -> None:
        self.is_readable = isinstance(problem, ResponseError)
        before, self.error = self.error, str(problem) or "it does not answer"
        if self.error != before:
            log.warning(
                "the store is down, so each replica enforces limits on its own: %s", self.error
            )
