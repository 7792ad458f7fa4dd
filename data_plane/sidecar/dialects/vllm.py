"""vLLM, with its Python frontend or its Rust one."""

import logging
import re

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.dialects.commands import weights_touched
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.fields.engines import VLLM
from data_plane.sidecar.parts.fields import is_on
from data_plane.sidecar.parts.gauges import Gauges, labels_of
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.parts.markups import FAMILIES
from data_plane.sidecar.upstream.client import Dormant
from data_plane.sidecar.upstream.replies import parse
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format, is_forced
from data_plane.sidecar.upstream.usage import count
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import REACH_REASONING, Load, Model

log = logging.getLogger("tokenplane.sidecar")

_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
_SLEEP_MODE = f"{_DEV_MODE} and --enable-sleep-mode"
_ADAPTERS = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
_START_TIME = re.compile(r"^process_start_time_seconds (\S{1,40})$", re.MULTILINE)
# vLLM samples greedily below this temperature.
_GREEDY_BELOW = 1e-5
# What shapes a chat's prompt, and so must go to /tokenize with it.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "documents", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("reasoning_effort", "media_io_kwargs", "mm_processor_kwargs"),
)


class Vllm(Dialect):
    name = owner = "vllm"
    connectors = ("nixl", "mooncake", "shared")
    gauges = Gauges(
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:(?:kv|gpu)_cache_usage_perc",
        rank_label="engine",
    )
    gives_token_ids = ("chat", "completion")
    moved_to_usage = ("system_fingerprint",)
    reach = REACH_REASONING
    stop_string_field = "stop_reason"
    reasoning_count_places = ("completion_tokens_details",)
    reasoning_key = "reasoning"
    always_finishes = audits_parsers = True
    fields = VLLM
    failed_finishes = ("error",)
    _rust_frontend = False
    _can_sleep = True
    #: The adapters that were unloaded, and whose KV may still be in the prefix cache.
    _unloaded: frozenset[str] = frozenset()

    async def check_health(self) -> None:
        """/health stays 200 while the engine sleeps or is paused, and requests would hang."""
        await super().check_health()
        if self._can_sleep and await self._is_sleeping():
            raise Dormant("the engine is asleep or paused")

    def model_of(self, entry: Object) -> Model:
        self._rust_frontend = str(entry.get("owned_by")).endswith("-rs")
        self.takes_chat_ids = not self._rust_frontend
        self.tested_markups = () if self._rust_frontend else FAMILIES
        return super().model_of(entry)

    def read_metrics(self, metrics: str) -> Load | None:
        """Only the metrics show the ranks that this port leads to, which may not be all."""
        if (load := super().read_metrics(metrics)) and load.HasField("running"):
            self.ranks = len(load.ranks) or 1
        self.kv_memory_tokens = _kv_memory_tokens(metrics, self.ranks or 1)
        if started := _START_TIME.search(metrics):
            self.instance = started[1]
        return load

    async def kv_event_sources(self) -> list[Source]:
        by_rank = await self.upstream.find("/kv_event_sources")
        configs = [by_rank[rank] for rank in sorted(by_rank, key=lambda rank: (len(rank), rank))]
        return [source for each in configs if (source := Source.of(each))]

    def count_fields(self, request: UpstreamRequest) -> Object:
        fields = super().count_fields(request)
        if request.kind == "completion" and request.body.get("echo"):
            fields.pop("return_token_ids", None)  # With it, the echo would have no text.
        if self._rust_frontend and request.body.get("tools"):
            fields.pop("return_token_ids", None)  # With it, the pieces of one token share a chunk.
        if "return_token_ids" in fields and _hides_reasoning(request):
            fields["include_reasoning"] = True  # Without it, no token's id is shown.
        return fields

    async def stores_responses(self, model: str) -> bool:
        """Without its store, vLLM refuses the background mode before it looks for a response."""
        return await self.looks_for_a_response({"model": model, "background": True, "store": True})

    def needs_one_engine(self, request: UpstreamRequest) -> bool:
        body = request.body
        if body.get("use_beam_search"):
            return True
        # The prompt's logprobs come only from the engine that computes the prompt.
        echoes_logprobs = body.get("echo") and is_on(body.get("logprobs"), off=(False,))
        if echoes_logprobs or body.get("prompt_logprobs") is not None:
            return True
        # vLLM refuses several greedy samples, and the client is to hear that from it.
        temperature, samples = body.get("temperature"), body.get("n")
        greedy = isinstance(temperature, int | float) and temperature < _GREEDY_BELOW
        return greedy and type(samples) is int and samples > 1

    def is_only_for_ids(self, choice: Object) -> bool:
        if choice.get("finish_reason") or choice.get("logprobs"):
            return False
        if "delta" in choice:  # A token that a parser took, or whose text is still to come.
            return not choice["delta"] and bool(choice.get("token_ids"))
        # The Rust frontend gives the prompt's ids a chunk of their own.
        return choice.get("token_ids") == [] and not choice.get("text")

    def remove_ids(self, chunk: Object, fields: tuple[str, ...]) -> None:
        """vLLM writes null for them, except in the choices of its Rust frontend."""
        choices = chunk.get("choices") or ()
        for field in fields:
            for holder in (chunk, *choices):
                if self._rust_frontend and holder is not chunk:
                    holder.pop(field, None)
                elif field in holder:
                    holder[field] = None

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": special}
        return list((await self.ask("/tokenize", body)).get("tokens", ()))

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        return (await self.ask("/detokenize", {"model": model, "tokens": ids})).get("prompt")

    async def chat_ids(self, body: Object) -> list[int]:
        asked = {key: body[key] for key in _PROMPT_KEYS if key in body}
        if not self._rust_frontend and type(messages := asked.get("messages")) is list:
            asked["messages"] = list(map(_with_reasoning, messages))
        return list((await self.ask("/tokenize", asked)).get("tokens", ()))

    def chat_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """A release that ignores this shows another prompt in its first chunk, which is checked."""
        request.transfer_params = {"prompt_token_ids": ids}

    def grammar_fields(self, gbnf: str) -> Object:
        return {"structured_outputs": {"grammar": gbnf}}

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
        return True

    async def clear_cache(self) -> None:
        reply = await self.commands.post("/reset_prefix_cache", needs=_DEV_MODE)
        if reply.strip() and parse(reply).get("success") is False:  # Older releases say nothing.
            raise Failure(REASON_ENGINE_FAILED, "the engine keeps its cache while requests use it")

    async def clear_weights(self) -> None:
        try:
            await self.commands.post("/sleep?level=2", needs=_SLEEP_MODE)
        except Failure as failure:
            if failure.reason == REASON_ENGINE_FAILED and not await self._is_sleeping():
                raise Failure.invalid(f"{failure.message}; it needs {_SLEEP_MODE}") from None
            raise
        with weights_touched():
            sleeps = await self._is_sleeping()
        if not sleeps:
            raise self.commands.cannot(f"sleep without {_SLEEP_MODE}")

    async def update_weights(self, source: str) -> None:
        if source:
            raise self.commands.cannot("load weights from another place than it started with")
        if not await self._is_sleeping():
            await self.clear_weights()
        with weights_touched():
            await self.commands.post("/wake_up?tags=weights")
            await self.commands.post("/collective_rpc", {"method": "reload_weights"})
            await self.commands.post("/wake_up?tags=kv_cache")
            if await self._is_sleeping():
                raise Failure(REASON_ENGINE_FAILED, "the engine did not wake up")

    async def load_adapter(self, name: str, source: str) -> None:
        """The prefix cache knows an adapter by name and path, though its files may have changed."""
        if name in self._unloaded:
            try:
                await self.clear_cache()
                self._unloaded = frozenset()
            except Failure as failure:
                log.warning("%r may reuse the KV of its earlier files: %s", name, failure.message)
        body = {"lora_name": name, "lora_path": source}
        await self.commands.post_adapter("/v1/load_lora_adapter", body, _ADAPTERS)

    async def unload_adapter(self, name: str) -> None:
        await self.commands.post_adapter("/v1/unload_lora_adapter", {"lora_name": name}, _ADAPTERS)
        self._unloaded |= {name}

    async def _is_sleeping(self) -> bool:
        state = await self.upstream.find("/is_sleeping")
        self._can_sleep = bool(state)  # Outside its dev mode, vLLM has neither route.
        return bool(state.get("is_sleeping"))


def _with_reasoning(message: Object) -> Object:
    """The chat route reads `reasoning_content` as `reasoning`, but /tokenize would leave it out."""
    if type(message) is not dict or message.get("reasoning") is not None:
        return message
    reasoning = message.get("reasoning_content")
    return message if reasoning is None else message | {"reasoning": reasoning}


def _kv_memory_tokens(metrics: str, ranks: int) -> int:
    """Older releases give only the number of blocks, which is that of all ranks together."""
    info = labels_of("vllm:cache_config_info", metrics)
    if info.get("enable_prefix_caching") == "False":
        return 0
    tokens, blocks, block_size = (
        int(info[key]) if re.fullmatch(r"[0-9]{1,12}", info.get(key, "")) else 0
        for key in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return count(tokens or blocks * block_size // ranks)


def _hides_reasoning(request: UpstreamRequest) -> bool:
    """Under a grammar there is none to hide, and logprobs would show it."""
    body = request.body
    has_grammar = has_format(body) or is_forced(body) or body.get("structured_outputs")
    is_hidden = request.kind == "chat" and body.get("include_reasoning") is False
    return is_hidden and not (has_grammar or body.get("logprobs"))
