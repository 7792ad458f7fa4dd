"""Ollama's request fields and reply format."""

from data_plane.codec.jsontext import dump, load_field
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest, prompts_of


class OllamaRequests(RequestFormat):
    takes_one_prompt = True

    async def adapt(self, request: UpstreamRequest, model: str) -> None:
        await super().adapt(request, model)
        body = request.body
        if request.kind == "completion" and len(prompts := prompts_of(body)) == 1:
            body["prompt"] = prompts[0]  # A gRPC client's prompt is always in a list.
        if (limit := body.get("max_completion_tokens")) is not None:
            body["max_tokens"] = limit
        if request.kind == "chat" and b'"reasoning_content"' in (
            data := dump(body.get("messages"))
        ):
            body["messages"] = list(map(_with_reasoning, load_field(data, "messages")))


class OllamaReplies(ReplyFormat):
    always_finishes = True


def _with_reasoning(message: object) -> object:
    """Ollama reads an earlier turn's reasoning only from `reasoning`, not `reasoning_content`."""
    if isinstance(message, dict) and message.get("reasoning_content"):
        return {"reasoning": message["reasoning_content"]} | message
    return message
