"""Relays in front of one server. Each counts as an engine, and can cut a stream after any event."""

import aiohttp
from aiohttp import web

from tests.sidecar.mocks.openai import OpenAiMock, hang_up, open_stream

_PASSED_ON = ("content-type", "authorization", "x-data-parallel-rank")


class Breaks:
    def __init__(self, server):
        self.server = server
        #: The next streams are cut, in turn, after these numbers of events.
        self.after = []

    @classmethod
    async def attach(cls, rig, server):
        breaks = cls(server)
        for _ in range(2):
            await rig.attach(_Relay(breaks))
        return breaks


class _Relay(OpenAiMock):
    def __init__(self, breaks):
        super().__init__()
        self._breaks = breaks

    async def _serve(self, request):
        breaks = self._breaks
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        url, body = breaks.server.url + request.path_qs, await request.read()
        async with aiohttp.request(
            request.method, url, data=body or None, headers=headers
        ) as reply:
            if reply.content_type != "text/event-stream":
                data = await reply.read()
                return web.Response(status=reply.status, body=data, content_type=reply.content_type)
            left = breaks.after.pop(0) if breaks.after else -1
            stream = await open_stream(request)
            while left and (event := await reply.content.readuntil(b"\n\n")):
                await stream.write(event)
                left -= 1
            return stream if left else hang_up(request)
