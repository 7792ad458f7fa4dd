"""FastDeploy, in the three generations of its registration."""

import json

from aiohttp import web

from tests.sidecar.mocks import model
from tests.sidecar.mocks.openai import OpenAiMock, Refusal, event


class FastDeployMock(OpenAiMock):
    owner = "FastDeploy"
    holds_back = False
    completion_tokens = None
    limit_keys = ("max_tokens", "max_completion_tokens")
    #: Older engines echo a prompt of ids as Python prints a list.
    echoes_text = True
    #: Whether a reasoning parser takes what follows a prompt of ids for reasoning.
    thinks_again = False

    def __init__(self, role="mixed", rooms=None, generation="B", dynamic_weights=True, **options):
        super().__init__(**options)
        self.role, self.rooms, self.generation = role, rooms, generation
        self.weights_out = False
        #: Set once the weights have been out for 30 s.
        self.worker_is_quiet = False
        self.loads = self.beats = 0
        self.routes["/controller/scheduler"] = self.scheduler
        self.routes["/controller/reset_scheduler"] = super().health
        if dynamic_weights:
            self.routes |= dict.fromkeys(
                ("/clear_load_weight", "/update_model_weight"), self.weights
            )

    def registration(self, **changes):
        self.beats += 1
        base = 100 if self.role == "prefill" else 200
        body = {"role": self.role, "host_ip": "127.0.0.1", "port": self.port}
        body |= {"connector_port": base + 1, "engine_worker_queue_port": str(base + 2)}
        body |= {
            "transfer_protocol": ["ipc", "rdma"],
            "rdma_ports": [base + 3],
            "device_ids": ["0"],
        }
        if self.generation != "A":
            body |= {"tp_size": 1, "metrics_port": None}
        if self.generation == "C":
            body |= {"is_paused": False, "version": "v1", "connected_decodes": [self.beats]}
        return json.dumps(body | changes)

    def error(self, status, message):
        kind = "invalid_request_error" if status < 500 else "internal_error"
        details = {"message": message, "type": kind, "param": None, "code": None}
        return web.json_response({"error": details}, status=429 if status == 429 else 500)

    async def health(self, request):
        if self.weights_out and self.worker_is_quiet:
            return web.Response(status=404, text="Worker Service Not Healthy")
        return web.Response(status=304 if self.weights_out else 200)

    async def weights(self, request):
        if request.method != "GET":
            return web.json_response({"detail": "Method Not Allowed"}, status=405)
        clear = request.path == "/clear_load_weight"
        self.loads += self.weights_out and not clear
        self.weights_out = clear
        return web.Response()

    async def scheduler(self, request):
        return web.json_response({"error": {"message": "Scheduler updated", "code": 0}})

    def gives_ids(self, body):
        return bool(body.get("return_token_ids"))

    def counts_each_choice(self, body):
        return "messages" not in body

    def prompts(self, body):
        if body.get("prompt_token_ids"):
            return [body["prompt_token_ids"]]
        if body.get("messages") == []:
            raise Refusal(400, "there are neither messages nor prompt_token_ids")
        return super().prompts(body)

    def deltas(self, tokens, limit, stops):
        """The prompt plays no part in the text, so the first token loses its space."""
        (text, *first), *others = super().deltas(tokens, limit, stops)
        return [(text.removeprefix(" "), *first), *others]

    def dress(self, body, choice):
        holder, prompt = choice.get("message", choice), self.prompts(body)[0]
        if self.gives_ids(body):
            holder["prompt_token_ids"] = prompt
            holder["completion_tokens"] = holder.get("content", choice.get("text"))
        if body.get("echo"):
            echoed = model.decode(prompt) if self.echoes_text else str(prompt)
            choice["text"] = echoed + choice["text"]

    def event(self, body, chunk):
        [choice] = chunk["choices"]
        holder = choice.get("delta", choice)
        text = holder.get("content", choice.get("text"))
        if prompt := chunk.pop("prompt_token_ids", None):
            holder |= {"prompt_token_ids": prompt, "prompt_tokens": model.decode(prompt)}
        if ids := choice.pop("token_ids", None):
            holder |= {"completion_token_ids": ids, "completion_tokens": text}
        if text:
            choice["arrival_time"] = ord(text[0]) / 1000
        if self.thinks_again and body.get("prompt_token_ids"):
            holder |= {"content": "", "reasoning_content": text}
        return event(chunk)

    async def hand_off(self, request, body, prompts):
        if self.role == "mixed":
            return 0, {}
        info = body.get("disaggregate_info") or {}
        if ("cache_info" if self.generation == "A" else "decode_tp_size") not in info:
            raise Refusal(500, "KeyError in disaggregate_info")
        for _ in range(len(prompts) * body.get("n", 1)):
            await self.rooms.meet(body["request_id"], self.role, body)
        return 0, {}
