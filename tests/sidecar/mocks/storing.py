"""An engine with a Responses API of its own."""

import uuid

from aiohttp import web

from tests.sidecar.mocks.openai import OpenAiMock, Refusal, event, open_stream


class StoringMock(OpenAiMock):
    """Stores responses, and takes `request_id` as a response's id, as vLLM and SGLang do."""

    def __init__(self, **options):
        super().__init__(**options)
        self.stored = {}
        self.routes["/v1/responses"] = self.respond

    async def respond(self, request):
        body = await request.json()
        previous = body.get("previous_response_id")
        if previous and previous not in self.stored:
            raise Refusal(404, f"Response with id '{previous}' not found.")
        id = body.get("request_id") or f"resp_{uuid.uuid4().hex}"
        made = self.stored[id] = {
            "id": id,
            "previous_response_id": previous,
            "turns": self.stored.get(previous, {}).get("turns", 0) + 1,
            "input": body.get("input"),
        }
        usage = {"input_tokens": 7, "output_tokens": 2}

        async def reach(request):
            return web.json_response(made | {"by": f"{request.method} {request.path}"})

        self.routes |= dict.fromkeys((f"/v1/responses/{id}", f"/v1/responses/{id}/cancel"), reach)
        if not body.get("stream"):
            return web.json_response(made | {"usage": usage})
        stream = await open_stream(request)
        for kind in ("response.created", "response.completed"):
            data = event({"type": kind, "response": made | {"usage": usage}})
            await stream.write(b"event: %b\n%b" % (kind.encode(), data))
        return stream
