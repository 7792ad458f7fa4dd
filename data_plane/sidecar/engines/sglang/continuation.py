"""SGLang's tokenizer routes, and how it continues an interrupted answer."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.engines.sglang.discovery import SglangDiscovery
from data_plane.sidecar.parts import markups
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.profile_pb2 import REACH_REASONING

# The fields that affect a chat's prompt, and so must be sent to /tokenize.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "tool_choice", "chat_template_kwargs"),
    *("continue_final_message", "reasoning_effort", "thinking", "task"),
)
# For each markup, the values of --reasoning-parser and --tool-call-parser that are tested with it,
# including SGLang's aliases for the same parsers.
_TESTED_PARSERS = {
    markups.QWEN3: ("qwen3 qwen3-thinking", "qwen qwen25"),
    markups.QWEN_XML: ("qwen3 qwen3-thinking", "qwen3_coder"),
    markups.GLM: ("glm45", "glm glm45 glm47"),
    markups.DEEPSEEK_V31: ("deepseek-v3", "deepseekv31"),
    markups.DEEPSEEK_R1: ("deepseek-r1 deepseek-v3", ""),
    markups.KIMI_K2: ("kimi_k2", "kimi_k2"),
    markups.MINIMAX_M2: ("minimax minimax-append-think", "minimax-m2"),
    markups.LLAMA3: ("", "llama3"),
    markups.MISTRAL: ("mistral", "mistral"),
    markups.GEMMA4: ("gemma4", "gemma4"),
    markups.HARMONY: ("gpt-oss", "gpt-oss"),
    markups.PLAIN: ("", ""),
}


class SglangTokenizer(Tokenizer):
    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": special}
        return list((await self.upstream.try_post("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        body = {"model": model, "tokens": ids, "skip_special_tokens": False}
        return (await self.upstream.try_post("/detokenize", body)).get("text")

    async def chat_ids(self, body: Object) -> list[int]:
        chat = {key: body[key] for key in _PROMPT_KEYS if key in body}
        return list((await self.upstream.try_post("/tokenize", chat)).get("tokens", ()))


class SglangContinuation(Continuation):
    discovery: SglangDiscovery
    capability = REACH_REASONING
    misses_closed_reasoning = True

    @property
    def tested_markups(self) -> tuple[markups.Markup, ...]:
        return markups.FAMILIES

    @property
    def is_unparsed(self) -> bool:
        info = self.discovery.server_info or {}
        return bool(info) and not info.get("reasoning_parser")

    def untested_reasoning_parser(self, markup: markups.Markup) -> str:
        return self._untested("reasoning_parser", _TESTED_PARSERS[markup][0])

    def untested_tool_parser(self, markup: markups.Markup) -> str:
        return self._untested("tool_call_parser", _TESTED_PARSERS[markup][1])

    def _untested(self, setting: str, tested: str) -> str:
        info = self.discovery.server_info
        parser = str(info.get(setting) or "") if info else "?"
        return "" if parser in tested.split() else parser

    def chat_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """The reasoning in `ids` has ended, so disable thinking for the parser and the grammar."""
        body, no_thinking = request.body, {"enable_thinking": False, "thinking": False}
        body["chat_template_kwargs"] = (body.get("chat_template_kwargs") or {}) | no_thinking
        body["input_ids"] = ids
        for key in ("reasoning_effort", "thinking"):
            body.pop(key, None)

    def grammar_fields(self, gbnf: str) -> Object:
        return {"ebnf": gbnf}

    def as_rendered(self, last: Object) -> Object:
        """SGLang renders a trailing assistant message of plain text as a user message."""
        is_text = type(last.get("content")) is str and last.get("reasoning_content") is None
        if last.get("role") == "assistant" and is_text:
            return {"role": "user", "content": last["content"]}
        return last

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        body["continue_final_message"] = True
        return True
