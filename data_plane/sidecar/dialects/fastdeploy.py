"""FastDeploy."""

from collections.abc import Mapping
from typing import ClassVar

from yarl import URL

from data_plane.codec.jsontext import Object
from data_plane.sidecar.call import Call
from data_plane.sidecar.dialects.openai import Dialect, entries_of
from data_plane.transport.failure import Failure
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED

_CONTROLLER = "--controller-port on the engine and --upstream-controller-port here"
# What shapes a chat's prompt. Older engines read the template's arguments from `metadata`.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("disable_chat_template", "metadata"),
)


class FastDeploy(Dialect):
    name = owner = "fastdeploy"
    hand_offs = ("flat", "nested", "shared")
    gauges: ClassVar[Mapping[str, str]] = {
        "running": "fastdeploy:num_requests_running",
        "waiting": "fastdeploy:num_requests_waiting",
        "kv_usage": "fastdeploy:gpu_cache_usage_perc",
    }
    gives_token_ids = ("chat", "completion")
    # The ids, then their text under its present name and its older one.
    prompt_id_fields = ("prompt_token_ids", "prompt_tokens", "text_after_process")
    answer_id_fields = ("completion_token_ids", "completion_tokens", "raw_prediction")
    resumes = always_finishes = spells_afresh = tokenizes_by_generating = True
    stateful_keys = (
        *("reasoning_max_tokens", "response_max_tokens", "logits_processors_args"),
        *("prompt_token_ids", "completion_token_ids"),
        "truncate_prompt_tokens",  # It is ignored here, but the first engine may have obeyed it.
    )
    failed_finishes = ("pd_reschedule",)
    default_completion_tokens = None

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

    def prompt_with_ids(self, call: Call, ids: list[int]) -> None:
        """Not as `completion_token_ids`, which older engines ignore, and so would start again."""
        if call.kind == "chat":
            call.body |= {"messages": [], "prompt_token_ids": ids, "disable_chat_template": True}
        else:
            super().prompt_with_ids(call, ids)

    async def clear_cache(self) -> None:
        await self.command(self._controller("/controller/reset_scheduler"), needs=_CONTROLLER)

    async def clear_weights(self) -> None:
        await self._move_weights("/clear_load_weight")

    async def update_weights(self, source: str) -> None:
        if source:
            raise self.cannot("load weights from another place than the one it started with")
        await self.clear_weights()  # An update does nothing while weights are loaded.
        try:
            await self._move_weights("/update_model_weight")
        except Failure as failure:
            raise Failure(REASON_ENGINE_FAILED, failure.message) from None

    async def configure_shards(self, shards: Shards) -> None:
        body: Object = {"reallocate_shard": shards.reallocate_shard}
        if shards.HasField("load_shards_num"):
            body["load_shards_num"] = shards.load_shards_num
        # Success comes as a 200 in the shape of an error, so only the status counts.
        await self.command(self._controller("/controller/scheduler"), body, needs=_CONTROLLER)

    async def _one_token(self, path: str, body: Object) -> Object:
        """The choice of the shortest answer, which stands in for routes that the engine lacks."""
        reply = await self.ask(path, body | {"max_tokens": 1, "return_token_ids": True})
        return next(iter(entries_of(reply, "choices")), {})

    async def _move_weights(self, path: str) -> None:
        try:
            async with self.upstream.request("GET", path) as reply:
                await self.upstream.read(reply)
        except Failure as failure:
            # The engine answers 404 both when the route is off and when it runs out of time.
            if failure.reason == REASON_UNSUPPORTED and "timeout" not in failure.message.lower():
                raise self.cannot(f"serve {path} without --dynamic-load-weight") from None
            raise Failure(REASON_ENGINE_FAILED, f"{path} failed: {failure.message}") from None

    def _controller(self, path: str) -> str | URL:
        return self.upstream.on_port(self.upstream.settings.upstream_controller_port, path)
