"""llama.cpp's llama-server."""

from collections.abc import Mapping
from typing import ClassVar

from data_plane.codec.jsontext import Object
from data_plane.sidecar import usage
from data_plane.sidecar.call import Call
from data_plane.sidecar.dialects.openai import Dialect
from tokenplane.v1.profile_pb2 import Load, Model


class LlamaCpp(Dialect):
    name = owner = "llamacpp"
    hand_offs = ("slots",)
    gauges: ClassVar[Mapping[str, str]] = {
        "running": "llamacpp:requests_processing",
        "waiting": "llamacpp:requests_deferred",
        "kv_usage": "llamacpp:kv_cache_usage_ratio",
    }
    resumes = always_finishes = needs_truncation = True
    limit_keys = ("n_predict", *Dialect.limit_keys)
    default_completion_tokens = None
    _sleeping = False

    def model_of(self, entry: Object) -> Model:
        model = super().model_of(entry)
        model.hidden_aliases.extend(set(map(str, entry.get("aliases") or ())) - {model.name})
        model.hidden_aliases.sort()
        # Only in router mode, where the server loads models on demand, do they have a status.
        status = entry.get("status")
        model.cold = type(status) is dict and status.get("value") != "loaded"
        return model

    async def complete(self, models: list[Model]) -> None:
        props = await self.upstream.find("/props")
        self.capacity = usage.count(props.get("total_slots"))
        self._sleeping = bool(props.get("is_sleeping"))
        settings = props.get("default_generation_settings") or {}
        for model in models:
            model.context_limit = usage.count(settings.get("n_ctx"))
            model.cold |= self._sleeping

    async def load(self) -> Load | None:
        # Reading the metrics is a task, and any task wakes the server.
        return Load(running=0, waiting=0) if self._sleeping else await super().load()

    def ask_for_counts(self, call: Call) -> list[str]:
        """`timings` has the counts. Asking would move it to a chunk that the client never sees."""
        return []

    def usage_of(self, reply: Object) -> Object | None:
        timings = reply.get("timings")
        if "usage" in reply or type(timings) is not dict:
            return super().usage_of(reply)
        cached, computed, generated = (
            usage.count(timings.get(key)) for key in ("cache_n", "prompt_n", "predicted_n")
        )
        counts = usage.counts(cached + computed, generated)
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "content": text, "add_special": special}
        return list((await self.ask("/tokenize", body)).get("tokens", ()))

    async def chat_ids(self, body: Object) -> list[int]:
        prompt = await self._render(body)
        return await self.tokenize(body.get("model", ""), prompt, special=True) if prompt else []

    def continues_last_message(self, body: Object) -> bool:
        return body.get("continue_final_message") is not False

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        """It is left open by default, but not with --no-prefill-assistant or by every template."""
        return (await self._render(body)).endswith(text)

    async def _render(self, body: Object) -> str:
        return str((await self.ask("/apply-template", body)).get("prompt", ""))

    async def clear_cache(self) -> None:
        if not self.capacity:
            await super().clear_cache()
        for slot in range(self.capacity):
            await self.command(f"/slots/{slot}?action=erase", needs="--slot-save-path")
