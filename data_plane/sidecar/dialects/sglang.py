"""SGLang."""

from collections.abc import Mapping
from typing import ClassVar

from data_plane.codec.jsontext import Object
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.replies import parse
from data_plane.sidecar.upstream import Upstream
from data_plane.sidecar.usage import count
from data_plane.transport.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Model

_PROMPT_KEYS = ("model", "messages", "tools", "chat_template_kwargs", "continue_final_message")


class Sglang(Dialect):
    name = owner = "sglang"
    hand_offs = ("bootstrap", "shared")
    gauges: ClassVar[Mapping[str, str]] = {
        "running": "sglang[:_]num_running_reqs",
        "waiting": "sglang[:_]num_queue_reqs",
        "kv_usage": "sglang[:_]token_usage",
    }
    gives_token_ids = ("completion",)  # A streamed chat refuses the field.
    resumes = always_finishes = needs_truncation = True

    def __init__(self, upstream: Upstream) -> None:
        super().__init__(upstream)
        self._server_info: Object | None = None
        self._released = False

    async def check_health(self) -> None:
        # The probe generates a token, which would crash an engine whose memory is released.
        await self.upstream.get("/v1/models" if self._released else "/health")

    async def complete(self, models: list[Model]) -> None:
        if self._server_info is None:  # It goes through the scheduler, so it is read only once.
            self._server_info = await self.upstream.find("/server_info", "/get_server_info")
        self.capacity = count(self._server_info.get("max_running_requests"))
        self.bootstrap_port = count(self._server_info.get("disaggregation_bootstrap_port"))

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": special}
        return list((await self.ask("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        return (await self.ask("/detokenize", {"model": model, "tokens": ids})).get("text")

    async def chat_ids(self, body: Object) -> list[int]:
        asked = {key: body[key] for key in _PROMPT_KEYS if key in body}
        return list((await self.ask("/tokenize", asked)).get("tokens", ()))

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        body["continue_final_message"] = True
        return True

    async def check_split(self) -> None:
        await self.upstream.get("/health_generate")

    async def clear_cache(self) -> None:
        await self.command("/flush_cache", needs="a newer release")

    async def clear_weights(self) -> None:
        if not self._released:
            await self.command("/release_memory_occupation", needs="a newer release")
            self._released = True

    async def update_weights(self, source: str) -> None:
        info = {} if source else await self.upstream.find("/model_info", "/get_model_info")
        if not (path := source or info.get("model_path")):
            raise self.cannot("say where its weights are, so name a source")
        if self._released:
            await self.command("/resume_memory_occupation")
            self._released = False
        reply = parse(await self.command("/update_weights_from_disk", {"model_path": path}))
        if not reply.get("success"):
            message = f"the engine did not load the weights: {reply.get('message')}"
            raise Failure(REASON_ENGINE_FAILED, message)
