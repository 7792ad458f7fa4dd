"""Continuing a choice from its text, when its token ids are unknown or cannot be used."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.request import UpstreamRequest, prompts_of
from data_plane.sidecar.upstream.splice import cannot_resume


async def prompt_ids(tokenizer: Tokenizer, model: str, request: UpstreamRequest) -> list[int]:
    """A request's prompt as this engine tokenizes it, before truncation. Empty if unknown."""
    if request.kind == "chat":
        return await tokenizer.chat_ids(request.body)
    special = request.body.get("add_special_tokens") is not False
    return await tokenizer.ids_of(model, prompts_of(request.body)[0], special)


async def text_after(tokenizer: Tokenizer, model: str, ids: list[int], start: str) -> str | None:
    """The text of `ids` that follows `start`, or None if the engine cannot detokenize.

    Raises Failure if their text does not begin with `start`.
    """
    if (text := await tokenizer.detokenize(model, ids)) is None:
        return None
    # Some tokenizers drop the leading space of the first token.
    for candidate in (text, f" {text}"):
        if candidate.startswith(start):
            return candidate[len(start) :]
    raise cannot_resume("the answer's token ids do not match the text that the client has")


async def append_text(
    dialect: Dialect,
    model: str,
    request: UpstreamRequest,
    text: str,
    prompt: list[int],
    fields: Object | None = None,
) -> list[int]:
    """Append `text` to the request's prompt, whose token ids were `prompt`.

    For a chat, `fields` replaces the default assistant message, which has `text` as its content.

    Returns the new prompt's ids, or an empty list if they are unknown. Raises Failure if the
    original prompt is no longer a prefix, since the engine would then continue a different answer.
    That happens if the chat template renders earlier messages differently once another follows, or
    if the tokenizer merges the end of the prompt with the start of the text.
    """
    body = request.body
    if request.kind == "chat":
        await _append_to_chat(dialect.continuation, body, text, fields or {"content": text})
    elif type(own := prompts_of(body)[0]) is str:
        body["prompt"] = own + text
    elif type(own) is list and (ids := await dialect.tokenizer.tokenize(model, text)):
        body["prompt"] = own + ids
    else:
        raise cannot_resume("the prompt is token ids, and the engine has no tokenize route")
    if not prompt:
        return []
    longer = await prompt_ids(dialect.tokenizer, model, request)
    if longer[: len(prompt)] != prompt:
        raise cannot_resume("appending the answer's text changes the prompt's tokens")
    if await text_after(dialect.tokenizer, model, longer[len(prompt) :], text):
        raise cannot_resume("the engine adds tokens after the answer's text")
    return longer


async def _append_to_chat(
    continuation: Continuation, body: Object, text: str, fields: Object
) -> None:
    *earlier, last = body["messages"]
    if last.get("role") == "assistant" and continuation.continues_last_message(body):
        content = last.get("content") or ""
        part = {"type": "text", "text": text}
        longer = [*content, part] if type(content) is list else f"{content}{text}"
        body["messages"] = [*earlier, last | {"content": longer}]
    else:
        answer = {"role": "assistant"} | fields
        body["messages"] = [*earlier, continuation.as_rendered(last), answer]
    if not await continuation.leave_last_message_open(body, text):
        raise cannot_resume("the engine does not continue an assistant's message")
