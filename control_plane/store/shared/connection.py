"""The client of the store, and whether it works."""

import logging

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from data_plane.contract.failure import StartupError

FORMAT_VERSION = 1
PATIENCE_SECONDS = 2.0
#: What any call may raise.
STORE_ERRORS = (RedisError, OSError, TimeoutError)
_FORMAT_KEY = "tokenplane:format"
_MOST_CONNECTIONS = 10_000

log = logging.getLogger("tokenplane.store")


class Connection:
    def __init__(self, url: str) -> None:
        """Raises StartupError."""
        try:
            self.client: Redis = Redis.from_url(
                url,
                socket_timeout=PATIENCE_SECONDS,
                socket_connect_timeout=PATIENCE_SECONDS,
                retry=Retry(NoBackoff(), 0),
                max_connections=_MOST_CONNECTIONS,
            )
            self.client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):  # Its words could quote the password.
            raise StartupError("--store is not a URL like redis://:PASSWORD@HOST:PORT/0") from None
        database = self.client.connection_pool.connection_kwargs.get("db", 0)
        #: Channels are common to all databases of a server.
        self.channel = f"tokenplane:limits:{database}"
        #: Why it cannot be used now, or "".
        self.error = "it has not answered yet"
        #: Whether it answers reads, as it also does while it is full or read-only.
        self.is_readable = False

    async def check_format(self) -> bool:
        """Say whether the store was empty. One in a later release's format is left alone."""
        if was_empty := (found := await self.client.get(_FORMAT_KEY)) is None:
            await self.client.set(_FORMAT_KEY, FORMAT_VERSION, nx=True)
        elif found != b"%d" % FORMAT_VERSION:
            version = found[:20].decode(errors="replace") if isinstance(found, bytes) else found
            raise RedisError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
        return was_empty

    def note_up(self) -> None:
        log.info("the store is up")
        self.error, self.is_readable = "", True

    def note_down(self, problem: BaseException) -> None:
        self.is_readable = isinstance(problem, ResponseError)
        before, self.error = self.error, str(problem) or "it does not answer"
        if self.error != before:
            log.warning("the store is down, so each replica counts by itself: %s", self.error)
