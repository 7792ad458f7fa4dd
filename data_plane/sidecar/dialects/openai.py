"""Any server with OpenAI's API. The other dialects say where their engines differ from it."""

import re
from typing import Any, ClassVar

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.contract.reach import NO_REACH
from data_plane.sidecar.dialects.commands import Commands
from data_plane.sidecar.fields.engines import OPENAI
from data_plane.sidecar.fields.schema import fields_in
from data_plane.sidecar.parts.fields import FieldClasses
from data_plane.sidecar.parts.gauges import Gauges
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.parts.markups import Markup, Support
from data_plane.sidecar.upstream.client import Upstream, on_port
from data_plane.sidecar.upstream.replies import parse, parse_any_size
from data_plane.sidecar.upstream.request import UpstreamRequest, prompts_of
from data_plane.sidecar.upstream.usage import count
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import (
    REASON_ENGINE_FAILED,
    REASON_INVALID_REQUEST,
    REASON_UNSUPPORTED,
)
from tokenplane.v1.profile_pb2 import Load, Model

#: The model of an engine that has no model list. Requests reach it with the client's own name.
UNNAMED_MODEL = "default"
_CONTEXT_KEYS = ("max_model_len", "context_length", "max_context_length", "context_window")
_TEMPLATE_KEYS = (
    *("messages", "chat_template", "chat_template_kwargs", "add_generation_prompt"),
    *("continue_final_message", "logprobs", "top_logprobs", "tools", "tool_choice"),
    *("parallel_tool_calls", "max_completion_tokens", "truncate_prompt_tokens"),
    *("reasoning_effort", "documents"),
)
_UNKNOWN_RESPONSE = "resp_tokenplane_probe"
_LOOKED_FOR_IT = re.compile(rf"{_UNKNOWN_RESPONSE}|response(?!s).{{0,40}}not found", re.I)


class Dialect:
    name: ClassVar[str] = "openai"
    #: `owned_by` in the engine's model list, in lower case.
    owner: ClassVar[str] = ""
    #: The values of --kv-transfer that the engine takes, its default first.
    connectors: ClassVar[tuple[str, ...]] = ("shared", "nixl", "bootstrap")
    gauges: ClassVar[Gauges | None] = None
    #: For lack of gauges: whether a stream that has had no output can be taken to be in its queue.
    is_silent_while_queued: ClassVar[bool] = False
    #: The field in which a request's body can name a data-parallel rank.
    rank_field: ClassVar[str] = ""
    #: The kinds of request whose streams can carry token ids.
    gives_token_ids: ClassVar[tuple[str, ...]] = ()
    #: What asking for them adds to a chunk, about the prompt and about the answer. Ids come first.
    prompt_id_fields: ClassVar[tuple[str, ...]] = ("prompt_token_ids",)
    answer_id_fields: ClassVar[tuple[str, ...]] = ("token_ids",)
    #: The field of a chunk's choice in which the engine writes the time of each token.
    timestamp_field: ClassVar[str] = ""
    #: Whether a chunk with `"usage": null` would have it even if no one had asked for usage.
    null_usage: ClassVar[bool] = False
    #: The kinds of stream that end each choice with a usage chunk of its own.
    usage_by_choice: ClassVar[tuple[str, ...]] = ()
    #: The fields that asking for usage moves from each choice's last chunk to the usage chunk.
    moved_to_usage: ClassVar[tuple[str, ...]] = ()
    #: How far into an answer it can take over. The sidecar finds out if it can do so between calls.
    reach: int = NO_REACH
    #: The markups in which this engine's continuations are tested.
    tested_markups: tuple[Markup, ...] = ()
    #: Whether it is known that no parser reads a chat without tools.
    is_unparsed = False
    #: Whether the engine does not name its parsers, so a continuation is checked by its token ids.
    audits_parsers: ClassVar[bool] = False
    #: The field of a chat's delta that has the reasoning.
    reasoning_key: ClassVar[str] = "reasoning_content"
    #: The field in which a choice names the stop string that ended it.
    stop_string_field: ClassVar[str] = ""
    #: The objects in its usage that have `reasoning_tokens`. "" is the usage itself.
    reasoning_count_places: ClassVar[tuple[str, ...]] = ()
    counts_reasoning_markers: ClassVar[bool] = False
    #: Whether `chat_with_ids` suits any continuation, and leaves the engine's parsers at work.
    takes_chat_ids = False
    #: Whether it holds a grammar back for the end of reasoning that has ended in the prompt.
    misses_closed_reasoning: ClassVar[bool] = False
    #: Whether a continuation's stream has the calls of the message that it continues.
    repeats_earlier_calls: ClassVar[bool] = False
    fields: ClassVar[FieldClasses] = OPENAI
    #: Whether `ignore_eos` lets the model write end tokens, of which the text shows nothing.
    writes_past_the_end: ClassVar[bool] = True
    #: Whether the engine turns its tokens into text without regard to the prompt's. Then the
    #: first of them may lose its space, and only their ids can show how the texts join.
    detokenizes_afresh: ClassVar[bool] = False
    #: Whether tokenising takes a generation, which half of a pair cannot run.
    tokenizes_by_generating: ClassVar[bool] = False
    #: Whether a choice that ends without a finish reason was cut short.
    always_finishes: ClassVar[bool] = False
    #: Finish reasons that mean that the engine failed.
    failed_finishes: ClassVar[tuple[str, ...]] = ()
    #: Finish reasons that mean that the engine was told to drop the request.
    aborted_finishes: ClassVar[tuple[str, ...]] = ("abort",)
    #: The fields that limit the answer's length, the strongest first.
    limit_keys: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens")
    #: Whether it refuses an output limit that exceeds what the prompt leaves of the context, and
    #: generates until the context is full when it is given no limit.
    checks_total_tokens: ClassVar[bool] = False
    default_completion_tokens: ClassVar[int | None] = 16
    #: Whether the sidecar must apply truncate_prompt_tokens, which the engine would ignore.
    needs_truncation: ClassVar[bool] = False
    #: Whether a completion's prompt must not stand in a list.
    takes_one_prompt: ClassVar[bool] = False

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.commands = Commands(upstream, self.name)
        self.models: list[Model] = []
        #: Requests at once. 0 if the engine does not say.
        self.capacity = 0
        #: Where a prefill engine meets its partners. 0 if the engine does not say.
        self.bootstrap_port = 0
        #: Its data-parallel ranks. 0 if the engine does not say.
        self.ranks = 0
        #: The tokens in each rank's KV memory. 0 if the engine does not say.
        self.kv_memory_tokens = 0
        #: A value that changes when the engine restarts. Empty if the engine reports none.
        self.instance = ""
        #: What it can continue, by the engine's own name for each model that has been probed.
        self.support: dict[str, Support] = {}
        self._openapi: Object | None = None

    # What the engine is, and how it is doing.

    async def check_health(self) -> None:
        """Raise Failure unless the engine can work."""
        try:
            await self.upstream.get("/health")
        except Failure as failure:
            if failure.reason != REASON_UNSUPPORTED or self.owner:
                raise
            await self.upstream.get("/v1/models")

    async def refresh(self) -> None:
        """Read the models and limits."""
        listed = await self.upstream.find("/v1/models")
        entries = entries_of(listed, "data") if listed else [{"id": UNNAMED_MODEL}]
        try:
            models = {model.name: model for model in map(self.model_of, entries) if model.name}
            await self.complete(list(models.values()))
        except (AttributeError, TypeError) as problem:
            message = f"the engine does not describe itself as {self.name} does: {problem}"
            raise Failure(REASON_ENGINE_FAILED, message) from None
        by_name = {model.name: model for model in models.values()}
        for model in models.values():
            if parent := by_name.get(model.parent):  # A LoRA adapter has its parent's limit.
                model.context_limit = parent.context_limit or model.context_limit
            model.context_limit = self.upstream.settings.context_limit or model.context_limit
        self.models = list(models.values())

    def model_of(self, entry: Object) -> Model:
        limit = next(filter(None, (count(entry.get(key)) for key in _CONTEXT_KEYS)), 0)
        name, parent = str(entry.get("id") or ""), str(entry.get("parent") or "")
        identity = identity_of(entry.get("root"), entry.get("revision"), entry.get("digest"))
        return Model(name=name, context_limit=limit, parent=parent, weights_identity=identity)

    async def complete(self, models: list[Model]) -> None:
        """Fill in what the model list does not say, and the capacity."""

    def context_limit(self, model: str) -> int:
        """`model` is the engine's own name for it."""
        return next((each.context_limit for each in self.models if own_name(each) == model), 0)

    async def load(self) -> Load | None:
        """The engine's own measure of its work. Raises Failure if its metrics are off."""
        if self.gauges is None:
            return None
        route = on_port(self.upstream.settings.upstream_metrics_port, "/metrics")
        return self.read_metrics((await self.upstream.get(route)).decode(errors="replace"))

    def read_metrics(self, metrics: str) -> Load | None:
        return self.gauges.read(metrics) if self.gauges else None

    async def kv_event_sources(self) -> list[Source]:
        """Where each rank publishes the changes of its cache, if it does."""
        return []

    async def stores_responses(self, model: str) -> bool:
        """Whether it keeps responses for a later `previous_response_id`. Raises Failure."""
        return await self.looks_for_a_response({"model": model})

    async def looks_for_a_response(self, body: Object) -> bool:
        """Name one that does not exist. Only an engine that keeps them says that it is missing."""
        asked = {"input": "Hi", "max_output_tokens": 16, "previous_response_id": _UNKNOWN_RESPONSE}
        try:
            await self.upstream.post("/v1/responses", asked | body)
        except Failure as failure:
            if failure.reason not in (REASON_UNSUPPORTED, REASON_INVALID_REQUEST):
                raise
            return bool(_LOOKED_FOR_IT.search(failure.message))
        return False

    # Requests and replies.

    async def adapt(self, request: UpstreamRequest, model: str) -> None:
        """Write the client's body in the engine's terms."""
        if model != UNNAMED_MODEL:
            request.body["model"] = model
        kept = request.body.get("truncate_prompt_tokens")
        if type(kept) is int and kept < 0:
            request.body["truncate_prompt_tokens"] = -1
            kept = self.context_limit(model)
        if self.needs_truncation and request.kind == "completion" and count(kept):
            prompts = prompts_of(request.body)
            ids = [await self.ids_of(model, prompt) for prompt in prompts]
            if all(ids) and max(map(len, ids)) > count(kept):
                cut = [each[-count(kept) :] for each in ids]
                request.body["prompt"] = cut if len(cut) > 1 else cut[0]

    def count_fields(self, request: UpstreamRequest) -> Object:
        """The fields that ask a stream for usage and token ids, where the client has not."""
        body, fields = request.body, dict[str, Any]()
        options = body.get("stream_options") or {}
        if not (options.get("include_usage") or options.get("continuous_usage_stats")):
            fields["stream_options"] = options | {"include_usage": True}
        if request.kind in self.gives_token_ids and not body.get("return_token_ids"):
            fields["return_token_ids"] = True
        return fields

    def needs_one_engine(self, request: UpstreamRequest) -> bool:
        """Whether a hand-off, with its request for each choice, would change the answer."""
        return False

    def is_only_for_ids(self, choice: Object) -> bool:
        """Whether the engine would not have sent a chunk with this choice, if not asked for ids."""
        return False

    def remove_ids(self, chunk: Object, fields: tuple[str, ...]) -> None:
        """Leave a chunk as it would be if the engine had not been asked for these fields."""
        holders = [
            each for choice in chunk.get("choices") or () for each in self.id_holders(choice)
        ]
        for holder in (chunk, *holders):
            for field in fields:
                holder.pop(field, None)

    def id_holders(self, choice: Object) -> list[Object]:
        """The objects in a chunk's choice that may have token ids."""
        return [choice]

    def usage_of(self, reply: Object) -> Object | None:
        """The usage in a reply or chunk. Ollama's zeros are none."""
        usage = reply.get("usage")
        return usage if type(usage) is dict and any(usage.values()) else None

    # Resumption.

    async def known_fields(self, request: UpstreamRequest) -> Object | None:
        """The fields that the engine reads on a request's route, with their defaults, if known."""
        if self._openapi is None:
            try:
                self._openapi = await parse_any_size(await self.upstream.get("/openapi.json"))
            except Failure:
                return None
        return fields_in(self._openapi, request.path)

    def untested_reasoning_parser(self, markup: Markup) -> str:
        """The name of the engine's reasoning parser, if it is not tested with this markup."""
        return ""

    def untested_tool_parser(self, markup: Markup) -> str:
        """The name of the engine's tool parser, if it is not tested with this markup."""
        return ""

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        """Empty if the engine cannot. `special` adds the tokens that begin a prompt."""
        return []

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        return None

    async def chat_ids(self, body: Object) -> list[int]:
        """The ids of a chat's prompt. Empty if the engine cannot say."""
        return []

    async def ids_of(self, model: str, prompt: Any, special: bool = True) -> list[int]:
        if type(prompt) is str:
            return await self.tokenize(model, prompt, special)
        return prompt if type(prompt) is list else []

    def prompt_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """Make `ids` the whole prompt of a request."""
        for key in _TEMPLATE_KEYS if request.kind == "chat" else ["truncate_prompt_tokens"]:
            request.body.pop(key, None)
        request.kind = "completion"
        request.body["prompt"] = ids

    def chat_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """The same, on the chat route."""
        raise NotImplementedError

    def grammar_fields(self, gbnf: str) -> Object:
        """The fields that hold an answer to a grammar."""
        raise NotImplementedError

    def open_message(self, raw: str, reasoning: str, rest: str) -> Object:
        """The fields of an assistant's message that is to go on after `raw`, with those parts."""
        return {"content": raw}

    def continues_last_message(self, body: Object) -> bool:
        """Whether the client's own trailing assistant message is being continued."""
        return bool(body.get("continue_final_message"))

    def as_rendered(self, last: Object) -> Object:
        """A chat's last message as the engine's template gets it, if it is not being continued."""
        return last

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        """Make the engine continue the last message, which ends with `text`, if it can."""
        return False

    async def ask(self, path: str, body: Object) -> Object:
        """The reply of a route that the engine may lack, or know in another form. Else empty."""
        try:
            return parse(await self.upstream.post(path, body))
        except Failure as failure:
            if failure.reason not in (REASON_UNSUPPORTED, REASON_INVALID_REQUEST):
                raise
            return {}

    # An operator's commands.

    async def check_split(self) -> None:
        """The best check of an engine that cannot generate without a partner."""
        await self.check_health()

    async def clear_cache(self) -> None:
        raise self.commands.cannot("clear its cache")

    async def clear_weights(self) -> None:
        raise self.commands.cannot("unload its weights")

    async def update_weights(self, source: str) -> None:
        raise self.commands.cannot("reload its weights")

    async def configure_shards(self, shards: Shards) -> None:
        raise self.commands.cannot("shard its scheduler, as FastDeploy does")

    async def load_adapter(self, name: str, source: str) -> None:
        raise self.commands.cannot("load adapters")

    async def unload_adapter(self, name: str) -> None:
        raise self.commands.cannot("unload adapters")


def own_name(model: Model) -> str:
    return model.local_name or model.name


def identity_of(*parts: object) -> str:
    """Join what an engine reports about its weights, such as a path and a revision."""
    return " ".join(str(part).rstrip("/") for part in parts if part)


def entries_of(reply: Object, key: str) -> list[Object]:
    entries = reply.get(key)
    return [entry for entry in entries if type(entry) is dict] if type(entries) is list else []
