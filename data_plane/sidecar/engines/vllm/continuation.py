"""vLLM's tokenizer routes, and how it continues an interrupted answer."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.engines.vllm.discovery import VllmDiscovery
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.markups import FAMILIES, Markup
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.profile_pb2 import REACH_REASONING

# The fields that affect a chat's prompt, and so must be sent to /tokenize.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "documents", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("reasoning_effort", "media_io_kwargs", "mm_processor_kwargs"),
)


class VllmTokenizer(Tokenizer):
    discovery: VllmDiscovery

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": special}
        return list((await self.upstream.try_post("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        body = {"model": model, "tokens": ids}
        return (await self.upstream.try_post("/detokenize", body)).get("prompt")

    async def chat_ids(self, body: Object) -> list[int]:
        chat = {key: body[key] for key in _PROMPT_KEYS if key in body}
        if not self.discovery.has_rust_frontend and type(messages := chat.get("messages")) is list:
            chat["messages"] = list(map(_with_reasoning, messages))
        return list((await self.upstream.try_post("/tokenize", chat)).get("tokens", ()))


class VllmContinuation(Continuation):
    discovery: VllmDiscovery
    capability = REACH_REASONING
    audits_parsers = True

    @property
    def tested_markups(self) -> tuple[Markup, ...]:
        return () if self.discovery.has_rust_frontend else FAMILIES

    @property
    def takes_chat_ids(self) -> bool:
        return not self.discovery.has_rust_frontend

    def chat_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """If a release ignores this field, the check of its first chunk's prompt ids fails."""
        request.transfer_params = {"prompt_token_ids": ids}

    def grammar_fields(self, gbnf: str) -> Object:
        return {"structured_outputs": {"grammar": gbnf}}

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
        return True


def _with_reasoning(message: Object) -> Object:
    """The chat route accepts `reasoning_content` for `reasoning`, but /tokenize would drop it."""
    if type(message) is not dict or message.get("reasoning") is not None:
        return message
    reasoning = message.get("reasoning_content")
    return message if reasoning is None else message | {"reasoning": reasoning}
