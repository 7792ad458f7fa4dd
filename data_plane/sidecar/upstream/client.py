"""The HTTP client for one engine. Transport errors and error statuses are raised as `Failure`."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from typing import NamedTuple

from data_plane.codec.jsontext import JSON, Object, dump
from data_plane.codec.slices import write_object
from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.steering import RANK_HEADER
from data_plane.runtime.large import LARGE_BYTES, off_loop
from data_plane.sidecar.http.client import Client
from data_plane.sidecar.http.connector import Connector, Resolver, resolve
from data_plane.sidecar.http.errors import ConnectTimeout, HttpError
from data_plane.sidecar.http.response import Response
from data_plane.sidecar.settings import SidecarSettings
from data_plane.sidecar.upstream.address import Address
from data_plane.sidecar.upstream.exchange import Exchange, read_body
from data_plane.sidecar.upstream.progress import Progress
from data_plane.sidecar.upstream.replies import parse
from data_plane.sidecar.upstream.request import NATIVE_RANK_FIELD, UpstreamRequest
from tokenplane.v1 import error_pb2 as error


class OtherPort(NamedTuple):
    """A route on another port of the engine's host."""

    port: int
    path: str

    def __str__(self) -> str:
        return f"{self.path} on port {self.port}"


Route = str | OtherPort


class Dormant(Failure):
    """The engine accepts admin commands, but is asleep, paused or has no weights loaded."""

    def __init__(self, message: str) -> None:
        super().__init__(error.REASON_BUSY, message)


class Upstream:
    def __init__(
        self, address: Address, settings: SidecarSettings, resolver: Resolver = resolve
    ) -> None:
        self.address = address
        self.progress = Progress()
        #: Called when a connection is refused or breaks.
        self.on_lost: Callable[[Failure], None] = lambda failure: None
        self._resolver = resolver
        #: The clients by port. Port 0 stands for the engine's main port.
        self._clients: dict[int, Client] = {}
        self.configure(settings)

    def configure(self, settings: SidecarSettings) -> None:
        """Use these keys and certificates for new requests. Raises StartupError."""
        tls = _tls_context(settings) if self.address.url.scheme == "https" else None
        key = _key_header(settings.upstream_api_key, "--upstream-api-key")
        #: Extra headers for admin routes.
        self.admin_headers = _key_header(settings.upstream_admin_key, "--upstream-admin-key")
        self.settings, self._tls = settings, tls
        self._headers = {"Content-Type": JSON, "Accept-Encoding": "identity"}
        self._headers |= {"User-Agent": "tokenplane"} | key
        self.close()
        self._clients = {}

    def request(
        self,
        method: str,
        route: Route,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        on_resend: Callable[[], None] | None = None,
    ) -> Exchange:
        port, path = (0, route) if isinstance(route, str) else route
        sending = self._client(port).request(method, path, body, headers, True, on_resend)
        # A failure on another port does not mean that the engine is down.
        return Exchange(sending, None if port else self.on_lost)

    def send(
        self,
        request: UpstreamRequest,
        body: Object,
        leg: bool,
        on_resend: Callable[[], None] | None = None,
    ) -> Exchange:
        """POST `body` to the route of `request`.

        A hand-off `leg` is never resent, because its transfer handle can be used only once.
        """

        async def post() -> Response:
            is_large = request.size > LARGE_BYTES
            data = await off_loop(write_object, body) if is_large else dump(body)
            client = self._client(0)
            return await client.request(
                "POST", request.path, data, request.headers, not leg, on_resend
            )

        if request.native_path and RANK_HEADER in request.headers:
            body = body | {NATIVE_RANK_FIELD: int(request.headers[RANK_HEADER])}
        if request.transfer_params:
            params = (body.get("kv_transfer_params") or {}) | request.transfer_params
            body = body | {"kv_transfer_params": params}
        return Exchange(post(), self.on_lost)

    async def read(self, reply: Response) -> bytes:
        return await read_body(reply, self.settings.max_reply_bytes)

    async def get(self, path: Route) -> bytes:
        """GET with the probe timeout. Raises Failure, with REASON_TIMEOUT if that expires."""
        try:
            async with asyncio.timeout(self.settings.probe_timeout):
                async with self.request("GET", path) as reply:
                    return await self.read(reply)
        except TimeoutError:
            message = f"the engine did not answer {path} in {self.settings.probe_timeout:g} s"
            raise Failure(error.REASON_TIMEOUT, message) from None

    async def answers(self, path: str, seconds: float) -> bool:
        """Whether the engine responds in time. Any status or connection error is a response."""
        try:
            async with asyncio.timeout(seconds):
                (await self._client(0).request("GET", path)).close()
        except (TimeoutError, ConnectTimeout):
            return False
        except HttpError:
            pass
        return True

    @property
    def is_out_of_files(self) -> bool:
        """Whether connections are blocked because this process has run out of file descriptors."""
        return any(client.connector.is_out_of_files for client in self._clients.values())

    async def find(self, *paths: str) -> Object:
        """GET the JSON of the first of these routes that exists. Empty if none does."""
        for path in paths:
            try:
                return parse(await self.get(path))
            except Failure as failure:
                if failure.reason != error.REASON_UNSUPPORTED:
                    raise
        return {}

    async def post(
        self, path: Route, body: Object | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        async with self.request("POST", path, dump(body or {}), headers) as reply:
            return await self.read(reply)

    async def try_post(self, path: str, body: Object) -> Object:
        """POST to an optional route. Empty if the engine lacks the route or rejects this body."""
        try:
            return parse(await self.post(path, body))
        except Failure as failure:
            if failure.reason not in (error.REASON_UNSUPPORTED, error.REASON_INVALID_REQUEST):
                raise
            return {}

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _client(self, port: int) -> Client:
        if port in self._clients:
            return self._clients[port]
        address, timeout = self.address, self.settings.connect_timeout
        url = address.url.with_port(port).with_path("") if port else address.url
        connector = Connector(url, timeout, address.socket_path, self._tls, self._resolver)
        client = self._clients[port] = Client(connector, self._headers)
        return client


def on_port(port: int, path: str) -> Route:
    """A route on `port`, where 0 stands for the engine's main port."""
    return OtherPort(port, path) if port else path


def is_auth_error(failure: Failure) -> bool:
    return failure.http is not None and failure.http.status in (401, 403)


def _key_header(key: str, flag: str) -> dict[str, str]:
    if not (key := key.strip()).isprintable():
        raise StartupError(f"the engine's API key contains a control character: fix {flag}")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _tls_context(settings: SidecarSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.upstream_tls_ca or None)
        if settings.upstream_tls_cert:
            context.load_cert_chain(settings.upstream_tls_cert, settings.upstream_tls_key or None)
    except OSError as problem:
        raise StartupError(f"cannot load the --upstream-tls-* files: {problem}") from None
    return context
