"""SGLang."""

from aiohttp import web

from tests.sidecar.mocks import model
from tests.sidecar.mocks.openai import OpenAiMock, Refusal

BOOTSTRAP_PORT = 9998


class SglangMock(OpenAiMock):
    owner = "sglang"
    holds_back = False

    def __init__(self, role="mixed", rooms=None, **options):
        super().__init__(**options)
        self.role, self.rooms = role, rooms
        self.released = False
        self.routes |= {
            "/health_generate": self.health,
            "/get_server_info": self.server_info,
            "/get_model_info": self.server_info,
            "/metrics": self.metrics,
            "/tokenize": self.tokenize,
            "/detokenize": self.detokenize,
            "/flush_cache": self.health,
            "/release_memory_occupation": self.move_memory,
            "/resume_memory_occupation": self.move_memory,
            "/update_weights_from_disk": self.update_weights,
        }

    def error(self, status, message):
        flat = {"object": "error", "message": message, "type": "Error", "code": status}
        return web.json_response(flat, status=status)

    async def server_info(self, request):
        ports = {"disaggregation_bootstrap_port": BOOTSTRAP_PORT}
        return web.json_response({"model_path": "/models/toy", "max_running_requests": 48} | ports)

    async def metrics(self, request):
        return web.Response(text='sglang_num_running_reqs{tp="0"} 4\nsglang_token_usage 5e-1\n')

    async def tokenize(self, request):
        [tokens] = self.prompts(await request.json())
        return web.json_response({"tokens": tokens, "max_model_len": 10**30})

    async def detokenize(self, request):
        return web.json_response({"text": model.decode((await request.json())["tokens"])})

    async def move_memory(self, request):
        await request.json()
        if self.released == (request.path == "/release_memory_occupation"):
            raise Refusal(500, "KeyError: 'weights'")
        self.released = not self.released
        return web.Response()

    async def update_weights(self, request):
        found = (await request.json())["model_path"].startswith("/models/") and not self.released
        reply = {"success": found, "message": "done" if found else "no such folder"}
        return web.json_response(reply, status=200 if found else 400)

    def leaves_open(self, body):
        return bool(body.get("continue_final_message"))

    def gives_ids(self, body):
        return body.get("return_token_ids")

    def validate(self, body, prompts, limit):
        super().validate(body, prompts, limit)
        if body.get("return_token_ids") and body.get("stream") and "messages" in body:
            raise Refusal(400, "return_token_ids is not supported with streaming chat")

    async def hand_off(self, request, body, prompts):
        if self.role == "mixed":
            return 0, {}
        room = body.get("bootstrap_room")
        if type(room) is not int or not 0 <= room < 1 << 63:
            raise Refusal(400, "Disaggregated request received without bootstrap room id")
        assert body["bootstrap_host"] and body["bootstrap_port"] == BOOTSTRAP_PORT
        for _ in range(len(prompts) * body.get("n", 1)):  # Every sample takes the same room.
            await self.rooms.meet(room, self.role, body)
        return 0, {}
