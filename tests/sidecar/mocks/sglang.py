"""SGLang."""

from types import MappingProxyType

from aiohttp import web

from tests.sidecar.mocks import model
from tests.sidecar.mocks.openai import OpenAiMock, Refusal

BOOTSTRAP_PORT = 9998


class SglangMock(OpenAiMock):
    owner = "sglang"
    holds_back = False
    schema = MappingProxyType({"stop_regex": None})

    def __init__(self, role="mixed", rooms=None, **options):
        super().__init__(**options)
        self.role, self.rooms = role, rooms
        self.released = False
        self.ranks = 1
        self.started_as, self.model_path = self.models[0]["id"], "/models/toy"
        self.routes |= {
            "/health_generate": self.health,
            "/ready": self.health,
            "/server_info": self.server_info,
            "/model_info": self.server_info,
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
        info = {"model_path": self.model_path, "served_model_name": self.started_as}
        info["internal_states"] = [{"effective_max_running_requests_per_dp": 48}] * self.ranks
        return web.json_response(info | {"disaggregation_bootstrap_port": BOOTSTRAP_PORT})

    async def metrics(self, request):
        return web.Response(text='sglang_num_running_reqs{tp="0"} 4\nsglang_token_usage 5e-1\n')

    async def tokenize(self, request):
        [tokens] = self.prompts(await request.json())
        return web.json_response({"tokens": tokens, "max_model_len": 10**30})

    async def detokenize(self, request):
        return web.json_response({"text": model.decode((await request.json())["tokens"])})

    async def move_memory(self, request):
        await request.json()
        self.released = request.path == "/release_memory_occupation"
        return web.Response()

    async def update_weights(self, request):
        path = (await request.json())["model_path"]
        if self.released or not path.startswith("/models/"):
            reply = {"success": False, "message": "Failed to update weights: out of memory"}
            return web.json_response(reply, status=400)
        self.models[0]["id"] = self.model_path = path
        return web.json_response({"success": True, "message": "done"})

    def prompts(self, body):
        *earlier, last = body.get("messages") or [{}]
        if last.get("role") == "assistant" and not self.leaves_open(body):
            body = body | {"messages": [*earlier, last | {"role": "user"}]}
        return super().prompts(body)

    def leaves_open(self, body):
        return bool(body.get("continue_final_message"))

    def gives_ids(self, body):
        return body.get("return_token_ids")

    def validate(self, body, prompts, limit):
        super().validate(body | {"model": self.models[0]["id"]}, prompts, limit)  # Any name does.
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
