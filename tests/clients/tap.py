"""A proxy between an agent and the router. Agents retry silently, so tests count requests here."""

import contextlib
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tests.sidecar.mocks.openai import OpenAiMock

# aiohttp decodes each body, so these no longer describe it.
_FRAMING = ("content-encoding", "content-length", "transfer-encoding")


@dataclass
class Exchange:
    method: str
    path: str
    headers: object
    body: bytes
    status: int
    reply_headers: object
    #: What has been passed on to the agent so far.
    reply: bytes = b""

    @property
    def id(self):
        return self.reply_headers["x-request-id"]

    def __repr__(self):
        error = self.reply[:300] if self.status != 200 else ""
        return f"<{self.method} {self.path}, {len(self.body)} bytes: {self.status} {error}>"


class Tap(OpenAiMock):
    def __init__(self, router_url):
        super().__init__()
        self._router_url = router_url
        self.exchanges = []

    @property
    def posts(self):
        return [exchange for exchange in self.exchanges if exchange.method == "POST"]

    async def _serve(self, request):
        body, url = await request.read(), self._router_url + request.path_qs
        async with aiohttp.request(
            request.method, url, data=body or None, headers=_passed_on(request.headers)
        ) as reply:
            asked = request.method, request.path, request.headers, body
            self.exchanges.append(exchange := Exchange(*asked, reply.status, reply.headers))
            stream = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
            with contextlib.suppress(ConnectionError):
                await stream.prepare(request)
                async for piece in reply.content.iter_any():
                    await stream.write(piece)
                    exchange.reply += piece
            return stream


def _passed_on(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _FRAMING}
