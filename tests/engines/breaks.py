"""Relays in front of one server. Each counts as an engine, and can cut a stream after any event."""

import json
from collections import defaultdict

import aiohttp
from aiohttp import web

from tests.sidecar.mocks.openai import OpenAiMock, hang_up, open_stream

_PASSED_ON = ("content-type", "authorization", "x-data-parallel-rank")


class Breaks:
    def __init__(self, server):
        self.server = server
        #: The next streams are cut, in turn, after these numbers of events.
        self.after = []
        #: Like the field above, for the streams of single requests, by their ids.
        self.by_request = {}
        #: By request id: how many events each of its streams had, and the body that asked for it.
        self.streams = defaultdict(list)

    @classmethod
    async def attach(cls, rig, server, relays=2, **settings):
        breaks = cls(server)
        for _ in range(relays):
            await rig.attach(_Relay(breaks), **settings)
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
            request_id = request.headers.get("x-request-id")
            cuts = breaks.by_request.get(request_id, breaks.after)
            left, noted = cuts.pop(0) if cuts else -1, [0, json.loads(body)]
            breaks.streams[request_id].append(noted)
            stream = await open_stream(request)
            while left and (event := await reply.content.readuntil(b"\n\n")):
                await stream.write(event)
                left, noted[0] = left - 1, noted[0] + 1
            return stream if left else hang_up(request)
