"""llama.cpp's llama-server."""

from itertools import pairwise
from urllib.parse import quote

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.dialects.openai import Dialect, entries_of, identity_of
from data_plane.sidecar.fields.engines import LLAMACPP
from data_plane.sidecar.parts.gauges import Gauges, total_of
from data_plane.sidecar.parts.markups import QWEN3
from data_plane.sidecar.upstream import usage
from data_plane.sidecar.upstream.client import Upstream
from data_plane.sidecar.upstream.replies import parse
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST, REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import REACH_REASONING, Load, Model

_GAUGES = Gauges("llamacpp:requests_processing", "llamacpp:requests_deferred")
_WEIGHTS_FLAGS = (
    *("-m", "--model", "-mu", "--model-url", "-hf", "--hf-repo", "-hff", "--hf-file"),
    *("--lora", "--lora-scaled"),
)


class LlamaCpp(Dialect):
    """In router mode the server loads models on demand, each with slots and metrics of its own."""

    name = owner = "llamacpp"
    connectors = ("slots",)
    gauges = _GAUGES
    reach = REACH_REASONING
    tested_markups = (QWEN3,)
    always_finishes = needs_truncation = repeats_earlier_calls = True
    fields = LLAMACPP
    writes_past_the_end = False
    limit_keys = ("n_predict", *Dialect.limit_keys)
    default_completion_tokens = None

    def __init__(self, upstream: Upstream) -> None:
        super().__init__(upstream)
        self._router_mode = False
        #: What /props says of each model that is loaded.
        self._props: dict[str, Object] = {}
        #: The adapters that the server applies to every request. None until they have been read.
        self._adapters: str | None = None

    def model_of(self, entry: Object) -> Model:
        model = super().model_of(entry)
        model.hidden_aliases.extend(set(map(str, entry.get("aliases") or ())) - {model.name})
        model.hidden_aliases.sort()
        status = entry.get("status")
        self._router_mode = type(status) is dict
        model.cold = type(status) is dict and status.get("value") != "loaded"
        if type(status) is dict:
            # Unlike /props, the command line is known before the model is loaded.
            args = pairwise(status.get("args") or ())
            files = [value for flag, value in args if flag in _WEIGHTS_FLAGS]
            model.weights_identity = identity_of(*files or [entry.get("path")])
        elif size := (entry.get("meta") or {}).get("size"):
            model.weights_identity = f"({size} bytes)"
        return model

    async def complete(self, models: list[Model]) -> None:
        loaded = {}
        for model in models:
            if props := {} if model.cold else await self._props_of(model.name):
                loaded[model.name] = props
            model.cold |= bool(props.get("is_sleeping"))
            if not self._router_mode:
                if self._adapters is None and not model.cold:
                    self._adapters = await self._applied_adapters()
                model.weights_identity = identity_of(
                    props.get("model_path"), model.weights_identity, self._adapters
                )
            # A limit shows only while its model is loaded.
            limit = (props.get("default_generation_settings") or {}).get("n_ctx")
            model.context_limit = usage.count(limit) or self.context_limit(model.name)
        self._props = loaded
        self.capacity = sum(usage.count(props.get("total_slots")) for props in loaded.values())
        # With --kv-unified the slots share one context's worth, which /props does not show.
        slot_tokens = 0 if self._router_mode or not models else models[0].context_limit
        self.kv_memory_tokens = usage.count(self.capacity * slot_tokens)

    async def load(self) -> Load | None:
        # Reading the metrics is a task, and any task wakes the server.
        awake = [name for name, props in self._props.items() if not props.get("is_sleeping")]
        if not awake:
            return Load(running=0, waiting=0)
        if not self._router_mode:
            return await super().load()
        metrics = [await self.upstream.get(self._route("/metrics", name)) for name in awake]
        load = total_of([_GAUGES.read(text.decode(errors="replace")) for text in metrics])
        load.ClearField("ranks")
        return load

    async def stores_responses(self, model: str) -> bool:
        return False

    async def known_fields(self, request: UpstreamRequest) -> Object | None:
        """The server has no schema, but lists its sampling parameters."""
        props = self._props.get(request.body.get("model", "")) or {}
        params = (props.get("default_generation_settings") or {}).get("params")
        return params if type(params) is dict else None

    def count_fields(self, request: UpstreamRequest) -> Object:
        """`timings` has the counts. Asking would move it to a chunk that the client never sees."""
        return {}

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

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        return (await self.ask("/detokenize", {"model": model, "tokens": ids})).get("content")

    def grammar_fields(self, gbnf: str) -> Object:
        return {"grammar": gbnf}

    def open_message(self, raw: str, reasoning: str, rest: str) -> Object:
        """The server writes the markers itself, with the blanks around them."""
        if not reasoning:
            return {"content": raw}
        return {"reasoning_content": reasoning.rstrip() if rest else reasoning, "content": rest}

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
        if not (self.capacity or self._router_mode):
            await super().clear_cache()
        for model, props in self._props.items():
            for slot in range(usage.count(props.get("total_slots"))):
                route = f"/slots/{slot}?action=erase"
                await self.commands.post(route, {"model": model}, needs="--slot-save-path")

    async def _applied_adapters(self) -> str:
        """Read only once, because this route is a task and so keeps the server awake."""
        try:
            listed = parse(b'{"adapters":%b}' % await self.upstream.get("/lora-adapters"))
        except Failure as failure:
            if failure.reason != REASON_UNSUPPORTED:
                raise
            return ""
        applied = [each for each in entries_of(listed, "adapters") if each.get("scale")]
        return identity_of(*(f"{each.get('path')}:{each['scale']}" for each in applied))

    async def _props_of(self, model: str) -> Object:
        try:
            return await self.upstream.find(self._route("/props", model))
        except Failure as failure:
            if self._router_mode and failure.reason == REASON_INVALID_REQUEST:
                return {}  # The model was unloaded a moment ago.
            raise

    def _route(self, path: str, model: str) -> str:
        return f"{path}?model={quote(model, safe='')}&autoload=false" if self._router_mode else path
