"""Reconstructs an answer as its model generated it, before the engine's parsers split it up.

Token ids give the answer exactly. Without them, it is rebuilt from the parts that the client has
and from the model's framing (`framing.py`). Parsers differ in how much whitespace they leave at the
ends of a part, so the framing's whitespace is used only where the part has none.
"""

from typing import NamedTuple

from data_plane.contract.calls import read_calls
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.markups import PLAIN, Markup
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.resume.audit import compare
from data_plane.sidecar.resume.framing import Framing, framing_of
from data_plane.sidecar.upstream.request import UpstreamRequest
from data_plane.sidecar.upstream.splice import cannot_resume
from tokenplane.v1.request_pb2 import Progress

_MAX_TAIL_MATCHES = 8


class RawAnswer(NamedTuple):
    #: The whole answer so far, with its markers.
    text: str
    ids: list[int]
    #: Whether `ids` are the tokens that the model generated, and not a re-tokenization.
    is_exact: bool
    #: The reasoning, and all that follows its closing marker.
    reasoning: str
    rest: str
    framing: Framing = Framing()
    #: Whitespace that the client has after `text`, and that the engine will generate again.
    whitespace: str = ""

    @property
    def is_in_reasoning(self) -> bool:
        return bool(self.reasoning) and not self.rest


async def raw_answer_of(
    dialect: Dialect, model: str, markup: Markup, request: UpstreamRequest, progress: Progress
) -> RawAnswer:
    """Raises Failure if the raw answer cannot be known."""
    calls, ids = read_calls(progress.tool_calls_json), list(progress.token_ids)
    reasoning, text = progress.reasoning, progress.text
    exact = (await dialect.tokenizer.detokenize(model, ids) or "") if ids else ""
    if markup is PLAIN and (reasoning or calls or (exact and not _begins_with(exact, text))):
        raise cannot_resume("the answer has a markup that is not recognised")
    needs_framing = markup is not PLAIN and (reasoning or calls or exact != text)
    framing = (
        await framing_of(dialect.tokenizer, markup, request.body, calls)
        if needs_framing
        else Framing()
    )
    if request.hides_reasoning:
        if not exact:
            raise cannot_resume("with include_reasoning off, only token ids show the reasoning")
        before, found, _ = exact.partition(framing.closing.strip() or "\0")
        reasoning = before.removeprefix(framing.opening.strip()) if found else ""
    if exact and not calls and compare(markup, exact, reasoning + text).extra:
        raise cannot_resume(
            "the first engine's parser delivered text that its model did not generate"
        )
    delivered = "" if calls else _delivered_part(markup, exact, reasoning, text)
    if exact and (delivered == exact or progress.finish_reason):
        return RawAnswer(exact, ids, True, reasoning, text or progress.tool_calls_json, framing)
    if delivered:
        ids = await dialect.tokenizer.tokenize(model, delivered)
        answer = RawAnswer(delivered, ids, False, reasoning, text, framing)
        return await _healed(dialect.tokenizer, model, answer)

    if calls and progress.finish_reason and not framing.calls:  # A finished answer is only counted.
        written = "".join(f"{markup.call}{call.name}{call.arguments}" for call in calls)
        framing = framing._replace(calls=written)
    if request.hides_reasoning and not framing.closing:
        raise cannot_resume("with include_reasoning off, it is not known where the reasoning ends")
    if (reasoning and not framing.closing) or (calls and not framing.calls):
        raise cannot_resume("the chat template does not show how the model writes this answer")
    rest = text
    if calls:  # Whitespace between the calls may have been added to the text.
        rest = text.rstrip() + framing.calls if text.strip() else framing.calls.lstrip()
    raw = rest
    if reasoning:
        if dialect.continuation.continues_last_message(request.body) and _ends_with_assistant(
            request
        ):
            raise cannot_resume(
                "it is not known how the reasoning follows the client's assistant message"
            )
        raw = _after(framing.opening, reasoning)
        closing = framing.closing.lstrip() if raw[-1].isspace() else framing.closing
        if reasoning[0].isspace() and not calls:  # This parser leaves all whitespace in place.
            closing = closing.strip()
        raw += _after(closing, rest) if rest else ""
    answer = RawAnswer(
        raw, await dialect.tokenizer.tokenize(model, raw), False, reasoning, rest, framing
    )
    return answer if progress.finish_reason else await _healed(dialect.tokenizer, model, answer)


def _delivered_part(markup: Markup, generated: str, reasoning: str, text: str) -> str:
    """The start of the generated text, up to where the client's ends. Empty if that is not found.

    Token ids can run ahead of the text, by what the parser was holding back when interrupted.
    """
    if not (last := text or reasoning):
        return generated
    tail, end = last[max(len(last.rstrip()) - 1, 0) :], len(generated)
    for _ in range(_MAX_TAIL_MATCHES):
        if (start := generated.rfind(tail, 0, end)) < 0:
            break
        part, end = generated[: start + len(tail)], start + len(tail) - 1
        if not any(compare(markup, part, reasoning + text)):
            return part
    return ""


async def _healed(tokenizer: Tokenizer, model: str, answer: RawAnswer) -> RawAnswer:
    """Token healing: some tokenizers merge two trailing whitespace characters into one token.

    They never do so before a word, so the model has not seen that token in such a place. It gets
    only the first of the two characters.
    """
    raw, _, _, reasoning, rest, framing, _ = answer
    if len(rest or reasoning) < 2 or not raw[-2:].isspace():
        return answer
    shorter = await tokenizer.tokenize(model, raw[:-1])
    before_a_word = await tokenizer.tokenize(model, f"{raw}x")
    if before_a_word[:-1] == answer.ids or before_a_word[:-2] != shorter:
        return answer
    parts = (reasoning, rest[:-1]) if rest else (reasoning[:-1], "")
    return RawAnswer(raw[:-1], shorter, False, *parts, framing, raw[-1])


async def reasoning_tokens(dialect: Dialect, model: str, answer: RawAnswer) -> int:
    """The number of reasoning tokens in the answer, as the engine's usage counts them."""
    opening, closing = answer.framing.opening.strip(), answer.framing.closing.strip()
    if not (answer.reasoning and dialect.replies.reasoning_count_places):
        return 0
    if answer.is_in_reasoning:
        uncounted = "" if dialect.replies.counts_reasoning_markers else opening
        return len(answer.ids) - len(
            await dialect.tokenizer.tokenize(model, uncounted) if uncounted else ()
        )
    inside, found = answer.reasoning, ""
    if closing:
        inside, found, _ = answer.text.removeprefix(opening).partition(closing)
    counted = opening + inside + found if dialect.replies.counts_reasoning_markers else inside
    return len(await dialect.tokenizer.tokenize(model, counted))


def _begins_with(generated: str, text: str) -> bool:
    return generated.lstrip().startswith(text.lstrip())


def _after(framing: str, part: str) -> str:
    return (framing.rstrip() if part[0].isspace() else framing) + part


def _ends_with_assistant(request: UpstreamRequest) -> bool:
    return bool(request.body["messages"][-1].get("role") == "assistant")
