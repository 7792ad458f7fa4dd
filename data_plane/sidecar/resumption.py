"""Turning a call into one that continues a choice which another engine began."""

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.call import Call, prompts_of
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.seam import Seam
from data_plane.transport.failure import Failure
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.request_pb2 import Progress

# With any of these, the engine has state that a longer prompt does not bring back.
_STATEFUL_KEYS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
    *("structural_tag", "regex", "ebnf", "grammar", "json_schema"),
    *("use_beam_search", "echo", "suffix", "prompt_embeds"),
)
# Only the chat route understands these, so they keep a chat from going on as a completion.
_NEEDS_CHAT_KEYS = ("tools", "functions", "logprobs", "documents", "reasoning_effort")


def cannot_resume(why: str) -> Failure:
    return Failure(REASON_CANNOT_RESUME, f"the answer was cut off and cannot be continued: {why}")


async def resume(dialect: Dialect, attempt: Attempt, call: Call, progress: Progress) -> None:
    """Rewrite `call`. If nothing is left to generate, its seam has the finish reason."""
    body, sampling = call.body, attempt.sampling
    if not progress.finish_reason and (key := _stateful_key(dialect, body)):
        raise cannot_resume(f"the engine's state for {key} is lost")
    needs_ids = dialect.spells_afresh and progress.text and not progress.finish_reason
    if needs_ids and not (progress.token_ids and _runs_as_completion(call)):
        raise cannot_resume("the engine goes on only from token ids, without tools or images")
    prompt = await _prompt_ids(dialect, attempt, call)
    seam = call.seam = await _seam_of(dialect, attempt, call, progress, prompt)
    if needs_ids and not seam.exact:
        raise cannot_resume("the token ids cannot be shown to end where the text does")

    context, limit = dialect.context_limit(attempt.model), _limit_of(dialect, call)
    room = context - seam.context_tokens if context and prompt else None
    left = room if limit is None else limit - seam.tokens
    if progress.finish_reason or (left is not None and left <= 0):
        seam.finish = progress.finish_reason or "length"
        return

    if seam.exact:
        dialect.prompt_with_ids(call, [*prompt, *progress.token_ids])
    elif progress.text:
        await _prompt_with_text(dialect, attempt, call, progress.text)
    if limit is not None or seam.exact:
        keys = [key for key in dialect.limit_keys if body.get(key) is not None]
        body |= dict.fromkeys(keys or ["max_tokens"], left)
    if sampling.min_tokens:
        body["min_tokens"] = max(sampling.min_tokens - seam.tokens, 0)
    if not seam.exact and sampling.truncate_prompt_tokens > 0:
        kept = sampling.truncate_prompt_tokens + seam.tokens
        body["truncate_prompt_tokens"] = min(kept, context or kept)


async def respell(dialect: Dialect, model: str, seam: Seam, choice: Object, ids: list[int]) -> None:
    """Check the first text of an engine that spells afresh against all of the answer's ids."""
    assert seam.unchecked is not None
    holder, key = text_place(choice)
    if holder.get("reasoning_content") or holder.get("tool_calls"):
        raise cannot_resume("the engine's parser does not take the rest for the answer's text")
    seam.unchecked += ids
    if not (text := holder.get(key)):
        return
    rest = await _spelled_after(dialect, model, seam.unchecked, seam.delivered + seam.held) or ""
    seam.unchecked = None
    if rest.startswith(f" {text}"):
        holder[key] = f" {text}"
    elif not rest.startswith(text):
        raise cannot_resume("the engine's text does not follow on from the client's")


def text_place(choice: Object) -> tuple[Object, str]:
    """The object and key under which a chunk's choice has its text."""
    return (choice["delta"], "content") if "delta" in choice else (choice, "text")


async def _prompt_ids(dialect: Dialect, attempt: Attempt, call: Call) -> list[int]:
    """The prompt as the first engine saw it. Empty if this engine cannot say."""
    if call.kind == "chat":
        ids = await dialect.chat_ids(call.body)
    else:
        special = call.body.get("add_special_tokens") is not False
        ids = await dialect.ids_of(attempt.model, prompts_of(call.body)[0], special)
    kept = attempt.sampling.truncate_prompt_tokens
    return ids[-(kept if kept >= 0 else dialect.context_limit(attempt.model)) :]


async def _seam_of(
    dialect: Dialect, attempt: Attempt, call: Call, progress: Progress, prompt: list[int]
) -> Seam:
    held = None
    # Ids without any text may be a parser's markup, such as the start of reasoning.
    if prompt and progress.text and progress.token_ids and _runs_as_completion(call):
        held = await _held_text(dialect, attempt, progress)
    keep_stop = bool(call.body.get("include_stop_str_in_output") or call.body.get("no_stop_trim"))
    seam = Seam(progress.text, held or "", attempt.sampling.stop, keep_stop)
    seam.exact = held is not None
    if seam.exact and dialect.spells_afresh:
        seam.unchecked = list(progress.token_ids)
    if seam.exact or (progress.finish_reason and progress.token_ids):
        seam.tokens = len(progress.token_ids)
    elif progress.text:
        seam.tokens = len(await dialect.tokenize(attempt.model, progress.text)) or progress.deltas
    seam.context_tokens = len(prompt) + seam.tokens
    return seam


def _limit_of(dialect: Dialect, call: Call) -> int | None:
    for key in dialect.limit_keys:
        if type(limit := call.body.get(key)) is int:
            return limit if limit >= 0 else None  # -1 is llama.cpp's way to say that there is none.
    by_default = call.kind == "completion" and "max_tokens" not in call.body
    return dialect.default_completion_tokens if by_default else None


def _stateful_key(dialect: Dialect, body: Object) -> str:
    answer_format = body.get("response_format") or {}
    if type(answer_format) is not dict or answer_format.get("type", "text") != "text":
        return "response_format"
    for key in ("tool_choice", "function_call"):
        if body.get(key) not in (None, "auto", "none"):
            return key
    return next((key for key in (*_STATEFUL_KEYS, *dialect.stateful_keys) if body.get(key)), "")


def _runs_as_completion(call: Call) -> bool:
    """Whether the prompt's ids say all that the engine needs. Those of an image do not."""
    if call.kind != "chat":
        return True
    contents = [message.get("content") for message in call.body.get("messages") or ()]
    parts = [part for content in contents if type(content) is list for part in content]
    if any(type(part) is not dict or part.get("type") != "text" for part in parts):
        return False
    return not any(call.body.get(key) for key in _NEEDS_CHAT_KEYS)


async def _held_text(dialect: Dialect, attempt: Attempt, progress: Progress) -> str | None:
    """The text of the ids that the client lacks, since it might have begun a stop string.

    None if the ids do not spell the client's text, or end inside a character.
    """
    held = await _spelled_after(dialect, attempt.model, list(progress.token_ids), progress.text)
    longest_stop = max(map(len, attempt.sampling.stop), default=0)
    return held if held is not None and len(held) <= longest_stop else None


async def _spelled_after(dialect: Dialect, model: str, ids: list[int], start: str) -> str | None:
    """What `ids` spell after `start`, if they begin with it and end with a whole character."""
    text = await dialect.detokenize(model, ids)
    if text is None or text.endswith("\ufffd"):
        return None
    # Some tokenizers drop the first token's space when it has nothing before it.
    spellings = (each for each in (text, f" {text}") if each.startswith(start))
    return next((each[len(start) :] for each in spellings), None)


async def _prompt_with_text(dialect: Dialect, attempt: Attempt, call: Call, text: str) -> None:
    body = call.body
    if call.kind == "chat":
        *earlier, last = body["messages"]
        if last.get("role") == "assistant" and dialect.continues_last_message(body):
            content = last.get("content") or ""
            part = {"type": "text", "text": text}
            longer = [*content, part] if type(content) is list else f"{content}{text}"
            body["messages"] = [*earlier, last | {"content": longer}]
        else:
            body["messages"] = [*earlier, last, {"role": "assistant", "content": text}]
        if not await dialect.leave_last_message_open(body, text):
            raise cannot_resume("the engine does not continue an assistant's message")
    elif type(prompt := prompts_of(body)[0]) is str:
        body["prompt"] = prompt + text
    elif type(prompt) is list and (ids := await dialect.tokenize(attempt.model, text)):
        body["prompt"] = prompt + ids
    else:
        raise cannot_resume("the prompt is token ids, and the engine has no tokenise route")
