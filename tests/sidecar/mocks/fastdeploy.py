"""FastDeploy, in the three generations of its registration."""

import json

from aiohttp import web

from tests.sidecar.mocks.openai import OpenAiMock, Refusal


class FastDeployMock(OpenAiMock):
    owner = "FastDeploy"

    def __init__(self, role="mixed", rooms=None, generation="B", dynamic_weights=True, **options):
        super().__init__(**options)
        self.role, self.rooms, self.generation = role, rooms, generation
        self.weights_out = False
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
            body |= {"is_paused": False, "version": f"v{self.beats}", "connected_decodes": []}
        return json.dumps(body | changes)

    def error(self, status, message):
        kind = "invalid_request_error" if status < 500 else "internal_error"
        details = {"message": message, "type": kind, "param": None, "code": None}
        return web.json_response({"error": details}, status=429 if status == 429 else 500)

    async def health(self, request):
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

    async def hand_off(self, request, body, prompts):
        if self.role == "mixed":
            return 0, {}
        info = body.get("disaggregate_info") or {}
        if ("cache_info" if self.generation == "A" else "decode_tp_size") not in info:
            raise Refusal(500, "KeyError in disaggregate_info")
        for _ in range(len(prompts) * body.get("n", 1)):
            await self.rooms.meet(body["request_id"], self.role, body)
        return 0, {}
