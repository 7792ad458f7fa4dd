"""Continuing an answer of gpt-oss, which is a series of messages in the Harmony format.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>TEXT

The engines' Harmony parsers can start only at a message's header. So a continuation has two steps,
and the sidecar never has to parse the model's new output:

1. The completion route finishes the message that was cut off. It stops at <|end|>, so all of its
   text belongs to that message's channel.
2. If the model ended that message but not the answer, the chat route gets all ids up to the next
   header. The engine's own parser reads the rest, tool calls included.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.contract.calls import read_calls
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.markups import HARMONY
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.resume.audit import Audit
from data_plane.sidecar.resume.constraint import Constraint, take_constraint
from data_plane.sidecar.resume.hint import Hint, digest_of
from data_plane.sidecar.resume.support import offers_tools
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format, is_forced
from data_plane.sidecar.upstream.splice import Splice, cannot_resume
from tokenplane.v1.request_pb2 import Progress

_MESSAGE, _END, _START = "<|message|>", "<|end|>", "<|start|>assistant"
_ANALYSIS, _FINAL = f"<|channel|>analysis{_MESSAGE}", f"<|channel|>final{_MESSAGE}"
_FINAL_JSON = f"<|channel|>final <|constrain|>json{_MESSAGE}"
_BODY = re.compile(r"<\|message\|>(.+?)(?:<\|end\|>|$)", re.DOTALL)


class _Position(NamedTuple):
    """The answer so far. It ends in the body of a message, or just after a message."""

    ids: list[int]
    is_exact: bool
    in_reasoning: bool
    #: Whether the last message has ended, and the part of the next header that `ids` already has.
    has_ended: bool = False
    header: str = ""


def must_hold_preamble(dialect: Dialect, model: str, request: UpstreamRequest) -> bool:
    """Whether a stream's first text must wait until it is known to be the final message.

    Before a tool call, the model may write a preamble, which reaches the client as text too. An
    engine that shows no token ids sends a preamble at once, and the final message token by token.
    """
    support = dialect.continuation.support.get(model)
    is_harmony = support is not None and support.markup is HARMONY and request.kind == "chat"
    shows_ids = "chat" in dialect.requests.gives_token_ids
    return is_harmony and not shows_ids and request.choices == 1 and offers_tools(request.body)


async def resume_harmony(
    dialect: Dialect,
    model: str,
    request: UpstreamRequest,
    progress: Progress,
    prompt: list[int],
    splice: Splice,
) -> list[int]:
    """Rewrite `request` and fill in `splice`. Returns the ids of the new prompt."""
    position = await _position_of(dialect.tokenizer, model, request, progress)
    splice.exact, longer = position.is_exact, [*prompt, *position.ids]
    if progress.reasoning:
        counted = f"{_ANALYSIS}{_END}" if dialect.replies.counts_reasoning_markers else ""
        splice.reasoning_tokens = len(
            await dialect.tokenizer.tokenize(model, progress.reasoning + counted)
        )
        splice.reasoning_count_places = dialect.replies.reasoning_count_places
    if progress.finish_reason:
        return longer

    body = request.body
    for field in ("logprobs", "ignore_eos", "truncate_prompt_tokens"):
        if body.get(field):
            raise cannot_resume(f"with {field}, an answer of gpt-oss cannot be continued")
    if is_forced(body) and (has_format(body) or dialect.continuation.misses_closed_reasoning):
        raise cannot_resume("the engine's state for tool_choice is lost")
    if position.has_ended:
        return await _start_next_message(dialect, model, request, longer, position.header)

    original, constraint = replace(request, body=dict(body)), None
    if has_format(body) and not position.in_reasoning:
        constraint = await take_constraint(body, progress.text)
        if not constraint.grammar:
            splice.finish = "stop"
            return longer
        body |= dialect.continuation.grammar_fields(constraint.grammar)
    body.pop("response_format", None)
    [end_id] = await dialect.tokenizer.tokenize(model, _END)
    body["stop_token_ids"] = [*(body.get("stop_token_ids") or ()), end_id]
    dialect.continuation.prompt_with_ids(request, longer)
    message = _OpenMessage(dialect, request, original, longer, end_id, position, constraint)
    splice.follower, request.follow_up = message, message.follow_up
    return longer


async def _position_of(
    tokenizer: Tokenizer, model: str, request: UpstreamRequest, progress: Progress
) -> _Position:
    """Raises Failure if the position cannot be known."""
    if not (ids := list(progress.token_ids)):
        raw = _rebuilt(request, progress)
        return _Position(await tokenizer.tokenize(model, raw), False, not progress.text)
    if progress.finish_reason:
        return _Position(ids, True, False)
    exact = await tokenizer.detokenize(model, ids) or ""
    # Drop an incomplete UTF-8 character, and any header text past where the engine's parser starts.
    raw = exact.rstrip("\ufffd")
    earlier, ended, after = raw.rpartition(_END)
    has_ended = bool(ended) and not after.partition(_MESSAGE)[2]
    if has_ended and not _START.startswith(after):
        raw, after = earlier + ended, ""
    header, _, body = (earlier if has_ended else raw).rpartition(_END)[2].partition(_MESSAGE)
    in_reasoning = "analysis" in header
    delivered = progress.reasoning if in_reasoning else progress.text
    is_hidden = in_reasoning and request.hides_reasoning
    if HARMONY.call in header or not (body and (is_hidden or delivered.endswith(body))):
        raise cannot_resume("the answer's token ids do not end where the client's text does")
    if progress.text and not progress.text.startswith(tuple(_BODY.findall(raw))):
        raise cannot_resume("the engine does not parse the Harmony format")
    ids = ids if raw == exact else await tokenizer.tokenize(model, raw)
    return _Position(ids, raw == exact, in_reasoning, has_ended, after if has_ended else "")


def _rebuilt(request: UpstreamRequest, progress: Progress) -> str:
    """The raw Harmony answer, rebuilt from the reasoning, text and calls that the client has."""
    reasoning, text = progress.reasoning, progress.text
    if request.hides_reasoning or "<|channel|>" in text:
        raise cannot_resume("without token ids, the answer's messages are indistinguishable")
    holds_preamble = Hint.parse(progress.resume_hint).holds_preamble and request.holds_preamble
    if text and offers_tools(request.body) and not (holds_preamble or progress.finish_reason):
        raise cannot_resume("without token ids, the text may be the preamble of a tool call")
    messages = [_ANALYSIS + reasoning] if reasoning else []
    messages += [(_FINAL_JSON if has_format(request.body) else _FINAL) + text] if text else []
    messages += (
        f"<|channel|>commentary {HARMONY.call}{x.name} <|constrain|>json{_MESSAGE}{x.arguments}"
        for x in read_calls(progress.tool_calls_json)
    )
    return f"{_END}{_START}".join(messages)


async def _start_next_message(
    dialect: Dialect, model: str, request: UpstreamRequest, ids: list[int], header: str
) -> list[int]:
    """`ids` end with <|end|> and then `header`. Returns the ids of the new prompt."""
    splice, rest = request.splice, _next_header(request.body).removeprefix(header)
    assert splice is not None
    splice.inserted_ids = await dialect.tokenizer.tokenize(model, rest) if rest else []
    longer = [*ids, *splice.inserted_ids]
    # On the chat route, SGLang's grammar would wait for the end of reasoning that has ended.
    if has_format(request.body):
        dialect.continuation.prompt_with_ids(request, longer)
        return longer
    dialect.continuation.chat_with_ids(request, longer)
    # vLLM counts a call's tokens as reasoning. SGLang would count every token.
    splice.is_in_reasoning = not dialect.replies.counts_reasoning_markers
    return longer


def _next_header(body: Object) -> str:
    return _START + (_FINAL_JSON if has_format(body) else "")


class _OpenMessage:
    """Forwards the rest of the interrupted message, and prepares the request for the next."""

    def __init__(
        self,
        dialect: Dialect,
        request: UpstreamRequest,
        original: UpstreamRequest,
        prompt: list[int],
        end_id: int,
        position: _Position,
        constraint: Constraint | None,
    ) -> None:
        self._dialect, self._request, self._original = dialect, request, original
        self._model, self._prompt = request.body.get("model", ""), prompt
        self._end_id, self._constraint = end_id, constraint
        self._in_reasoning = position.in_reasoning
        self._texts: list[str] = []
        self._ids: list[int] = []
        self._has_ended = False
        request.holds_preamble = False

    def watches(self, is_text: bool) -> bool:
        return True

    async def follow(self, choice: Object, ids: list[int]) -> None:
        dialect, splice = self._dialect, self._request.splice
        assert splice is not None
        text, finish = choice.pop("text", None) or "", choice.get("finish_reason")
        choice["delta"] = {dialect.replies.reasoning_key if self._in_reasoning else "content": text}
        self._texts.append(text)
        self._ids += ids
        stop = choice.get(dialect.replies.stop_string_field)
        if self._constraint:
            self._constraint.check(text, finish == "stop" and type(stop) is not str)
        if not finish:
            return
        self._has_ended = stop == self._end_id and self._constraint is None
        if not self._ids:
            ending = _END if self._has_ended else ""
            self._ids = await dialect.tokenizer.tokenize(self._model, "".join(self._texts) + ending)
        if self._in_reasoning:
            splice.reasoning_tokens += len(self._ids) - self._has_ended
        if stop == self._end_id:
            choice[dialect.replies.stop_string_field] = None
        if self._has_ended:
            header = await dialect.tokenizer.tokenize(
                self._model, _next_header(self._original.body)
            )
            left = self._left(len(self._ids) + len(header))
            self._has_ended = left is None or left > 0
            choice["finish_reason"] = None if self._has_ended else "length"

    async def follow_up(self) -> UpstreamRequest | None:
        """The request for the next message, if the answer continues."""
        dialect, request, earlier = self._dialect, self._original, self._request.splice
        if not self._has_ended or earlier is None or earlier.finish:
            return None
        splice = request.splice = Splice("", "", (), False)
        splice.exact, splice.reasoning_count_places = earlier.exact, earlier.reasoning_count_places
        ids = [*self._prompt, *self._ids]
        longer = await _start_next_message(dialect, self._model, request, ids, "")
        splice.prompt_digest, splice.tokens = digest_of(longer), len(splice.inserted_ids)
        request.counts_prompt = False
        if request.kind == "chat" and dialect.continuation.audits_parsers:
            splice.audit = Audit(dialect.tokenizer, HARMONY, request.body)
        for key in (*dialect.requests.limit_keys, "min_tokens"):
            request.body.pop(key, None)
        request.body["max_tokens"] = self._left(len(longer) - len(self._prompt))
        return request

    def _left(self, spent: int) -> int | None:
        limit = self._request.body.get("max_tokens")
        return None if limit is None else int(limit) - spent
