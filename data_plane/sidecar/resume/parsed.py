"""Continuing a chat whose output goes through the engine's parsers or a grammar.

The engine gets the answer as its model generated it (`raw_answer.py`), so that its parsers return
to the right state: in the reasoning, in the text, or after a tool call. Partial JSON is continued
under a grammar for the remainder of its schema.
"""

from dataclasses import replace

from data_plane.codec.jsontext import Object
from data_plane.codec.outputs import REASONING_KEYS, stop_string_in
from data_plane.contract.calls import read_calls
from data_plane.contract.failure import Failure
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.markups import LLAMA3, Markup
from data_plane.sidecar.resume.by_text import append_text
from data_plane.sidecar.resume.constraint import (
    Constraint,
    take_constraint,
)
from data_plane.sidecar.resume.raw_answer import RawAnswer, raw_answer_of, reasoning_tokens
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format, has_media, is_forced
from data_plane.sidecar.upstream.splice import Splice, cannot_resume, text_place
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.request_pb2 import Progress


async def is_parsed(
    dialect: Dialect, model: str, request: UpstreamRequest, progress: Progress
) -> bool:
    """Whether the answer involves reasoning, tool calls or a grammar, and not just plain text."""
    if progress.reasoning or progress.tool_calls_json or request.hides_reasoning:
        return True
    if has_format(request.body) or is_forced(request.body):
        return True
    if (
        request.kind != "chat"
        or not progress.token_ids
        or dialect.continuation.detokenizes_without_prompt
    ):
        return False
    text = await dialect.tokenizer.detokenize(
        model, list(progress.token_ids)
    )  # Empty reasoning has ids.
    return text is not None and not text.lstrip().startswith(progress.text.lstrip())


def has_open_reasoning(markup: Markup, text: str) -> bool:
    """Whether a text begins with the marker that opens reasoning, and lacks the closing one."""
    opening, closing = map(str.strip, markup.reasoning)
    return bool(opening) and text.lstrip().startswith(opening) and closing not in text


async def resume_parsed(
    dialect: Dialect,
    model: str,
    markup: Markup,
    request: UpstreamRequest,
    progress: Progress,
    prompt: list[int],
    splice: Splice,
) -> list[int]:
    """Rewrite `request` and fill in `splice`. Returns the ids of the new prompt."""
    body = request.body
    if (
        dialect.continuation.detokenizes_without_prompt
        or not prompt
        or body.get("truncate_prompt_tokens")
    ):
        raise cannot_resume(
            "this engine continues only text, without a response_format or a forced call"
        )
    if request.kind == "chat":
        raw = await raw_answer_of(dialect, model, markup, request, progress)
    else:
        ids = list(progress.token_ids) or await dialect.tokenizer.tokenize(model, progress.text)
        raw = RawAnswer(progress.text, ids, bool(progress.token_ids), "", progress.text)
    splice.exact = raw.is_exact
    splice.reasoning_tokens = await reasoning_tokens(dialect, model, raw)
    splice.reasoning_count_places = dialect.replies.reasoning_count_places if raw.reasoning else ()
    splice.is_in_reasoning = raw.is_in_reasoning
    longer = [*prompt, *raw.ids]
    if progress.finish_reason:
        return longer

    calls = len(read_calls(progress.tool_calls_json))
    if (is_forced(body) and progress.text.strip()) or (has_format(body) and calls):
        raise cannot_resume("the engine's state for tool_choice or response_format is lost")
    constraint, has_begun, answer = None, progress.text, progress.text
    if splice.repeated_prefix:  # This parser leaves the reasoning in the text.
        _, has_begun, answer = raw.text.partition(markup.reasoning[1].strip())
    if has_format(body) and has_begun and not is_forced(body):
        constraint = await take_constraint(body, answer)
        if not constraint.grammar:
            splice.finish = "stop"
            return longer
        body |= dialect.continuation.grammar_fields(constraint.grammar)
    splice.follower = _Follower(dialect, markup, raw, calls, constraint)
    # On the completion route, vLLM would delay the grammar until reasoning ends, which never
    # happens.
    stays_a_chat = dialect.continuation.takes_chat_ids or has_media(body) or body.get("logprobs")
    if constraint and not (request.kind == "chat" and stays_a_chat):
        dialect.continuation.prompt_with_ids(request, longer)
        return longer
    needs_grammar = constraint or has_format(body) or is_forced(body)
    if (
        needs_grammar
        and raw.reasoning
        and raw.rest
        and dialect.continuation.misses_closed_reasoning
    ):
        _give_ids(dialect.continuation, request, longer)
        return longer
    return await _append(dialect, model, request, raw, prompt, splice)


async def _append(
    dialect: Dialect,
    model: str,
    request: UpstreamRequest,
    raw: RawAnswer,
    prompt: list[int],
    splice: Splice,
) -> list[int]:
    """Append the answer as text, which every release accepts, or as ids if that would change it."""
    wanted, trial = [*prompt, *raw.ids], replace(request, body=dict(request.body))
    has_choice = dialect.continuation.takes_chat_ids and not has_media(request.body)
    fields = dialect.continuation.open_message(raw.text, raw.reasoning, raw.rest)
    try:
        longer = await append_text(dialect, model, trial, raw.text, prompt, fields)
    except Failure as failure:
        if not has_choice or failure.reason != REASON_CANNOT_RESUME:
            raise
        longer = []
    if longer != wanted and has_choice:
        _give_ids(dialect.continuation, request, wanted)
        return wanted
    splice.exact &= longer == wanted
    request.body = trial.body
    return longer


def _give_ids(continuation: Continuation, request: UpstreamRequest, ids: list[int]) -> None:
    if has_media(request.body):
        raise cannot_resume("the engine cannot continue from this point if the prompt has images")
    continuation.chat_with_ids(request, ids)


class _Follower:
    """Adjusts a continuation's chunks to join the client's. Raises Failure if they cannot."""

    def __init__(
        self,
        dialect: Dialect,
        markup: Markup,
        raw: RawAnswer,
        calls: int,
        constraint: Constraint | None,
    ) -> None:
        self._calls, self._constraint = calls, constraint
        self._first_index = 0 if dialect.continuation.repeats_earlier_calls else calls
        self._has_left_reasoning = bool(raw.rest)
        self._awaits_call = bool(calls)
        #: Set until new reasoning arrives, since the parser may not know that it starts in
        #: reasoning.
        self._closing = raw.framing.closing.strip() if raw.is_in_reasoning else ""
        self._latest_text, self._whitespace = "", raw.whitespace
        # Llama 3's parsers take JSON for a call only at the start of a stream.
        self._forbids_calls = markup is LLAMA3 and bool(raw.rest.strip()) and not calls
        # After an earlier turn's reasoning, vLLM's Kimi K2 parser leaves new reasoning in the text.
        # The parser does not do that when it continues open reasoning.
        self._puts_reasoning_in_text = not raw.reasoning and has_open_reasoning(markup, raw.text)

    def watches(self, is_text: bool) -> bool:
        watches_text = self._closing or self._awaits_call or self._constraint
        return bool(self._whitespace or self._puts_reasoning_in_text or (is_text and watches_text))

    async def follow(self, choice: Object, ids: list[int]) -> None:
        holder, key = text_place(choice)
        if self._whitespace and (keys := list(filter(holder.get, (*REASONING_KEYS, key)))):
            holder |= {each: holder[each].removeprefix(self._whitespace) for each in keys}
            self._whitespace = ""
        if self._puts_reasoning_in_text and any(map(holder.get, REASONING_KEYS)):
            reasoning = max(holder.pop(each, None) or "" for each in REASONING_KEYS)
            holder[key] = reasoning + (holder.get(key) or "")
        if self._forbids_calls and holder.get("tool_calls"):
            raise cannot_resume("the engine's parser takes the rest of the text for a tool call")
        if any(map(holder.get, REASONING_KEYS)):
            if self._has_left_reasoning:
                raise cannot_resume("the engine's parser takes the rest for reasoning")
            self._closing = ""
        text = holder.get(key) or ""
        if self._closing:
            self._latest_text = self._latest_text[-len(self._closing) :] + text
            if self._closing in self._latest_text:
                raise cannot_resume("the engine's parser took the reasoning for text")
        if self._awaits_call and text:
            if text.strip():
                raise cannot_resume("the engine's parser takes what follows a tool call for text")
            holder[key] = ""
        if self._calls and holder.get("tool_calls"):
            self._renumber(holder)
        has_stopped = choice.get("finish_reason") == "stop"
        if self._constraint:
            self._constraint.check(text, has_stopped and not stop_string_in(choice))
        if self._calls and has_stopped:
            choice["finish_reason"] = "tool_calls"

    def _renumber(self, holder: Object) -> None:
        pieces = holder.pop("tool_calls")
        for piece in pieces:
            piece["index"] = (piece.get("index") or 0) + self._first_index
        if new := [piece for piece in pieces if piece["index"] >= self._calls]:
            holder["tool_calls"], self._awaits_call = new, False
