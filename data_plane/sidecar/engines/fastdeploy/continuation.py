"""Tokenizing on FastDeploy, and how it continues an interrupted answer."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.replies import entries_of
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.profile_pb2 import REACH_TEXT

# The fields that affect a chat's prompt. Older releases read template arguments from `metadata`.
_PROMPT_KEYS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("disable_chat_template", "metadata"),
)


class FastDeployTokenizer(Tokenizer):
    """FastDeploy has no tokenizer routes, so each call generates one token and reads its reply."""

    needs_generation = True

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        choice = await self._one_token("/v1/completions", {"model": model, "prompt": text})
        return list(choice.get("prompt_token_ids") or ())

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        """The engine echoes a prompt of token ids as text, followed by the generated token."""
        body = {"model": model, "prompt": ids, "echo": True}
        choice = await self._one_token("/v1/completions", body)
        text, new = choice.get("text"), choice.get("completion_tokens")
        return text.removesuffix(new) if type(text) is str and type(new) is str else None

    async def chat_ids(self, body: Object) -> list[int]:
        chat = {key: body[key] for key in _PROMPT_KEYS if key in body}
        choice = await self._one_token("/v1/chat/completions", chat)
        return list((choice.get("message") or {}).get("prompt_token_ids") or ())

    async def _one_token(self, path: str, body: Object) -> Object:
        body = body | {"max_tokens": 1, "return_token_ids": True}
        return next(iter(entries_of(await self.upstream.try_post(path, body), "choices")), {})


class FastDeployContinuation(Continuation):
    capability = REACH_TEXT
    detokenizes_without_prompt = True

    def prompt_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """`completion_token_ids` is not used: older releases ignore it and restart the answer."""
        if request.kind == "chat":
            request.body |= {"messages": [], "prompt_token_ids": ids, "disable_chat_template": True}
        else:
            super().prompt_with_ids(request, ids)
