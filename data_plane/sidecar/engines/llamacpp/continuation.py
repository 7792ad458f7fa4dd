"""llama-server's tokenizer routes, and how it continues an interrupted answer."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.markups import QWEN3, Markup
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.client import Upstream
from tokenplane.v1.profile_pb2 import REACH_REASONING


class LlamaCppTokenizer(Tokenizer):
    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "content": text, "add_special": special}
        return list((await self.upstream.try_post("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        body = {"model": model, "tokens": ids}
        return (await self.upstream.try_post("/detokenize", body)).get("content")

    async def chat_ids(self, body: Object) -> list[int]:
        prompt = await _apply_template(self.upstream, body)
        return await self.tokenize(body.get("model", ""), prompt, special=True) if prompt else []


class LlamaCppContinuation(Continuation):
    capability = REACH_REASONING
    repeats_earlier_calls = True
    generates_hidden_eos = False

    @property
    def tested_markups(self) -> tuple[Markup, ...]:
        return (QWEN3,)

    def grammar_fields(self, gbnf: str) -> Object:
        return {"grammar": gbnf}

    def open_message(self, raw: str, reasoning: str, rest: str) -> Object:
        """The server adds the reasoning markers and their whitespace itself."""
        if not reasoning:
            return {"content": raw}
        return {"reasoning_content": reasoning.rstrip() if rest else reasoning, "content": rest}

    def continues_last_message(self, body: Object) -> bool:
        return body.get("continue_final_message") is not False

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        """The server does so by default, except with --no-prefill-assistant and some templates."""
        return (await _apply_template(self.upstream, body)).endswith(text)


async def _apply_template(upstream: Upstream, body: Object) -> str:
    return str((await upstream.try_post("/apply-template", body)).get("prompt", ""))
