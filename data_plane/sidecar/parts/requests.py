"""Requests: which request fields an engine reads, and how to adapt a client's body to it."""

from typing import Any, ClassVar

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.discovery import UNNAMED_MODEL, Discovery, Part
from data_plane.sidecar.parts.fields import OPENAI_FIELDS, FieldClasses, fields_in
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.replies import parse_any_size
from data_plane.sidecar.upstream.request import UpstreamRequest, prompts_of
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.request_pb2 import Request


class RequestFormat(Part):
    #: How each request field affects the continuation of an interrupted answer.
    fields: ClassVar[FieldClasses] = OPENAI_FIELDS
    #: The body field that selects a data-parallel rank, if there is one.
    rank_field: ClassVar[str] = ""
    #: The kinds of request whose streams can include token ids.
    gives_token_ids: ClassVar[tuple[str, ...]] = ()
    #: The fields that limit the output length, in order of precedence.
    limit_keys: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens")
    #: Whether the engine rejects a request whose prompt plus output limit exceeds the context, and
    #: generates until the context is full when no limit is given.
    checks_total_tokens: ClassVar[bool] = False
    #: The output limit of a completion that sets no `max_tokens`. None means unlimited.
    default_completion_tokens: ClassVar[int | None] = 16
    #: Whether the engine ignores `truncate_prompt_tokens`, so that the sidecar must apply it.
    needs_truncation: ClassVar[bool] = False
    #: Whether the engine rejects a completion prompt that is wrapped in a list.
    takes_one_prompt: ClassVar[bool] = False

    def __init__(self, discovery: Discovery, tokenizer: Tokenizer) -> None:
        super().__init__(discovery)
        self._tokenizer = tokenizer
        self._openapi: Object | None = None

    async def adapt(self, request: UpstreamRequest, model: str) -> None:
        """Rewrite the client's body, in place, into the form that the engine expects."""
        if model != UNNAMED_MODEL:
            request.body["model"] = model
        kept = request.body.get("truncate_prompt_tokens")
        if type(kept) is int and kept < 0:
            request.body["truncate_prompt_tokens"] = -1
            kept = self.discovery.context_limit(model)
        if self.needs_truncation and request.kind == "completion" and uint32_or_zero(kept):
            prompts = prompts_of(request.body)
            ids = [await self._tokenizer.ids_of(model, prompt) for prompt in prompts]
            if all(ids) and max(map(len, ids)) > uint32_or_zero(kept):
                cut = [each[-uint32_or_zero(kept) :] for each in ids]
                request.body["prompt"] = cut if len(cut) > 1 else cut[0]

    def stream_additions(self, request: UpstreamRequest) -> Object:
        """The fields to add to a stream for usage and token ids, unless the client set them."""
        body, fields = request.body, dict[str, Any]()
        options = body.get("stream_options") or {}
        if not (options.get("include_usage") or options.get("continuous_usage_stats")):
            fields["stream_options"] = options | {"include_usage": True}
        if request.kind in self.gives_token_ids and not body.get("return_token_ids"):
            fields["return_token_ids"] = True
        return fields

    def applies_cache_salt(self, request: Request) -> bool:
        """Whether the engine is known to partition its prefix cache by this request's salt."""
        return False

    async def known_fields(self, request: UpstreamRequest) -> Object | None:
        """The fields that the engine reads on this route, with defaults. None if unknown."""
        if self._openapi is None:
            try:
                self._openapi = await parse_any_size(await self.upstream.get("/openapi.json"))
            except Failure:
                return None
        return fields_in(self._openapi, request.path)
