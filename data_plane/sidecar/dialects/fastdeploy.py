"""FastDeploy."""

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.dialects.commands import weights_touched
from data_plane.sidecar.dialects.openai import Dialect, entries_of
from data_plane.sidecar.fields.engines import FASTDEPLOY
from data_plane.sidecar.parts.gauges import Gauges
from data_plane.sidecar.upstream.client import Dormant, Route, on_port
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_ENGINE_FAILED, REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import REACH_TEXT

_CONTROLLER = "--controller-port on the engine and --upstream-controller-port here"
# The status with which the engine refuses to clear weights while it loads them, and the reverse.
_OPPOSITE_UNDER_WAY = 403
# What shapes a chat's prompt. Older engines read the template's arguments from `metadata`.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("disable_chat_template", "metadata"),
)


class FastDeploy(Dialect):
    name = owner = "fastdeploy"
    connectors = ("flat", "nested", "shared")
    gauges = Gauges(
        "fastdeploy:num_requests_running",
        "fastdeploy:num_requests_waiting",
        "fastdeploy:gpu_cache_usage_perc",
    )
    timestamp_field = "arrival_time"
    usage_by_choice = ("completion",)
    gives_token_ids = ("chat", "completion")
    # The ids, then their text under its present name and its older one.
    prompt_id_fields = ("prompt_token_ids", "prompt_tokens", "text_after_process")
    answer_id_fields = ("completion_token_ids", "completion_tokens", "raw_prediction")
    reach = REACH_TEXT
    always_finishes = detokenizes_afresh = tokenizes_by_generating = True
    fields = FASTDEPLOY
    failed_finishes = ("pd_reschedule", "recover_stop")
    limit_keys = ("max_tokens", "max_completion_tokens")
    default_completion_tokens = None
    _weights_out = False

    async def check_health(self) -> None:
        """Without weights /health answers 304, and 404 once the worker has been quiet for 30 s."""
        try:
            await super().check_health()
        except Failure as failure:
            self._weights_out |= failure.reason == REASON_BUSY and failure.http is None
            if self._weights_out and failure.reason in (REASON_BUSY, REASON_UNSUPPORTED):
                raise Dormant("the engine's weights are out") from None
            raise
        self._weights_out = False

    async def stores_responses(self, model: str) -> bool:
        return False

    def is_only_for_ids(self, choice: Object) -> bool:
        holder = self.id_holders(choice)[0]
        keys = ("role", "content", "text", "reasoning_content", "tool_calls", "multimodal_content")
        return bool(holder.get("completion_token_ids")) and not (
            choice.get("finish_reason") or choice.get("logprobs") or any(map(holder.get, keys))
        )

    def id_holders(self, choice: Object) -> list[Object]:
        delta = choice.get("delta")
        return (
            [delta, *entries_of(delta, "multimodal_content")] if type(delta) is dict else [choice]
        )

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        choice = await self._one_token("/v1/completions", {"model": model, "prompt": text})
        return list(choice.get("prompt_token_ids") or ())

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        """A prompt of ids is echoed as text, with the one new token after it."""
        body = {"model": model, "prompt": ids, "echo": True}
        choice = await self._one_token("/v1/completions", body)
        text, new = choice.get("text"), choice.get("completion_tokens")
        return text.removesuffix(new) if type(text) is str and type(new) is str else None

    async def chat_ids(self, body: Object) -> list[int]:
        asked = {key: body[key] for key in _PROMPT_KEYS if key in body}
        choice = await self._one_token("/v1/chat/completions", asked)
        return list((choice.get("message") or {}).get("prompt_token_ids") or ())

    def prompt_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """Not as `completion_token_ids`, which older engines ignore, and so would start again."""
        if request.kind == "chat":
            request.body |= {"messages": [], "prompt_token_ids": ids, "disable_chat_template": True}
        else:
            super().prompt_with_ids(request, ids)

    async def clear_cache(self) -> None:
        """The engine's reset is passed on, though it leaves the cache alone."""
        await self.commands.post(self._controller("/controller/reset_scheduler"), needs=_CONTROLLER)
        raise self.commands.cannot("clear its cache without a reload; only its queues were reset")

    async def clear_weights(self) -> None:
        await self._move_weights("/clear_load_weight")
        self._weights_out = True

    async def update_weights(self, source: str) -> None:
        if source:
            raise self.commands.cannot("load weights from another place than it started with")
        await self.clear_weights()  # An update does nothing while weights are loaded.
        with weights_touched():
            await self._move_weights("/update_model_weight")

    async def configure_shards(self, shards: Shards) -> None:
        body: Object = {"reallocate_shard": shards.reallocate_shard}
        if shards.HasField("load_shards_num"):
            body["load_shards_num"] = shards.load_shards_num
        # Success comes as a 200 in the shape of an error, so only the status counts.
        await self.commands.post(self._controller("/controller/scheduler"), body, needs=_CONTROLLER)

    async def _one_token(self, path: str, body: Object) -> Object:
        """The choice of the shortest answer, which stands in for routes that the engine lacks."""
        reply = await self.ask(path, body | {"max_tokens": 1, "return_token_ids": True})
        return next(iter(entries_of(reply, "choices")), {})

    async def _move_weights(self, path: str) -> None:
        try:
            async with self.upstream.request(
                "GET", path, None, self.upstream.admin_headers
            ) as reply:
                await self.upstream.read(reply)
        except Failure as failure:
            if failure.http is not None and failure.http.status == _OPPOSITE_UNDER_WAY:
                raise Failure(REASON_ENGINE_FAILED, f"{path} failed: {failure.message}") from None
            # The engine answers 404 both when the route is off and when it runs out of time.
            needs = "" if "timeout" in failure.message.lower() else "--dynamic-load-weight"
            raise self.commands.verdict(path, failure, needs) from None

    def _controller(self, path: str) -> Route:
        return on_port(self.upstream.settings.upstream_controller_port, path)
