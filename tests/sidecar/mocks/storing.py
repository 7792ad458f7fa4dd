"""An engine with a Responses API of its own."""

from aiohttp import web

from tests.sidecar.mocks.openai import OpenAiMock, Refusal


class StoringMock(OpenAiMock):
    """It keeps responses, as vLLM and SGLang can."""

    def __init__(self):
        super().__init__()
        self.stored = {}
        self.routes["/v1/responses"] = self.respond

    async def respond(self, request):
        previous = (await request.json()).get("previous_response_id")
        if previous and previous not in self.stored:
            raise Refusal(404, f"Response with id '{previous}' not found.")
        id = f"resp_{len(self.stored)}"
        made = self.stored[id] = {
            "id": id,
            "turns": self.stored.get(previous, {}).get("turns", 0) + 1,
        }
        usage = {"input_tokens": 7, "output_tokens": 2}

        async def reach(request):
            return web.json_response(made | {"by": f"{request.method} {request.path}"})

        self.routes |= dict.fromkeys((f"/v1/responses/{id}", f"/v1/responses/{id}/cancel"), reach)
        return web.json_response(made | {"usage": usage})
