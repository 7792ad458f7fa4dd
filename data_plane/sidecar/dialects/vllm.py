"""vLLM."""

from collections.abc import Mapping
from typing import ClassVar

from data_plane.codec.jsontext import Object
from data_plane.sidecar.dialects.openai import Dialect

_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
# What shapes a chat's prompt, and so must go to /tokenize with it.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


class Vllm(Dialect):
    name = owner = "vllm"
    hand_offs = ("nixl", "mooncake", "shared")
    gauges: ClassVar[Mapping[str, str]] = {
        "running": "vllm:num_requests_running",
        "waiting": "vllm:num_requests_waiting",
        "kv_usage": "vllm:(?:kv|gpu)_cache_usage_perc",
    }
    gives_token_ids = ("chat", "completion")
    resumes = always_finishes = True

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": special}
        return list((await self.ask("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        return (await self.ask("/detokenize", {"model": model, "tokens": ids})).get("prompt")

    async def chat_ids(self, body: Object) -> list[int]:
        asked = {key: body[key] for key in _PROMPT_KEYS if key in body}
        return list((await self.ask("/tokenize", asked)).get("tokens", ()))

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
        return True

    async def clear_cache(self) -> None:
        await self.command("/reset_prefix_cache", needs=_DEV_MODE)

    async def clear_weights(self) -> None:
        await self.command("/sleep?level=2", needs=f"{_DEV_MODE} and --enable-sleep-mode")

    async def update_weights(self, source: str) -> None:
        if source:
            raise self.cannot("load weights from another place than the one it started with")
        if not (await self.upstream.find("/is_sleeping")).get("is_sleeping"):
            await self.clear_weights()
        await self.command("/wake_up?tags=weights")
        await self.command("/collective_rpc", {"method": "reload_weights"})
        await self.command("/wake_up?tags=kv_cache")
