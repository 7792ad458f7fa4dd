"""vLLM, with the NIXL and Mooncake connectors."""

import uuid
from types import MappingProxyType

from aiohttp import web

from tests.sidecar.mocks import model
from tests.sidecar.mocks.openai import OpenAiMock, Refusal, event, forever

RANK_METRICS = """# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{engine="RANK",model_name="a b"} 2.0
vllm:num_requests_running_total 99.0
vllm:num_requests_waiting{engine="RANK"} 1.0
vllm:num_requests_waiting_by_reason{engine="RANK",reason="capacity"} 7.0
vllm:kv_cache_usage_perc{engine="RANK"} 0.25
"""


class VllmMock(OpenAiMock):
    """`peers` is what decode engines can reach: the prefill mocks, by engine id."""

    owner = "vllm"
    # An older release has the first, and a newer one might have the second.
    schema = MappingProxyType({"guided_regex": None, "new_sampler": "off"})

    def __init__(self, peers=None, connector="nixl", dev_mode=False, knows_ids=True, **options):
        super().__init__(**options)
        self.peers = {} if peers is None else peers
        self.connector, self.knows_ids = connector, knows_ids
        self.engine_id = uuid.uuid4().hex
        self.peers[self.engine_id] = self
        #: The prompts whose blocks wait for a decode engine.
        self.held = {}
        self.transfers = 0
        self.ranks = 1
        self.beside_usage = {"system_fingerprint": "vllm-mock"}
        self.asleep = set()
        self.routes |= {
            "/metrics": self.metrics,
            "/tokenize": self.tokenize,
            "/detokenize": self.detokenize,
            "/query": self.query,
        }
        admin = ("/sleep", "/wake_up", "/is_sleeping", "/collective_rpc", "/reset_prefix_cache")
        self.routes |= dict.fromkeys(admin if dev_mode else (), self.admin)

    async def metrics(self, request):
        ranks = (RANK_METRICS.replace("RANK", str(rank)) for rank in range(self.ranks))
        return web.Response(text="".join(ranks))

    async def tokenize(self, request):
        [tokens] = super().prompts(await request.json())
        return web.json_response({"count": len(tokens), "tokens": tokens})

    async def detokenize(self, request):
        return web.json_response({"prompt": model.decode((await request.json())["tokens"])})

    async def query(self, request):
        return web.json_response({"0": {"engine_id": self.engine_id, "worker_addr": {}}})

    async def admin(self, request):
        if request.path == "/sleep":
            self.asleep = {"weights", "kv_cache"}
        elif request.path == "/wake_up":
            self.asleep.discard(request.query["tags"])
        elif request.path == "/collective_rpc" and "weights" in self.asleep:
            raise Refusal(500, "CUDA error: an illegal memory access was encountered")
        elif request.path == "/reset_prefix_cache":
            return web.json_response({"success": self.running == 1})
        return web.json_response({"is_sleeping": bool(self.asleep)})

    def leaves_open(self, body):
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise Refusal(
                400, "Cannot set both `continue_final_message` and `add_generation_prompt`"
            )
        return bool(body.get("continue_final_message"))

    def gives_ids(self, body):
        return self.knows_ids and body.get("return_token_ids")

    def sends_empty(self, body):
        return "messages" not in body

    def event(self, body, chunk):
        """A chat's chunks are those of a server with a parser, which drops the empty ones."""
        [choice] = chunk["choices"]
        if choice.get("delta") == {"content": ""}:
            choice["delta"] = {}
        if self.knows_ids and "role" in choice.get("delta", ()):
            chunk.setdefault("prompt_token_ids", None)
        elif self.knows_ids:
            choice.setdefault("token_ids", None)
        if choice["finish_reason"] and not (body.get("stream_options") or {}).get("include_usage"):
            chunk |= self.beside_usage
        return event(chunk)

    def prompts(self, body):
        kept = body.get("truncate_prompt_tokens") or 0
        if kept < -1:
            raise Refusal(400, "truncate_prompt_tokens must be at least -1")
        return [each[-(self.context if kept == -1 else kept) :] for each in super().prompts(body)]

    async def hand_off(self, request, body, prompts):
        if self.asleep:
            await forever()
        if not (params := body.get("kv_transfer_params")):
            return 0, {}
        if len(prompts) * body.get("n", 1) > 1:  # The first sample would free the others' blocks.
            await forever()
        if params["do_remote_decode"]:
            return 3, self._hold(request, body, params, prompts[0])
        peer = self.peers[params["remote_engine_id"]]
        if self.connector == "mooncake":
            assert params["remote_bootstrap_addr"] == peer.url
        handle = params["transfer_id" if self.connector == "mooncake" else "remote_request_id"]
        if peer.held.pop(handle, None) != prompts[0]:
            await forever()
        self.transfers += 1
        return len(prompts[0]), {}

    def _hold(self, request, body, params, prompt):
        # Blocks are kept only if the answer ends on length, and a stream never names them.
        if body.get("stream") or body["max_tokens"] != 1 or body.get("stop"):
            return {}
        if self.connector == "mooncake":
            assert request.headers["x-data-parallel-rank"] == "0"
            assert params["transfer_id"] not in self.held
            self.held[params["transfer_id"]] = prompt
            return {"kv_transfer_params": None}
        self.held[handle := uuid.uuid4().hex] = prompt
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        where = {"remote_engine_id": self.engine_id, "remote_request_id": handle}
        return {"kv_transfer_params": flags | where | {"remote_block_ids": [[1, 2]]}}
