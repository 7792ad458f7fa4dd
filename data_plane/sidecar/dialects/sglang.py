"""SGLang."""

import asyncio
import contextlib

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.dialects.commands import weights_touched
from data_plane.sidecar.dialects.openai import Dialect, entries_of, identity_of
from data_plane.sidecar.fields.engines import SGLANG
from data_plane.sidecar.parts import markups
from data_plane.sidecar.parts.gauges import Gauges
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.upstream.client import Dormant, Upstream
from data_plane.sidecar.upstream.replies import parse
from data_plane.sidecar.upstream.request import NATIVE_RANK_FIELD, UpstreamRequest
from data_plane.sidecar.upstream.usage import count
from tokenplane.v1.error_pb2 import (
    REASON_BUSY,
    REASON_ENGINE_FAILED,
    REASON_TIMEOUT,
    REASON_UNSUPPORTED,
)
from tokenplane.v1.profile_pb2 import REACH_REASONING, Model

# What shapes a chat's prompt, and so must go to /tokenize with it.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "tool_choice", "chat_template_kwargs"),
    *("continue_final_message", "reasoning_effort", "thinking", "task"),
)
# For each markup, the values of --reasoning-parser and --tool-call-parser that are tested with it,
# and the other names under which SGLang has the same parsers.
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
_NEWER = "a newer release"
# The engine empties its cache only when it is idle, and it may still be ending a probe's request.
_FLUSH_SECONDS = 5
# /health takes a second when all is well.
_HEALTH_SECONDS = 2.0
# The engine's words for a source that it could not open, and so has not begun to load.
_UNREADABLE_SOURCE = "Failed to get weights iterator"


class Sglang(Dialect):
    name = owner = "sglang"
    connectors = ("bootstrap", "shared")
    gauges = Gauges(
        "sglang[:_]num_running_reqs",
        "sglang[:_]num_queue_reqs",
        "sglang[:_]token_usage",
        rank_label="dp_rank",
    )
    rank_field = NATIVE_RANK_FIELD
    gives_token_ids = ("completion",)  # A streamed chat refuses the field.
    null_usage = checks_total_tokens = True
    reach = REACH_REASONING
    tested_markups = markups.FAMILIES
    stop_string_field = "matched_stop"
    reasoning_count_places = ("", "completion_tokens_details")
    always_finishes = needs_truncation = counts_reasoning_markers = misses_closed_reasoning = True
    fields = SGLANG

    def __init__(self, upstream: Upstream) -> None:
        super().__init__(upstream)
        self._server_info: Object | None = None
        self._has_ready_route = True
        self._released = False
        #: Whether it has not generated a token since this sidecar met it.
        self._never_answered = True

    async def check_health(self) -> None:
        if self._released:  # /health generates a token, which would crash some releases now.
            await self.upstream.get("/v1/models")
            return
        if not await self._is_ready():
            # An engine that has failed a health check is not ready until it passes one.
            with contextlib.suppress(Failure, TimeoutError):
                await asyncio.wait_for(self.upstream.get("/health"), _HEALTH_SECONDS)
            if not await self._is_ready():
                raise Dormant("the engine is not ready: it is starting, paused or stuck")
        try:
            await self.upstream.get("/health")
        except Failure as failure:
            if failure.reason == REASON_TIMEOUT and self._never_answered:
                raise Dormant("the engine generates nothing; its memory may be released") from None
            raise
        self._never_answered = False

    async def complete(self, models: list[Model]) -> None:
        if self._server_info is None:  # It goes through the scheduler, so it is read only once.
            self._server_info = await self.upstream.find("/server_info", "/get_server_info")
        info = self._server_info
        self.is_unparsed = bool(info) and not info.get("reasoning_parser")
        ranks = entries_of(info, "internal_states")
        self.ranks = len(ranks) or count(info.get("dp_size"))
        self.capacity = count(
            sum(count(rank.get("effective_max_running_requests_per_dp")) for rank in ranks)
            or info.get("max_running_requests")
        )
        keeps_prefixes = not info.get("disable_radix_cache")
        self.kv_memory_tokens = count(info.get("max_total_num_tokens")) * keeps_prefixes
        self.bootstrap_port = count(info.get("disaggregation_bootstrap_port"))
        # SGLang draws the seed at each start, unless --random-seed is set.
        self.instance = identity_of(info.get("random_seed"), info.get("startup_time"))
        identity = await self._weights_identity(info)
        for model in models:
            if not model.parent:
                model.weights_identity = identity
        _name_models(models, str(info.get("served_model_name") or ""))

    async def _weights_identity(self, server_info: Object) -> str:
        """Only /model_info follows a reload. The model list's `root` is just the served name."""
        info = await self.upstream.find("/model_info", "/get_model_info")
        version = info.get("weight_version")
        return identity_of(
            info.get("model_path"), server_info.get("revision"), version != "default" and version
        )

    async def kv_event_sources(self) -> list[Source]:
        try:
            source = Source.of(parse(str((self._server_info or {})["kv_events_config"]).encode()))
        except (KeyError, Failure):
            return []
        return source.for_ranks(self.ranks) if source else []

    async def stores_responses(self, model: str) -> bool:
        """Releases without this setting always do."""
        return bool((self._server_info or {}).get("enable_response_store", True))

    def untested_reasoning_parser(self, markup: markups.Markup) -> str:
        return self._untested("reasoning_parser", _TESTED_PARSERS[markup][0])

    def untested_tool_parser(self, markup: markups.Markup) -> str:
        return self._untested("tool_call_parser", _TESTED_PARSERS[markup][1])

    def _untested(self, setting: str, tested: str) -> str:
        parser = str((self._server_info or {}).get(setting) or "") if self._server_info else "?"
        return "" if parser in tested.split() else parser

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": special}
        return list((await self.ask("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        body = {"model": model, "tokens": ids, "skip_special_tokens": False}
        return (await self.ask("/detokenize", body)).get("text")

    async def chat_ids(self, body: Object) -> list[int]:
        asked = {key: body[key] for key in _PROMPT_KEYS if key in body}
        return list((await self.ask("/tokenize", asked)).get("tokens", ()))

    def chat_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """The ids have closed reasoning, so the parser and the grammar are to expect none."""
        body, no_thinking = request.body, {"enable_thinking": False, "thinking": False}
        body["chat_template_kwargs"] = (body.get("chat_template_kwargs") or {}) | no_thinking
        body["input_ids"] = ids
        for key in ("reasoning_effort", "thinking"):
            body.pop(key, None)

    def grammar_fields(self, gbnf: str) -> Object:
        return {"ebnf": gbnf}

    def as_rendered(self, last: Object) -> Object:
        """SGLang gives the user a text with which the assistant ends a chat."""
        is_text = type(last.get("content")) is str and last.get("reasoning_content") is None
        if last.get("role") == "assistant" and is_text:
            return {"role": "user", "content": last["content"]}
        return last

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        body["continue_final_message"] = True
        return True

    async def check_split(self) -> None:
        await self.upstream.get("/health_generate")

    async def clear_cache(self) -> None:
        await self.commands.post(f"/flush_cache?timeout={_FLUSH_SECONDS}", needs=_NEWER)

    async def clear_weights(self) -> None:
        if not self._released:
            await self.commands.post("/release_memory_occupation", needs=_NEWER)
            self._released = True

    async def update_weights(self, source: str) -> None:
        info = {} if source else await self.upstream.find("/model_info", "/get_model_info")
        if not (path := source or info.get("model_path")):
            raise self.commands.cannot("say where its weights are, so name a source")
        if self._released or self._never_answered:
            await self.commands.post("/resume_memory_occupation", needs=_NEWER)
            self._released = False
            with weights_touched():
                await self._load_weights(path)
        else:
            await self._load_weights(path)

    async def load_adapter(self, name: str, source: str) -> None:
        body = {"lora_name": name, "lora_path": source}
        await self.commands.post_adapter("/load_lora_adapter", body, _NEWER)

    async def unload_adapter(self, name: str) -> None:
        await self.commands.post_adapter("/unload_lora_adapter", {"lora_name": name}, _NEWER)

    async def _load_weights(self, path: str) -> None:
        try:
            reply = await self.commands.post(
                "/update_weights_from_disk", {"model_path": path}, needs=_NEWER
            )
        except Failure as failure:
            if _UNREADABLE_SOURCE in failure.message:
                raise Failure.invalid(failure.message) from None
            raise
        if not (result := parse(reply)).get("success"):
            message = f"the engine did not load the weights: {result.get('message')}"
            raise Failure(REASON_ENGINE_FAILED, message)

    async def _is_ready(self) -> bool:
        try:
            if self._has_ready_route:
                await self.upstream.get("/ready")
        except Failure as failure:
            if failure.reason == REASON_BUSY:
                return False
            if failure.reason != REASON_UNSUPPORTED:
                raise
            self._has_ready_route = False
        return True


def _name_models(models: list[Model], started_as: str) -> None:
    """Give the models steady names, and the names under which the engine really serves them.

    After loading weights, SGLang lists its model under their path. It lists an adapter by its name
    alone, but takes that name for the base model unless the base's name comes before it.
    """
    for model in models:
        if model.parent:
            model.local_name = f"{model.parent}:{model.name}"
            model.parent = started_as or model.parent
        elif started_as not in ("", model.name):
            model.local_name, model.name = model.name, started_as
            model.hidden_aliases.append(model.local_name)
