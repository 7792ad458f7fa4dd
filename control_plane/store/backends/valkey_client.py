"""Creates the redis-py client for a `--store` URL, directly or through Sentinel."""

import contextlib
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from data_plane.contract.failure import StartupError

TIMEOUT_SECONDS = 2.0
_SENTINEL_PORT = 26379


class ValkeyClient:
    def __init__(self, url: str) -> None:
        """Validate the URL without connecting. Raises StartupError."""
        self._sentinel: Sentinel | None = None
        self._service = ""
        options: dict[str, Any] = {
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
        }
        is_sentinel = "+sentinel://" in url
        try:
            parts = urlsplit(url)
            self.redis: Redis = (
                self._through_sentinel(url, options)
                if is_sentinel
                else Redis.from_url(url, **options)
            )
            self.redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):  # The error could quote the password.
            example = (
                "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/SERVICE/0"
                if is_sentinel
                else "redis://:PASSWORD@HOST:PORT/0"
            )
            raise StartupError(f"--store is not a URL like {example}") from None
        self.database = self.redis.connection_pool.connection_kwargs.get("db", 0)
        #: The URL without its credentials.
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    async def primary(self) -> object:
        """The primary's address as a sentinel reports it, or None if none does."""
        with contextlib.suppress(MasterNotFoundError):
            return await self._sentinel.discover_master(self._service) if self._sentinel else None
        return None

    async def disconnect(self) -> None:
        await self.redis.connection_pool.disconnect()
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            await sentinel.connection_pool.disconnect()

    def _through_sentinel(self, url: str, options: dict[str, Any]) -> Redis:
        parts = urlsplit(url)
        credentials, _, hosts = parts.netloc.rpartition("@")
        self._service, _, database = parts.path.strip("/").partition("/")
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not self._service or not all(each.hostname for each in addresses):
            raise ValueError
        given: dict[str, Any] = dict(parse_url(f"redis://{credentials}@/{database}?{parts.query}"))
        login = {key: given.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        if parts.scheme.startswith("rediss"):
            options |= {"ssl": True} | {key: given[key] for key in given if key.startswith("ssl_")}
        self._sentinel = Sentinel(
            [(str(each.hostname), each.port or _SENTINEL_PORT) for each in addresses],
            sentinel_kwargs=options | login,
        )
        client: Redis = self._sentinel.master_for(self._service, **options | given)
        return client
