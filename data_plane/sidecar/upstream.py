"""HTTP to one engine. Whatever goes wrong on the way comes out as a Failure."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import SimpleNamespace

import aiohttp
from aiohttp.abc import AbstractResolver
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from data_plane.codec.errors import JSON
from data_plane.codec.jsontext import Object, dump
from data_plane.sidecar.address import Address
from data_plane.sidecar.call import NATIVE_RANK_FIELD, Call
from data_plane.sidecar.events import too_large
from data_plane.sidecar.large import LARGE_BYTES, dump_any_size, slices_of
from data_plane.sidecar.replies import parse, refusal
from data_plane.sidecar.settings import SidecarSettings
from data_plane.transport.failure import Failure, StartupError
from data_plane.transport.requests import RANK_HEADER
from tokenplane.v1 import error_pb2 as error

# Below the five seconds after which uvicorn and llama-server close an idle connection.
_KEEPALIVE_SECONDS = 4.0
# A pooled connection that fails later than this was open when the request went out.
_STALE_SECONDS = 2.0
_ERROR_BYTES = 1 << 20
# vLLM describes each vector of a binary embeddings reply in one header.
_HEADER_BYTES = 1 << 20


class Unreachable(Failure):
    """Nothing takes connections at the engine's address."""


class Dormant(Failure):
    """The engine is there and takes commands, but is asleep, paused or without its weights."""

    def __init__(self, message: str) -> None:
        super().__init__(error.REASON_BUSY, message)


class Upstream:
    """Proxy variables, redirects, cookies and the pool's cap are all off."""

    def __init__(
        self, address: Address, settings: SidecarSettings, resolver: AbstractResolver | None = None
    ) -> None:
        self.address = address
        self.settings = settings
        #: Set whenever the engine gets on with an answer. The monitor clears it.
        self.heard = False
        #: Called when a connection is refused or breaks.
        self.on_lost: Callable[[Failure], None] = lambda failure: None
        self._resolver = resolver
        self._tls = _tls_context(settings) if address.url.scheme == "https" else True
        key = settings.upstream_api_key or os.environ.get("OPENAI_API_KEY", "")
        self._key_header = _key_header(key, "--upstream-api-key")
        #: What an operator's command adds to the usual headers.
        self.admin_headers = _key_header(settings.upstream_admin_key, "--upstream-admin-key")
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        self._urls: dict[str, URL] = {}

    @asynccontextmanager
    async def request(
        self,
        method: str,
        path: str | URL,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        pooled: bool = True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with a good status. Leaving early hangs up, which aborts the work.

        A request on a pooled connection may be sent twice, which a one-use handle must not be.
        """
        try:
            async with await self._send(method, self._url(path), body, headers, pooled) as reply:
                if not 200 <= reply.status < 300:
                    raise refusal(reply.status, await self.read(reply, _ERROR_BYTES))
                yield reply
        except (aiohttp.ClientResponseError, HttpProcessingError) as problem:
            message = f"the engine's reply is not HTTP: {problem.message[:200]!r}"
            raise Failure(error.REASON_ENGINE_FAILED, message) from None
        except aiohttp.ClientError as problem:
            failure = _lost(problem)
            if isinstance(path, str):  # Another port's silence says nothing of the engine.
                self.on_lost(failure)
            raise failure from None

    async def call(
        self, call: Call, body: Object, leg: bool
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send `body` as a call, which may be a leg of a hand-off."""
        if call.native_path and RANK_HEADER in call.headers:
            body = body | {NATIVE_RANK_FIELD: int(call.headers[RANK_HEADER])}
        data = await dump_any_size(body, call.size)
        return self.request("POST", call.path, data, call.headers, pooled=not leg)

    async def read(self, reply: aiohttp.ClientResponse, limit: int = 0) -> bytes:
        limit = limit or self.settings.max_reply_bytes
        pieces, size = [], 0
        while piece := await reply.content.readany():
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                raise too_large(limit)
        return b"".join(pieces)

    async def get(self, path: str | URL) -> bytes:
        """A probe: it raises Failure with REASON_TIMEOUT if the engine takes too long."""
        try:
            async with asyncio.timeout(self.settings.probe_timeout):
                async with self.request("GET", path) as reply:
                    return await self.read(reply)
        except TimeoutError:
            message = f"the engine did not answer {path} in {self.settings.probe_timeout:g} s"
            raise Failure(error.REASON_TIMEOUT, message) from None

    async def find(self, *paths: str) -> Object:
        """The JSON at the first of these routes that the engine has, else an empty object."""
        for path in paths:
            try:
                return parse(await self.get(path))
            except Failure as failure:
                if failure.reason != error.REASON_UNSUPPORTED:
                    raise
        return {}

    async def post(
        self, path: str | URL, body: Object | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        async with self.request("POST", path, dump(body or {}), headers) as reply:
            return await self.read(reply)

    def on_port(self, port: int, path: str) -> str | URL:
        """A route on another port of the engine's host. Port 0 is the usual one."""
        return self.address.url.with_port(port).with_path(path) if port else path

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def _url(self, path: str | URL) -> URL:
        if isinstance(path, URL):
            return path
        if (url := self._urls.get(path)) is None:
            url = URL(str(self.address.url).rstrip("/") + path)
            if not url.query_string:  # A query may hold a model's name, and those come and go.
                self._urls[path] = url
        return url

    async def _send(
        self,
        method: str,
        url: URL,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        pooled: bool,
    ) -> aiohttp.ClientResponse:
        """The engine may close a pooled connection just as it is taken. Then a new one is tried."""
        began = time.monotonic()
        large = body if body and len(body) > LARGE_BYTES else None
        if large:
            headers = {**(headers or {}), "Content-Length": str(len(large))}
        while True:
            reused: list[bool] = []
            try:
                return await self._session(pooled).request(
                    method,
                    url,
                    data=slices_of(large) if large else body,
                    headers=headers,
                    allow_redirects=False,
                    trace_request_ctx={"reused": reused},
                )
            except aiohttp.ClientConnectionError:
                if not (pooled and reused) or time.monotonic() - began > _STALE_SECONDS:
                    raise
            pooled = False

    def _session(self, pooled: bool) -> aiohttp.ClientSession:
        if pooled not in self._sessions:
            trace = aiohttp.TraceConfig()
            trace.on_connection_reuseconn.append(_note_reuse)
            self._sessions[pooled] = aiohttp.ClientSession(
                connector=self._connector(pooled),
                max_field_size=_HEADER_BYTES,
                headers={"Content-Type": JSON, "Accept-Encoding": "identity"} | self._key_header,
                timeout=aiohttp.ClientTimeout(total=None, connect=self.settings.connect_timeout),
                cookie_jar=aiohttp.DummyCookieJar(),
                trace_configs=[trace],
            )
        return self._sessions[pooled]

    def _connector(self, pooled: bool) -> aiohttp.BaseConnector:
        keepalive = _KEEPALIVE_SECONDS if pooled else None
        if path := self.address.socket_path:
            return aiohttp.UnixConnector(
                path, limit=0, force_close=not pooled, keepalive_timeout=keepalive
            )
        return aiohttp.TCPConnector(
            limit=0,
            force_close=not pooled,
            keepalive_timeout=keepalive,
            ssl=self._tls,
            resolver=self._resolver,
        )


def refuses_key(failure: Failure) -> bool:
    return failure.http is not None and failure.http.status in (401, 403)


def _key_header(key: str, flag: str) -> dict[str, str]:
    if not (key := key.strip()).isprintable():
        raise StartupError(f"the engine's key holds a control character: fix {flag}")
    return {"Authorization": f"Bearer {key}"} if key else {}


async def _note_reuse(_session: object, context: SimpleNamespace, _params: object) -> None:
    context.trace_request_ctx["reused"].append(True)


def _lost(problem: aiohttp.ClientError) -> Failure:
    if isinstance(problem, aiohttp.ClientConnectorError):
        return Unreachable(error.REASON_ENGINE_LOST, f"the engine cannot be reached: {problem}")
    if isinstance(problem, aiohttp.ConnectionTimeoutError):
        return Failure(error.REASON_ENGINE_LOST, "the engine took no connection in time")
    return Failure(error.REASON_ENGINE_LOST, "the connection to the engine broke")


def _tls_context(settings: SidecarSettings) -> ssl.SSLContext | bool:
    try:
        context = ssl.create_default_context(cafile=settings.upstream_tls_ca or None)
        if settings.upstream_tls_cert:
            context.load_cert_chain(settings.upstream_tls_cert, settings.upstream_tls_key or None)
    except OSError as problem:
        raise StartupError(f"cannot load the --upstream-tls-* files: {problem}") from None
    return context
